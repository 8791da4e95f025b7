"""Takes removed residual blocks and experts out of the forward pass, after `apply` has emptied their tensors."""

from collections.abc import Iterable, Mapping

import torch
from torch import nn

from ..layers.experts import EXPERT_MARKER, renumbering_class
from ..layers.removed import PREFIX, Skip, described, marker_of
from ..runtime import enclosing_paths, get_attribute, own_methods, stored_tensors
from .journal import Journal

Layouts = Mapping[str, tuple[tuple[int, ...], tuple[int, ...]]]  # by key: a shape, and its dimensions in memory order


def skip_modules(journal: Journal, model: nn.Module, skips: Mapping[str, str]) -> None:
    """Replace each module's `forward` with a `Skip`, and give it the marker buffer that `skips` names."""
    if not skips:
        return
    device = next(model.parameters()).device
    for path, name in skips.items():
        module = model.get_submodule(path)
        for method in _forward_methods(module):
            journal.assign(module, method, Skip(module, name))
        journal.assign(module, "extra_repr", described)
        journal.remember(module._buffers, name)
        module.register_buffer(name, torch.empty(0, device=device))
        if name == EXPERT_MARKER:
            holder = get_attribute(model, path.rpartition(".")[0])
            journal.assign(holder, "__class__", renumbering_class(holder.__class__))
    # The fused paths of torch's encoder would read the emptied weights without calling their modules.
    for module in map(model.get_submodule, {outer for path in skips for outer in enclosing_paths(path)[:-1]}):
        if isinstance(module, nn.TransformerEncoder):
            journal.assign(module, "use_nested_tensor", False)
        elif isinstance(module, nn.TransformerEncoderLayer):
            journal.assign(module, "activation_relu_or_gelu", False)


def _forward_methods(module: nn.Module) -> list[str]:
    """`forward`, and the methods that other code may put in its place, as Ultralytics does with `forward_fuse`."""
    names = ["forward", *(name for name in own_methods(type(module)) if name.startswith("forward_"))]
    # Hugging Face's kernels set `forward` again at each change of mode, so there the whole call is replaced too.
    return [*names, "_call_impl"] if hasattr(type(module), "kernel_layer_name") else names


def skips_in(keys: Iterable[str]) -> dict[str, str]:
    """The modules that a state dict marks as removed, in the form of `Plan.skips`."""
    return {path: name for path, _, name in (key.rpartition(".") for key in keys) if name.startswith(PREFIX)}


@torch.no_grad()
def restore_modules(model: nn.Module, paths: Iterable[str], layouts: Layouts) -> None:
    """Put removed modules back, with zeros for weights. There is no undo, so use it on a copy or in a sandbox."""
    for module in map(model.get_submodule, paths):
        if name := marker_of(module):
            del module._buffers[name], module.extra_repr
            for method in _forward_methods(module):
                vars(module).pop(method, None)
    for key in layouts.keys() & stored_tensors(model).keys():
        if not (tensor := get_attribute(model, key)).numel():
            tensor.set_(torch.empty_permuted(*layouts[key], dtype=tensor.dtype, device=tensor.device).zero_())
