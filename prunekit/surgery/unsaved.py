"""Adds to the state dict the tensors that it leaves out, once they are cut: a fresh model cannot make them again."""

from collections.abc import Iterable
from functools import partial

from torch import Tensor, nn

from ..runtime import find_attribute
from .journal import Journal


def make_persistent(journal: Journal, model: nn.Module, keys: Iterable[str]) -> None:
    """Turn each plain tensor or non-persistent buffer that a key names into an ordinary buffer."""
    for path, _, name in (key.rpartition(".") for key in keys):
        if not isinstance(module := find_attribute(model, path), nn.Module):
            continue
        if name in module._non_persistent_buffers_set:
            journal.on_undo(partial(module._non_persistent_buffers_set.add, name))
            module._non_persistent_buffers_set.remove(name)
            if hasattr(module._buffers[name], "persistent"):  # an nn.Buffer registers itself again when it is assigned
                journal.assign(module._buffers[name], "persistent", True)
        elif isinstance(tensor := vars(module).get(name), Tensor) and not tensor.requires_grad:
            journal.remember(module._buffers, name)
            journal.remember(vars(module), name)
            module._buffers[name] = tensor
            del vars(module)[name]
