"""How deep and how large an input may be."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import psutil
from torch import nn

from ..errors import PruneError

DEEPEST_MODULE, DEEPEST_VALUE = 64, 32


def require_shallow_model(model: nn.Module) -> None:
    if _is_deeper(model, DEEPEST_MODULE, lambda module: module.children()):
        raise PruneError(
            f"The model's modules are nested more than {DEEPEST_MODULE} deep, or one holds a module that holds it. "
            "Put a long chain of layers into one nn.Sequential, and keep a parent out of `_modules`."
        )


def require_shallow_value(value: Any, name: str) -> None:
    def parts(part: Any) -> Iterable[Any]:
        return part.values() if isinstance(part, Mapping) else part if isinstance(part, list | tuple) else ()

    if _is_deeper(value, DEEPEST_VALUE, parts):
        raise PruneError(f"{name} is nested more than {DEEPEST_VALUE} deep, or holds itself. Flatten it.")


def _is_deeper(root: Any, most: int, children: Callable[[Any], Iterable[Any]]) -> bool:
    level = [root]
    for _ in range(most + 1):
        if not (level := list({id(child): child for node in level for child in children(node)}.values())):
            return False
    return True


def require_room_for(path: str | os.PathLike) -> None:
    if (size := os.path.getsize(path)) > (memory := psutil.virtual_memory().total):
        raise PruneError(
            f"{os.fspath(path)} holds {size / 2**30:,.1f} GiB, and there are only {memory / 2**30:,.1f} GiB of memory "
            "to load it into. Save the model's weights alone, or use a larger machine."
        )
