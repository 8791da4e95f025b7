"""Find the axes of a config: which fields must shrink together, and which channel groups shrink with them.

Each size field is changed alone, to see what it affects. Fields with overlapping effects are then scaled together,
fewest first, and a set becomes an axis if the model that it builds passes the proof.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ....graph.graph import Graph
from ..config_fields import Fields
from ..meta_models import Outline
from .probing import MAX_TRIALS, size_fields
from .space import ConfigAxis, ConfigSpace

Proof = Callable[[list[int], Fields], str | None]  # says why some fields do not describe some widths, if they do not


def find_axes(
    space: ConfigSpace, graph: Graph, open_groups: Collection[int], dense: Outline, prove: Proof
) -> tuple[ConfigSpace, dict[int, str]]:
    """Return the space with its axes, and the reason for each group whose fields failed the proof."""
    layer_counts, is_open = {stack.field for stack in space.stacks}, set(open_groups)
    sizes = size_fields(space.shell.config) | dict(space.implied)
    sizes = {path: value for path, value in sizes.items() if path not in layer_counts}
    keys = {space.built_key(key): graph.canonical.get(key, key) for key in space.shapes}
    # A channel that the model picks by position, as BART does its last, is a locked group beside an open one.
    by_axes = {frozenset(graph.groups[n].axes): n for n in open_groups}
    beside = {n: by_axes[key] for n, x in enumerate(graph.groups) if x.locked and (key := frozenset(x.axes)) in by_axes}
    space = replace(space, fixed=Counter(n for part, n in beside.items() for _ in range(graph.groups[part].width)))

    def changed_groups(other: Outline) -> set[int]:
        dims = (graph.layouts.get(keys.get(key, ""), {}).get(dim) for key, dim in dense.changed_dims(other))
        found = {n for units in dims if units is not None for n in np.unique(graph.group_of[units]).tolist()}
        return found - {-1, *beside}

    def changed_across(other: Outline, layout: Callable[[str, int], np.ndarray | None]) -> set[int]:
        """The groups of one kind that cut across others, if nothing else changes its shape."""
        dims = [layout(keys.get(key, ""), dim) for key, dim in dense.changed_dims(other)]
        found = [units for units in dims if units is not None]
        return (
            {n for units in found for n in graph.group_of[units].tolist()} - {-1} if len(found) == len(dims) else set()
        )

    effects, dependent = dict[str, set[Any]](), []  # an effect is a group's number or an attribute's path
    head_sizes, crossing = dict[str, set[int]](), dict[str, set[int]]()
    for path, value in sizes.items():
        other = Outline.with_fields(space.shell, {**space.implied, path: value // _least_factor(value)})
        other = other or Outline.with_fields(space.shell, {**space.implied, path: 2 * value})
        if not other:
            dependent.append(path)  # it can change only with another field
        elif other.lengths == dense.lengths:
            effects[path] = {*changed_groups(other), *dense.changed_attributes(other)}
            head_sizes[path] = changed_across(other, lambda *place: graph.directions.get(place))
        if other:
            crossing[path] = changed_across(other, lambda key, dim: graph.crossed.get(key, {}).get(dim))

    axes, faults = list[ConfigAxis](), dict[int, str]()
    for path, groups in head_sizes.items():
        if groups and groups <= is_open:
            axes += filter(None, [_single_field_axis(space, graph, {path: sizes[path]}, groups, prove)])
    for subset in itertools.chain.from_iterable(map(_subsets, _related_fields(effects, dependent, is_open))):
        if any(path in axis.fields for axis in axes for path in subset):
            continue
        own, affected = {path: sizes[path] for path in subset}, {x for path in subset for x in effects.get(path, ())}
        level, steps, fields = _smaller_level(space, graph, own, affected & is_open)
        if not level or not (other := Outline.with_fields(space.shell, fields)):
            continue
        groups = changed_groups(other)
        if not groups or groups - is_open or not all(_nested_or_disjoint(groups, set(x.groups)) for x in axes):
            continue
        widths = [space.scaled(n, x, level, steps) if n in groups else x for n, x in enumerate(graph.traced_widths)]
        if space.shape_mismatch(graph, widths, other.shapes):
            continue
        if fault := prove(widths, fields):
            faults |= dict.fromkeys(groups, fault)
        else:
            axes.append(ConfigAxis(own, sorted(groups), _step_count(space, graph, own, groups)))
    for path, groups in crossing.items():
        if groups and groups <= is_open and not any(groups & set(axis.groups) for axis in axes):
            axes += filter(None, [_single_field_axis(space, graph, {path: sizes[path]}, groups, prove)])
    return replace(space, axes=axes), faults


def _single_field_axis(
    space: ConfigSpace, graph: Graph, own: Mapping[str, int], groups: set[int], prove: Proof
) -> ConfigAxis | None:
    """Return the axis of a field that alone gives these groups, if the model that it builds passes the proof."""
    level, steps, fields = _smaller_level(space, graph, own, groups)
    widths = [space.scaled(n, x, level, steps) if n in groups else x for n, x in enumerate(graph.traced_widths)]
    if not level or not (other := Outline.with_fields(space.shell, fields)):
        return None
    fault = space.shape_mismatch(graph, widths, other.shapes) or prove(widths, fields)
    return None if fault else ConfigAxis(own, sorted(groups), steps)


def _related_fields(effects: Mapping[str, set[Any]], dependent: list[str], groups: set[int]) -> Iterator[list[str]]:
    """Yield the sets of fields that are linked by shared effects, as a width and a head count are by the head size."""
    waiting = dict(effects)
    while waiting:
        paths, reached, found = list[str](), set[Any](), list(waiting)[:1]
        while found:
            paths += found
            reached = reached.union(*map(waiting.pop, found))
            found = [path for path, effect in waiting.items() if effect & reached]
        if reached & groups:
            yield paths + dependent
    if dependent:
        yield dependent


def _subsets(paths: list[str]) -> list[tuple[str, ...]]:
    subsets = (each for size in range(1, len(paths)) for each in itertools.combinations(paths, size))
    return [*itertools.islice(subsets, MAX_TRIALS), tuple(paths)]


def _smaller_level(
    space: ConfigSpace, graph: Graph, own: Mapping[str, int], groups: set[int]
) -> tuple[int, int, Fields]:
    """Find a share `level / steps` that the config and the groups accept, and its fields. Level 0 means none."""
    steps = _step_count(space, graph, own, groups)
    for level in [steps - steps // _least_factor(steps), *range(steps - 1, 0, -1)][:MAX_TRIALS]:
        fields = {**space.implied, **{path: value * level // steps for path, value in own.items()}}
        widths = [(graph.groups[n], space.scaled(n, graph.groups[n].width, level, steps)) for n in groups]
        are_allowed = all(width >= group.least and width % group.multiple == 0 for group, width in widths)
        if are_allowed and space.accepts(fields):
            return level, steps, fields
    return 0, steps, {}


def _step_count(space: ConfigSpace, graph: Graph, own: Mapping[str, int], groups: set[int]) -> int:
    """The most steps for which every field and every group stays a whole number."""
    return math.gcd(*own.values(), *(space.counted(number, graph.groups[number].width) for number in groups))


def _nested_or_disjoint(first: set[int], second: set[int]) -> bool:
    return first < second or first > second or first.isdisjoint(second)


def _least_factor(number: int) -> int:
    return next((factor for factor in range(2, math.isqrt(number) + 1) if number % factor == 0), number)
