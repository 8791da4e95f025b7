"""Which attributes follow which channels, given what the model's code passed for each dimension."""

from collections import Counter
from collections.abc import Container, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from ...layers.rules import LayerAxis
from ..labels import FREE, compact, is_live
from ..tracing.trace import Factor, Ref, Summand

Members = dict[LayerAxis, np.ndarray]  # the root of each index
NOTHING = np.zeros(0, dtype=np.int64)


class SizeUse(NamedTuple):
    """Each array of labels has the dimension in question first."""

    labels: np.ndarray
    summands: tuple[Summand, ...]  # none if the length itself went into a number
    lengths: dict[tuple[Ref, int], np.ndarray]  # of the tensors whose lengths went into it
    place: str
    is_aside: bool


class Classes(NamedTuple):
    """Coupled labels are known by the smallest of them, their root."""

    roots: np.ndarray  # by label; FREE where no layer produces it
    group_of: np.ndarray  # by root

    def along(self, labels: np.ndarray) -> np.ndarray:
        """The root at each index of the first dimension. Empty, unless they differ along that one alone."""
        met = compact(self.roots[np.where(is_live(labels), np.abs(labels), FREE)])
        return met.ravel() if met.size == len(met) > 1 else NOTHING

    def is_even(self, roots: np.ndarray) -> bool:
        """Whether they hold all the units of each of their groups, and equally often."""
        distinct, counts = np.unique(roots[self.group_of[roots] >= 0], return_counts=True)
        alike = Counter(zip(self.group_of[distinct], counts, strict=True))
        return all(units == np.count_nonzero(self.group_of == group) for (group, _), units in alike.items())

    def shares(self, roots: np.ndarray) -> dict[int, Fraction]:
        """Two lengths with equal shares stay in proportion, whatever is pruned."""
        return {group: Fraction(n, len(roots)) for group, n in Counter(self.group_of[roots].tolist()).items()}


def scaled(roots: np.ndarray, length: int) -> np.ndarray:
    """The same units in the same proportions. Empty if that length cannot hold them."""
    if length == len(roots):
        return roots
    distinct, counts = np.unique(roots, return_counts=True)
    return NOTHING if (counts * length % len(roots)).any() else distinct.repeat(counts * length // len(roots))


class SizeAttributes:
    """These findings are hopeful, and the proof decides."""

    def __init__(self, uses: Sequence[SizeUse], classes: Classes, barred: Container[str] = ()) -> None:
        self.follows: dict[str, np.ndarray] = {}  # by attribute: a root for each 1 in its value
        self.replaces: dict[str, np.ndarray] = {}  # the same for a freed length: the roots that it came from
        self.ties: list[tuple[np.ndarray, np.ndarray, str]] = []  # one size is given for two widths
        self.fixed: list[tuple[np.ndarray, str]] = []  # lines that are likely to fail at another width, with advice
        self._classes, self._barred = classes, barred
        found = [(use, classes.along(use.labels)) for use in uses]
        constant = [use for use, roots in found if not len(roots)]
        self._pinned = {x.path for use in constant for part in use.summands if not part.divisors for x in part.factors}
        # An attribute that is given by itself says the most.
        for use, roots in sorted(found, key=lambda pair: sum(len(part.factors) for part in pair[0].summands)):
            if len(roots):
                self._match(use, roots)
        for use in constant:
            self._match_quotient(use)

    def _moves_with(self, use: SizeUse, factor: Factor) -> np.ndarray:
        if factor.path in self.follows:
            return self.follows[factor.path]
        return self._classes.along(use.lengths[factor.length]) if factor.length else NOTHING

    def _match(self, use: SizeUse, roots: np.ndarray) -> None:
        """The dimension holds channels, so one factor of each summand must shrink with them."""
        if not use.summands:
            advice = "use a mean where it divides a sum, and otherwise store the number in `__init__`"
            self.fixed.append((roots, f"{use.place} computes with its width: {advice}"))
        start, is_mixed = 0, len(self._classes.shares(roots)) > 1
        for value, factors, divisors in use.summands:
            own = roots[start : start + value] if is_mixed and len(use.summands) > 1 else roots
            start += value
            if any(x.has_rule or len(self._moves_with(use, x)) for x in divisors) or any(x.has_rule for x in factors):
                continue
            if moving := [factor for factor in factors if len(self._moves_with(use, factor))]:
                if len(use.summands) == 1:
                    self._equate(use, moving, own)
            elif own.any() and not self._adopt(use, factors, own) and len(use.summands) == 1:
                advice = "write -1 there, or take it from the tensor, as x.flatten(1) and x.chunk(2, 1) do"
                self.fixed.insert(0, (own, f"{use.place} fixes its width at {value}: {advice}"))

    def _match_quotient(self, use: SizeUse) -> None:
        """A head's size, as in `C // heads`, stays only if both shrink alike."""
        for _, factors, divisors in use.summands if len(use.summands) == 1 else ():
            roots = next((self.follows[x.path] for x in divisors if x.path in self.follows), NOTHING)
            if len(roots) and not any(factor.has_rule for factor in factors):
                if moving := [factor for factor in factors if len(self._moves_with(use, factor))]:
                    self._equate(use, moving, roots)
                else:
                    self._adopt(use, factors, roots)

    def _adopt(self, use: SizeUse, factors: Sequence[Factor], roots: np.ndarray) -> bool:
        is_alone = len(use.summands) == len(factors) == 1
        candidates = [x for x in factors if x.path and (is_alone or x.path not in self._pinned)]
        candidates = [x for x in candidates if not x.length or x.path not in self._barred]
        for factor in sorted(candidates, key=lambda factor: (bool(factor.length), factor.value)):
            if factor.path and len(own := scaled(roots, factor.value)):
                self.follows[factor.path] = own
                return True
        return False

    def _equate(self, use: SizeUse, moving: Sequence[Factor], roots: np.ndarray) -> None:
        others = [self._moves_with(use, factor) for factor in moving]
        if use.is_aside or self._classes.shares(roots) in map(self._classes.shares, others):
            return
        factor = moving[0]
        is_free = factor.length and factor.path not in self.follows and factor.path not in self._barred
        if factor.path and is_free and len(scaled(roots, factor.value)):
            self.follows[factor.path], self.replaces[factor.path] = scaled(roots, factor.value), others[0]
        else:
            self.ties.append((roots, others[0], use.place))
