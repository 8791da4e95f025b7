"""The steps between widths that a config can describe."""

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ....graph.graph import Graph
from ....planning.selection import Limits
from .space import ConfigAxis, ConfigSpace

MULTIPLE = 8  # a larger default one leaves too few widths that also divide by the number of heads
MAX_SKIPPED = 64  # widths that are tried to let another axis take its step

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

    def copy(self) -> "Walk":
        """It shares what is known of the config."""
        other = copy.copy(self)
        other.widths = list(self.widths)
        return other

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
        """To its next accepted width and, if that skips one, to the skipped one."""
        found = [
            next(filter(self.accepts, self.narrower(axis)), {}),
            *self.allowing(axis, next(self.narrower(axis), {})),
        ]
        return [step for n, step in enumerate(found) if step and step not in found[:n]]

    def allowing(self, axis: ConfigAxis, step: Step) -> list[Step]:
        """The step or, if the config refuses it, each way to move a finer axis so that it does not."""
        if self.accepts(step):
            return [step]
        others = (other for other in self.axes if other.steps > axis.steps and step.keys().isdisjoint(other.groups))
        pairs = ((step | own for own in itertools.islice(self.narrower(other), MAX_SKIPPED)) for other in others)
        return [pair for each in pairs if (pair := next(filter(self.accepts, each), None))]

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
