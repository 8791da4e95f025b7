"""Channel labels, and the record of which channels must go together.

Each traced tensor has an array of labels, one an element, with size 1 along every dimension in
which they do not differ. A label is one of:

  a positive number   an index of a layer's axis
  a negative number   an element of a free-standing parameter or buffer, which follows what it meets
  FREE                a constant, taken to fit whatever it meets; the proof checks that
  a fixed label       something that cannot shrink, with its reason
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

FREE = 0
_FIXED = 1 << 40


def is_channel(labels: np.ndarray) -> np.ndarray:
    return (labels > FREE) & (labels < _FIXED)


def is_fixed(labels: np.ndarray) -> np.ndarray:
    return labels >= _FIXED


def is_live(labels: np.ndarray) -> np.ndarray:
    return (labels != FREE) & (labels < _FIXED)


def constant(label: int, dims: int) -> np.ndarray:
    return np.full((1,) * dims, label, dtype=np.int64)


def along(labels: np.ndarray, dim: int, dims: int) -> np.ndarray:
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
    """The dimensions along which the channels differ."""
    channels = compact(np.where(is_channel(labels), labels, FREE)) if labels.size > 1 else labels
    return {dim for dim, size in enumerate(channels.shape) if size > 1}


def spans_channels(labels: np.ndarray, dims: Iterable[int]) -> bool:
    """Whether there are channels, and they differ along no other dimension than these."""
    return set() < channel_dims(labels) <= set(dims)


class Couplings:
    """A union-find over labels, solved in bulk."""

    def __init__(self) -> None:
        self.size = 1
        self.locks: list[tuple[np.ndarray, str]] = []
        self.rewirings: list[tuple[np.ndarray, str]] = []
        self.statistics: list[tuple[np.ndarray, tuple]] = []
        self._pairs: list[np.ndarray] = [np.zeros((2, 0), dtype=np.int64)]
        self._grids: list[np.ndarray] = []
        self._reasons: list[str] = []
        self._causes: dict[int, list[np.ndarray]] = {}

    @contextmanager
    def tentative(self, keep_joins: bool) -> Iterator[None]:
        """What is locked inside is forgotten afterwards, and so is the rest unless `keep_joins`."""
        lists: list[list] = [self.locks, self.rewirings]
        lists += [] if keep_joins else [self.statistics, self._pairs, self._grids]
        lengths = list(map(len, lists))
        yield
        for found, length in zip(lists, lengths, strict=True):
            del found[length:]

    def new(self, count: int) -> np.ndarray:
        self.size += count
        return np.arange(self.size - count, self.size)

    def fixed(self, reason: str, dims: int, causes: Iterable[np.ndarray] = (), locks: bool = True) -> np.ndarray:
        """A label for something that cannot shrink.

        The channels that it was computed from are locked: now if `locks`, and otherwise if the model returns it.
        """
        self._causes[len(self._reasons)] = causes = list(causes)
        for labels in causes if locks else ():
            self.lock(labels, reason)
        self._reasons.append(reason)
        return constant(_FIXED + len(self._reasons) - 1, dims)

    def lock(self, labels: np.ndarray, reason: str) -> None:
        self.locks.append((np.abs(labels[is_live(labels)]), reason))

    def lock_output(self, labels: np.ndarray, reason: str) -> None:
        """That logits are outputs says more than that a softmax mixes them, so this reason goes first."""
        causes = [cause for label in np.unique(labels[is_fixed(labels)]) for cause in self._causes[label - _FIXED]]
        self.locks[:0] = [(np.abs(part[is_live(part)]), reason) for part in (labels, *causes)]

    def note_rewiring(self, labels: np.ndarray, place: str) -> None:
        """Remember a suspect, to name if the proof fails."""
        self.rewirings.append((labels[is_channel(labels)], place))

    def note_statistic(self, labels: np.ndarray, site: tuple) -> None:
        self.statistics.append((labels[is_channel(labels)], site))

    def join(self, first: np.ndarray, second: np.ndarray) -> None:
        first, second = (labels.ravel() for labels in np.broadcast_arrays(first, second))
        for one, other in ((first, second), (second, first)):
            if is_fixed(one).any():
                for label in np.unique(one[is_fixed(one)]):
                    self.lock(other[one == label], self._reasons[label - _FIXED])
        both = is_live(first) & is_live(second) & (first != second)
        self._pairs.append(np.abs([first[both], second[both]]))

    def merge(self, labels: np.ndarray, dims: Iterable[int]) -> np.ndarray:
        """Join the labels along some dimensions, and collapse those."""
        merged = labels.max(tuple(dims), keepdims=True)
        self.join(labels, merged)
        return merged

    def require_grid(self, labels: np.ndarray) -> None:
        """Channels were reshaped over several dimensions. They stay a full grid only if one alone shrinks."""
        self._grids.append(labels)

    def roots(self) -> np.ndarray:
        """For each label, the smallest that it is coupled to."""
        roots = self._solve()
        for grid in self._grids:
            dims = channel_dims(roots[np.where(is_channel(grid), grid, FREE)])
            if len(dims) > 1:
                self.merge(grid, dims - {max(dims, key=lambda dim: (grid.shape[dim], dim))})
        return self._solve() if self._grids else roots

    def _solve(self) -> np.ndarray:
        first, second = np.concatenate(self._pairs, axis=1)
        roots = np.arange(self.size)
        while len(first):
            np.minimum.at(roots, np.maximum(first, second), np.minimum(first, second))
            while not np.array_equal(further := roots[roots], roots):
                roots = further
            first, second = roots[first], roots[second]
            first, second = first[first != second], second[first != second]
        return roots
