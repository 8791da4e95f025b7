"""Arrays of labels, and `Couplings`, which records the labels that must be removed together.

Each traced tensor has an array with a label for each element. It has size 1 along every dimension in which the labels
agree, so the result of a conv has labels of shape (1, C, 1, 1). A label is one of:

  a positive number   a *channel*: an index of an axis
  a negative number   an element of a parameter or buffer that no rule describes; it shrinks with whatever it meets
  FREE                a constant, which is assumed to fit any width; the proof checks that
  a fixed label       something that cannot shrink, such as the model's input; it locks whatever it meets
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

FREE = 0
_FIXED = 1 << 40  # the first fixed label


def is_channel(labels: np.ndarray) -> np.ndarray:
    return (labels > FREE) & (labels < _FIXED)


def is_fixed(labels: np.ndarray) -> np.ndarray:
    return labels >= _FIXED


def can_shrink(labels: np.ndarray) -> np.ndarray:
    return (labels != FREE) & (labels < _FIXED)


def constant(label: int, dims: int) -> np.ndarray:
    return np.full((1,) * dims, label, dtype=np.int64)


def along(labels: np.ndarray, dim: int, dims: int) -> np.ndarray:
    """Lay a vector of labels along `dim` of an array with `dims` dimensions."""
    shape = [1] * dims
    shape[dim] = len(labels)
    return labels.reshape(shape)


def compact(labels: np.ndarray) -> np.ndarray:
    """Collapse each dimension in which the labels agree. Padding takes the label of the channel that it pads."""
    for dim, size in enumerate(labels.shape):
        if size > 1:
            highest = labels.max(dim, keepdims=True)
            one = np.where(highest == FREE, labels.min(dim, keepdims=True), highest)
            if ((labels == one) | ((labels == FREE) & ~is_fixed(one))).all():
                labels = one
    return labels


def channel_dims(labels: np.ndarray) -> set[int]:
    """Return the dimensions along which the channels differ."""
    channels = compact(np.where(is_channel(labels), labels, FREE)) if labels.size > 1 else labels
    return {dim for dim, size in enumerate(channels.shape) if size > 1}


def spans_channels(labels: np.ndarray, dims: Iterable[int]) -> bool:
    """Return whether the channels differ along some of these dimensions, and along no other."""
    return set() < channel_dims(labels) <= set(dims)


class SharedKeys(NamedTuple):
    """A product in which several query heads meet each head of keys or values."""

    module: str
    queries: np.ndarray  # a label of each query head, as [key-value heads, heads that share one]
    keys: np.ndarray  # a label of each key-value head


class Couplings:
    """A union-find over labels. It gathers pairs while the trace is followed, and `roots` solves them all at once."""

    def __init__(self) -> None:
        self.size = 1
        self.locks: list[tuple[np.ndarray, str]] = []  # labels with a reason; a group shows the first that applies
        self.rearrangements: list[tuple[np.ndarray, str]] = []  # labels with the source line that moves them
        self.statistics: list[tuple[np.ndarray, tuple]] = []  # labels with the site that takes a mean or the like
        self.shared_keys: list[SharedKeys] = []
        self._pairs: list[np.ndarray] = [np.zeros((2, 0), dtype=np.int64)]
        self._grids: list[np.ndarray] = []
        self._fixed: dict[int, tuple[str, list[np.ndarray]]] = {}  # by fixed label: its reason and its sources

    @contextmanager
    def tentative(self, keep_joins: bool) -> Iterator[None]:
        """Forget the locks that are added inside this block. Unless `keep_joins`, forget the couplings too."""
        lists: list[list] = [self.locks, self.rearrangements]
        if not keep_joins:
            lists += [self.statistics, self._pairs, self._grids]
        lengths = list(map(len, lists))
        yield
        for found, length in zip(lists, lengths, strict=True):
            del found[length:]

    def new(self, count: int) -> np.ndarray:
        self.size += count
        return np.arange(self.size - count, self.size)

    def fixed(self, reason: str, dims: int, sources: Iterable[np.ndarray] = (), locks: bool = True) -> np.ndarray:
        """Return a new fixed label, for a tensor that was computed from `sources` and cannot shrink.

        The sources are locked now if `locks`, and otherwise only if the model returns that tensor.
        """
        label, sources = _FIXED + len(self._fixed), list(sources)
        self._fixed[label] = reason, sources
        if locks:
            for labels in sources:
                self.lock(labels, reason)
        return constant(label, dims)

    def lock(self, labels: np.ndarray, reason: str) -> None:
        self.locks.append((np.abs(labels[can_shrink(labels)]), reason))

    def count_unlocked(self, labels: np.ndarray) -> int:
        """Count the distinct labels that have not themselves been locked so far."""
        return len(np.setdiff1d(labels, np.concatenate([[FREE], *(own for own, _ in self.locks)])))

    def lock_output(self, labels: np.ndarray, reason: str) -> None:
        """Lock an output. Its reason goes first: that logits are returned says more than that a softmax mixes them."""
        sources = [source for label in np.unique(labels[is_fixed(labels)]) for source in self._fixed[label][1]]
        self.locks[:0] = [(np.abs(part[can_shrink(part)]), reason) for part in (labels, *sources)]

    def join(self, first: np.ndarray, second: np.ndarray) -> None:
        """Couple two arrays element by element, after broadcasting. A label that meets a fixed one is locked."""
        first, second = (labels.ravel() for labels in np.broadcast_arrays(first, second))
        for one, other in ((first, second), (second, first)):
            if is_fixed(one).any():
                for label in np.unique(one[is_fixed(one)]):
                    self.lock(other[one == label], self._fixed[label][0])
        both = can_shrink(first) & can_shrink(second) & (first != second)
        self._pairs.append(np.abs([first[both], second[both]]))

    def merge(self, labels: np.ndarray, dims: Iterable[int]) -> np.ndarray:
        """Couple all the labels along some dimensions, and return the array with those collapsed to size 1."""
        merged = labels.max(tuple(dims), keepdims=True)
        self.join(labels, merged)
        return merged

    def require_grid(self, labels: np.ndarray) -> None:
        """Note channels that a reshape spread over several dimensions. `roots` lets only one of those shrink."""
        self._grids.append(labels)

    def roots(self) -> np.ndarray:
        """Return the root of every label: the smallest label that it is coupled to."""
        roots = self._solve()
        for grid in self._grids:
            dims = channel_dims(roots[np.where(is_channel(grid), grid, FREE)])
            if len(dims) > 1:
                self.merge(grid, dims - {max(dims, key=lambda dim: (grid.shape[dim], dim))})
        return self._solve() if self._grids else roots

    def _solve(self) -> np.ndarray:
        """Point the larger label of each pair at the smaller, shorten the chains, and repeat until the pairs agree."""
        first, second = np.concatenate(self._pairs, axis=1)
        roots = np.arange(self.size)
        while len(first):
            np.minimum.at(roots, np.maximum(first, second), np.minimum(first, second))
            while not np.array_equal(further := roots[roots], roots):
                roots = further
            first, second = roots[first], roots[second]
            first, second = first[first != second], second[first != second]
        return roots
