"""The greedy choice of the units to remove.

Each group offers one `Move`: dropping its lowest-scored units, down to its next allowed width. `select` makes the move
with the lowest priority, updates the cost, and repeats until the goal is met. `rounds.py` builds the `Request`.
"""

import heapq
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..graph.graph import Graph
from ..scoring.criteria.criterion import Move, Priority
from .targets.cost import Cost, RunningCost

MIN_SHARE_OF_TARGET = 0.95  # a cost below this share of the target counts as an overshoot
MIN_LEFT = 0.25  # a block keeps this share of its score, however many of its channels have gone


class Limits(NamedTuple):
    """The widths, in units, that a group may take."""

    floor: int
    multiple: int
    strict: bool = True  # if false, the multiple is only a default, and below it the width goes on by powers of two

    def step(self, width: int) -> int:
        """Count the units between this width and the next smaller one, or give 0 if there is none."""
        smaller = (width - 1) // self.multiple * self.multiple
        if smaller >= self.floor:
            return width - smaller
        if self.strict or width <= self.floor:
            return 0
        return width - max(_power_of_two_below(width), self.floor)

    def least(self, width: int) -> int:
        return min(width, math.ceil(self.floor / self.multiple) * self.multiple if self.strict else self.floor)


class Request(NamedTuple):
    """The inputs of one selection. Groups are given by number."""

    graph: Graph
    scores: Mapping[int, np.ndarray]
    widths: Sequence[int]
    limits: Mapping[int, Limits]
    cost: Cost
    priority: Priority
    goal: float  # the cost to reach in this round
    target: float  # the cost to reach in the last round
    max_units: float
    overhead: Cost | None  # what a move saves beside `cost`
    is_global: bool  # whether the priorities of several groups add up, which they do not under uniform allocation
    dense_widths: Sequence[int]
    has_default_multiples: bool  # false if the user has passed `round_to`
    in_experts: Mapping[int, Sequence[Sequence[int]]]  # the result of `SubModel.in_experts`


def experts_in_order(request: Request, order: Mapping[int, np.ndarray]) -> dict[int, list[Sequence[int]]]:
    return {n: [inner[unit] for unit in order[n]] for n, inner in request.in_experts.items() if n in order}


class _CostWithExperts(RunningCost):
    """An expert that is a module takes its own groups along. `inner` lists those, in the order in which experts go."""

    def __init__(self, cost: Cost, widths: Sequence[int], inner: Mapping[int, Sequence[Sequence[int]]]) -> None:
        self._plain, self._inner = RunningCost(cost, widths), inner
        self._widths, self._gone, self.total = list(widths), set[int](), self._plain.total

    def saving(self, group: int, units: int) -> float:
        if group not in self._inner:
            return 0 if group in self._gone else self._plain.saving(group, units)
        before = self.total
        self.shrink(group, units)
        saved = before - self.total
        self.shrink(group, -units)
        return saved

    def shrink(self, group: int, units: int) -> None:
        inner = self._inner.get(group, ())
        taken = len(inner) - self._widths[group]
        for number in itertools.chain(*inner[slice(*sorted([taken, taken + units]))]):
            self._plain.shrink(number, self._widths[number] * (1 if units > 0 else -1))
            self._gone ^= {number}
        self._widths[group] -= units
        self._plain.shrink(group, 0 if group in self._gone else units)
        self.total = self._plain.total


class Descent:
    """The widths and the cost as moves are made, and the move that each group offers next."""

    def __init__(self, request: Request) -> None:
        self.request, scores, widths = request, request.scores, request.widths
        self.order = {group: np.argsort(values, kind="stable") for group, values in scores.items()}
        inner = experts_in_order(request, self.order)
        self.running = _CostWithExperts(request.cost, widths, inner) if inner else RunningCost(request.cost, widths)
        self._overhead = RunningCost(request.overhead or Cost(()), widths)
        # Shift the scores up to zero, because dividing a negative score by its saving would favour the smallest saving.
        lowest = min([0.0, *(float(values.min()) for values in scores.values())])
        self.ranked = {group: (scores[group][indices] - lowest).tolist() for group, indices in self.order.items()}
        self.taken = dict.fromkeys(scores, 0)

    def is_coarse(self, group: int, units: int) -> bool:
        graph = self.request.graph
        return group in graph.blocks or group in graph.mixtures or (units > 1 and not self.request.limits[group].strict)

    def next_move(self, group: int, units: int | None = None) -> Move | None:
        """By default the move goes down to the next width that the limits allow."""
        request, ranked, taken = self.request, self.ranked, self.taken
        width = request.widths[group] - taken[group]
        units = request.limits[group].step(width) if units is None else units
        saving = self.running.saving(group, units)
        score = sum(ranked[group][taken[group] : taken[group] + units])
        if group in request.graph.blocks:  # a block whose inner groups have been narrowed has less to lose
            lost = sum(sum(ranked[n][: taken[n]]) for n in request.graph.inner[group] if n in taken)
            score = max(score - lost, MIN_LEFT * score)
        useful = min(saving, self.running.total - request.target) if self.is_coarse(group, units) else saving
        if useful <= 0:
            return None
        return Move(group, width, units, score, useful * (1 + self._overhead.saving(group, units) / saving))

    def take(self, group: int, units: int) -> None:
        self.running.shrink(group, units)
        self._overhead.shrink(group, units)
        self.taken[group] += units


def select(request: Request) -> dict[int, np.ndarray]:
    """Give the indices to remove from each group, counted among its present units."""
    graph, scores, _, limits, cost, priority, goal, target, max_units, *_ = request
    descent = Descent(request)
    running, order, taken = descent.running, descent.order, descent.taken
    queue = [(priority(move), group) for group in scores if (move := descent.next_move(group))]
    heapq.heapify(queue)
    total, made = 0, list[tuple[int, int]]()
    while queue and round(running.total) > goal and total < max_units:
        queued, group = heapq.heappop(queue)
        move = descent.next_move(group)
        if move and priority(move) <= queued:  # otherwise its neighbours have shrunk since, and it queues again
            units = move.units if limits[group].strict or cost.alignment else _without_overshoot(running, move, target)
            descent.take(group, units)
            total += units
            made.append((group, units))
            move = descent.next_move(group)
        if move:
            heapq.heappush(queue, (priority(move), group))
    if made and goal == target and (request.is_global or descent.is_coarse(*made[-1])):
        for group, units in _needless_moves(running, made, goal):
            taken[group] -= units
    inside = {number for block in graph.blocks if taken.get(block) for number in graph.inner[block]}
    return {group: np.sort(order[group][:count]) for group, count in taken.items() if count and group not in inside}


def _needless_moves(running: RunningCost, made: Sequence[tuple[int, int]], goal: float) -> Iterator[tuple[int, int]]:
    """Take back the moves that a large last move has made unnecessary, the latest first."""
    settled = set()
    for group, units in reversed(made):
        if group in settled or round(running.total - running.saving(group, -units)) > goal:
            settled.add(group)
        else:
            running.shrink(group, -units)
            yield group, units


def _without_overshoot(running: RunningCost, move: Move, target: float) -> int:
    """Give the move's units or, if they overshoot, fewer that still meet the target and leave the roundest width."""
    units, part = move.units, _power_of_two_below(move.units)
    while part and running.total - running.saving(move.group, units) < MIN_SHARE_OF_TARGET * target:
        if units > part and running.total - running.saving(move.group, units - part) <= target:
            units -= part
        part //= 2
    return units


def _power_of_two_below(number: int) -> int:
    return 2 ** (number - 1).bit_length() // 2
