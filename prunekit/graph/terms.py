"""A cost such as MACs is a sum of `Term`s. Each is a product of lengths that are linear in the groups' widths."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple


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


def factors(groups: Iterable[int]) -> tuple[Extent, ...]:
    """Return each group's width as an `Extent`. A block's width is 1, and 0 once it is removed."""
    return tuple(Extent(0, ((number, 1),)) for number in groups)
