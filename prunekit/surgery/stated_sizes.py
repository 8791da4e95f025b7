"""Size attributes that no rule knows. No weight tells their values, so an empty buffer's shape records each."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..layers.freed import is_freed_length
from ..rules import SIZE_PREFIX
from ..utils import join, stored_tensors
from .journal import Journal


def record_sizes(journal: Journal, model: nn.Module, sizes: Mapping[str, int]) -> None:
    for path, size in sizes.items():
        owner, _, name = path.rpartition(".")
        module, marker = model.get_submodule(owner), SIZE_PREFIX + name
        journal.on_undo(partial(_put_back, module, marker, module._buffers.get(marker)))
        module.register_buffer(marker, torch.empty(size, 0, device=next(model.parameters()).device))


def sizes_in(state: Mapping[str, Any]) -> dict[str, int]:
    """Those that a state dict records, by the attribute's path."""
    found = {}
    for key, value in state.items():
        owner, _, name = key.rpartition(".")
        if name.startswith(SIZE_PREFIX) and isinstance(value, Tensor) and value.dim():
            found[join(owner, name.removeprefix(SIZE_PREFIX))] = len(value)
    return found


def forget_sizes(model: nn.Module) -> None:
    """With no undo: for a copy of the model."""
    for owner, _, name in (path.rpartition(".") for path in sizes_in(stored_tensors(model))):
        del (module := model.get_submodule(owner))._buffers[SIZE_PREFIX + name]
        if is_freed_length(module, name):
            delattr(module, name)


def _put_back(module: nn.Module, marker: str, old: Tensor | None) -> None:
    if old is None:
        module._buffers.pop(marker, None)
    else:
        module._buffers[marker] = old
