"""Paths into a module, and the tensors that it stores."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from operator import attrgetter
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn


def get_attribute(module: nn.Module, path: str) -> Any:
    return attrgetter(path)(module) if path else module


def find_attribute(module: nn.Module, path: str) -> Any:
    """None if any step is missing."""
    with suppress(AttributeError):
        return get_attribute(module, path)


def join(*paths: str) -> str:
    return ".".join(path for path in paths if path)


def enclosing_paths(path: str) -> list[str]:
    """From the model's own, which is empty, down to this one."""
    steps = path.split(".") if path else []
    return [".".join(steps[:end]) for end in range(len(steps) + 1)]


def plain_name(path: str) -> str:
    """A module's or tensor's path without the steps that compile and checkpoint wrappers add."""
    return ".".join(step for step in path.split(".") if step not in ("_orig_mod", "_checkpoint_wrapped_module"))


def slots(model: nn.Module) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each parameter and buffer as (key, the table that holds it, its name there)."""
    for path, module in model.named_modules():
        for table in (module._parameters, module._buffers):
            for name, tensor in table.items():
                if tensor is not None:
                    yield join(path, name), table, name


def plain_slots(model: nn.Module) -> Iterator[tuple[str, dict[str, Any], str]]:
    """The same for the tensors that are ordinary attributes."""
    for path, module in model.named_modules():
        yield from ((join(path, name), vars(module), name) for name, x in vars(module).items() if isinstance(x, Tensor))


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers by key. A tied tensor is listed under each of its keys."""
    return {key: table[name] for key, table, name in slots(model)}


def frozen_parameters(model: nn.Module) -> set[str]:
    """Their keys."""
    return {key for key, parameter in model.named_parameters(remove_duplicate=False) if not parameter.requires_grad}


@torch.inference_mode(False)
def leave_inference_mode(model: nn.Module) -> None:
    """A tensor that was made under inference_mode cannot be resized or trained. Each keeps its identity and values."""
    for tensor in {
        table[name] for _, table, name in (*slots(model), *plain_slots(model)) if table[name].is_inference()
    }:
        copy = tensor.detach().clone()
        copy = nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copy
        vars(copy).update(vars(tensor))
        torch.utils.swap_tensors(tensor, copy)


@contextmanager
def full_precision(model: nn.Module) -> Iterator[None]:
    """Switch off the user's autocast on the model's devices."""
    with ExitStack() as stack:
        for kind in filter(torch.amp.is_autocast_available, {p.device.type for p in model.parameters()}):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def is_a(value: Any, class_name: str) -> bool:
    """By name, so that the class need not be imported."""
    return any(base.__name__ == class_name for base in type(value).__mro__)


def is_torchs(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.")


def own_methods(kind: type) -> dict[str, FunctionType]:
    """Those that a module's class does not inherit from torch."""
    found = {name: (base, x) for base in reversed(kind.__mro__) for name, x in vars(base).items()}
    return {
        name: x
        for name, (base, x) in found.items()
        if isinstance(x, FunctionType) and not base.__module__.startswith("torch.")
    }


def is_stock(module: nn.Module) -> bool:
    """Whether it computes with torch's own code, as a subclass with only a new constructor does."""
    methods = (getattr(type(module), name, nn.Module.forward) for name in ("forward", "_conv_forward"))
    return all(method.__module__.startswith("torch.nn.modules.") for method in methods)
