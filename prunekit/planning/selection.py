"""Which units go."""

import heapq
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from ..graph.graph import Graph
from ..scoring.criteria.criterion import Move, Priority, score_for_cost
from .targets.cost import Cost, RunningCost

NARROWING = 2
MIN_SHARE_OF_TARGET = 0.95
MIN_LEFT = 0.25  # of a block's score, however many of its channels have gone


class Limits(NamedTuple):
    """The widths, in units, that a group may take."""

    floor: int
    multiple: int
    strict: bool = True  # otherwise it goes on below its last multiple, by halves

    def step(self, width: int) -> int:
        """How many units lie between this width and the next smaller one; 0 at the end."""
        smaller = (width - 1) // self.multiple * self.multiple
        if smaller >= self.floor:
            return width - smaller
        return 0 if self.strict or width <= self.floor else width - max(1 << (width - 1).bit_length() - 1, self.floor)

    def least(self, width: int) -> int:
        return min(width, -(-self.floor // self.multiple) * self.multiple if self.strict else self.floor)


def wary_of_narrowing(dense_widths: Mapping[int, int]) -> Priority:
    """An estimate of repair is too hopeful as a group runs out of channels, so there a narrow one counts for more."""

    def narrowing(move: Move) -> float:
        return dense_widths[move.group] / (move.width - move.units + 1) if move.group in dense_widths else 1

    return lambda move: score_for_cost(move) * narrowing(move) ** NARROWING


def largest_share(dense_widths: Sequence[int]) -> Priority:
    return lambda move: (move.units / 2 - move.width) / dense_widths[move.group]


def round_goal(dense: int, budget: int, number: int, rounds: int) -> float:
    """The cost to reach in a round, counted from 1. Each round keeps the same share."""
    return budget if number >= rounds else dense * (budget / dense) ** (number / rounds)


class Request(NamedTuple):
    """What one selection goes by. Groups are given by number."""

    graph: Graph
    scores: Mapping[int, np.ndarray]
    widths: Sequence[int]
    limits: Mapping[int, Limits]
    cost: Cost
    priority: Priority  # the move with the lowest goes first
    goal: float  # the cost to reach now
    target: float  # and in the last round
    max_units: float
    overhead: Cost | None  # what a move saves beside `cost`
    is_global: bool  # whether the priorities of several groups add up, which they do not under uniform allocation


def select(request: Request) -> dict[int, np.ndarray]:
    """The present indices to remove from each group, taken greedily until the goal or `max_units` is reached.

    A default multiple gives way where it would overshoot the target by much. A block whose inner groups have been
    narrowed has less to lose and less to save.
    """
    graph, scores, widths, limits, cost, priority, goal, target, max_units, overhead, _ = request
    inner = graph.inner
    running, extra = RunningCost(cost, widths), RunningCost(overhead or Cost(()), widths)
    order = {group: np.argsort(values, kind="stable") for group, values in scores.items()}
    # Dividing a negative score by its saving would favour the smallest saving.
    lowest = min([0.0, *(float(values.min()) for values in scores.values())])
    ranked = {group: (scores[group][indices] - lowest).tolist() for group, indices in order.items()}
    taken = dict.fromkeys(scores, 0)

    def next_move(group: int) -> Move | None:
        width = widths[group] - taken[group]
        units = limits[group].step(width)
        saving, coarse = running.saving(group, units), units > 1 and not limits[group].strict
        score = sum(ranked[group][taken[group] : taken[group] + units])
        if group in inner:
            score = max(score - sum(sum(ranked[n][: taken[n]]) for n in inner[group] if n in taken), MIN_LEFT * score)
        # What it saves beyond the target is of no use.
        useful = min(saving, running.total - target) if coarse or group in inner else saving
        if useful <= 0:
            return None
        return Move(group, width, units, score, useful * (1 + extra.saving(group, units) / saving))

    queue = [(priority(move), group) for group in scores if (move := next_move(group))]
    heapq.heapify(queue)
    total, made = 0, list[tuple[int, int]]()
    while queue and round(running.total) > goal and total < max_units:
        queued, group = heapq.heappop(queue)
        move = next_move(group)
        if move and priority(move) <= queued:  # otherwise its neighbours have shrunk since, and it queues again
            units = move.units if limits[group].strict or cost.alignment else _without_overshoot(running, move, target)
            running.shrink(group, units)
            extra.shrink(group, units)
            taken[group] += units
            total += units
            made.append((group, units))
            move = next_move(group)
        if move:
            heapq.heappush(queue, (priority(move), group))
    if made and goal == target and (made[-1][0] in inner or (made[-1][1] > 1 and not limits[made[-1][0]].strict)):
        for group, units in _needless(running, made, goal):
            taken[group] -= units
    inside = {number for block in inner if taken.get(block) for number in inner[block]}
    return {group: np.sort(order[group][:count]) for group, count in taken.items() if count and group not in inside}


def _needless(running: RunningCost, made: Sequence[tuple[int, int]], goal: float) -> Iterator[tuple[int, int]]:
    """A large last move leaves room to take earlier ones back, the dearest first."""
    settled = set()
    for group, units in reversed(made):
        if group in settled or round(running.total - running.saving(group, -units)) > goal:
            settled.add(group)
        else:
            running.shrink(group, -units)
            yield group, units


def _without_overshoot(running: RunningCost, move: Move, target: float) -> int:
    """The move's units, or else fewer that still meet the target and leave the roundest width."""
    units, part = move.units, 1 << (move.units - 1).bit_length()
    while (part := part // 2) and running.total - running.saving(move.group, units) < MIN_SHARE_OF_TARGET * target:
        if units > part and running.total - running.saving(move.group, units - part) <= target:
            units -= part
    return units


_T = TypeVar("_T")

MAX_TRIALS = 8
NEAR_ENOUGH = 0.98  # of the goal


def search(attempt: Callable[[float], tuple[_T, float]], fitted: float, measured: float, goal: float) -> _T:
    """The smallest cut that is measured to meet a budget. The fitted cost only says where to look.

    `attempt` plans down to a fitted cost and measures the result. `fitted` and `measured` describe the model now.
    """
    slow, fast = (fitted, measured), None
    best, aim = None, goal * (1 + NEAR_ENOUGH) / 2
    for trial in range(MAX_TRIALS):
        if fast is None:  # ever bolder, and at last as far as the widths go
            cost = slow[0] * (aim / slow[1]) ** (1 + trial / 2) if trial < MAX_TRIALS - 1 else 0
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
