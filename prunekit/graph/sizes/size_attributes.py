"""Guess which integer attributes track a channel count. The proof rejects wrong guesses.

If the model's code passes `self.width` as the length of a dimension that holds some units, that attribute must shrink
with them. `channels.partition` then gives it an axis of its own, so that a cut updates it.
"""

from collections import Counter
from collections.abc import Container, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from ...layers.rules import LayerAxis
from ..labels import FREE, can_shrink, compact
from ..tracing.marks import Factor, Summand
from ..tracing.trace import Ref

AxisRoots = dict[LayerAxis, np.ndarray]  # for each axis, the root of each index
NO_ROOTS = np.zeros(0, dtype=np.int64)


class SizeUse(NamedTuple):
    """A `SizeArgument` with the labels of the dimension that it sizes. That dimension comes first in each array."""

    labels: np.ndarray
    summands: tuple[Summand, ...]  # empty if the length was used as a plain number
    lengths: dict[tuple[Ref, int], np.ndarray]  # the labels of the tensors whose lengths went into the size
    place: str
    in_other_forward: bool


class RootMap(NamedTuple):
    """The solved couplings: the root of each label, and the group of each root."""

    roots: np.ndarray  # FREE for a label that belongs to no unit
    group_of: np.ndarray  # -1 for a root that is no unit

    def along(self, labels: np.ndarray) -> np.ndarray:
        """Return the root at each index of the first dimension, or nothing unless the roots differ only along it."""
        met = compact(self.roots[np.where(can_shrink(labels), np.abs(labels), FREE)])
        return met.ravel() if met.size == len(met) > 1 else NO_ROOTS

    def along_each_dim(self, labels: np.ndarray) -> list[np.ndarray]:
        """Return the roots along each dimension for which `along` finds some."""
        found = (self.along(np.moveaxis(labels, dim, 0)) for dim in range(labels.ndim))
        return [roots for roots in found if len(roots)]

    def groups(self, roots: np.ndarray) -> set[int]:
        return set(np.unique(self.group_of[roots]).tolist()) - {-1}

    def is_even(self, roots: np.ndarray) -> bool:
        """Return whether these roots hold all the units of each of their groups, each equally often."""
        distinct, counts = np.unique(roots[self.group_of[roots] >= 0], return_counts=True)
        alike = Counter(zip(self.group_of[distinct], counts, strict=True))
        return all(units == np.count_nonzero(self.group_of == group) for (group, _), units in alike.items())

    def shares(self, roots: np.ndarray) -> dict[int, Fraction]:
        """Return each group's share of these roots. Two lengths with equal shares stay in proportion in any cut."""
        return {group: Fraction(n, len(roots)) for group, n in Counter(self.group_of[roots].tolist()).items()}


def scaled(roots: np.ndarray, length: int) -> np.ndarray:
    """Return `length` roots with the same units in the same proportions, or nothing if that is impossible."""
    if length == len(roots):
        return roots
    distinct, counts = np.unique(roots, return_counts=True)
    return NO_ROOTS if (counts * length % len(roots)).any() else distinct.repeat(counts * length // len(roots))


class SizeAttributes:
    """What the uses of sizes imply. `barred` has the lengths that pk.adapt may not replace with attributes."""

    def __init__(self, uses: Sequence[SizeUse], root_map: RootMap, barred: Container[str] = ()) -> None:
        self.follows: dict[str, np.ndarray] = {}  # by attribute: the root of each thing that it counts
        self.replaces: dict[str, np.ndarray] = {}  # by attribute that replaces a length: the roots of that length
        self.ties: list[tuple[np.ndarray, np.ndarray, str]] = []  # two widths that a line gives the same size
        self.fixed: list[tuple[np.ndarray, str]] = []  # lines that are likely to fail at another width, with advice
        self._root_map, self._barred = root_map, barred
        found = [(use, root_map.along(use.labels)) for use in uses]
        constant = [use for use, roots in found if not len(roots)]
        # An attribute that also sizes a dimension with no channels is probably not a width.
        self._pinned = {x.path for use in constant for part in use.summands if not part.divisors for x in part.factors}
        # An attribute that is passed by itself is the best evidence, so the uses with the fewest factors go first.
        for use, roots in sorted(found, key=lambda pair: sum(len(part.factors) for part in pair[0].summands)):
            if len(roots):
                self._match(use, roots)
        for use in constant:
            self._match_quotient(use)

    def _moves_with(self, use: SizeUse, factor: Factor) -> np.ndarray:
        """Return the roots that a factor is already known to shrink with, if any."""
        if factor.path in self.follows:
            return self.follows[factor.path]
        return self._root_map.along(use.lengths[factor.length]) if factor.length else NO_ROOTS

    def _match(self, use: SizeUse, roots: np.ndarray) -> None:
        """Handle the size of a dimension that holds channels: one factor of each summand must shrink with them."""
        if not use.summands:
            advice = "use a mean where it divides a sum, and otherwise store the number in `__init__`"
            self.fixed.append((roots, f"{use.place} computes with its width: {advice}"))
        start, is_mixed = 0, len(self._root_map.shares(roots)) > 1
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
        """Handle a constant size such as `C // heads`, which stays constant only if both parts shrink alike."""
        if len(use.summands) != 1:
            return
        _, factors, divisors = use.summands[0]
        roots = next((self.follows[x.path] for x in divisors if x.path in self.follows), NO_ROOTS)
        if len(roots) and not any(factor.has_rule for factor in factors):
            if moving := [factor for factor in factors if len(self._moves_with(use, factor))]:
                self._equate(use, moving, roots)
            else:
                self._adopt(use, factors, roots)

    def _adopt(self, use: SizeUse, factors: Sequence[Factor], roots: np.ndarray) -> bool:
        """Make the smallest attribute that can count these roots follow them. Return whether there was one."""
        is_alone = len(use.summands) == len(factors) == 1
        candidates = [x for x in factors if x.path and (is_alone or x.path not in self._pinned)]
        candidates = [x for x in candidates if not x.length or x.path not in self._barred]
        for factor in sorted(candidates, key=lambda factor: (bool(factor.length), factor.value)):
            if factor.path and len(own := scaled(roots, factor.value)):
                self.follows[factor.path] = own
                return True
        return False

    def _equate(self, use: SizeUse, moving: Sequence[Factor], roots: np.ndarray) -> None:
        """Handle a size that already shrinks with other roots: replace it if pk.adapt allows, or else tie the two."""
        others = [self._moves_with(use, factor) for factor in moving]
        if use.in_other_forward or self._root_map.shares(roots) in map(self._root_map.shares, others):
            return
        factor = moving[0]
        is_free = factor.length and factor.path not in self.follows and factor.path not in self._barred
        if factor.path and is_free and len(scaled(roots, factor.value)):
            self.follows[factor.path], self.replaces[factor.path] = scaled(roots, factor.value), others[0]
        else:
            self.ties.append((roots, others[0], use.place))
