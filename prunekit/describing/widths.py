"""Find the fields that describe each width."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from ..graph.graph import Graph
from ..pretrained.configs import Fields
from .probing import Outline, size_fields
from .space import ConfigAxis, ConfigSpace

MOST_SUBSETS = 64  # of the fields that bear on the same tensors
MOST_LEVELS = 64
Proof = Callable[[list[int], Fields], str | None]  # of some widths and their fields


def find_axes(
    space: ConfigSpace, graph: Graph, numbers: Collection[int], dense: Outline, prove: Proof
) -> tuple[list[ConfigAxis], dict[int, str]]:
    """The axes, and for some other groups what went wrong. `numbers` are the groups that may shrink."""
    sizes = size_fields(space.shell.config) | dict(space.implied)
    sizes = {path: x for path, x in sizes.items() if path not in [stack.field for stack in space.stacks]}
    keys = {space.name(key): graph.canonical.get(key, key) for key in space.shapes}

    def groups_in(other: Outline) -> set[int]:
        dims = (graph.layouts.get(keys.get(key, ""), {}).get(dim) for key, dim in dense.changed_dims(other))
        return {n for units in dims if units is not None for n in np.unique(graph.group_of[units]).tolist()} - {-1}

    effects, unknown = dict[str, set[Any]](), []
    for path, value in sizes.items():
        tried = (
            Outline.built(space.shell, {**space.implied, path: x}) for x in (value // _least_factor(value), 2 * value)
        )
        if not (other := next(filter(None, tried), None)):
            unknown.append(path)  # it can change only with another field
        elif other.lengths == dense.lengths:
            effects[path] = {*groups_in(other), *dense.changed_attributes(other)}

    axes, faults, free = [], dict[int, str](), set(numbers)
    for related in _related(effects, unknown, free):
        subsets = (each for size in range(1, len(related)) for each in itertools.combinations(related, size))
        for subset in [*itertools.islice(subsets, MOST_SUBSETS), tuple(related)]:
            touched = set[Any]().union(*(effects.get(path, ()) for path in subset)) & set(numbers)
            if touched - free or any(path in axis.fields for axis in axes for path in subset):
                continue
            own = {path: sizes[path] for path in subset}
            level, steps, fields = _a_smaller_level(space, graph, own, touched)
            if not level or not (other := Outline.built(space.shell, fields)):
                continue
            if not (groups := groups_in(other)) or groups - free:
                continue
            widths = [width * level // steps if n in groups else width for n, width in enumerate(graph.traced_widths)]
            if space.misfit(graph, widths, other.shapes):
                continue
            if fault := prove(widths, fields):
                faults |= dict.fromkeys(groups, fault)
                continue
            axes.append(
                ConfigAxis(own, sorted(groups), math.gcd(*own.values(), *(graph.groups[n].width for n in groups)))
            )
            free -= groups
    return axes, faults


def _least_factor(number: int) -> int:
    return next((factor for factor in range(2, math.isqrt(number) + 1) if number % factor == 0), number)


def _related(effects: Mapping[str, set[Any]], unknown: list[str], numbers: set[int]) -> Iterator[list[str]]:
    """Sets of fields that bear on the same groups or attributes, as a width and a head count do on the head size."""
    waiting = dict(effects)
    while waiting:
        paths, reached = [], set(next(iter(waiting.values())))
        for path in iter(lambda: next((x for x in waiting if not paths or waiting[x] & reached), None), None):  # noqa: B023
            paths.append(path)
            reached |= waiting.pop(path)
        if reached & numbers:
            yield paths + unknown
    if unknown:
        yield unknown


def _a_smaller_level(
    space: ConfigSpace, graph: Graph, own: Mapping[str, int], touched: set[int]
) -> tuple[int, int, Fields]:
    """A share that the config and the groups accept, as level / steps, and its fields. The level is 0 if none is."""
    groups = [graph.groups[number] for number in touched]
    steps = math.gcd(*own.values(), *(group.width for group in groups))
    for level in [steps - steps // _least_factor(steps), *range(steps - 1, 0, -1)][:MOST_LEVELS]:
        fields = {**space.implied, **{path: value * level // steps for path, value in own.items()}}
        widths = [(group, group.width * level // steps) for group in groups]
        if all(width >= group.least and width % group.multiple == 0 for group, width in widths) and space.accepts(
            fields
        ):
            return level, steps, fields
    return 0, steps, {}
