"""Move through the widths that a config can describe, one step at a time.

A step narrows an axis or removes a layer. `Walk` lists the steps that are possible, and `selection.py` chooses.
"""

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence

from ....graph.graph import Graph
from ....planning.selection import Limits
from ..config_fields import field_value
from .conventions import Conventions, period
from .probing import MAX_TRIALS
from .space import ConfigAxis, ConfigSpace

MAX_DEFAULT_MULTIPLE = 8  # a larger one leaves too few widths that also divide by the number of heads

Step = dict[int, int]  # the new width of each group that it changes


class Walk:
    """Holds the present widths. With `builds`, it tests each step by building the model, not just the config.

    `in_experts` has the groups of each expert that is a module, in the order in which those go.
    """

    def __init__(
        self,
        space: ConfigSpace,
        graph: Graph,
        widths: Sequence[int],
        limits: Mapping[int, Limits],
        in_experts: Mapping[int, Sequence[Sequence[int]]],
        builds: bool,
        conventions: Conventions | None = None,
    ) -> None:
        self.conventions, self.in_experts = conventions or Conventions(), in_experts
        self.space, self.graph, self.limits, self.builds, self.widths = space, graph, limits, builds, list(widths)
        self.axes = [axis for axis in space.axes if all(n in limits or not widths[n] for n in axis.groups)]
        self._accepted: dict[str, bool] = {}  # a cache, which copies share

    def copy(self) -> "Walk":
        other = copy.copy(self)
        other.widths = list(self.widths)
        return other

    def widths_after(self, step: Step) -> list[int]:
        return [step.get(number, width) for number, width in enumerate(self.widths)]

    def take(self, step: Step) -> Step:
        """Change the widths, and return the step that undoes this one."""
        undo = {number: self.widths[number] for number in step}
        for number, width in step.items():
            self.widths[number] = width
        return undo

    def is_conventional(self, step: Step) -> bool:
        return self.conventions.are_kept(self.space, self.graph, self.widths_after(step))

    def accepts(self, step: Step) -> bool:
        if not self.is_conventional(step):
            return False
        widths = self.widths_after(step)
        fields = self.space.fields_at(self.graph, widths)
        if (key := repr(fields)) not in self._accepted:
            is_valid = self.space.accepts(fields)
            self._accepted[key] = is_valid and (not self.builds or self.space.builds(self.graph, widths))
        return self._accepted[key]

    def narrowings(self, axis: ConfigAxis) -> Iterator[Step]:
        """Yield each step down an axis that the groups' limits allow, the smallest first. The config may refuse it."""
        if numbers := [number for number in axis.groups if self.widths[number]]:
            now = self.space.level(axis, self.graph, self.widths)
            for level in range(now - 1, 0, -1):
                step = {number: self.space.scaled(number, self.widths[number], level, now) for number in numbers}
                if all(self._is_within_limits(number, width) for number, width in step.items()):
                    going = (own[: len(own) - step[n]] for n, own in self.in_experts.items() if n in step)
                    yield step | {n: 0 for experts in going for inner in experts for n in inner if self.widths[n]}

    def next_steps(self, axis: ConfigAxis) -> list[Step]:
        """The smallest accepted step down an axis, and the ways to make the very smallest one acceptable."""
        accepted = next(filter(self.accepts, self.narrowings(axis)), {})
        found = [accepted, *self.made_acceptable(axis, next(self.narrowings(axis), {}))]
        return [step for n, step in enumerate(found) if step and step not in found[:n]]

    def made_acceptable(self, axis: ConfigAxis, step: Step) -> list[Step]:
        """The step itself or, if the config refuses it, the step joined to one of a finer axis so that it does not."""
        if self.accepts(step):
            return [step]
        found = list[Step]()
        for other in self.axes:
            if other.steps > axis.steps and step.keys().isdisjoint(other.groups):
                joined = filter(self.is_conventional, (step | extra for extra in self.narrowings(other)))
                found += itertools.islice(filter(self.accepts, itertools.islice(joined, MAX_TRIALS)), 1)
        return found

    def layer_removals(self) -> Iterator[Step]:
        """Yield the removal of each layer, and where the layers follow a pattern, of each whole period of them."""
        for stack in self.space.stacks:
            gone = self.space.removed_layers(stack, self.widths)
            left = [n for n in range(field_value(self.space.shell.config, stack.field)) if n not in gone]
            sizes = {1, period(self.space, stack) if self.conventions.keeps_patterns else 1}
            for run in (left[n : n + x] for x in sorted(sizes) if x < len(left) for n in range(len(left) - x + 1)):
                step = {n: 0 for index in run for n in stack.layers.get(index, ())}
                may_go = set(run) <= stack.layers.keys() and all(
                    n in self.limits and not self.limits[n].floor for n in step
                )
                if may_go and self.is_conventional(step):
                    yield step

    def to_narrowest(self) -> list[int]:
        """Take every step that is possible. The axes are visited twice, since one may make room for another."""
        for axis in sorted(self.axes, key=lambda axis: axis.steps) * 2:
            self.take(next(filter(self.accepts, reversed(list(self.narrowings(axis)))), {}))
        while step := next(self.layer_removals(), None):
            self.take(step)
        return self.widths

    def _is_within_limits(self, number: int, width: int) -> bool:
        floor, multiple, strict = self.limits[number]
        multiple = multiple if strict else min(multiple, MAX_DEFAULT_MULTIPLE)
        is_on_multiple = self.space.counted(number, width) % multiple == 0
        return width >= floor and (is_on_multiple or (width < multiple and not strict))
