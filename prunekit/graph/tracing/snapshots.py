"""Take a snapshot of what a model's modules hold, and restore it.

A snapshot holds references, and not the values of tensors. `sandbox` always restores one, and `guarded` does so after
an error.
"""

import dataclasses
import operator
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar

from torch import Tensor, nn

from ...runtime.interrupts import global_state, interrupts_deferred

# These keep a snapshot cheap when a module holds a data set or a long log.
MAX_DEPTH = 6  # how many containers deep it looks; docs/models.md lists this limit
MAX_ITEMS = 1000  # a longer container is restored, but the containers inside it are not
_CONTAINERS = (dict, list, set, deque)
_TORCHS = frozenset(vars(nn.Module()))
_T = TypeVar("_T")


def snapshot(model: nn.Module) -> Callable[[], None]:
    """Return a function that restores each module's class and attributes, and the contents of its containers."""
    attributes = [(module, type(module), dict(vars(module))) for module in model.modules()]
    containers, seen = [], set[int]()
    for _, kind, saved in attributes:
        for name, value in saved.items():
            if name in _TORCHS:
                if isinstance(value, _CONTAINERS):
                    containers.append((value, _items(value)))
            elif not isinstance(value, int | float | str | None):
                containers += [(x, _items(x)) for x in _containers_in(value, _package(kind), seen, MAX_DEPTH)]
    return partial(_restore, attributes, containers)


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _containers_in(value: Any, package: str, seen: set[int], depth: int) -> Iterator[Any]:
    """Yield the mutable containers in a value. Records and the module's author's objects count; a logger does not."""
    if id(value) in seen or not depth or isinstance(value, Tensor | nn.Module | type):
        return
    seen.add(id(value))
    if not isinstance(value, (*_CONTAINERS, tuple)):
        is_own = _package(type(value)) == package != "torch"
        if not (is_own or isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(value)):
            return
        value = getattr(value, "__dict__", ())
    if not isinstance(value, tuple):
        yield value
    if len(value) > MAX_ITEMS:
        return
    for item in value.values() if isinstance(value, dict) else value:
        if not isinstance(item, int | float | str | None):
            yield from _containers_in(item, package, seen, depth - 1)


def _items(container: Any) -> Any:
    """Return a container's items as a flat list. A dict gives its keys and then its values."""
    if not container:
        return ()
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _restore(attributes: list[Any], containers: list[Any]) -> None:
    for module, kind, saved in attributes:
        if type(module) is not kind:
            module.__class__ = kind
        vars(module).clear()
        vars(module).update(saved)
    for container, items in containers:
        if len(now := _items(container)) == len(items) and all(map(operator.is_, now, items)):
            continue
        container.clear()
        if isinstance(container, dict):
            for key, value in zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True):
                container[key] = value
        else:
            (container.update if isinstance(container, set) else container.extend)(items)


def guarded(model: nn.Module, work: Callable[[], _T], undo: Callable[[], Any] = lambda: None) -> _T:
    """Run `work`, and leave the model and torch as they were if it fails. `undo` restores the tensors' values.

    A `with` block is not enough: Ctrl-C can arrive while that is being entered or left.
    """
    restore_model, restore_torch = snapshot(model), global_state()
    try:
        return work()
    except BaseException as error:
        with interrupts_deferred():
            if not isinstance(error, Exception):  # end the half-entered blocks now, not when the traceback is dropped
                traceback.clear_frames(error.__traceback__)
            restore_model()
            undo()
            restore_model()
        restore_torch()
        raise
