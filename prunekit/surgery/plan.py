"""A prune as plain data: what planning gives, and all that surgery needs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..graph.graph import Graph
from ..rules import spread


class Cut(NamedTuple):
    """One dimension of one parameter or buffer."""

    key: str
    dim: int
    length: int  # before the cut
    keep: list[int]


class Plan(NamedTuple):
    """Numbers and strings alone, so `Plan(*json.loads(json.dumps(plan)))` makes the same cuts."""

    removed: Mapping[str, list[int]]  # by group: the present indices of the units that go
    cuts: Sequence[Cut]
    sizes: Mapping[str, Any]  # the new value of each size attribute, by path

    def by_key(self) -> dict[str, dict[int, Cut]]:
        found: dict[str, dict[int, Cut]] = {}
        for cut in map(Cut._make, self.cuts):
            found.setdefault(cut.key, {})[cut.dim] = cut
        return found


def plan_between(graph: Graph, before: np.ndarray, after: np.ndarray) -> Plan:
    """The plan that takes a model from one mask over the units to a smaller one."""
    changed = [graph.groups[number] for number in np.unique(graph.group_of[before != after])]
    cuts, sizes = {}, dict[str, Any]()
    for axis in dict.fromkeys(axis for group in changed for axis in group.axes):
        stays = after[graph.present(axis, before)]
        sizes |= axis.attributes_at(int(stays.sum()))
        layouts = {(span.repeat, span.inner) for span in axis.spans}
        keep = {layout: np.flatnonzero(spread(stays, *layout)).tolist() for layout in layouts}
        for span in axis.spans:
            key, length = graph.canonical.get(span.key, span.key), len(stays) * span.repeat * span.inner
            cuts[key, span.dim] = Cut(key, span.dim, length, keep[span.repeat, span.inner])
    removed = {group.name: np.flatnonzero(~after[group.units][before[group.units]]).tolist() for group in changed}
    return Plan(removed, list(cuts.values()), sizes)
