"""Lengths and amounts as functions of the groups' widths."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple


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
