"""Reads and replaces a size that a module keeps inside another attribute: a list, an einops layer or a config.

Several modules may share such an attribute and yet be pruned to different sizes. So surgery never changes it in place,
and gives the module its own from `with_size`.
"""

import copy
import dataclasses
from typing import Any, TypeGuard

from torch import nn

from ..runtime import find_attribute

AT = "__at__"  # `splits__at__0` names `splits[0]`, and `config__at__heads` names `config.heads`


class OwnSizes:
    """A proxy for a shared config. It holds one module's pruned sizes, and forwards every other attribute."""

    def __init__(self, shared: Any, sizes: dict[str, int]) -> None:
        vars(self).update(_shared=shared, _sizes=sizes)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._shared.__class__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._sizes[name] if name in self._sizes else getattr(self._shared, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._sizes:
            self._sizes[name] = value
        else:
            setattr(self._shared, name, value)

    def __reduce__(self) -> tuple:
        return OwnSizes, (self._shared, self._sizes)

    def __repr__(self) -> str:
        return f"{self._shared!r} with {self._sizes}"


def is_config(value: Any) -> bool:
    if isinstance(value, type | dict) or callable(value):
        return False
    return dataclasses.is_dataclass(value) or value.__class__.__name__.endswith(("Config", "Namespace", "Args"))


def is_einops_layer(value: Any) -> bool:
    return type(value).__module__.startswith("einops.") and hasattr(value, "_axes_lengths")


def is_scale(value: Any) -> TypeGuard[float]:
    """Whether an attribute that is given a size holds the scale of a softmax, and not that size itself."""
    return type(value) is float


def scale_at(scale: float, head_size: int) -> float:
    """A scale is the root of the head size or the inverse of that, so plans and state dicts store only the integer."""
    return head_size ** (0.5 if scale > 1 else -0.5)


def find_size(model: nn.Module, path: str) -> Any:
    """Return the attribute at a path that may contain `AT`, or None if there is none."""
    path, _, part = path.partition(AT)
    holder = find_attribute(model, path)
    if isinstance(holder, list | tuple) and part.isdigit():
        return holder[int(part)] if int(part) < len(holder) else None
    if part and is_einops_layer(holder):
        return holder.axes_lengths.get(part)
    return getattr(holder, part, None) if part else holder


def with_size(holder: Any, part: str, size: int) -> Any:
    """Return a copy of a list, einops layer or config in which one size is replaced."""
    if isinstance(holder, list | tuple):
        return type(holder)(size if index == int(part) else item for index, item in enumerate(holder))
    if is_einops_layer(holder):
        new = copy.copy(holder)
        new.__setstate__(holder.__getstate__() | {"axes_lengths": holder.axes_lengths | {part: size}})
        return new.train(holder.training)
    shared, sizes = (holder._shared, holder._sizes) if type(holder) is OwnSizes else (holder, {})
    return OwnSizes(shared, {**sizes, part: size})
