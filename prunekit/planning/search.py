"""The smallest cut that is measured to meet a budget. The fitted cost only says where to look."""

import math
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")

MOST_TRIALS = 8
NEAR_ENOUGH = 0.94  # of the goal


def search(attempt: Callable[[float], tuple[_T, float]], fitted: float, measured: float, goal: float) -> _T:
    """`attempt` plans down to a fitted cost and measures the result. `fitted` and `measured` describe the model now."""
    slow, fast = (fitted, measured), None
    best, aim = None, goal * (1 + NEAR_ENOUGH) / 2
    for trial in range(MOST_TRIALS):
        if fast is None:  # ever bolder, and at last as far as the widths go
            cost = slow[0] * (aim / slow[1]) ** (1 + trial / 2) if trial < MOST_TRIALS - 1 else 0
        else:
            part = (aim - fast[1]) / (slow[1] - fast[1])
            cost = fast[0] + (slow[0] - fast[0]) * min(max(part, 0.25), 0.75)
        plan, found = attempt(math.floor(cost))
        if found > goal:
            slow = cost, found
            continue
        fast, best = (cost, found), plan
        if found >= NEAR_ENOUGH * goal:
            break
    return plan if best is None else best
