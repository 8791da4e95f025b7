"""Finds from bytecode, without running it, which attributes and globals a module's own code uses.

Surgery and loading use this to tell whether an integer attribute can affect the forward pass.
"""

import inspect
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from .modules import enclosing_paths


def names_used(module: nn.Module, method: str = "forward") -> set[str]:
    """Return the names in a method, and in the methods, properties and functions that it refers to in turn."""
    names, visited, waiting = set[str](), set[FunctionType](), list(_functions(module, method, {}))
    while waiting:
        function = waiting.pop()
        if function not in visited and not (function.__module__ or "").startswith("torch."):
            visited.add(function)
            own, captured = _names_in(function.__code__), _captured(function)
            names |= own
            scope = ChainMap(captured, function.__globals__)
            waiting += [found for name in (*own, *captured) for found in _functions(module, name, scope)]
    return names


def names_around(model: nn.Module, path: str) -> set[str]:
    """Return the names in a module's forward pass and in those of its ancestors, which may read its attributes too."""
    return {name for outer in enclosing_paths(path) for name in names_used(model.get_submodule(outer))}


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield the code of each function, class and comprehension that is defined in this code, at any depth."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from (constant, *nested_code(constant))


def _captured(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # a variable that was never set
            found[name] = cell.cell_contents
    return found


def _functions(module: nn.Module, name: str, scope: Mapping[str, Any]) -> Iterator[FunctionType]:
    """Yield each function that a name could stand for. Base classes count, since `super()` reaches them."""
    for holder in (vars(module), scope, *map(vars, type(module).__mro__)):
        value = holder.get(name)
        value = value.func if isinstance(value, partial) else value
        value = value.fget if isinstance(value, property) else value
        value = value.__func__ if inspect.ismethod(value) else value
        if isinstance(value, FunctionType | staticmethod) and isinstance(value := inspect.unwrap(value), FunctionType):
            yield value


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> frozenset[str]:
    return frozenset(name for part in (code, *nested_code(code)) for name in part.co_names)
