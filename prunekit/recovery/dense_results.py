"""Keeps the rows that one fit took from the dense model, so that the fit for another size need not run that model."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from torch import Tensor

from ..runtime.offloading import free_bytes
from .rows import Choice

MAX_BYTES, MAX_SHARE_OF_FREE = 1 << 30, 1 / 8


class DenseRows(NamedTuple):
    """Some rows of one layer for one sample, and what the dense model has in them."""

    choice: Choice
    values: Tensor
    held_out: bool


class DenseResults:
    """It keeps all of them or none, since the layers before a missing result would have to run anyway."""

    def __init__(self) -> None:
        self._results: dict[Hashable, list[DenseRows]] = {}
        self._room: float | None = None

    def get(self, key: Hashable, compute: Callable[[], list[DenseRows]]) -> list[DenseRows]:
        if key in self._results:
            return self._results[key]
        chunks = self._results[key] = compute()
        for _, values, _ in chunks:
            if self._room is None:
                self._room = min(MAX_BYTES, MAX_SHARE_OF_FREE * free_bytes(values.device))
            self._room -= values.nbytes
            if self._room < 0:
                self._results.clear()
        return chunks
