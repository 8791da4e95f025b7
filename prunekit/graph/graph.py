"""The frozen `Graph` that the analysis returns, and that the rest of prunekit reads.

Units are numbered across the whole model, group after group. A *mask* has one entry for each unit, true while that
unit is present, and a last entry that is always true, so that unit -1 can stand for what belongs to no group.
A residual block is a group of one unit. Costs such as MACs are functions of the widths, as in `terms.py`.

Some groups cut across the dimensions of others: head sizes, query heads and experts. An entry there has a second unit,
in `directions` or `crossing`, and stays only while both do. `stays`, `entries` and `extents` combine them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import PruneError, closest
from ..layers.rules import Layer, LayerAxis, spread
from ..runtime import enclosing_paths
from .attention import Attention, Projection
from .parts import Block, BlockEnd, ChannelGroup, Consumer, ConsumerInput, Mixture  # noqa: F401 - pickles look here
from .terms import Extent, Term, factors


@dataclass(frozen=True)
class Graph:
    """A model's layers and groups, and what its forward pass costs. A *key* is a tensor's name in the state dict."""

    layers: Mapping[str, Layer]
    groups: Sequence[ChannelGroup]
    units: Mapping[LayerAxis, np.ndarray]  # the unit of each index, for the axes that have any
    canonical: Mapping[str, str]  # for each key, the first key of the same tensor; they differ for tied weights
    port_dims: Mapping[LayerAxis, int]  # the traced channel dimension, where a rule leaves that open
    watched: Mapping[str, set[int]]  # the groups in each watched module's result
    consumers: Sequence[Consumer] = ()
    macs: Sequence[Term] = ()  # for one example
    own_macs: Sequence[Sequence[Term]] = ()  # by group: the MACs of the layers that produce it
    weight_macs: Mapping[str, float] = field(default_factory=dict)  # the MACs of each weight, by key
    norm_after: Mapping[str, str] = field(default_factory=dict)  # by layer: the BatchNorm that directly follows it
    emptied: frozenset[str] = frozenset()  # the tensors of absent blocks, which a rule around them may still name
    input_paths: Sequence[int] = ()  # blocks of which one must stay, or an output would be constant
    statistics: frozenset[tuple] = frozenset()  # where the model's own code takes a mean or the like across channels
    within_heads: frozenset[str] = frozenset()  # the layers that are applied to each head by itself
    routed: frozenset[str] = frozenset()  # the experts that each get some of the rows
    exposed: frozenset[str] = frozenset()  # the tensors of known layers that other code uses too
    unreached: Sequence[LayerAxis] = ()  # the axes that follow a group though the example did not use them
    uncounted: Sequence[str] = ()  # the operators whose MACs are unknown
    has_attention: bool = False  # whether any module's own code multiplies batches of matrices
    attentions: Mapping[int, Attention] = field(default_factory=dict)  # by the number of the group of its head size
    crossing: Mapping[LayerAxis, np.ndarray] = field(default_factory=dict)  # like `units`, for the next two kinds
    query_heads: Mapping[int, str] = field(default_factory=dict)  # by group: the module that computes their attention
    mixtures: Mapping[int, Mixture] = field(default_factory=dict)  # by the number of the group of its experts

    @cached_property
    def group_of(self) -> np.ndarray:
        """The group of each unit."""
        return np.repeat([*range(len(self.groups)), -1], [*(group.width for group in self.groups), 1])

    @cached_property
    def layouts(self) -> dict[str, dict[int, np.ndarray]]:
        """The unit of each entry, by a tensor's key and then by its dimension."""
        return self._by_tensor(self.units)

    @cached_property
    def crossed(self) -> dict[str, dict[int, np.ndarray]]:
        """Like `layouts`, for the units in `crossing`."""
        return self._by_tensor(self.crossing)

    def _by_tensor(self, by_axis: Mapping[LayerAxis, np.ndarray]) -> dict[str, dict[int, np.ndarray]]:
        found: dict[str, dict[int, np.ndarray]] = {}
        for axis, units in by_axis.items():
            for span in axis.spans:
                if span.key not in self.emptied:
                    key = self.canonical.get(span.key, span.key)
                    found.setdefault(key, {})[span.dim] = spread(units, span.repeat, span.inner)
        return found

    @cached_property
    def dims(self) -> dict[str, list[int]]:
        """By key: the dimensions that hold units."""
        keys = self.layouts | self.crossed
        return {key: list(self.layouts.get(key, {}) | self.crossed.get(key, {})) for key in keys}

    @cached_property
    def crossing_groups(self) -> set[int]:
        return {*self.query_heads, *self.mixtures}

    @cached_property
    def directions(self) -> dict[tuple[str, int], np.ndarray]:
        """The unit of each entry among the groups of head sizes, by a tensor's key and dimension."""
        found: dict[tuple[str, int], np.ndarray] = {}
        for number, attention in self.attentions.items():
            for projection in attention.projections:
                length = sum(x.channels.size for x in attention.projections if x.places == projection.places)
                for place in projection.places:
                    found.setdefault(place, np.full(length, -1))[projection.channels] = self.direction_units(number)
        return found

    @cached_property
    def consumer_counts(self) -> np.ndarray:
        """How many layers read each unit."""
        counts = np.zeros(len(self.group_of), dtype=int)
        for consumer in self.consumers:
            counts[np.concatenate([units for axis in consumer.axes for units in self.units_of(axis)])] += 1
        return counts

    @cached_property
    def traced_widths(self) -> list[int]:
        return [group.width for group in self.groups]

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {group.name: number for number, group in enumerate(self.groups)}

    @cached_property
    def blocks(self) -> dict[int, Block]:
        return {number: group.block for number, group in enumerate(self.groups) if group.block}

    @cached_property
    def around(self) -> dict[int, list[int]]:
        """The blocks around each group or block that lies wholly inside some."""
        found = {}
        for number, group in enumerate(self.groups):
            keys = group.block.tensors if group.block else [span.key for axis in group.axes for span in axis.spans]
            keys = self.attentions[number].keys if number in self.attentions else keys
            holders = [set(self.blocks_of(key)) for key in keys]
            if holders and (outer := set.intersection(*holders) - {number}):
                found[number] = sorted(outer)
        return found

    @cached_property
    def inner(self) -> dict[int, list[int]]:
        """For each block, the groups and blocks that go with it."""
        return {block: [number for number, outer in self.around.items() if block in outer] for block in self.blocks}

    @cached_property
    def in_experts(self) -> dict[int, list[list[int]]]:
        """For each group of experts that are modules: the groups that go with each of its units."""
        found, owners = dict[int, list[list[int]]](), dict[str, list[int]]()
        for number, mixture in self.mixtures.items():
            if mixture.members:
                width = self.groups[number].width
                found[number] = [[] for _ in range(width)]
                owners |= {member.module: found[number][n % width] for n, member in enumerate(mixture.members)}
        for number, group in enumerate(self.groups if found else ()):
            paths = group.block.skips if group.block else [axis.layer for axis in group.axes]
            for owner in set.intersection(*(set(enclosing_paths(path)) for path in paths or [""])) & owners.keys():
                owners[owner].append(number)
        return found

    @cached_property
    def _blocks_by_path(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for number, block in self.blocks.items():
            for path in (*block.skips, *block.tensors):
                found.setdefault(path, []).append(number)
        return found

    def blocks_of(self, path: str) -> list[int]:
        """Return the blocks whose removal takes this module or tensor with it."""
        if not self.blocks:
            return []
        return sorted({number for prefix in enclosing_paths(path) for number in self._blocks_by_path.get(prefix, ())})

    def is_routed(self, path: str) -> bool:
        return any(f"{path}.".startswith(f"{expert}.") for expert in self.routed)

    def present_with(self, path: str) -> tuple[Extent, ...]:
        """Return the factors that zero the cost of a weight, or of a module's own code, once its block is gone."""
        return factors({*self.blocks_of(path), *(n for n, block in self.blocks.items() if path in block.hosts)})

    def closed(self, mask: np.ndarray) -> np.ndarray:
        """Return the mask without the units that lie inside its absent blocks and experts."""
        inside = self.inside_absent(mask)
        return mask & ~np.isin(self.group_of, list(inside)) if inside else mask

    def inside_absent(self, mask: np.ndarray) -> set[int]:
        inside = {number for block in self.absent_blocks(mask) for number in self.inner[block]}
        for number, inner in self.in_experts.items():
            inside.update(*(inner[unit] for unit in np.flatnonzero(~mask[self.groups[number].units])))
        return inside

    def absent_blocks(self, mask: np.ndarray) -> list[int]:
        return [number for number in self.blocks if not mask[self.groups[number].start]]

    def absent_experts(self, mask: np.ndarray) -> list[Block]:
        """List the experts that are modules and have gone by themselves, not with a block around them."""
        found = []
        for number, mixture in self.mixtures.items():
            if (stays := mask[self.expert_units(number)]).any():
                found += [member for member, is_there in zip(mixture.members, stays, strict=False) if not is_there]
        return found

    def present_experts(self, widths: Sequence[int]) -> dict[int, list[list[int]]]:
        """Return `in_experts` without the experts whose groups have gone."""
        return {n: [x for x in inner if any(widths[own] for own in x)] for n, inner in self.in_experts.items()}

    def expert_units(self, number: int) -> np.ndarray:
        """Return the unit of each expert. If a router first picks among sets of experts, a unit has one of each set."""
        group = self.groups[number]
        return group.start + np.arange(group.width * group.channels_per_unit) % group.width

    def at(self, mask: np.ndarray) -> "Graph":
        """Return the graph without the layers of absent blocks and experts. Groups and units keep their numbers."""
        absent = [*(self.blocks[number] for number in self.absent_blocks(mask)), *self.absent_experts(mask)]
        if not absent:
            return self
        emptied, closed = frozenset(key for block in absent for key in block.tensors), self.closed(mask)
        gone = emptied.union(*(block.skips for block in absent))

        def remaining(by_axis: Mapping[LayerAxis, np.ndarray]) -> dict[LayerAxis, np.ndarray]:
            return {
                axis: units
                for axis, units in by_axis.items()
                if not axis.is_size_attribute or closed[units].any()
                if gone.isdisjoint([*enclosing_paths(axis.layer), *(span.key for span in axis.spans_of("filter"))])
            }

        layers = {name: layer for name, layer in self.layers.items() if gone.isdisjoint(enclosing_paths(name))}
        units, crossing = remaining(self.units), remaining(self.crossing)
        groups = [replace(x, axes=[axis for axis in x.axes if axis in units or axis in crossing]) for x in self.groups]
        consumers = [each for each in self.consumers if all(axis in units for axis in each.axes)]
        return replace(
            self, layers=layers, units=units, crossing=crossing, groups=groups, consumers=consumers, emptied=emptied
        )

    def resized(self, mask: np.ndarray) -> "Graph":
        """Return the graph as if the model had been traced at the shapes of this mask, with no groups of head sizes."""
        graph = self.at(mask)
        units, crossing = (
            {axis: own[graph.stays(axis, mask)] for axis, own in by_axis.items()}
            for by_axis in (graph.units, graph.crossing)
        )
        return replace(graph, units=units, crossing=crossing, attentions={})

    def number(self, name: str, option: str) -> int:
        """Look up a group that the user named in the argument called `option`."""
        if not isinstance(name, str) or name not in self.numbers:
            needs_blocks = str(name).endswith("(block)") and not self.blocks
            hint = "Blocks are groups only with blocks=True." if needs_blocks else closest(str(name), self.numbers)
            raise PruneError(f"{option} names {name!r}, which is not a group. {hint}")
        return self.numbers[name]

    def with_groups(self, changes: Mapping[int, Mapping[str, Any]]) -> "Graph":
        """Return a copy with some fields of some groups replaced. `changes` is keyed by group number."""
        return replace(self, groups=tuple(replace(group, **changes.get(n, {})) for n, group in enumerate(self.groups)))

    def whole(self) -> np.ndarray:
        """Return the mask in which every unit is present."""
        return np.ones(len(self.group_of), dtype=bool)

    def widths(self, mask: np.ndarray) -> np.ndarray:
        return np.bincount(self.group_of[:-1][mask[:-1]], minlength=len(self.groups))

    def units_of(self, axis: LayerAxis) -> list[np.ndarray]:
        """Return the unit of each traced index of an axis: one array, or two if another group cuts across it."""
        return [by_axis[axis] for by_axis in (self.units, self.crossing) if axis in by_axis]

    def stays(self, axis: LayerAxis, mask: np.ndarray) -> np.ndarray:
        """Return which of the traced indices of an axis are present."""
        stays = np.logical_and.reduce([mask[units] for units in self.units_of(axis)])
        for span in axis.spans[:1] if self.attentions else ():
            if len(directions := self.directions.get((span.key, span.dim), ())) == len(stays):  # a projection's axis
                stays = stays & mask[directions]
        return stays

    def present(self, axis: LayerAxis, mask: np.ndarray, number: int | None = None) -> np.ndarray:
        """Return the unit of each index that an axis still has. `number` is the group of interest, if two cross."""
        return (self.crossing if number in self.crossing_groups else self.units)[axis][self.stays(axis, mask)]

    def crossed_by(self, number: int) -> set[int]:
        """Return the groups of whole heads that a group of query heads or of a head size cuts across."""
        if attention := self.attentions.get(number):
            units = self.units_along(*attention.output.places[0])
        else:
            units = [self.units[x][self.crossing[x] >= 0] for x in self.groups[number].axes if x.spec.columns]
        return {n for own in units for n in np.unique(self.group_of[own]).tolist()} - {-1, number}

    def direction_units(self, number: int) -> np.ndarray:
        """Return the unit of each direction of an attention's heads, which is -1 if that direction must stay."""
        attention, group = self.attentions[number], self.groups[number]
        units = np.full(attention.size, -1)
        units[attention.free] = group.start + np.arange(group.width)
        return units

    def attention_at(self, number: int, mask: np.ndarray) -> Attention:
        """Return an attention with only its present heads and directions, numbered as its layers hold them now."""
        attention, kept = self.attentions[number], mask[self.direction_units(number)]

        def present(projection: Projection) -> Projection:
            stays, channels = self.entries(*projection.places[0], mask), projection.channels[..., kept]
            heads = stays[channels[..., 0]]
            return projection._replace(channels=(stays.cumsum() - 1)[channels[heads.any(1)][:, heads.any(0)]])

        query, key, value, output = map(present, attention.projections)
        free = np.flatnonzero(np.isin(np.flatnonzero(kept), attention.free))
        return attention._replace(query=query, key=key, value=value, output=output, free=free)

    def units_along(self, key: str, dim: int) -> list[np.ndarray]:
        """Return the unit of each traced entry of a tensor's dimension, as an array for each kind of group there."""
        found = self.layouts.get(key, {}).get(dim), self.crossed.get(key, {}).get(dim), self.directions.get((key, dim))
        return [units for units in found if units is not None]

    def entries(self, key: str, dim: int, mask: np.ndarray) -> np.ndarray:
        """Return which of the traced entries of a tensor's dimension are present. That dimension must hold units."""
        return np.logical_and.reduce([mask[units] for units in self.units_along(key, dim)])

    def extents(self, key: str, dim: int) -> tuple[Extent, ...]:
        """Return the factors that the length of a tensor's dimension is proportional to."""
        return tuple(map(self.extent, self.units_along(key, dim)))

    def extent(self, units: np.ndarray) -> Extent:
        """Return the length of a dimension that holds these units, as a function of the widths."""
        groups, counts = np.unique(self.group_of[units], return_counts=True)
        pairs = list(zip(groups.tolist(), counts.tolist(), strict=True))
        slopes = tuple((group, count / self.groups[group].width) for group, count in pairs if group >= 0)
        return Extent(dict(pairs).get(-1, 0), slopes)

    def tensor_term(self, amount: float, key: str) -> Term:
        """Return a term that is `amount` at the traced widths, and shrinks in proportion to a stored tensor."""
        first = self.canonical[key]
        extents = tuple(extent for dim in self.dims.get(first, ()) for extent in self.extents(first, dim))
        blocks = (number for number in self.blocks_of(key) if key in self.blocks[number].tensors)
        return Term.scaled_to(amount, extents + factors([*blocks, *self._goes_with.get(key, ())]), self.traced_widths)

    @cached_property
    def _goes_with(self) -> dict[str, list[int]]:
        """By the key of an expert's tensor that holds none of its own groups: a group to count the tensor by.

        The experts are alike, so if this tensor is such in all of them, they count by the number of experts. If not,
        the example never reached this expert, and its groups are locked: each is whole or gone with it.
        """
        found = {}
        for number, inner in self.in_experts.items():
            members, own = self.mixtures[number].members, {n for groups in inner for n in groups}
            for keys in zip(*(member.tensors for member in members), strict=True):
                layouts = (self.layouts.get(key, {}).values() for key in keys)
                is_own = [any(self.group_of[units[0]] in own for units in layout) for layout in layouts]
                for position, key in enumerate(keys):
                    if not is_own[position]:
                        groups = inner[position % len(inner)]
                        locked = [n for n in groups if self.groups[n].locked]
                        found[key] = (locked or groups)[:1] if any(is_own) else [number]
        return found
