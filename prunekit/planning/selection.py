"""Which units go."""

import heapq
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from ..costs.cost import Cost, RunningCost
from ..importance.criterion import Move, Priority, score_for_cost

NARROWING = 2


class Limits(NamedTuple):
    """The widths, in units, that a group may take."""

    floor: int
    multiple: int
    strict: bool = True  # otherwise it goes on below its last multiple, one unit at a time

    def step(self, width: int) -> int:
        """How many units lie between this width and the next smaller one; 0 at the end."""
        smaller = (width - 1) // self.multiple * self.multiple
        return width - smaller if smaller >= self.floor else int(not self.strict and width > self.floor)

    def least(self, width: int) -> int:
        return min(width, -(-self.floor // self.multiple) * self.multiple if self.strict else self.floor)


def wary_of_narrowing(dense_widths: Mapping[int, int]) -> Priority:
    """An estimate of repair is too hopeful as a group runs out of channels, so there a narrow one counts for more."""
    return lambda move: score_for_cost(move) * (dense_widths.get(move.group, move.width) / move.width) ** NARROWING


def largest_share(dense_widths: Sequence[int]) -> Priority:
    return lambda move: (move.units / 2 - move.width) / dense_widths[move.group]


def round_goal(dense: int, budget: int, number: int, rounds: int) -> float:
    """The cost to reach in a round, counted from 1. Each round keeps the same share."""
    return budget if number >= rounds else dense * (budget / dense) ** (number / rounds)


def select(
    scores: Mapping[int, np.ndarray],
    widths: Sequence[int],
    limits: Mapping[int, Limits],
    cost: Cost,
    priority: Priority,
    goal: float,
    most_units: float,
) -> dict[int, np.ndarray]:
    """The present indices to remove from each group: until the cost meets the goal or enough units are taken."""
    running = RunningCost(cost, widths)
    order = {group: np.argsort(values, kind="stable") for group, values in scores.items()}
    # Dividing a negative score by its saving would favour the smallest saving.
    lowest = min([0.0, *(float(values.min()) for values in scores.values())])
    ranked = {group: (scores[group][indices] - lowest).tolist() for group, indices in order.items()}
    taken = dict.fromkeys(scores, 0)

    def next_move(group: int) -> Move | None:
        width = widths[group] - taken[group]
        units = limits[group].step(width)
        saving = running.saving(group, units)
        score = sum(ranked[group][taken[group] : taken[group] + units])
        return Move(group, width, units, score, saving) if saving > 0 else None

    queue = [(priority(move), group) for group in scores if (move := next_move(group))]
    heapq.heapify(queue)
    total = 0
    while queue and round(running.total) > goal and total < most_units:
        queued, group = heapq.heappop(queue)
        move = next_move(group)
        if move and priority(move) <= queued:  # otherwise its neighbours have shrunk since, and it queues again
            running.shrink(group, move.units)
            taken[group] += move.units
            total += move.units
            move = next_move(group)
        if move:
            heapq.heappush(queue, (priority(move), group))
    return {group: np.sort(order[group][:count]) for group, count in taken.items() if count}


_T = TypeVar("_T")

MOST_TRIALS = 8
NEAR_ENOUGH = 0.94  # of the goal


def search(attempt: Callable[[float], tuple[_T, float]], fitted: float, measured: float, goal: float) -> _T:
    """The smallest cut that is measured to meet a budget. The fitted cost only says where to look.

    `attempt` plans down to a fitted cost and measures the result. `fitted` and `measured` describe the model now.
    """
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
