"""Refuses a model, example or checkpoint that is too deep or too large, before it overflows the stack or the memory."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import psutil
from torch import nn

from ..errors import PruneError

MAX_MODULE_DEPTH, MAX_VALUE_DEPTH = 64, 32  # the limits that docs/models.md states


def require_shallow_model(model: nn.Module) -> None:
    if _is_deeper(model, MAX_MODULE_DEPTH, lambda module: module.children()):
        raise PruneError(
            f"The model's modules are nested more than {MAX_MODULE_DEPTH} deep, or one holds a module that holds it. "
            "Put a long chain of layers into one nn.Sequential, and keep a parent out of `_modules`."
        )


def require_shallow_value(value: Any, name: str) -> None:
    if _is_deeper(value, MAX_VALUE_DEPTH, _items):
        raise PruneError(f"{name} is nested more than {MAX_VALUE_DEPTH} deep, or holds itself. Flatten it.")


def _items(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping):
        return value.values()
    return value if isinstance(value, list | tuple) else ()


def _is_deeper(root: Any, max_depth: int, children: Callable[[Any], Iterable[Any]]) -> bool:
    level = {id(root): root}
    for _ in range(max_depth + 1):
        level = {id(child): child for node in level.values() for child in children(node)}
    return bool(level)


def require_room_for(path: str | os.PathLike) -> None:
    size, memory = os.path.getsize(path), psutil.virtual_memory().total
    if size > memory:
        raise PruneError(
            f"{os.fspath(path)} holds {size / 2**30:,.1f} GiB, and there are only {memory / 2**30:,.1f} GiB of memory "
            "to load it into. Save the model's weights alone, or use a larger machine."
        )
