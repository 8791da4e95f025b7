"""Find the fields that describe each width."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ....graph.graph import Graph
from ..configs import Fields
from .probing import Outline, size_fields
from .space import ConfigAxis, ConfigSpace

MAX_SUBSETS = 64  # of the fields that bear on the same tensors
MAX_LEVELS = 64
Proof = Callable[[list[int], Fields], str | None]  # of some widths and their fields


def find_axes(
    space: ConfigSpace, graph: Graph, numbers: Collection[int], dense: Outline, prove: Proof
) -> tuple[ConfigSpace, dict[int, str]]:
    """The space with its axes, and for some other groups what went wrong. `numbers` are the groups that may shrink."""
    sizes = size_fields(space.shell.config) | dict(space.implied)
    sizes = {path: x for path, x in sizes.items() if path not in [stack.field for stack in space.stacks]}
    keys = {space.name(key): graph.canonical.get(key, key) for key in space.shapes}
    # A channel that the model picks by position, as BART does its last, is a locked group beside the rest.
    members = {frozenset(graph.groups[n].axes): n for n in numbers}
    beside = {n: members[key] for n, x in enumerate(graph.groups) if x.locked and (key := frozenset(x.axes)) in members}
    space = replace(space, fixed=Counter(n for part, n in beside.items() for _ in range(graph.groups[part].width)))

    def groups_in(other: Outline) -> set[int]:
        dims = (graph.layouts.get(keys.get(key, ""), {}).get(dim) for key, dim in dense.changed_dims(other))
        found = {n for units in dims if units is not None for n in np.unique(graph.group_of[units]).tolist()}
        return found - {-1, *beside}

    effects, unknown = dict[str, set[Any]](), []
    for path, value in sizes.items():
        values = value // _least_factor(value), 2 * value
        tried = (Outline.built(space.shell, {**space.implied, path: x}) for x in values)
        if not (other := next(filter(None, tried), None)):
            unknown.append(path)  # it can change only with another field
        elif other.lengths == dense.lengths:
            effects[path] = {*groups_in(other), *dense.changed_attributes(other)}

    axes, faults = list[ConfigAxis](), dict[int, str]()
    for subset in (subset for related in _related(effects, unknown, set(numbers)) for subset in _subsets(related)):
        if any(path in axis.fields for axis in axes for path in subset):
            continue
        own, touched = {path: sizes[path] for path in subset}, set[Any]().union(*(effects.get(x, ()) for x in subset))
        level, steps, fields = _a_smaller_level(space, graph, own, touched & set(numbers))
        groups = groups_in(other) if level and (other := Outline.built(space.shell, fields)) else set()
        if not other or not groups or groups - set(numbers) or not all(_nests(groups, set(x.groups)) for x in axes):
            continue
        widths = [space.scaled(n, x, level, steps) if n in groups else x for n, x in enumerate(graph.traced_widths)]
        if space.misfit(graph, widths, other.shapes):
            continue
        if fault := prove(widths, fields):
            faults |= dict.fromkeys(groups, fault)
        else:
            axes.append(ConfigAxis(own, sorted(groups), _steps(space, graph, own, groups)))
    return replace(space, axes=axes), faults


def _subsets(paths: list[str]) -> list[tuple[str, ...]]:
    subsets = (each for size in range(1, len(paths)) for each in itertools.combinations(paths, size))
    return [*itertools.islice(subsets, MAX_SUBSETS), tuple(paths)]


def _nests(first: set[int], second: set[int]) -> bool:
    return first < second or first > second or first.isdisjoint(second)


def _steps(space: ConfigSpace, graph: Graph, own: Mapping[str, int], groups: set[int]) -> int:
    return math.gcd(*own.values(), *(space.counted(number, graph.groups[number].width) for number in groups))


def _least_factor(number: int) -> int:
    return next((factor for factor in range(2, math.isqrt(number) + 1) if number % factor == 0), number)


def _related(effects: Mapping[str, set[Any]], unknown: list[str], numbers: set[int]) -> Iterator[list[str]]:
    """Sets of fields that bear on the same groups or attributes, as a width and a head count do on the head size."""
    waiting = dict(effects)
    while waiting:
        paths, reached, found = list[str](), set[Any](), list(waiting)[:1]
        while found:
            paths += found
            reached = reached.union(*map(waiting.pop, found))
            found = [path for path, effect in waiting.items() if effect & reached]
        if reached & numbers:
            yield paths + unknown
    if unknown:
        yield unknown


def _a_smaller_level(
    space: ConfigSpace, graph: Graph, own: Mapping[str, int], touched: set[int]
) -> tuple[int, int, Fields]:
    """A share that the config and the groups accept, as level / steps, and its fields. The level is 0 if none is."""
    steps = _steps(space, graph, own, touched)
    for level in [steps - steps // _least_factor(steps), *range(steps - 1, 0, -1)][:MAX_LEVELS]:
        fields = {**space.implied, **{path: value * level // steps for path, value in own.items()}}
        widths = [(graph.groups[n], space.scaled(n, graph.groups[n].width, level, steps)) for n in touched]
        are_allowed = all(width >= group.least and width % group.multiple == 0 for group, width in widths)
        if are_allowed and space.accepts(fields):
            return level, steps, fields
    return 0, steps, {}
