"""What stays in a model once surgery has removed a residual branch.

The user's code around the branch still runs. So each of the branch's modules gets `Skip` as its `forward`, and returns
`Absent` in place of a tensor. That passes through every function at no cost, and drops out of the residual sum. An
empty buffer, the marker, records the removal in the state dict.
"""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import PruneError

PREFIX, VERSION = "_removed_v", 1  # a marker's name starts with these, and goes on with the words below
BRANCH, NONE, TUPLE, CACHE, NO_COPY = "branch", "None", "tuple", "cache", "nocopy"


class _Source(NamedTuple):
    """Describes the tensor that entered the branch."""

    shape: Any
    dtype: Any
    device: Any


class Absent:
    """The result of a removed module."""

    def __init__(self, source: _Source | None, no_copy: bool = False) -> None:
        self._source, self._no_copy = source, no_copy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("add_", "__iadd__") and isinstance(args[0], Tensor):
            return args[0]
        if name in ("add", "__add__", "__radd__") and len(args) == 2:
            return _sum(*args) if isinstance(args[0], Absent) else _sum(args[1], args[0])
        return _absent_among([*args, *(kwargs or {}).values()])

    def __add__(self, other: Any) -> Any:
        return _sum(self, other)

    __radd__ = __iadd__ = add = add_ = __add__

    def _same(self, *args: Any, **kwargs: Any) -> "Absent":
        return self

    __call__ = __getitem__ = __neg__ = __sub__ = __pow__ = __matmul__ = __rmatmul__ = _same
    __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _same

    def __getattr__(self, name: str) -> "Absent":
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __iter__(self) -> Any:
        raise PruneError("code outside a removed block reads its shape or values, so that block must stay")

    __bool__ = __iter__

    def __repr__(self) -> str:
        return "<the result of a removed block>"


def _sum(absent: Absent, other: Any) -> Any:
    if isinstance(other, Tensor):
        # The code after the sum may write to it, as an in-place ReLU does, or a dropout in training alone.
        return other if absent._no_copy and not other.requires_grad else other.clone()
    return other if isinstance(other, tuple) else absent


def _absent_among(values: Sequence[Any]) -> Absent:
    for value in values:
        if isinstance(value, Absent):
            return value
    for value in values:
        if isinstance(value, Tensor):
            return Absent(_Source(value.shape, value.dtype, value.device))
    return Absent(None)


def marker(results: Sequence[str], as_tuple: bool, cache: bool, no_copy: bool) -> str:
    """Name the marker of a removed module. The name tells `Skip` what the module returns, also after loading.

    Each result is BRANCH, NONE or the name of an argument that is handed back.
    """
    flags = [word for word, is_set in ((CACHE, cache), (TUPLE, as_tuple), (NO_COPY, no_copy)) if is_set]
    return "__".join([f"{PREFIX}{VERSION}", *flags, *results])


def marker_of(module: nn.Module) -> str | None:
    return next((name for name in module._buffers if name.startswith(PREFIX)), None)


class Skip:
    """The `forward` of a removed module."""

    def __init__(self, module: nn.Module, name: str) -> None:
        version, *words = name.split("__")
        if version != f"{PREFIX}{VERSION}":
            raise PruneError(f"`{name}` marks a removed block in a newer format. Upgrade prunekit.")
        self.as_tuple, self.no_copy = TUPLE in words, NO_COPY in words
        self.results = [word for word in words if word not in (TUPLE, CACHE, NO_COPY)]
        self.positions = {word: n - 1 for n, word in enumerate(inspect.signature(type(module).forward).parameters)}
        self.cache_index = cache_index(module) if CACHE in words else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        absent = Absent(_absent_among(given)._source, self.no_copy)
        if self.cache_index is not None and absent._source is not None:
            for value in given:
                if hasattr(type(value), "get_seq_length"):
                    _advance(value, self.cache_index, absent._source)
        results = [absent if word == BRANCH else self._argument(word, args, kwargs) for word in self.results]
        return tuple(results) if self.as_tuple else results[0]

    def _argument(self, name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        position = self.positions.get(name, len(args))  # NONE names no argument, and so gives None
        return args[position] if position < len(args) else kwargs.get(name)


def cache_index(module: nn.Module) -> int | None:
    """Return the place in the key-value cache of the Hugging Face attention in this module, if there is one."""
    return next((index for m in module.modules() if isinstance(index := getattr(m, "layer_idx", None), int)), None)


def _advance(cache: Any, index: int, source: _Source) -> None:
    """Cache one zero for each token, since the model may read its position from the removed layer's cache."""
    entry = torch.zeros(source.shape[0], 1, source.shape[1], 1, dtype=source.dtype, device=source.device)
    getattr(cache, "self_attention_cache", cache).update(entry, entry, index)


def described() -> str:
    """The `extra_repr` of a removed module."""
    return "removed"


def running_modules(model: nn.Module) -> dict[nn.Module, str]:
    """Map each module to its path, leaving out the removed modules and those inside them."""
    removed = tuple(f"{path}." for path, module in model.named_modules() if marker_of(module))
    return {module: path for path, module in model.named_modules() if not f"{path}.".startswith(removed)}
