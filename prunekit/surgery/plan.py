"""A `Plan` is a prune as plain data: which indices each tensor keeps, and the new value of each size attribute.

Planning chooses the units, `plan_between` turns that choice into a plan, and `apply` carries it out.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..graph.graph import Graph
from ..graph.parts import Block
from ..layers.rules import spread


class Cut(NamedTuple):
    """The indices to keep along one dimension of one parameter or buffer."""

    key: str
    dim: int
    length: int  # before the cut
    keep: list[int]


class Gain(NamedTuple):
    """Multiplies a tensor once it is cut. Narrower heads need this on their queries, to keep the softmax's scale."""

    dim: int
    factors: list[float]  # one for each index that the cut keeps along `dim`


Cuts = Mapping[int, Cut]  # those of one tensor, by dimension
Located = Mapping[Tensor, tuple[str, Cuts]]  # each tensor of a model that a plan cuts, with its key and its cuts


class Plan(NamedTuple):
    """It holds only numbers and strings, so `Plan(*json.loads(json.dumps(plan)))` makes the same cuts."""

    removed: Mapping[str, list[int]]  # by group: the present indices of the units that go
    cuts: Sequence[Cut]
    sizes: Mapping[str, Any]  # the new value of each size attribute, by path
    skips: Mapping[str, str] = {}  # by the path of each module in a removed block: the name of its marker buffer
    recorded: Sequence[str] = ()  # the size attributes that no weight shows, which the state dict must record
    gains: Mapping[str, Gain] = {}  # by key

    def by_key(self) -> dict[str, dict[int, Cut]]:
        found: dict[str, dict[int, Cut]] = {}
        for cut in map(Cut._make, self.cuts):
            found.setdefault(cut.key, {})[cut.dim] = cut
        return found


def plan_between(graph: Graph, before: np.ndarray, after: np.ndarray) -> Plan:
    """The plan that takes a model from the units in the mask `before` to those in `after`."""
    inside, present = graph.inside_absent(after), graph.at(after)
    numbers = np.unique(graph.group_of[before != after]).tolist()
    changed = [present.groups[n] for n in numbers if n not in inside]
    cuts, sizes, axes = {}, dict[str, Any](), dict.fromkeys(axis for group in changed for axis in group.axes)
    for axis in sorted(axes, key=graph.crossing.__contains__):  # these come last, since they know of both groups
        stays = graph.stays(axis, after)[graph.stays(axis, before)]
        sizes |= axis.attributes_at(int(stays.sum()))
        layouts = {(span.repeat, span.inner) for span in axis.spans}
        keep = {layout: np.flatnonzero(spread(stays, *layout)).tolist() for layout in layouts}
        for span in (span for span in axis.spans if span.key not in present.emptied):
            key, length = graph.canonical.get(span.key, span.key), len(stays) * span.repeat * span.inner
            cuts[key, span.dim] = Cut(key, span.dim, length, keep[span.repeat, span.inner])
    removed = {group.name: np.flatnonzero(~after[group.units][before[group.units]]).tolist() for group in changed}
    blocks, gone = [group.block for group in changed if group.block], {x.module for x in graph.absent_experts(before)}
    blocks += [expert for expert in graph.absent_experts(after) if expert.module not in gone]
    skips = {path: name for block in blocks for path, name in block.skips.items()}
    recorded = [path for axis in axes for path in axis.recorded]
    gains: dict[str, Gain] = {}
    for number, attention in graph.attentions.items():
        units, places = graph.direction_units(number), [x for each in attention.projections for x in each.places]
        is_cut = number in numbers or not cuts.keys().isdisjoint(places)
        if after[units].all() or not is_cut or attention.output.weight in present.emptied:
            continue
        for key, dim in places:
            stays = graph.entries(key, dim, after)[graph.entries(key, dim, before)]
            cuts[key, dim] = Cut(key, dim, len(stays), np.flatnonzero(stays).tolist())
        sizes |= head_attributes(graph, number, after)
        recorded += [*attention.recorded, *attention.scales]
        if (gain := attention.gain(int(before[units].sum()), int(after[units].sum()))) != 1:
            for key, dim in attention.query.places:
                is_query = np.isin(np.flatnonzero(graph.entries(key, dim, after)), attention.query.channels)
                gains[key] = Gain(dim, np.where(is_query, gain, 1).tolist())
    return Plan(removed, [*cuts.values(), *emptying(graph, before, blocks)], sizes, skips, recorded, gains)


def head_attributes(graph: Graph, number: int, mask: np.ndarray) -> dict[str, Any]:
    """The attributes of an attention with the heads and directions in this mask. A scale is given as its head size."""
    attention, size = graph.attentions[number], int(mask[graph.direction_units(number)].sum())
    paths, at_whole_size = {*attention.sizes, *attention.recorded}, dict(attention.sizes)
    for axis in (axis for axis in graph.units if not paths.isdisjoint(axis.attributes)):
        at_whole_size |= axis.attributes_at(int(mask[graph.units[axis]].sum()))
    narrower = {path: at_whole_size[path] * size // attention.size for path in attention.sizes}
    return (
        {path: x for path, x in at_whole_size.items() if path in paths}
        | narrower
        | dict.fromkeys(attention.scales, size)
    )


def emptying(graph: Graph, mask: np.ndarray, blocks: Iterable[Block]) -> Iterator[Cut]:
    """The cuts that leave each tensor of these blocks with no entry along any dimension."""
    emptied = graph.at(mask).emptied
    for block in blocks:
        for key, (shape, _) in block.tensors.items():
            if key not in emptied:
                for dim, length in enumerate(shape):
                    yield Cut(
                        key,
                        dim,
                        int(graph.entries(key, dim, mask).sum()) if graph.units_along(key, dim) else length,
                        [],
                    )
