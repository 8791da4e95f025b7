"""A `Plan` is a prune as plain data: which indices each tensor keeps, and the new value of each size attribute.

Planning chooses the units, `plan_between` turns that choice into a plan, and `apply` carries it out.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..graph.graph import Block, Graph
from ..layers.rules import spread


class Cut(NamedTuple):
    """The indices to keep along one dimension of one parameter or buffer."""

    key: str
    dim: int
    length: int  # before the cut
    keep: list[int]


Cuts = Mapping[int, Cut]  # those of one tensor, by dimension
Located = Mapping[Tensor, tuple[str, Cuts]]  # each tensor of a model that a plan cuts, with its key and its cuts


class Plan(NamedTuple):
    """It holds only numbers and strings, so `Plan(*json.loads(json.dumps(plan)))` makes the same cuts."""

    removed: Mapping[str, list[int]]  # by group: the present indices of the units that go
    cuts: Sequence[Cut]
    sizes: Mapping[str, Any]  # the new value of each size attribute, by path
    skips: Mapping[str, str] = {}  # by the path of each module in a removed block: the name of its marker buffer
    recorded: Sequence[str] = ()  # the size attributes that no weight shows, which the state dict must record

    def by_key(self) -> dict[str, dict[int, Cut]]:
        found: dict[str, dict[int, Cut]] = {}
        for cut in map(Cut._make, self.cuts):
            found.setdefault(cut.key, {})[cut.dim] = cut
        return found


def plan_between(graph: Graph, before: np.ndarray, after: np.ndarray) -> Plan:
    """The plan that takes a model from the units in the mask `before` to those in `after`."""
    absent, present = graph.absent_blocks(after), graph.at(after)
    numbers = np.unique(graph.group_of[before != after]).tolist()
    changed = [present.groups[n] for n in numbers if set(absent).isdisjoint(graph.around.get(n, ()))]
    cuts, sizes, axes = {}, dict[str, Any](), dict.fromkeys(axis for group in changed for axis in group.axes)
    for axis in axes:
        stays = after[graph.present(axis, before)]
        sizes |= axis.attributes_at(int(stays.sum()))
        layouts = {(span.repeat, span.inner) for span in axis.spans}
        keep = {layout: np.flatnonzero(spread(stays, *layout)).tolist() for layout in layouts}
        for span in (span for span in axis.spans if span.key not in present.emptied):
            key, length = graph.canonical.get(span.key, span.key), len(stays) * span.repeat * span.inner
            cuts[key, span.dim] = Cut(key, span.dim, length, keep[span.repeat, span.inner])
    removed = {group.name: np.flatnonzero(~after[group.units][before[group.units]]).tolist() for group in changed}
    blocks = [group.block for group in changed if group.block]
    skips = {path: name for block in blocks for path, name in block.skips.items()}
    recorded = [path for axis in axes for path in axis.recorded]
    return Plan(removed, [*cuts.values(), *emptying(graph, before, blocks)], sizes, skips, recorded)


def emptying(graph: Graph, mask: np.ndarray, blocks: Iterable[Block]) -> Iterator[Cut]:
    """The cuts that leave each tensor of these blocks with no entry along any dimension."""
    absent = set(graph.absent_blocks(mask))
    for block in blocks:
        for key, (shape, _) in block.tensors.items():
            if absent.isdisjoint(graph.blocks_of(key)):
                layout = graph.layouts.get(key, {})
                for dim, length in enumerate(shape):
                    yield Cut(key, dim, int(mask[layout[dim]].sum()) if dim in layout else length, [])
