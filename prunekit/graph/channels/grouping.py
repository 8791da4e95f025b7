"""From the groups' units to their names, members and locks."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

import numpy as np
from torch import nn

from ...errors import some
from ...layers.rules import Axis, Layer, LayerAxis
from ...runtime import plain_name
from ..graph import UNREAD, Block, ChannelGroup, Graph
from ..labels import is_channel
from ..sizes.size_attributes import NOTHING, Members
from ..tracing.recording import Usage
from .flow import Flow
from .other_methods import held_by_other_methods
from .partition import settle
from .unreached import find_idle
from .unread_sizes import unreached_sizes

GROUPED_MULTIPLE = 8  # of channels: a grouped product needs rows of a multiple of 16 bytes


def find_groups(model: nn.Module, layers: dict[str, Layer], flow: Flow, usage: Usage) -> tuple[Graph, np.ndarray]:
    """The structure, and the unit of each label."""
    (groups, unit_of, classes, members), producers, stated, experts = settle(model, layers, flow, usage)
    idle = find_idle(model, layers, flow, usage, classes, members, experts)
    further = unreached_sizes(model, flow, usage.used_sizes, classes, members) | idle.followers

    units = {axis: unit_of[x] for axis, x in (members | further).items() if (unit_of[x] >= 0).any()}
    graph = Graph(layers, groups, units, flow.canonical, flow.port_dims, {})
    unit_of = unit_of[classes.roots]
    groups_of = {axis: set(graph.group_of[x].tolist()) - {-1} for axis, x in units.items()}
    sizes = {path for axis in units for path in axis.attributes}
    holders = held_by_other_methods(model, groups_of, usage, sizes) | idle.holders

    def groups_in(labels: np.ndarray) -> set[int]:
        return set(np.unique(graph.group_of[unit_of[labels[is_channel(labels)]]]).tolist()) - {-1}

    axes: dict[int, list[LayerAxis]] = defaultdict(list)
    suspects: dict[int, dict[str, None]] = defaultdict(dict)
    for axis in dict.fromkeys([*producers, *units]):
        # A freed length is set as soon as the width that it used to come from changes.
        for number in {*np.unique(graph.group_of[units[axis]]), *groups_in(stated.replaces.get(axis.layer, NOTHING))}:
            axes[number].append(axis)
    for own, place in flow.couplings.rewirings:
        for number in groups_in(own):
            suspects[number][place] = None
    fixed = {number: how for roots, how in reversed(stated.fixed) for number in groups_in(roots)}
    inexact = set().union(*(groups_in(own) for own, _ in flow.couplings.statistics))
    aligned = set().union(*map(groups_in, flow.weight_uses.aligned))
    names = unique_names([group_name(group.name, layers) or type(model).__name__ for group in groups])
    for n, group in enumerate(groups):
        group = replace(group, name=names[n], axes=tuple(axes[n]), suspects=tuple(suspects[n]), fixed_by=fixed.get(n))
        group = replace(group, exact=n not in inexact, multiple=GROUPED_MULTIPLE if n in aligned else 1)
        groups[n] = _described(group, units, usage.calls, flow.touched)
        if n in holders and not groups[n].locked:
            groups[n] = replace(groups[n], locked=_held_by(holders[n], usage))
    return replace(
        graph,
        groups=tuple(groups),
        watched={name: set().union(*map(groups_in, results)) for name, results in flow.watched.items()},
        statistics=frozenset(site for _, site in flow.couplings.statistics),
        within_heads=frozenset(flow.within_heads),
        routed=frozenset(usage.routed),
        exposed=frozenset(flow.touched & flow.owned),
        unreached=tuple(axis for axis in (*experts, *further) if axis in units),
    ), unit_of


def group_name(path: str, layers: Container[str]) -> str:
    return plain_name(path if path in layers else path.removesuffix(".weight"))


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
        return "its layer did not run on the example; add a call that runs it with pk.Calls"
    if not any(spec.columns for spec in used):
        return UNREAD
    if group.width == 1 and group.suspects:
        remedy = "if it has heads, describe its block with pk.register"
        return f"its channels can only go all at once, because of {some(group.suspects, 2)}; {remedy}"
    return "it has a single unit" if group.width == 1 else None


def _held_by(path: str, usage: Usage) -> str:
    mode = f" (train mode fails with {usage.training_error})" if usage.training_error else ""
    return (
        f"`{plain_name(path)}` could share its channels, but the example does not reach that{mode}; add a call that "
        "does, as in example=pk.Calls(x, (x, mask), encode=x), or delete it if nothing uses it"
    )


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
