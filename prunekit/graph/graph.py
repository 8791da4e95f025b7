"""The frozen `Graph` that the analysis returns, and that the rest of prunekit reads.

Units are numbered across the whole model, group after group. A *mask* has one entry for each unit, true while that
unit is present, and a last entry that is always true, so that unit -1 can stand for what belongs to no group.
A residual block is a group of one unit. Costs such as MACs are sums of `Term`s, which are functions of the widths.

The group of a head size has no axes. It cuts across the dimensions that hold the heads, so an entry there has two
units, one in `layouts` and one in `directions`, and stays only while both do. `entries` and `extents` combine them.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..errors import PruneError, closest
from ..layers.rules import At, Layer, LayerAxis, Span, spread
from ..runtime import enclosing_paths
from .attention import Attention, Projection


class Extent(NamedTuple):
    """The length of a tensor's dimension: `constant`, plus `slope * width` for each `(group, slope)` in `slopes`."""

    constant: int
    slopes: tuple[tuple[int, float], ...]

    def at(self, widths: Sequence[int]) -> float:
        return self.constant + sum(slope * widths[group] for group, slope in self.slopes)


class Term(NamedTuple):
    """One part of a cost: `scale` times the product of some lengths."""

    scale: float
    extents: tuple[Extent, ...]

    def at(self, widths: Sequence[int]) -> float:
        return self.scale * math.prod(extent.at(widths) for extent in self.extents)

    @classmethod
    def scaled_to(cls, amount: float, extents: tuple[Extent, ...], widths: Sequence[int]) -> "Term":
        """Return the term that equals `amount` at these widths."""
        return cls(amount / math.prod(extent.at(widths) for extent in extents), extents)


def terms_from_lists(terms: Iterable[Any]) -> list[Term]:
    """Rebuild terms from the nested lists that JSON made of them."""
    return [Term(scale, tuple(Extent(size, tuple(map(tuple, by))) for size, by in extents)) for scale, extents in terms]


# The two reasons for which a group is locked as an output. Other parts compare `ChannelGroup.locked` with them.
RETURNED = "it is an output of the model"
UNREAD = "no layer reads it, so it is taken for an output of the model"


class BlockEnd(NamedTuple):
    """A module whose result reaches the residual sum."""

    module: str
    position: int  # the index of that result, if the module returns a tuple
    example_dim: int | None  # its batch dimension, if that is known
    dims: int


class Block(NamedTuple):
    """A residual branch: the `f` of `x + f(x)`."""

    module: str  # the innermost module that holds all its weights
    skips: Mapping[str, str]  # the modules that removal switches off, each with its marker from layers/removed.py
    tensors: Mapping[str, tuple[tuple[int, ...], tuple[int, ...]]]  # by key: the traced shape and memory order
    ends: Sequence[BlockEnd]  # there are several if the branch is a sum of parallel parts
    hosts: Sequence[str] = ()  # a module that stays, though the matrix products in its own code go with the branch


@dataclass(frozen=True)
class ChannelGroup:
    """A group, at the width that it had when it was traced."""

    name: str
    start: int  # the number of its first unit
    width: int
    channels_per_unit: int
    exact: bool
    locked: str | None  # why it cannot shrink, if so
    axes: Sequence[LayerAxis]
    suspects: Sequence[str]  # the source lines that rearrange its channels, to name if the proof fails
    least: int = 1  # the narrowest width that is known to work
    least_because: str = "it could not be proven with a single unit"
    block: Block | None = None
    fixed_by: str | None = None  # the line that is most likely to fail at another width, with advice
    multiple: int = 1  # a kernel fails unless the number of channels is a multiple of this
    is_colour: bool = False  # its channels go through a fixed colour transform

    @property
    def is_block(self) -> bool:
        """A block that was removed before tracing has no `block`, so this goes by the name."""
        return self.name.rsplit("#", 1)[0].endswith("(block)")

    @property
    def units(self) -> slice:
        return slice(self.start, self.start + self.width)


@dataclass(frozen=True)
class ConsumerInput:
    """An argument whose channels a layer mixes."""

    axis: LayerAxis
    port: At
    example_dim: int | None  # the batch dimension, if that is known
    dims: int


@dataclass(frozen=True)
class Consumer:
    """A layer that mixes channels, and so is where they are scored: at its arguments, or else at its weights."""

    layer: Layer
    readings: tuple[ConsumerInput, ...]
    weights: tuple[tuple[LayerAxis, Span], ...]
    hooked: bool  # false if the model calls its `.forward()` directly, so that no hook fires
    repeated: bool  # whether it may run more than once in a pass

    @property
    def axes(self) -> list[LayerAxis]:
        return list(dict.fromkeys([reading.axis for reading in self.readings] + [axis for axis, _ in self.weights]))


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

    @cached_property
    def group_of(self) -> np.ndarray:
        """The group of each unit."""
        return np.repeat([*range(len(self.groups)), -1], [*(group.width for group in self.groups), 1])

    @cached_property
    def layouts(self) -> dict[str, dict[int, np.ndarray]]:
        """The unit of each entry, by a tensor's key and then by its dimension."""
        layouts: dict[str, dict[int, np.ndarray]] = {}
        for axis, units in self.units.items():
            for span in axis.spans:
                if span.key not in self.emptied:
                    key = self.canonical.get(span.key, span.key)
                    layouts.setdefault(key, {})[span.dim] = spread(units, span.repeat, span.inner)
        return layouts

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
            counts[np.concatenate([self.units[axis] for axis in consumer.axes])] += 1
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
        """Return the mask without the units that lie inside its absent blocks."""
        inside = [number for block in self.absent_blocks(mask) for number in self.inner[block]]
        return mask & ~np.isin(self.group_of, inside) if inside else mask

    def absent_blocks(self, mask: np.ndarray) -> list[int]:
        return [number for number in self.blocks if not mask[self.groups[number].start]]

    def at(self, mask: np.ndarray) -> "Graph":
        """Return the graph without the layers of absent blocks. Groups and units keep their numbers."""
        absent = set(self.absent_blocks(mask))
        if not absent:
            return self
        layers = {name: layer for name, layer in self.layers.items() if absent.isdisjoint(self.blocks_of(name))}
        emptied = frozenset(key for number in absent for key in self.blocks[number].tensors)
        closed = self.closed(mask)
        units = {
            axis: x
            for axis, x in self.units.items()
            if not axis.is_size_attribute or closed[x].any()
            if absent.isdisjoint(self.blocks_of(axis.layer)) and not emptied & {s.key for s in axis.spans_of("filter")}
        }
        groups = [replace(group, axes=[axis for axis in group.axes if axis in units]) for group in self.groups]
        consumers = [each for each in self.consumers if all(axis in units for axis in each.axes)]
        return replace(self, layers=layers, units=units, groups=groups, consumers=consumers, emptied=emptied)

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

    def present(self, axis: LayerAxis, mask: np.ndarray) -> np.ndarray:
        """Return the unit of each index that an axis still has."""
        stays = mask[self.units[axis]]
        for span in axis.spans[:1] if self.attentions else ():
            if len(directions := self.directions.get((span.key, span.dim), ())) == len(stays):  # a projection's axis
                stays = stays & mask[directions]
        return self.units[axis][stays]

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
            return projection._replace(channels=(stays.cumsum() - 1)[channels[stays[channels[:, 0, 0]]]])

        query, key, value, output = map(present, attention.projections)
        free = np.flatnonzero(np.isin(np.flatnonzero(kept), attention.free))
        return attention._replace(query=query, key=key, value=value, output=output, free=free)

    def units_along(self, key: str, dim: int) -> list[np.ndarray]:
        """Return the unit of each traced entry of a tensor's dimension: no such array, one, or two for narrow heads."""
        found = self.layouts.get(key, {}).get(dim), self.directions.get((key, dim))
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
        extents = tuple(extent for dim in self.layouts.get(first, {}) for extent in self.extents(first, dim))
        blocks = (number for number in self.blocks_of(key) if key in self.blocks[number].tensors)
        return Term.scaled_to(amount, extents + factors(blocks), self.traced_widths)


def factors(groups: Iterable[int]) -> tuple[Extent, ...]:
    """Return each group's width as an `Extent`. A block's width is 1, and 0 once it is removed."""
    return tuple(Extent(0, ((number, 1),)) for number in groups)
