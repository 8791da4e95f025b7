"""The undo log that makes a prune or a load all or nothing.

A caller opens a `transaction`, and makes each change through its `Journal`, or notes the way back with `on_undo`.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..runtime import widened
from ..runtime.devices import from_host
from ..runtime.distributed import gathered, is_sharded
from ..runtime.interrupts import interrupts_deferred
from ..runtime.wrappers import Wrappers
from .plan import Cut, Cuts

_ABSENT = object()


@contextmanager
def transaction(wrappers: Wrappers, outer: "Journal | None" = None) -> Iterator["Journal"]:
    """An exception undoes every change made inside, and Ctrl-C waits for the end. DDP and FSDP are rebuilt either way.

    If `outer` is given, the changes are noted in it, so that `undo_all` can still take them back later.
    """
    wrappers.reshard()
    journal = outer or Journal(wrappers)
    earlier = journal.mark()
    with interrupts_deferred(), torch.inference_mode(False), torch.no_grad():
        try:
            journal.on_undo(wrappers.rebuild)
            yield journal
            wrappers.rebuild()
        except BaseException:
            journal.undo(earlier)
            raise
        finally:
            if outer is None:
                journal.forget()
            torch.clear_autocast_cache()  # it holds casts of the old weights


def undo_all(wrappers: Wrappers, journal: "Journal") -> None:
    """Undo a journal after the transactions that wrote it have ended."""
    with transaction(wrappers):
        journal.undo()
    journal.forget()


class Journal:
    """Makes changes, and notes how to undo each. A change is noted first, so its undo copes if it was never made.

    Without `wrappers` it notes nothing, which suits weights that are thrown away.
    """

    def __init__(self, wrappers: Wrappers | None = None) -> None:
        self._wrappers = wrappers
        self._undo: list[Callable[[], Any]] = []
        self._indices: dict[tuple[int, torch.device], tuple[list[int], Tensor, Tensor]] = {}
        self._orders: dict[Any, tuple[int, ...]] = {}

    def on_undo(self, action: Callable[[], Any]) -> None:
        if self._wrappers:
            self._undo.append(action)

    def remember(self, table: dict[Any, Any], *keys: Any) -> None:
        """Call this before changing these entries of a dict. The undo puts them back, or deletes new ones."""
        for key in keys:
            self.on_undo(partial(table.__setitem__, key, table[key]) if key in table else partial(table.pop, key, None))

    def mark(self) -> int:
        """Give the `leaving` with which `undo` comes back to this moment."""
        return len(self._undo)

    def undo(self, leaving: int = 0) -> None:
        while len(self._undo) > leaving:
            self._undo.pop()()
        self._indices = {}

    def forget(self) -> None:
        """Free the removed slices now. They are in a reference cycle, and would wait for the garbage collector."""
        self._undo, self._indices = [], {}

    def cut(self, tensor: Tensor, cuts: Cuts) -> None:
        """Shrink a tensor, keeping its identity and layout. Only the removed slices are held for undo."""
        values = gathered(tensor)
        order, removed = self._order(values), []
        for dim, cut in cuts.items():
            stay, go = self._split(cut, values.device)
            if self._wrappers:
                removed.append((dim, stay, go, _select(values, order, dim, go)))
            values = _select(values, order, dim, stay)
        self.on_undo(partial(self._undo_cut, tensor, tensor.shape, order, removed))
        self._store(tensor, values)

    def sliced(self, tensor: Tensor, cuts: Cuts) -> Tensor:
        """A new tensor with the entries that the cuts keep."""
        for dim, cut in cuts.items():
            tensor = tensor.index_select(dim, self._split(cut, tensor.device)[0])
        return tensor

    def replace(self, tensor: Tensor, values: Tensor) -> None:
        """Give a tensor another shape and values, keeping its identity, device, type and layout."""
        old = gathered(tensor).data
        self.on_undo(partial(self._store, tensor, old))
        fresh = torch.empty_permuted(values.shape, old.dim_order(), dtype=old.dtype, device=old.device)
        self._store(tensor, fresh.copy_(values))

    def add(self, tensor: Tensor, change: Callable[[], Tensor]) -> None:
        """Add `change()` to a tensor. The undo subtracts it, which is exact only to rounding, so do this last."""

        def add(sign: int) -> None:
            if is_sharded(tensor):
                self._store(tensor, gathered(tensor).add(change(), alpha=sign).to(tensor.dtype))
            else:
                tensor.add_(change(), alpha=sign)

        add(1)
        self.on_undo(partial(add, -1))

    def scale(self, tensor: Tensor, dim: int, factors: list[float]) -> None:
        """Multiply each index along `dim` by its factor. The slices that change wait in host memory for the undo."""
        changed = [index for index, factor in enumerate(factors) if factor != 1]
        indices = torch.tensor(changed, dtype=torch.long, device=tensor.device)
        old = tensor.index_select(dim, indices)
        if self._wrappers:
            held = old.cpu()
            self.on_undo(lambda: tensor.index_copy_(dim, indices.to(tensor.device), held.to(tensor.device)))
        by = widened(old).new_tensor([factors[index] for index in changed])
        tensor.index_copy_(dim, indices, (old.movedim(dim, -1) * by).movedim(-1, dim).to(tensor.dtype))

    def assign(self, owner: Any, name: str, value: Any) -> None:
        """`setattr`, with an undo."""
        old = getattr(owner, name, _ABSENT)
        old = _ABSENT if inspect.ismethod(old) and name not in vars(owner) else old  # a method of the class
        self.on_undo(partial(vars(owner).pop, name, None) if old is _ABSENT else partial(setattr, owner, name, old))
        setattr(owner, name, value)

    def _split(self, cut: Cut, device: torch.device) -> tuple[Tensor, Tensor]:
        """The indices that stay and those that go. They are cached, since many cuts share one list."""
        key = id(cut.keep), device
        if key not in self._indices:
            stay = np.array(cut.keep, dtype=np.int64)
            go = np.delete(np.arange(cut.length), stay)
            self._indices[key] = cut.keep, from_host(stay, device), from_host(go, device)
        return self._indices[key][1:]

    def _order(self, tensor: Tensor) -> tuple[int, ...]:
        """`dim_order`, cached because it costs more than slicing a small tensor."""
        key = tensor.shape, tensor.stride()
        if key not in self._orders:
            self._orders[key] = tensor.dim_order()
        return self._orders[key]

    def _store(self, tensor: Tensor, values: Tensor) -> None:
        if self._wrappers and is_sharded(tensor):
            self._wrappers.store_sharded(tensor, values)
        else:
            tensor.set_(values)  # type: ignore[call-overload]

    def _undo_cut(self, tensor: Tensor, shape: torch.Size, order: tuple[int, ...], removed: list[Any]) -> None:
        if tensor.shape == shape:
            return
        values = gathered(tensor)
        for dim, stay, go, slices in reversed(removed):
            sizes = [shape[dim] if d == dim else size for d, size in enumerate(values.shape)]
            whole = torch.empty_permuted(sizes, order, dtype=values.dtype, device=values.device)
            values = whole.index_copy_(dim, stay, values).index_copy_(dim, go, slices)
        self._store(tensor, values)


def _select(tensor: Tensor, order: tuple[int, ...], dim: int, indices: Tensor) -> Tensor:
    """`index_select` in memory order. Fused optimizers go silently wrong if strides come to differ."""
    picked = tensor.permute(order).index_select(order.index(dim), indices)
    return picked.permute([order.index(d) for d in range(len(order))])
