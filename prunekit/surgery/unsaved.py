"""Tensors that a state dict leaves out. Once one is cut, a fresh model cannot make it again, so it must be saved."""

from collections.abc import Iterable
from functools import partial

from torch import Tensor, nn

from ..runtime import find_attribute
from .journal import Journal


def make_persistent(journal: Journal, model: nn.Module, keys: Iterable[str]) -> None:
    """Each key that names a plain tensor or a non-persistent buffer becomes an ordinary buffer."""
    for path, _, name in (key.rpartition(".") for key in keys):
        if not isinstance(module := find_attribute(model, path), nn.Module):
            continue
        if name in module._non_persistent_buffers_set:
            journal.on_undo(partial(module._non_persistent_buffers_set.add, name))
            module._non_persistent_buffers_set.remove(name)
            if hasattr(module._buffers[name], "persistent"):  # an nn.Buffer registers itself again when it is assigned
                journal.assign(module._buffers[name], "persistent", True)
        elif isinstance(tensor := vars(module).get(name), Tensor) and not tensor.requires_grad:
            journal.on_undo(partial(_make_plain, module, name, tensor))
            module._buffers[name] = tensor
            del vars(module)[name]


def _make_plain(module: nn.Module, name: str, tensor: Tensor) -> None:
    module._buffers.pop(name, None)
    vars(module)[name] = tensor
