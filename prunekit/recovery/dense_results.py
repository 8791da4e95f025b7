"""Keeps what the dense model's layers gave in one fit, so that the fit for another size need not run that model."""

from collections.abc import Callable, Hashable

from torch import Tensor

from ..runtime.offloading import free_bytes

MAX_BYTES, MAX_SHARE_OF_FREE = 1 << 30, 1 / 8


class DenseResults:
    """It keeps all of them or none, since the layers before a missing result would have to run anyway."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Tensor] = {}
        self._room: float | None = None

    def get(self, key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        if key in self._results:
            return self._results[key]
        result = compute()
        if self._room is None:
            self._room = min(MAX_BYTES, MAX_SHARE_OF_FREE * free_bytes(result.device))
        self._room -= result.nbytes
        if self._room < 0:
            self._results.clear()
        else:
            self._results[key] = result.clone()  # a later operation may write to it
        return result
