"""Which units go, when only the widths that a config can describe will do."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..costs.cost import Cost, RunningCost
from ..describing.space import ConfigAxis, ConfigSpace
from ..graph.graph import Graph
from ..importance.criterion import Move, Priority
from .selection import LEAST_LEFT, Limits

MULTIPLE = 8  # a larger default one leaves too few widths that also divide by the number of heads
MOST_SKIPPED = 64  # widths that are tried to let another axis take its step

Step = dict[int, int]  # the new width of some groups


class Layer(NamedTuple):
    stack: int
    blocks: Sequence[int]


class Walk:
    """Widths that the config accepts, changed one step at a time."""

    def __init__(
        self, space: ConfigSpace, graph: Graph, widths: Sequence[int], limits: Mapping[int, Limits], builds: bool
    ) -> None:
        """`builds` tests each step by building the model, for a family whose config checks too little."""
        self.space, self.graph, self.limits, self.builds, self.widths = space, graph, limits, builds, list(widths)
        self.axes = [axis for axis in space.axes if all(n in limits or not widths[n] for n in axis.groups)]
        layers = (Layer(n, blocks) for n, stack in enumerate(space.stacks) for blocks in stack.layers.values())
        self.layers = [x for x in layers if all(n in limits and not limits[n].floor for n in x.blocks)]
        self._accepted: dict[str, bool] = {}

    def accepts(self, step: Step) -> bool:
        widths = [step.get(number, width) for number, width in enumerate(self.widths)]
        if (key := repr(fields := self.space.fields_at(self.graph, widths))) not in self._accepted:
            is_valid = self.space.accepts(fields)
            self._accepted[key] = is_valid and (not self.builds or self.space.builds(self.graph, widths, fields))
        return self._accepted[key]

    def narrower(self, axis: ConfigAxis) -> Iterator[Step]:
        """Each that the groups' limits allow, from the widest."""
        now, numbers = self.space.level(axis, self.graph, self.widths), [n for n in axis.groups if self.widths[n]]
        for level in range(now - 1, 0, -1) if numbers else ():
            step = {number: self.space.scaled(number, self.widths[number], level, now) for number in numbers}
            if all(_allows(self.limits[n], width, self.space.counted(n, width)) for n, width in step.items()):
                yield step

    def steps(self, axis: ConfigAxis) -> list[Step]:
        """Its next accepted width. If that skips one, also the skipped one, with a finer axis moved to allow it."""
        found = [next(filter(self.accepts, self.narrower(axis)), {})]
        if (nearest := next(self.narrower(axis), {})) != found[0]:
            for other in (other for other in self.axes if other.steps > axis.steps):
                pairs = (nearest | step for step, _ in zip(self.narrower(other), range(MOST_SKIPPED), strict=False))
                found.append(next(filter(self.accepts, pairs), {}))
        return list(filter(None, found))

    def removals(self) -> Iterator[Step]:
        """Of the layers that may go. One of each stack stays."""
        gone = {stack.field: len(indices) for stack, indices in self.space.gone_at(self.widths)}
        for layer in self.layers:
            stack = self.space.stacks[layer.stack]
            if self.widths[layer.blocks[0]] and stack.count_in(self.space.shell.config) - gone.get(stack.field, 0) > 1:
                yield dict.fromkeys(layer.blocks, 0)

    def take(self, step: Step) -> Step:
        """Returns the step that takes it back."""
        back = {number: self.widths[number] for number in step}
        for number, width in step.items():
            self.widths[number] = width
        return back


def _allows(limits: Limits, width: int, counted: int) -> bool:
    multiple = limits.multiple if limits.strict else min(limits.multiple, MULTIPLE)
    return width >= limits.floor and (counted % multiple == 0 or (width < multiple and not limits.strict))


def least_described(space: ConfigSpace, graph: Graph, widths: Sequence[int], limits: Mapping[int, Limits]) -> list[int]:
    walk = Walk(space, graph, widths, limits, builds=False)
    for axis in sorted(walk.axes, key=lambda axis: axis.steps) * 2:
        walk.take(next(filter(walk.accepts, reversed(list(walk.narrower(axis)))), {}))
    while step := next(walk.removals(), None):
        walk.take(step)
    return walk.widths


def select_described(
    space: ConfigSpace,
    graph: Graph,
    scores: Mapping[int, np.ndarray],
    widths: Sequence[int],
    limits: Mapping[int, Limits],
    cost: Cost,
    priority: Priority,
    goal: float,
    target: float,
    sums: bool,
) -> dict[int, np.ndarray]:
    """As `select`. Each group loses its own lowest units, and as many as the others on its axis.

    `sums` says whether the priorities of a step's groups add up, or are averaged.
    """
    order = {number: np.argsort(values, kind="stable") for number, values in scores.items()}
    lowest = min([0.0, *(float(values.min()) for values in scores.values())])
    lost = {n: np.concatenate([[0], np.cumsum(scores[n][indices] - lowest)]) for n, indices in order.items()}
    limits = {number: own for number, own in limits.items() if number in scores}
    # A step here can be large, so an early round takes only those that the last one would keep.
    for aim in dict.fromkeys([target, goal]):
        for builds in (False, True):
            walk = Walk(space, graph, widths, limits, builds)
            _descend(walk, lost, cost, priority, aim, target, sums)
            if space.builds(graph, walk.widths, space.fields_at(graph, walk.widths)):
                break
        limits = {number: own._replace(floor=walk.widths[number]) for number, own in limits.items()}
    taken = {n: widths[n] - walk.widths[n] for n in scores if all(walk.widths[x] for x in graph.around.get(n, ()))}
    return {number: np.sort(order[number][:count]) for number, count in taken.items() if count}


def _descend(
    walk: Walk, lost: Mapping[int, np.ndarray], cost: Cost, priority: Priority, goal: float, target: float, sums: bool
) -> None:
    """`lost` gives each group's summed scores, by the number of units that it has lost."""
    graph, start, running = walk.graph, list(walk.widths), RunningCost(cost, walk.widths)

    def take(step: Step) -> Step:
        for number, width in step.items():
            running.shrink(number, walk.widths[number] - width)
        return walk.take(step)

    def total_after(step: Step) -> float:
        back, total = take(step), running.total
        take(back)
        return total

    def move(number: int, width: int, saving: float) -> Move:
        now = walk.widths[number]
        score = lost[number][start[number] - width] - lost[number][start[number] - now]
        inside = (lost[n][start[n] - walk.widths[n]] for n in graph.inner.get(number, ()) if n in lost)
        return Move(number, now, now - width, max(score - sum(inside), LEAST_LEFT * score), saving)

    def rank(step: Step) -> float:
        useful = running.total - max(total_after(step), target)  # what it saves beyond the target is of no use
        present = [n for n in step if all(walk.widths[block] for block in graph.around.get(n, ()))]
        if useful < 1e-9 * running.total or not present:
            return np.inf
        return sum(priority(move(number, step[number], useful)) for number in present) / (1 if sums else len(present))

    offers, made = dict[int, list[Step]](), []
    while round(running.total) > goal:
        offers = {n: offers[n] if n in offers else walk.steps(axis) for n, axis in enumerate(walk.axes)}
        steps = [*(step for own in offers.values() for step in own), *walk.removals()]
        best, step = min(((rank(step), step) for step in steps), key=lambda pair: pair[0], default=(np.inf, {}))
        if best == np.inf:
            break
        if walk.accepts(step):  # another axis may have moved since it was offered
            made.append(take(step))
        offers = {n: own for n, own in offers.items() if own and all(step.keys().isdisjoint(x) for x in own)}
    # A large last step leaves room to take earlier ones back, the dearest first.
    settled = set[int]()
    for back in reversed(made) if goal == target else ():
        if not settled.isdisjoint(back) or round(total_after(back)) > goal:
            settled |= back.keys()
        elif walk.accepts(back):
            take(back)
