"""Build the `Graph` from a `Partition`: give each group its name, its axes, and the reason why it is locked."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from torch import nn

from ...errors import some
from ...layers.rules import LayerAxis
from ...runtime import plain_name
from ..graph import Graph
from ..labels import is_channel
from ..parts import UNREAD, Block, ChannelGroup
from ..sizes.size_attributes import NO_ROOTS
from ..tracing.recording import Usage
from .flow import Flow
from .other_methods import held_by_other_methods
from .partition import Partition
from .unreached import find_unreached
from .unread_sizes import unread_sizes

GROUPED_MULTIPLE = 8  # a grouped matrix product needs rows of a multiple of 16 bytes, which is 8 channels in bf16


def find_groups(model: nn.Module, flow: Flow, usage: Usage) -> tuple[Graph, np.ndarray]:
    """Return a graph with the groups but no consumers or costs yet, and the unit of each label."""
    partition = Partition(model, flow, usage)
    unreached = find_unreached(model, flow, usage, partition)
    followers = unread_sizes(model, flow, usage, partition) | unreached.followers
    axis_roots, root_map = partition.axis_roots | followers, partition.root_map
    units = {axis: partition.unit_of[x] for axis, x in axis_roots.items() if root_map.groups(x)}
    groups_of = {axis: root_map.groups(axis_roots[axis]) for axis in units}
    holders = held_by_other_methods(model, groups_of, usage) | unreached.holders

    def groups_in(labels: np.ndarray) -> set[int]:
        return root_map.groups(root_map.roots[labels[is_channel(labels)]])

    axes: dict[int, list[LayerAxis]] = defaultdict(list)
    for axis in dict.fromkeys([*partition.producers, *units]):
        # An attribute that replaces a length must be set as soon as the group that gave that length shrinks.
        for number in groups_of[axis] | groups_in(partition.size_attributes.replaces.get(axis.layer, NO_ROOTS)):
            axes[number].append(axis)
    suspects: dict[int, dict[str, None]] = defaultdict(dict)
    for labels, place in flow.couplings.rearrangements:
        for number in groups_in(labels):
            suspects[number][place] = None
    fixed = {number: how for roots, how in reversed(partition.size_attributes.fixed) for number in groups_in(roots)}
    inexact = set().union(*(groups_in(labels) for labels, _ in flow.couplings.statistics))
    aligned = set().union(*map(groups_in, flow.weight_uses.aligned))
    names = unique_names([group_name(group.name, flow.layers) or type(model).__name__ for group in partition.groups])

    groups = []
    for n, group in enumerate(partition.groups):
        group = replace(group, name=names[n], axes=tuple(axes[n]), suspects=tuple(suspects[n]), fixed_by=fixed.get(n))
        group = replace(
            group,
            channels_per_unit=_channels_per_unit(group, units),
            exact=n not in inexact and all(axis.spec.exact for axis in group.axes),
            locked=group.locked or _lock_reason(group, usage, flow.touched, holders.get(n)),
            multiple=GROUPED_MULTIPLE if n in aligned else 1,
        )
        groups.append(group)
    graph = Graph(
        flow.layers,
        tuple(groups),
        units,
        flow.canonical,
        flow.port_dims,
        watched={name: set().union(*map(groups_in, results)) for name, results in flow.watched.items()},
        statistics=frozenset(site for _, site in flow.couplings.statistics),
        within_heads=frozenset(flow.within_heads),
        has_attention=bool(flow.attention),
        routed=frozenset(usage.routed),
        exposed=frozenset(flow.touched & flow.owned),
        unreached=tuple(axis for axis in (*partition.idle_experts, *followers) if axis in units),
    )
    return graph, partition.unit_of[root_map.roots]


def group_name(path: str, layers: Container[str]) -> str:
    return plain_name(path if path in layers else path.removesuffix(".weight"))


def _channels_per_unit(group: ChannelGroup, units: Mapping[LayerAxis, np.ndarray]) -> int:
    """Count the channels of one unit, at an axis of attention heads if there is one, or else at the first producer."""
    heads = [axis for axis in group.axes if axis.spec.filters and not axis.spec.outputs and axis.spans_of("column")]
    lead = (heads or group.axes)[0]
    per_index = lead.spans_of("column")[0].inner if heads else next((port.repeat for port in lead.spec.outputs), 1)
    return int((units[lead] == group.start).sum()) * per_index


def _lock_reason(group: ChannelGroup, usage: Usage, touched: set[str], holder: str | None) -> str | None:
    """Say why a group that the trace left open still cannot shrink. `holder` is an unreached part that may need it."""
    used = [x.spec for x in group.axes if x.layer in usage.calls or any(span.key in touched for span in x.spans)]
    if not any(spec.filters for spec in used):
        return "its layer did not run on the example; add a call that runs it with pk.Calls"
    if not any(spec.columns for spec in used):
        return UNREAD
    if group.width == 1 and group.suspects:
        remedy = "if it has heads, describe its block with pk.register"
        return f"its channels can only go all at once, because of {some(group.suspects, 2)}; {remedy}"
    if group.width == 1:
        return "it has a single unit"
    if holder is None:
        return None
    mode = f" (train mode fails with {usage.training_error})" if usage.training_error else ""
    return (
        f"`{plain_name(holder)}` could share its channels, but the example does not reach that{mode}; add a call that "
        "does, as in example=pk.Calls(x, (x, mask), encode=x), or delete it if nothing uses it"
    )


def block_name(block: Block) -> str:
    return f"{plain_name(block.module)} (block)".lstrip()


def unique_names(names: list[str]) -> list[str]:
    """Append `#0`, `#1` and so on to the names that occur more than once."""
    totals, seen = Counter(names), defaultdict[str, Iterator[int]](itertools.count)
    return [name + (f"#{next(seen[name])}" if totals[name] > 1 else "") for name in names]


def with_blocks(graph: Graph, branches: Sequence[tuple[Block, str | None]]) -> Graph:
    """Add each block to the graph as a group of one unit, after the groups of channels."""
    names, first = unique_names([block_name(block) for block, _ in branches]), len(graph.group_of) - 1
    added = (
        ChannelGroup(name, start, 1, 1, True, lock, (), (), block=block)
        for start, (name, (block, lock)) in enumerate(zip(names, branches, strict=True), first)
    )
    return replace(graph, groups=(*graph.groups, *added))


def with_crossing(graph: Graph, added: Sequence[tuple[ChannelGroup, Mapping[LayerAxis, np.ndarray]]]) -> Graph:
    """Add groups that cut across others. Each comes with its axes, and the unit of each index, counted from 0."""
    groups, crossing, start = list(graph.groups), dict(graph.crossing), len(graph.group_of) - 1
    for name, (group, axes) in zip(unique_names([group.name for group, _ in added]), added, strict=True):
        groups.append(replace(group, name=name, start=start, axes=tuple(axes)))
        crossing |= {axis: np.where(own < 0, crossing.get(axis, -1), own + start) for axis, own in axes.items()}
        start += group.width
    return replace(graph, groups=tuple(groups), crossing=crossing)
