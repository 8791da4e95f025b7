"""Choose the units to remove, among the widths that a config can describe.

This takes the place of `planning/selection.py` under `fit_config=True`. A greedy descent chooses the widths, and each
group then loses its own lowest-scoring units.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ....planning.selection import MIN_LEFT, Request, experts_in_order
from ....planning.targets.cost import RunningCost
from ....scoring.criteria.criterion import Move
from .conventions import conventions_of
from .space import ConfigAxis, ConfigSpace
from .walk import Step, Walk

# Greedy choice misjudges a step that saves over this share of the cost, as one of heads does. Such an axis is also
# tried at that many levels on either side of the greedy one, which keeps the plan near the best that the config allows.
COARSE_SHARE = 0.02
NEIGHBOURS = 2
MIN_SHARE_FOR_MULTIPLES = 0.75  # a quantiser's multiples are dropped if they leave less than this share of the target


def select_for_config(space: ConfigSpace, request: Request) -> dict[int, np.ndarray]:
    """Return the indices to remove from each group."""
    graph, widths, search = request.graph, request.widths, _Search(request)
    limits = {number: own for number, own in request.limits.items() if number in request.scores}
    ladder = conventions_of(space, graph, request.dense_widths, request.has_default_multiples)
    for builds in (False, True):  # the slow test is for a family whose config validates too little
        for conventions in ladder:
            found = search.best(Walk(space, graph, widths, limits, search.in_experts, builds, conventions))
            # Relations decide whether the model runs elsewhere, so they are worth any overshoot.
            least = MIN_SHARE_FOR_MULTIPLES * request.target if conventions.multiples else 0
            if least <= request.cost.at(found) <= request.target:
                break
        if request.goal > request.target:  # a step can be large, so an early round stays above the final widths
            floors = {number: own._replace(floor=found[number]) for number, own in limits.items()}
            walk = Walk(space, graph, widths, floors, search.in_experts, builds, conventions)
            between = search.descend(walk, request.goal)
            found = between if round(request.cost.at(between)) <= request.goal else found  # no step may lie between
        if space.builds(graph, found):
            break
    return {n: np.sort(search.order[n][: widths[n] - found[n]]) for n in search.narrowed(found)}


class _Search:
    def __init__(self, request: Request) -> None:
        self.request, self.graph, self.cost, self.target = request, request.graph, request.cost, request.target
        scores = request.scores
        lowest = min([0.0, *(float(values.min()) for values in scores.values())])
        self.order = {number: np.argsort(values, kind="stable") for number, values in scores.items()}
        self.in_experts = experts_in_order(request, self.order)
        self.in_any_expert = {n for experts in request.in_experts.values() for inner in experts for n in inner}
        # For each group, entry k is the summed score of its k lowest units.
        self.sums = {n: np.concatenate([[0], np.cumsum(scores[n][self.order[n]] - lowest)]) for n in scores}

    def best(self, walk: Walk) -> list[int]:
        """The greedy widths, improved by holding each coarse axis at nearby levels and descending again."""
        found = self.descend(walk.copy(), self.target)
        for axis in walk.axes:
            tried = {walk.space.level(axis, self.graph, found)}
            while others := list(self._descents_nearby(walk, axis, found, tried)):
                found = min([found, *others], key=self._badness)
        return found

    def descend(self, walk: Walk, goal: float) -> list[int]:
        """Take the step with the lowest priority until the cost meets the goal."""
        running = RunningCost(self.cost, walk.widths)

        def take(step: Step) -> Step:
            for number, width in step.items():
                running.shrink(number, walk.widths[number] - width)
            return walk.take(step)

        def cost_after(step: Step) -> float:
            undo, total = take(step), running.total
            take(undo)
            return total

        def priority(step: Step) -> float:
            saving = running.total - max(cost_after(step), self.target)  # to save more is of no use
            if saving < 1e-9 * running.total or not (present := self._present(step, walk.widths, step)):
                return np.inf
            total = sum(self._priority(number, walk.widths, step[number], saving) for number in present)
            return total if self.request.is_global else total / len(present)

        offers, undos = dict[int, list[Step]](), []  # the next steps of each axis are slow to find, so they are kept
        while round(before := running.total) > goal:
            offers = {n: offers[n] if n in offers else walk.next_steps(axis) for n, axis in enumerate(walk.axes)}
            steps = [*(step for own in offers.values() for step in own), *walk.layer_removals()]
            lowest, step = min(((priority(x), x) for x in steps), key=lambda pair: pair[0], default=(np.inf, {}))
            if lowest == np.inf:
                break
            if walk.accepts(step):  # another axis may have moved since it was offered
                undos.append(take(step))
            offers = {n: own for n, own in offers.items() if own and all(step.keys().isdisjoint(x) for x in own)}
            if running.total < (1 - COARSE_SHARE) * before:
                offers = {}
        if goal == self.target:  # a large last step leaves room to undo earlier ones, the latest first
            settled = set[int]()
            for undo in reversed(undos):
                # An expert cannot come back, since the others may have got narrower without it.
                has_expert = not self.in_experts.keys().isdisjoint(undo)
                if has_expert or not settled.isdisjoint(undo) or round(cost_after(undo)) > goal:
                    settled |= undo.keys()
                elif walk.accepts(undo):
                    take(undo)
        return walk.widths

    def narrowed(self, widths: Sequence[int]) -> list[int]:
        return [n for n in self._present(self.sums, widths, widths) if widths[n] != self.request.widths[n]]

    def _present(self, numbers: Iterable[int], widths: Sequence[int], after: Step | Sequence[int]) -> list[int]:
        """Leave out the groups that lie inside a removed block, or that go with an expert."""
        numbers = (number for number in numbers if after[number] or number not in self.in_any_expert)
        return [number for number in numbers if all(widths[block] for block in self.graph.around.get(number, ()))]

    def _descents_nearby(self, walk: Walk, axis: ConfigAxis, found: list[int], tried: set[int]) -> Iterator[list[int]]:
        """If the axis is coarse, yield the greedy widths with it held whole, and at each level near that of `found`."""
        steps, start = [{}, *walk.narrowings(axis)], self.cost.at(walk.widths)
        if len(steps) < 2 or self.cost.at(walk.widths_after(steps[1])) > (1 - COARSE_SHARE) * start:
            return
        levels = [walk.space.level(axis, self.graph, walk.widths_after(step)) for step in steps]
        nearest = int(np.abs(np.array(levels) - walk.space.level(axis, self.graph, found)).argmin())
        for position, (level, step) in enumerate(zip(levels, steps, strict=True)):
            if level not in tried and (not position or abs(position - nearest) <= NEIGHBOURS):
                tried.add(level)
                for first in walk.made_acceptable(axis, step):
                    held = walk.copy()
                    held.take(first)
                    held.axes = [other for other in walk.axes if other is not axis]
                    yield self.descend(held, self.target)

    def _badness(self, widths: Sequence[int]) -> tuple[float, ...]:
        """A sort key for finished plans. The scores come before using up the budget, which is worth nothing itself."""
        size, start = self.cost.at(widths), self.request.widths
        losses = [self._priority(n, start, widths[n], 1) for n in self.narrowed(widths)]
        loss = sum(losses) if self.request.is_global else max(losses, default=0)
        return max(size - self.target, 0), loss, -size

    def _priority(self, number: int, widths: Sequence[int], width: int, saving: float) -> float:
        """The priority of narrowing one group to `width`. A block's score excludes what its inner groups have lost."""

        def lost(number: int, width: int) -> float:
            return self.sums[number][self.request.widths[number] - width]

        score = lost(number, width) - lost(number, widths[number])
        inside = sum(lost(n, widths[n]) for n in self.graph.inner.get(number, ()) if n in self.sums)
        score = max(score - inside, MIN_LEFT * score)
        return self.request.priority(Move(number, widths[number], widths[number] - width, score, saving))
