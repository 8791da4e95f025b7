"""What the analysis found, as frozen data.

Units are numbered across the whole model, group after group. A model's state is a mask over them,
with one more entry that is always true: index -1 marks what belongs to no group.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..errors import PruneError, closest
from ..rules import At, Layer, LayerAxis, Span, spread


class Extent(NamedTuple):
    """The length of a tensor's dimension: a constant, plus so many entries a unit of each group."""

    constant: int
    slopes: tuple[tuple[int, float], ...]

    def at(self, widths: Sequence[int]) -> float:
        return self.constant + sum(slope * widths[group] for group, slope in self.slopes)


class Term(NamedTuple):
    scale: float
    extents: tuple[Extent, ...]

    @classmethod
    def scaled_to(cls, amount: float, extents: tuple[Extent, ...], widths: Sequence[int]) -> "Term":
        """The term that comes to `amount` at these widths."""
        return cls(amount / math.prod(extent.at(widths) for extent in extents), extents)


def terms_from_lists(terms: Iterable[Any]) -> list[Term]:
    """After a trip through JSON."""
    return [Term(scale, tuple(Extent(size, tuple(map(tuple, by))) for size, by in extents)) for scale, extents in terms]


RETURNED = "it is an output of the model"
UNREAD = "no layer reads it, so it is taken for an output of the model"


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
    norm_after: Mapping[str, str] = field(default_factory=dict)  # the BatchNorm that takes a layer's output as it is

    @cached_property
    def group_of(self) -> np.ndarray:
        return np.repeat([*range(len(self.groups)), -1], [*(group.width for group in self.groups), 1])

    @cached_property
    def layouts(self) -> dict[str, dict[int, np.ndarray]]:
        """Tensor -> dimension -> the unit of each entry."""
        layouts: dict[str, dict[int, np.ndarray]] = {}
        for axis, units in self.units.items():
            for span in axis.spans:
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

    def number(self, name: str, option: str) -> int:
        if not isinstance(name, str) or name not in self.numbers:
            raise PruneError(f"{option} names {name!r}, which is not a group. {closest(str(name), self.numbers)}")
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
        return Term.scaled_to(amount, extents, self.traced_widths)
