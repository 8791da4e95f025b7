"""From coupled labels to named groups.

A unit is a class of coupled labels that some layer produces. Units that touch the same axes equally
often, and share a fate, form a group.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import nn

from ..errors import some
from ..rules import At, Axis, Layer, LayerAxis, Span
from ..rules.layer import Role as SpanRole
from ..utils import plain_name
from .flow import Flow
from .graph import UNREAD, Block, ChannelGroup, Graph
from .labels import FREE, compact, is_channel
from .recording import Usage, unfit_plain_tensor
from .stated import NOTHING, Classes, StatedSizes
from .unreached import idle_experts, named_widths, untouched_parameters

MOST_ROUNDS = 4  # of tying widths, since one tie may call for another
GROUPED_MULTIPLE = 8  # of channels: a grouped product needs rows of a multiple of 16 bytes
Members = dict[LayerAxis, np.ndarray]  # the root of each index


class _Partition(NamedTuple):
    groups: list[ChannelGroup]
    unit_of: np.ndarray  # by root
    classes: Classes
    members: Members


def find_groups(model: nn.Module, layers: dict[str, Layer], flow: Flow, usage: Usage) -> tuple[Graph, np.ndarray]:
    """The structure, and the unit of each label."""
    for (key, _), own in (*flow.free.items(), *flow.weight_labels.items()):
        if key in usage.rewritten:
            flow.couplings.lock(own, unfit_plain_tensor(key))
    labels = flow.labels | _weight_axes(flow)
    producers = _producers(layers, usage) + [axis for axis in labels if axis.is_tensor and axis.spec.filters]
    found = _partition(flow, labels, producers, {})
    idle = dict(idle_experts(model, layers, usage.calls, usage.routers, found.members))
    for axis, twin in idle.items():
        flow.couplings.join(labels[axis], labels[twin])
    found = _partition(flow, labels, producers, {}) if idle else found
    uses = [use for use in flow.sizes if not use.is_aside]
    stated = StatedSizes(uses, found.classes)
    for _ in range(MOST_ROUNDS):
        if not _tie(flow, stated, found):
            break
        found = _partition(flow, labels, producers, {})
        stated = StatedSizes(uses, found.classes)
    sizes = {_size_axis(path, roots): roots for path, roots in stated.follows.items()}
    groups, unit_of, classes, members = _partition(flow, labels, producers, sizes) if sizes else found
    further, unsure = _unreached_axes(model, flow, usage, classes, members, unit_of)

    units = {axis: unit_of[x] for axis, x in (members | further).items() if (unit_of[x] >= 0).any()}
    graph = Graph(layers, groups, units, flow.canonical, flow.port_dims, {})
    unit_of = unit_of[classes.roots]

    def groups_in(labels: np.ndarray) -> set[int]:
        return set(np.unique(graph.group_of[unit_of[labels[is_channel(labels)]]]).tolist()) - {-1}

    axes: dict[int, list[LayerAxis]] = defaultdict(list)
    suspects: dict[int, dict[str, None]] = defaultdict(dict)
    for axis in dict.fromkeys([*producers, *units]):
        # A freed length is set as soon as the width that it used to come from changes.
        for number in {*graph.group_of[units[axis]], *groups_in(stated.replaces.get(axis.layer, NOTHING))}:
            axes[number].append(axis)
    for own, place in flow.couplings.rewirings:
        for number in groups_in(own):
            suspects[number][place] = None
    fixed = {number: how for roots, how in reversed(stated.fixed) for number in groups_in(roots)}
    inexact = set().union(*(groups_in(own) for own, _ in flow.couplings.statistics))
    aligned = set().union(*map(groups_in, flow.weight_uses.aligned))
    names = unique_names([_name(group.name, layers) or type(model).__name__ for group in groups])
    for n, group in enumerate(groups):
        group = replace(group, name=names[n], axes=tuple(axes[n]), suspects=tuple(suspects[n]), fixed_by=fixed.get(n))
        group = replace(group, exact=n not in inexact, multiple=GROUPED_MULTIPLE if n in aligned else 1)
        groups[n] = _described(group, units, usage.calls, flow.touched)
    return replace(
        graph,
        groups=tuple(groups),
        watched={name: set().union(*map(groups_in, results)) for name, results in flow.watched.items()},
        statistics=frozenset(site for _, site in flow.couplings.statistics),
        within_heads=frozenset(flow.within_heads),
        exposed=frozenset(flow.touched & flow.owned),
        unreached=tuple(axis for axis in (*idle, *further) if axis in units),
        unsure={key: set().union(*map(groups_in, found)) for key, found in unsure.items()},
    ), unit_of


def _partition(flow: Flow, labels: Members, producers: list[LayerAxis], sizes: Members) -> _Partition:
    roots = flow.couplings.roots()
    produced = np.zeros(len(roots), dtype=bool)
    for axis in producers:
        produced[roots[labels[axis]]] = True
    units_or_free = np.where(produced[roots], roots, FREE)
    members = {axis: roots[own] for axis, own in labels.items()} | _free_axes(flow, units_or_free) | sizes

    reasons: list[str | None] = [reason for _, reason in flow.couplings.locks]
    lock_of = np.full(len(roots), -1)
    numbers = {reason: number for number, reason in reversed(list(enumerate(reasons)))}
    for own, reason in reversed(flow.couplings.locks):
        lock_of[roots[own]] = numbers[reason]
    reasons.append(None)

    # Equal sums of random numbers stand in for equal multisets of axes.
    signature = (lock_of >= 0).astype(np.int64)
    draws = np.random.default_rng(0).integers(1, 1 << 62, len(members))
    for own, draw in zip(members.values(), draws, strict=True):
        np.add.at(signature, own, draw)

    unit_of, group_of = np.full(len(roots), -1), np.full(len(roots), -1)
    groups: list[ChannelGroup] = []
    for axis in producers:
        fresh = _in_order(members[axis][unit_of[members[axis]] < 0])
        for value in _in_order(signature[fresh]):
            own = fresh[signature[fresh] == value]
            start = groups[-1].units.stop if groups else 0
            unit_of[own], group_of[own] = np.arange(start, start + len(own)), len(groups)
            groups.append(ChannelGroup(axis.layer, start, len(own), 1, True, reasons[lock_of[own[0]]], (), ()))
    return _Partition(groups, unit_of, Classes(units_or_free, group_of), members)


def _tie(flow: Flow, stated: StatedSizes, found: _Partition) -> bool:
    """Make the widths that are given one size shrink together. Returns whether there was anything new."""
    changed = False
    for first, second, place in stated.ties:
        short, long = sorted((first, second), key=len)
        numbers = [found.classes.group_of[roots] for roots in (first, second)]
        is_open = [not any(found.groups[n].locked for n in set(own.tolist()) - {-1}) for own in numbers]
        if all(is_open) and len(long) % len(short) == 0:
            flow.couplings.join(short.repeat(len(long) // len(short)), long)
            changed = True
        elif is_open[0] != is_open[1] and set(numbers[0].tolist()).isdisjoint(numbers[1].tolist()):
            reason = f"{place} gives it the width of other channels, which are locked; write -1 or use pk.adapt"
            flow.couplings.lock(first if is_open[0] else second, reason)
            changed = True
    return changed


def _size_axis(path: str, roots: np.ndarray) -> LayerAxis:
    return LayerAxis(path, Axis(len(roots)), (), {path: len(roots)})


def _tensor_axis(key: str, dim: int, size: int, role: SpanRole = "other") -> LayerAxis:
    place = [At(key, dim)]
    spec = Axis(size, filters=place * (role == "filter"), columns=place * (role == "column"))
    return LayerAxis(key, spec, (Span(key, dim, role=role, owner=key.rpartition(".")[0]),), {})


def _weight_axes(flow: Flow) -> Members:
    """The dimensions of the weights that the model's own code multiplies by."""
    axes = {}
    for (key, dim), labels in flow.weight_labels.items():
        roles: list[SpanRole] = [role for role in ("filter", "column") if (key, dim, role) in flow.weight_uses.roles]
        if roles and not isinstance(flow.tensors.get(key), nn.Parameter):
            flow.couplings.lock(
                labels, f"it is mixed by `{key}`, which is not a Parameter; make it one if it may be pruned"
            )
            roles = []
        axes |= {_tensor_axis(key, dim, len(labels), role): labels for role in roles or ["other"]}
    return axes


def _unreached_axes(
    model: nn.Module, flow: Flow, usage: Usage, classes: Classes, members: Members, unit_of: np.ndarray
) -> tuple[Members, dict[str, list[np.ndarray]]]:
    """Those that follow the groups without shaping them; and the tensors that could follow one of several."""
    known = {path for axis in members for path in axis.attributes}
    sizes = dict(named_widths(model, flow.boundaries, classes, usage.used_sizes))
    sizes |= StatedSizes([use for use in flow.sizes if use.is_aside], classes).follows
    axes, unsure = {_size_axis(path, roots): roots for path, roots in sizes.items() if path not in known}, {}
    taken = flow.touched | {span.key for axis in members for span in axis.spans}
    taken |= {flow.canonical.get(key, key) for key in taken}
    for key, dim, found in untouched_parameters(model, flow.boundaries, classes, members, taken):
        if len(found) == 1:
            axes[_tensor_axis(key, dim, len(found[0]))] = found[0]
        else:
            unsure[key] = found
    widths = np.bincount(classes.group_of[unit_of >= 0])

    def is_even(roots: np.ndarray) -> bool:
        """Whether it holds all the units of each of its groups, and equally often."""
        distinct, counts = np.unique(roots[unit_of[roots] >= 0], return_counts=True)
        return all(
            n == widths[group]
            for (group, _), n in Counter(zip(classes.group_of[distinct], counts, strict=True)).items()
        )

    return {axis: roots for axis, roots in axes.items() if is_even(roots)}, unsure


def _name(path: str, layers: dict[str, Layer]) -> str:
    return plain_name(path if path in layers else path.removesuffix(".weight"))


def _in_order(values: np.ndarray) -> np.ndarray:
    """The distinct values, by first appearance."""
    return values[np.sort(np.unique(values, return_index=True)[1])]


def _producers(layers: dict[str, Layer], usage: Usage) -> list[LayerAxis]:
    """In the order in which they ran. A group is named after a layer rather than the block around it."""
    names = dict.fromkeys([*usage.calls, *layers])
    axes = [axis for name in names for axis in layers[name].axes if axis.spec.filters]
    return sorted(axes, key=lambda axis: not layers[axis.layer].opaque)


def _free_axes(flow: Flow, roots: np.ndarray) -> dict[LayerAxis, np.ndarray]:
    """An axis for each free-standing parameter or buffer whose elements met channels."""
    axes = {}
    for (key, shape), labels in flow.free.items():
        met = compact(roots[labels])
        dims = [dim for dim, size in enumerate(met.shape) if size > 1]
        if len(dims) > 1:
            flow.couplings.lock(labels, f"`{key}` holds its channels along several dimensions; store them along one")
        elif dims:
            axes[_tensor_axis(key, dims[0], shape[dims[0]])] = met.ravel()
    return axes


def _described(group: ChannelGroup, units: Members, ran: Container[str], touched: set[str]) -> ChannelGroup:
    heads = [axis for axis in group.axes if axis.spec.filters and not axis.spec.outputs and axis.spans_of("column")]
    lead = (heads or group.axes)[0]
    an_index = lead.spans_of("column")[0].inner if heads else next((port.repeat for port in lead.spec.outputs), 1)
    channels = int((units[lead] == group.start).sum()) * an_index
    exact = group.exact and all(axis.spec.exact for axis in group.axes)
    used = [axis.spec for axis in group.axes if axis.layer in ran or any(span.key in touched for span in axis.spans)]
    return replace(group, channels_per_unit=channels, exact=exact, locked=group.locked or _lock(group, used))


def _lock(group: ChannelGroup, used: list[Axis]) -> str | None:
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
