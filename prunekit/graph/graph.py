"""What the analysis found, as frozen data.

Units are numbered across the whole model, group after group. A model's state is a mask over them,
with one more entry that is always true: index -1 marks what belongs to no group.

A residual block is a group of one unit. Each cost inside the block has that group's width as a factor.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..errors import PruneError, closest
from ..layers.rules import At, Layer, LayerAxis, Span, spread


class Extent(NamedTuple):
    """The length of a tensor's dimension: a constant, plus so many entries a unit of each group."""

    constant: int
    slopes: tuple[tuple[int, float], ...]

    def at(self, widths: Sequence[int]) -> float:
        return self.constant + sum(slope * widths[group] for group, slope in self.slopes)


class Term(NamedTuple):
    scale: float
    extents: tuple[Extent, ...]

    def at(self, widths: Sequence[int]) -> float:
        return self.scale * math.prod(extent.at(widths) for extent in self.extents)

    @classmethod
    def scaled_to(cls, amount: float, extents: tuple[Extent, ...], widths: Sequence[int]) -> "Term":
        """The term that comes to `amount` at these widths."""
        return cls(amount / math.prod(extent.at(widths) for extent in extents), extents)


def terms_from_lists(terms: Iterable[Any]) -> list[Term]:
    """After a trip through JSON."""
    return [Term(scale, tuple(Extent(size, tuple(map(tuple, by))) for size, by in extents)) for scale, extents in terms]


RETURNED = "it is an output of the model"
UNREAD = "no layer reads it, so it is taken for an output of the model"


class BlockEnd(NamedTuple):
    """A module whose result reaches the residual sum."""

    module: str
    position: int  # of that result, if the module returns a tuple
    example_dim: int | None
    dims: int


class Block(NamedTuple):
    """A residual branch."""

    module: str  # the innermost one that holds its weights
    skips: Mapping[str, str]  # its outermost modules, each with the marker that it gets
    tensors: Mapping[str, tuple[tuple[int, ...], tuple[int, ...]]]  # by key: its traced shape and memory order
    ends: Sequence[BlockEnd]  # several, if it is the sum of parallel parts
    hosts: Sequence[str] = ()  # a module that stays, all of whose own matrix products are part of the branch


@dataclass(frozen=True)
class ChannelGroup:
    """A group, at the width that it had when it was traced."""

    name: str
    start: int
    width: int
    channels_per_unit: int
    exact: bool
    locked: str | None
    axes: Sequence[LayerAxis]
    suspects: Sequence[str]  # the lines that rearrange its channels
    least: int = 1  # the narrowest width that is known to work
    least_because: str = "it could not be proven with a single unit"
    block: Block | None = None
    fixed_by: str | None = None  # the line that is most likely to fail at another width, with advice
    multiple: int = 1  # of channels, without which a kernel fails
    is_colour: bool = False  # its channels go through a fixed colour transform

    @property
    def is_block(self) -> bool:
        """Also true of one that was gone before the model was traced, and is known only by its name."""
        return self.name.rsplit("#", 1)[0].endswith("(block)")

    @property
    def units(self) -> slice:
        return slice(self.start, self.start + self.width)


@dataclass(frozen=True)
class ConsumerInput:
    """An argument whose channels a layer mixes."""

    axis: LayerAxis
    port: At
    example_dim: int | None  # None where the examples cannot be told apart
    dims: int


@dataclass(frozen=True)
class Consumer:
    """Where scoring hooks a layer: at its arguments if it can, otherwise at its weights."""

    layer: Layer
    readings: tuple[ConsumerInput, ...]
    weights: tuple[tuple[LayerAxis, Span], ...]
    hooked: bool
    repeated: bool

    @property
    def axes(self) -> list[LayerAxis]:
        return list(dict.fromkeys([reading.axis for reading in self.readings] + [axis for axis, _ in self.weights]))


@dataclass(frozen=True)
class Graph:
    layers: Mapping[str, Layer]
    groups: Sequence[ChannelGroup]
    units: Mapping[LayerAxis, np.ndarray]  # the unit of each index, for the axes that have any
    canonical: Mapping[str, str]  # the first key of each tensor, which differs for a tied one
    port_dims: Mapping[LayerAxis, int]
    watched: Mapping[str, set[int]]  # the groups in each watched module's result
    consumers: Sequence[Consumer] = ()
    macs: Sequence[Term] = ()  # of one example
    own_macs: Sequence[Sequence[Term]] = ()  # by group: those of its producers
    weight_macs: Mapping[str, float] = field(default_factory=dict)  # by the key of the weight that does them
    norm_after: Mapping[str, str] = field(default_factory=dict)  # the BatchNorm that takes a layer's output as it is
    emptied: frozenset[str] = frozenset()  # the tensors of absent blocks, which a rule around them may still name
    input_paths: Sequence[int] = ()  # blocks of which one must stay, or an output would be constant
    statistics: frozenset[tuple] = frozenset()  # where the model's own code takes one across channels
    within_heads: frozenset[str] = frozenset()  # the layers that are applied to each head by itself
    routed: frozenset[str] = frozenset()  # the experts that each get some of the rows
    exposed: frozenset[str] = frozenset()  # the tensors of known layers that other code uses too
    unreached: Sequence[LayerAxis] = ()  # those that follow a group though the example did not use them
    uncounted: Sequence[str] = ()  # the operators whose MACs are unknown

    @cached_property
    def group_of(self) -> np.ndarray:
        return np.repeat([*range(len(self.groups)), -1], [*(group.width for group in self.groups), 1])

    @cached_property
    def layouts(self) -> dict[str, dict[int, np.ndarray]]:
        """Tensor -> dimension -> the unit of each entry."""
        layouts: dict[str, dict[int, np.ndarray]] = {}
        for axis, units in self.units.items():
            for span in (span for span in axis.spans if span.key not in self.emptied):
                key = self.canonical.get(span.key, span.key)
                layouts.setdefault(key, {})[span.dim] = spread(units, span.repeat, span.inner)
        return layouts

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
        """For each group or block that exists only inside blocks, those blocks."""
        found = {}
        for number, group in enumerate(self.groups if self.blocks else ()):
            paths = group.block.tensors if group.block else [span.key for axis in group.axes for span in axis.spans]
            holders = [set(self.blocks_of(path)) for path in paths]
            if outer := sorted(set.intersection(*holders) - {number} if holders else ()):
                found[number] = outer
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
        """Those that a module or a tensor goes with."""
        prefixes = itertools.accumulate(path.split("."), "{}.{}".format) if self.blocks else ()
        return sorted({number for prefix in prefixes for number in self._blocks_by_path.get(prefix, ())})

    def is_routed(self, path: str) -> bool:
        return any(f"{path}.".startswith(f"{expert}.") for expert in self.routed)

    def present_with(self, path: str) -> tuple[Extent, ...]:
        """Factors that become 0 once the work of a weight, or of a module's own code, has gone with a block."""
        return factors({*self.blocks_of(path), *(n for n, block in self.blocks.items() if path in block.hosts)})

    def closed(self, mask: np.ndarray) -> np.ndarray:
        """The mask, less the units inside its absent blocks."""
        inside = [number for block in self.absent_blocks(mask) for number in self.inner[block]]
        return mask & ~np.isin(self.group_of, inside) if inside else mask

    def absent_blocks(self, mask: np.ndarray) -> list[int]:
        return [number for number in self.blocks if not mask[self.groups[number].start]]

    def at(self, mask: np.ndarray) -> "Graph":
        """Without the layers of absent blocks. Groups and units keep their numbers."""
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
        if not isinstance(name, str) or name not in self.numbers:
            needs_blocks = str(name).endswith("(block)") and not self.blocks
            hint = "Blocks are groups only with blocks=True." if needs_blocks else closest(str(name), self.numbers)
            raise PruneError(f"{option} names {name!r}, which is not a group. {hint}")
        return self.numbers[name]

    def with_groups(self, changes: Mapping[int, Mapping[str, Any]]) -> "Graph":
        """A copy in which some groups have other fields."""
        return replace(self, groups=tuple(replace(group, **changes.get(n, {})) for n, group in enumerate(self.groups)))

    def whole(self) -> np.ndarray:
        return np.ones(len(self.group_of), dtype=bool)

    def widths(self, mask: np.ndarray) -> np.ndarray:
        return np.bincount(self.group_of[:-1][mask[:-1]], minlength=len(self.groups))

    def present(self, axis: LayerAxis, mask: np.ndarray) -> np.ndarray:
        """The unit of each index that an axis has now."""
        return self.units[axis][mask[self.units[axis]]]

    def extent(self, units: np.ndarray) -> Extent:
        """The length of a dimension, as a function of the groups' widths."""
        groups, counts = np.unique(self.group_of[units], return_counts=True)
        pairs = list(zip(groups.tolist(), counts.tolist(), strict=True))
        slopes = tuple((group, count / self.groups[group].width) for group, count in pairs if group >= 0)
        return Extent(dict(pairs).get(-1, 0), slopes)

    def tensor_term(self, amount: float, key: str) -> Term:
        """An amount that is proportional to the size of a stored tensor."""
        extents = tuple(map(self.extent, self.layouts.get(self.canonical[key], {}).values()))
        blocks = (number for number in self.blocks_of(key) if key in self.blocks[number].tensors)
        return Term.scaled_to(amount, extents + factors(blocks), self.traced_widths)


def factors(groups: Iterable[int]) -> tuple[Extent, ...]:
    """Each group's width. A block's is 1, and 0 once it is removed."""
    return tuple(Extent(0, ((number, 1),)) for number in groups)
