"""From coupled labels to named groups.

A unit is a class of coupled labels that some layer produces. Units that touch the same axes equally
often, and share a fate, form a group.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from torch import nn

from ..errors import some
from ..rules import Axis, Layer, LayerAxis, Span
from ..utils import plain_name
from .flow import Flow
from .graph import UNREAD, Block, ChannelGroup, Graph
from .labels import FREE, compact, is_channel
from .recording import Usage


def find_groups(model: nn.Module, layers: dict[str, Layer], flow: Flow, usage: Usage) -> tuple[Graph, np.ndarray]:
    """The structure, and the unit of each label."""
    roots = flow.couplings.roots()
    producers = _producers(layers, usage)
    produced = np.zeros(len(roots), dtype=bool)
    for axis in producers:
        produced[roots[flow.labels[axis]]] = True
    classes = {axis: roots[labels] for axis, labels in flow.labels.items()}
    units_or_free = np.where(produced[roots], roots, FREE)
    classes |= _free_axes(model, flow, units_or_free) | _stated_sizes(flow, units_or_free)

    reasons: list[str | None] = [reason for _, reason in flow.couplings.locks]
    lock_of = np.full(len(roots), -1)
    numbers = {reason: number for number, reason in reversed(list(enumerate(reasons)))}
    for labels, reason in reversed(flow.couplings.locks):
        lock_of[roots[labels]] = numbers[reason]
    reasons.append(None)

    # Equal sums of random numbers stand in for equal multisets of axes.
    signature = (lock_of >= 0).astype(np.int64)
    draws = np.random.default_rng(0).integers(1, 1 << 62, len(classes))
    for members, draw in zip(classes.values(), draws, strict=True):
        np.add.at(signature, members, draw)

    unit_of = np.full(len(roots), -1)
    groups: list[ChannelGroup] = []
    for axis in producers:
        fresh = _in_order(classes[axis][unit_of[classes[axis]] < 0])
        for value in _in_order(signature[fresh]):
            members = fresh[signature[fresh] == value]
            start = groups[-1].units.stop if groups else 0
            unit_of[members] = np.arange(start, start + len(members))
            groups.append(ChannelGroup(axis.layer, start, len(members), 1, True, reasons[lock_of[members[0]]], (), ()))

    units = {axis: unit_of[members] for axis, members in classes.items() if (unit_of[members] >= 0).any()}
    graph = Graph(layers, groups, units, flow.canonical, flow.port_dims, {})
    unit_of = unit_of[roots]

    def groups_in(labels: np.ndarray) -> set[int]:
        return set(np.unique(graph.group_of[unit_of[labels[is_channel(labels)]]]).tolist()) - {-1}

    axes: dict[int, list[LayerAxis]] = defaultdict(list)
    suspects: dict[int, dict[str, None]] = defaultdict(dict)
    for axis in dict.fromkeys([*producers, *units]):
        for number in np.unique(graph.group_of[units[axis]]):
            axes[number].append(axis)
    for labels, place in flow.couplings.rewirings:
        for number in groups_in(labels):
            suspects[number][place] = None
    names = unique_names([plain_name(group.name) or type(model).__name__ for group in groups])
    groups = [replace(g, name=names[n], axes=tuple(axes[n]), suspects=tuple(suspects[n])) for n, g in enumerate(groups)]
    watched = {name: set().union(*map(groups_in, results)) for name, results in flow.watched.items()}
    inexact = set().union(*(groups_in(labels) for labels, _ in flow.couplings.statistics))
    groups = [_described(replace(group, exact=n not in inexact), units, usage) for n, group in enumerate(groups)]
    locks = _mismatched(flow, units_or_free, graph.group_of[unit_of])
    groups = [replace(group, locked=group.locked or locks.get(n)) for n, group in enumerate(groups)]
    statistics = frozenset(site for _, site in flow.couplings.statistics)
    return replace(graph, groups=tuple(groups), watched=watched, statistics=statistics), unit_of


def _in_order(values: np.ndarray) -> np.ndarray:
    """The distinct values, by first appearance."""
    return values[np.sort(np.unique(values, return_index=True)[1])]


def _producers(layers: dict[str, Layer], usage: Usage) -> list[LayerAxis]:
    """In the order in which they ran. A group is named after a layer rather than the block around it."""
    names = dict.fromkeys([*usage.calls, *layers])
    axes = [axis for name in names for axis in layers[name].axes if axis.spec.filters]
    return sorted(axes, key=lambda axis: not layers[axis.layer].opaque)


def _free_axes(model: nn.Module, flow: Flow, roots: np.ndarray) -> dict[LayerAxis, np.ndarray]:
    """An axis for each free-standing parameter or buffer whose elements met channels."""
    axes = {}
    for (key, shape), labels in flow.free.items():
        met = compact(roots[labels])
        dims = [dim for dim, size in enumerate(met.shape) if size > 1]
        owner, _, name = key.rpartition(".")
        if len(dims) > 1:
            flow.couplings.lock(labels, f"`{key}` holds its channels along several dimensions; store them along one")
        elif dims and name in model.get_submodule(owner)._non_persistent_buffers_set:
            flow.couplings.lock(
                labels, f"a checkpoint would lack its buffer `{key}`; register that with persistent=True"
            )
        elif dims:
            axes[LayerAxis(key, Axis(shape[dims[0]]), (Span(key, dims[0], owner=owner),), {})] = met.ravel()
    return axes


def _stated_sizes(flow: Flow, roots: np.ndarray) -> dict[LayerAxis, np.ndarray]:
    """An axis for each attribute that gives the length of a dimension along which the units differ."""
    axes = {}
    for path, uses in flow.sized.items():
        if (met := next((x for labels in uses if len(x := _along_first(labels, roots))), None)) is not None:
            axes[LayerAxis(path, Axis(len(met)), (), {path: len(met)})] = met
    return axes


def _along_first(labels: np.ndarray, roots: np.ndarray) -> np.ndarray:
    """The root at each index of the first dimension. Empty, unless they differ along that one alone."""
    met = compact(roots[np.where(is_channel(labels), labels, FREE)])
    return met.ravel() if met.size == len(met) > 1 else met.ravel()[:0]


def _mismatched(flow: Flow, roots: np.ndarray, group_of: np.ndarray) -> dict[int, str]:
    """Groups that are reshaped to the width of other channels. The proof would find them too, but slowly."""
    locks = {}
    for labels, other, place in flow.same_lengths:
        ours, theirs = (Counter(group_of[_along_first(x, roots)].tolist()) for x in (labels, other))
        for number in (ours - theirs).keys() - {-1} if theirs else ():
            locks[number] = f"{place} gives it the width of other channels; write -1 for that dimension"
    return locks


def _described(group: ChannelGroup, units: dict[LayerAxis, np.ndarray], usage: Usage) -> ChannelGroup:
    heads = [axis for axis in group.axes if axis.spec.filters and not axis.spec.outputs and axis.spans_of("column")]
    lead = (heads or group.axes)[0]
    an_index = lead.spans_of("column")[0].inner if heads else next((port.repeat for port in lead.spec.outputs), 1)
    channels = int((units[lead] == group.start).sum()) * an_index
    exact = group.exact and all(axis.spec.exact for axis in group.axes)
    return replace(group, channels_per_unit=channels, exact=exact, locked=group.locked or _lock(group, usage))


def _lock(group: ChannelGroup, usage: Usage) -> str | None:
    used = [axis.spec for axis in group.axes if axis.layer in usage.calls]
    if not any(spec.filters for spec in used):
        return "its layer did not run on the example; pass an example or a `forward` that runs it"
    if not any(spec.columns for spec in used):
        return UNREAD
    if group.width == 1 and group.suspects:
        return f"its channels can only go all at once, because of {some(group.suspects, 2)}"
    return "it has a single unit" if group.width == 1 else None


def block_name(block: Block) -> str:
    return f"{plain_name(block.module)} (block)".lstrip()


def unique_names(names: list[str]) -> list[str]:
    totals, seen = Counter(names), defaultdict[str, Iterator[int]](itertools.count)
    return [name + (f"#{next(seen[name])}" if totals[name] > 1 else "") for name in names]


def with_blocks(graph: Graph, branches: Sequence[tuple[Block, str | None]]) -> Graph:
    """Each block becomes a group of one unit, after the groups of channels."""
    names, first = unique_names([block_name(block) for block, _ in branches]), len(graph.group_of) - 1
    added = (
        ChannelGroup(name, start, 1, 1, True, lock, (), (), block=block)
        for start, (name, (block, lock)) in enumerate(zip(names, branches, strict=True), first)
    )
    return replace(graph, groups=(*graph.groups, *added))
