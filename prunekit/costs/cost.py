"""A cost, such as MACs, as a polynomial in the widths of the groups."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import nn
from torch.optim import Optimizer

from ..graph.example import Example
from ..graph.graph import Graph
from ..graph.terms import Extent, Term
from ..runtime.ranks import Ranks


class CostContext(NamedTuple):
    """What a cost may be worked out from, when a pruner is constructed."""

    model: nn.Module
    example: Example
    graph: Graph
    optimizers: Sequence[Optimizer]
    ranks: Ranks


class Cost:
    """A sum of terms, each a product of lengths."""

    alignment: int | None = None  # the multiple of channels that the hardware favours, if that is known

    def __init__(self, terms: Iterable[Term]) -> None:
        scales: dict[tuple[Extent, ...], float] = defaultdict(float)
        for scale, extents in terms:
            scales[extents] += scale
        self.terms = [Term(scale, extents) for extents, scale in scales.items()]
        # For each group: the terms that it is in, and its slope in each of their extents.
        self.uses: dict[int, list[tuple[int, list[float]]]] = defaultdict(list)
        for number, term in enumerate(self.terms):
            slopes = [dict(extent.slopes) for extent in term.extents]
            for group in set().union(*slopes):
                self.uses[group].append((number, [slope.get(group, 0) for slope in slopes]))

    def at(self, widths: Sequence[int]) -> int:
        return round(RunningCost(self, widths).total)

    def for_groups(self, numbers: Iterable[int]) -> "Cost":
        """The cost when these are the groups that may shrink."""
        return self


class MeasuredCost(Cost, ABC):
    """One whose terms only guide the planner. What counts is a measurement."""

    @abstractmethod
    def total(self, widths: Sequence[int]) -> int:
        """Measured by itself, once, for the dense model."""

    @abstractmethod
    def share(self, widths: Sequence[int], reference: Sequence[int], careful: bool) -> float:
        """Measured beside the reference. The same question must get the same answer, so that a preview holds."""


class RunningCost:
    """A cost at some widths, kept current as groups shrink."""

    def __init__(self, cost: Cost, widths: Sequence[int]) -> None:
        self._cost = cost
        self._lengths = [[extent.at(widths) for extent in term.extents] for term in cost.terms]
        self.total = math.fsum(t.scale * math.prod(sizes) for t, sizes in zip(cost.terms, self._lengths, strict=True))

    def saving(self, group: int, units: int) -> float:
        saved = 0.0
        for number, slopes in self._cost.uses.get(group, ()):
            lengths = self._lengths[number]
            smaller = math.prod(length - slope * units for length, slope in zip(lengths, slopes, strict=True))
            saved += self._cost.terms[number].scale * (math.prod(lengths) - smaller)
        return saved

    def shrink(self, group: int, units: int) -> None:
        self.total -= self.saving(group, units)
        for number, slopes in self._cost.uses.get(group, ()):
            for position, slope in enumerate(slopes):
                self._lengths[number][position] -= slope * units


def natural_multiple(channels: int, step: int | None) -> int:
    """A power of two that leaves a group several widths to choose from. `step` is the device's, if it was measured."""
    most = min(step, max(channels // 4, 8), channels // 2) if step else min(channels // 16, 16)
    return 1 << max(most, 1).bit_length() - 1
