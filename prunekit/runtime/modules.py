"""Helpers for an `nn.Module`: dotted paths into it, the tensors that it stores, and whose code it runs.

A path is a name as in `named_modules()`, where the model's own is empty. A key is the path of a tensor.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from operator import attrgetter
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn


def get_attribute(module: nn.Module, path: str) -> Any:
    return attrgetter(path)(module) if path else module


def find_attribute(module: nn.Module, path: str) -> Any:
    """Like `get_attribute`, but return None if any step of the path is missing."""
    with suppress(AttributeError):
        return get_attribute(module, path)


def join(*paths: str) -> str:
    return ".".join(path for path in paths if path)


def enclosing_paths(path: str) -> list[str]:
    """For "a.b", return "", "a" and "a.b"."""
    steps = path.split(".") if path else []
    return [".".join(steps[:end]) for end in range(len(steps) + 1)]


def plain_name(path: str) -> str:
    """Strip from a path the steps that compile and checkpoint wrappers add."""
    return ".".join(step for step in path.split(".") if step not in ("_orig_mod", "_checkpoint_wrapped_module"))


def slots(model: nn.Module) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Yield each parameter and buffer as (key, the dict that holds it, its name there), so it can be replaced."""
    for path, module in model.named_modules():
        for table in (module._parameters, module._buffers):
            for name, tensor in table.items():
                if tensor is not None:
                    yield join(path, name), table, name


def plain_slots(model: nn.Module) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Like `slots`, for the tensors that are ordinary attributes."""
    for path, module in model.named_modules():
        yield from ((join(path, name), vars(module), name) for name, x in vars(module).items() if isinstance(x, Tensor))


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers by key. A tied tensor is listed under each of its keys."""
    return {key: table[name] for key, table, name in slots(model)}


def frozen_parameters(model: nn.Module) -> set[str]:
    return {key for key, parameter in model.named_parameters(remove_duplicate=False) if not parameter.requires_grad}


@torch.inference_mode(False)
def leave_inference_mode(model: nn.Module) -> None:
    """Make the model's inference tensors ordinary ones, in place, so that they can be resized and trained."""
    tensors = {table[name] for _, table, name in (*slots(model), *plain_slots(model))}
    for tensor in filter(torch.is_inference, tensors):
        copy = tensor.detach().clone()
        copy = nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copy
        vars(copy).update(vars(tensor))
        torch.utils.swap_tensors(tensor, copy)


def full_precision(model: nn.Module, device: torch.device | None = None) -> AbstractContextManager[None]:
    """Switch off the user's autocast on the model's devices, and on another that works on it."""
    return without_autocast([*(parameter.device for parameter in model.parameters()), *([device] if device else [])])


@contextmanager
def without_autocast(devices: Iterable[torch.device]) -> Iterator[None]:
    with ExitStack() as stack:
        for kind in filter(torch.amp.is_autocast_available, {device.type for device in devices}):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def is_a(value: Any, class_name: str) -> bool:
    """Like `isinstance`, but by the class's name, so that it need not be imported."""
    return any(base.__name__ == class_name for base in type(value).__mro__)


def is_torchs(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.")


def own_methods(kind: type) -> dict[str, FunctionType]:
    """Return the methods of a module's class, except those that it inherits from torch."""
    members: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        members |= dict.fromkeys(vars(base)) if base.__module__.startswith("torch.") else vars(base)
    return {name: member for name, member in members.items() if isinstance(member, FunctionType)}


def is_stock(module: nn.Module) -> bool:
    """Whether the module's forward pass is torch's own, as it is in a subclass with only a new constructor."""
    methods = (getattr(type(module), name, nn.Module.forward) for name in ("forward", "_conv_forward"))
    return all(method.__module__.startswith("torch.nn.modules.") for method in methods)
