"""Which names a module's own code uses, found from its bytecode without running it."""

import inspect
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType, FunctionType
from typing import Any

from torch import nn


def names_used(module: nn.Module, method: str = "forward") -> set[str]:
    """The attributes and globals in a method, and in the methods, properties and functions that it names in turn."""
    names, visited, waiting = set[str](), set[FunctionType](), list(_functions(module, method, {}))
    while waiting:
        if (function := waiting.pop()) not in visited and not (function.__module__ or "").startswith("torch."):
            visited.add(function)
            names |= (own := _names_in(function.__code__))
            captured = _captured(function)
            scope = ChainMap(captured, function.__globals__)
            waiting += [found for name in (*own, *captured) for found in _functions(module, name, scope)]
    return names


def names_around(model: nn.Module, path: str) -> set[str]:
    """Those of a module's forward pass and of the ones around it, which may read its attributes too."""
    steps = path.split(".")
    return set().union(*(names_used(model.get_submodule(".".join(steps[:n]))) for n in range(len(steps) + 1)))


def _captured(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # a variable that was never set
            found[name] = cell.cell_contents
    return found


def _functions(module: nn.Module, name: str, scope: Mapping[str, Any]) -> Iterator[FunctionType]:
    """All that the name could stand for. Those of base classes count, since `super()` reaches them."""
    for holder in (vars(module), scope, *map(vars, type(module).__mro__)):
        value = holder.get(name)
        value = value.func if isinstance(value, partial) else value
        value = value.fget if isinstance(value, property) else value.__func__ if inspect.ismethod(value) else value
        if isinstance(value, FunctionType | staticmethod) and isinstance(value := inspect.unwrap(value), FunctionType):
            yield value


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> frozenset[str]:
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names_in(constant))
    return frozenset({*code.co_names, *inner})
