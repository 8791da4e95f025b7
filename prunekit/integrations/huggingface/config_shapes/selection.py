"""Which units go, when only the widths that a config can describe will do."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ....graph.graph import Graph
from ....planning.selection import MIN_LEFT, MIN_SHARE_OF_TARGET, Request
from ....planning.targets.cost import Cost, RunningCost
from ....scoring.criteria.criterion import Move, Priority
from .space import ConfigAxis, ConfigSpace
from .steps import Step, Walk

COARSE = 0.02  # of the cost: an axis whose step saves more is also tried at other widths than the greedy one
NEIGHBOURS = 2


def select_described(space: ConfigSpace, request: Request) -> dict[int, np.ndarray]:
    """Each group loses its own lowest units, and as many as the others on its axis."""
    graph, scores, widths, limits, cost, priority, goal, target, *_, sums = request
    order = {number: np.argsort(values, kind="stable") for number, values in scores.items()}
    lowest = min([0.0, *(float(values.min()) for values in scores.values())])
    lost = {n: np.concatenate([[0], np.cumsum(scores[n][indices] - lowest)]) for n, indices in order.items()}
    search = _Search(graph, widths, lost, cost, priority, target, sums)
    limits = {number: own for number, own in limits.items() if number in scores}
    for builds in (False, True):
        found = last = search.best(Walk(space, graph, widths, limits, builds))
        if goal > target:  # a step can be large, so an early round takes only those that the last one would keep
            floors = {number: own._replace(floor=last[number]) for number, own in limits.items()}
            found = search.descend(Walk(space, graph, widths, floors, builds), goal)
        if space.builds(graph, found, space.fields_at(graph, found)):
            break
    taken = {n: widths[n] - found[n] for n in scores if all(found[block] for block in graph.around.get(n, ()))}
    return {number: np.sort(order[number][:count]) for number, count in taken.items() if count}


class _Search(NamedTuple):
    graph: Graph
    start: Sequence[int]
    lost: Mapping[int, np.ndarray]  # each group's summed scores, by the number of units that it has lost
    cost: Cost
    priority: Priority
    target: float
    sums: bool  # whether the priorities of several groups add up

    def best(self, walk: Walk) -> list[int]:
        """The greedy widths, improved by holding each coarse axis at the widths beside its own."""
        found = self.descend(walk.copy(), self.target)
        for axis in walk.axes:
            tried = {walk.space.level(axis, self.graph, found)}
            while others := list(self._held_nearby(walk, axis, found, tried)):
                found = min([found, *others], key=self._badness)
        return found

    def _held_nearby(self, walk: Walk, axis: ConfigAxis, found: list[int], tried: set[int]) -> Iterator[list[int]]:
        steps, now = [{}, *walk.narrower(axis)], walk.space.level(axis, self.graph, found)
        if len(steps) < 2 or self.cost.at(_after(walk.widths, steps[1])) > (1 - COARSE) * self.cost.at(walk.widths):
            return
        levels = [walk.space.level(axis, self.graph, _after(walk.widths, step)) for step in steps]
        at = int(np.argmin([abs(level - now) for level in levels]))
        for level, step in list(zip(levels, steps, strict=True))[max(at - NEIGHBOURS, 0) : at + NEIGHBOURS + 1]:
            for first in walk.allowing(axis, step) if level not in tried else ():
                held = walk.copy()
                held.take(first)
                held.axes = [other for other in walk.axes if other is not axis]
                yield self.descend(held, self.target)
            tried.add(level)

    def _badness(self, widths: Sequence[int]) -> tuple[float, ...]:
        """Meeting the target comes first, then using the budget, then the scores."""
        size, changed = self.cost.at(widths), [n for n in self.lost if widths[n] != self.start[n]]
        moves = [self._move(n, self.start, widths[n], 1) for n in self._present(changed, widths)]
        loss = sum(map(self.priority, moves)) if self.sums else max(map(self.priority, moves), default=0)
        return max(size - self.target, 0), max(MIN_SHARE_OF_TARGET * self.target - size, 0), loss

    def _present(self, numbers: Sequence[int], widths: Sequence[int]) -> list[int]:
        return [number for number in numbers if all(widths[block] for block in self.graph.around.get(number, ()))]

    def _move(self, number: int, widths: Sequence[int], width: int, saving: float) -> Move:
        def lost(number: int, width: int) -> float:
            return self.lost[number][self.start[number] - width]

        score = lost(number, width) - lost(number, widths[number])
        inside = sum(lost(n, widths[n]) for n in self.graph.inner.get(number, ()) if n in self.lost)
        return Move(number, widths[number], widths[number] - width, max(score - inside, MIN_LEFT * score), saving)

    def descend(self, walk: Walk, goal: float) -> list[int]:
        """Take the step with the lowest priority until the goal is met."""
        running = RunningCost(self.cost, walk.widths)

        def take(step: Step) -> Step:
            for number, width in step.items():
                running.shrink(number, walk.widths[number] - width)
            return walk.take(step)

        def total_after(step: Step) -> float:
            back, total = take(step), running.total
            take(back)
            return total

        def rank(step: Step) -> float:
            useful = running.total - max(total_after(step), self.target)  # to save more is of no use
            if useful < 1e-9 * running.total or not (present := self._present(list(step), walk.widths)):
                return np.inf
            total = sum(self.priority(self._move(number, walk.widths, step[number], useful)) for number in present)
            return total if self.sums else total / len(present)

        offers, made = dict[int, list[Step]](), []
        while round(before := running.total) > goal:
            offers = {n: offers[n] if n in offers else walk.steps(axis) for n, axis in enumerate(walk.axes)}
            steps = [*(step for own in offers.values() for step in own), *walk.removals()]
            best, step = min(((rank(step), step) for step in steps), key=lambda pair: pair[0], default=(np.inf, {}))
            if best == np.inf:
                break
            if walk.accepts(step):  # another axis may have moved since it was offered
                made.append(take(step))
            offers = {n: own for n, own in offers.items() if own and all(step.keys().isdisjoint(x) for x in own)}
            offers = {} if running.total < (1 - COARSE) * before else offers
        # A large last step leaves room to take earlier ones back, the dearest first.
        settled = set[int]()
        for back in reversed(made) if goal == self.target else ():
            if not settled.isdisjoint(back) or round(total_after(back)) > goal:
                settled |= back.keys()
            elif walk.accepts(back):
                take(back)
        return walk.widths


def _after(widths: Sequence[int], step: Step) -> list[int]:
    return [step.get(number, width) for number, width in enumerate(widths)]
