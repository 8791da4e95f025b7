"""Keep labels by storage, as torch keeps values.

`flow` reads a view's labels with the view's own strides. No view, and no write through one, then needs a rule to say
where its labels go.
"""

import numpy as np

from ..labels import FREE, compact, constant, is_fixed
from ..tracing.trace import Ref


class StorageLabels:
    """The labels of one storage. They are kept compact until a view needs one for each element."""

    def __init__(self) -> None:
        self._known: dict[Ref, np.ndarray] = {}  # the compact labels of each view that was read since the last write
        self._whole: Ref | None = None  # a tensor whose labels stand for all that were written
        self._flat, self._item_size = np.zeros(0, dtype=np.int64), 0

    def read(self, ref: Ref) -> np.ndarray:
        if ref not in self._known:
            whole = self._known[self._whole] if self._whole else None
            if whole is not None and whole.size == 1:
                labels = constant(whole.item(), len(ref.shape))
            else:
                self._spread()
                labels = compact(self._window(ref)).copy()
            is_expanded = any(size > 1 and not stride for size, stride in zip(ref.shape, ref.strides, strict=True))
            # A fixed mask that is expanded fits any width.
            self._known[ref] = np.where(is_fixed(labels), FREE, labels) if is_expanded else labels
        return self._known[ref]

    def write(self, ref: Ref, labels: np.ndarray, is_new: bool) -> None:
        """Set a tensor's labels. `is_new` says that the storage holds nothing but this tensor."""
        if is_new or ref == self._whole:
            self._whole, self._flat = ref, self._flat[:0]
        else:
            self._spread()
            self._window(ref)[...] = labels
            self._whole = None
        self._known = {ref: labels}

    def _spread(self) -> None:
        if self._whole and not len(self._flat):
            self._window(self._whole)[...] = self._known[self._whole]

    def _window(self, ref: Ref) -> np.ndarray:
        """Return the tensor's part of the flat labels as a writable view, with size 1 where it is expanded."""
        if ref.item_size != self._item_size and len(self._flat):  # as between real and complex numbers
            count = len(self._flat) * self._item_size // ref.item_size
            self._flat = self._flat[np.arange(count) * ref.item_size // self._item_size]
        self._item_size = ref.item_size
        shape = [size if stride else 1 for size, stride in zip(ref.shape, ref.strides, strict=True)]
        end = ref.offset + sum((size - 1) * stride for size, stride in zip(shape, ref.strides, strict=True)) + 1
        if end > len(self._flat):
            self._flat = np.pad(self._flat, (0, end - len(self._flat)))
        strides = [stride * self._flat.itemsize for stride in ref.strides]
        return np.lib.stride_tricks.as_strided(self._flat[ref.offset :], shape, strides)
