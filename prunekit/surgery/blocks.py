"""Take modules out of the forward pass, and put them back."""

from collections.abc import Iterable, Mapping

import torch
from torch import nn

from ..layers.removed import PREFIX, Skip, described, marker_of
from ..runtime import get_attribute, own_methods, stored_tensors
from .journal import Journal

Layouts = Mapping[str, tuple[tuple[int, ...], tuple[int, ...]]]  # by key: a shape, and its dimensions in memory order


def skip_modules(journal: Journal, model: nn.Module, skips: Mapping[str, str]) -> None:
    """`skips` gives each module's marker."""
    device = next(model.parameters()).device
    for path, name in skips.items():
        module = model.get_submodule(path)
        for method in _forward_methods(module):
            journal.assign(module, method, Skip(module, name))
        journal.assign(module, "extra_repr", described)
        journal.on_undo(lambda module=module, name=name: module._buffers.pop(name, None))  # type: ignore[misc]
        module.register_buffer(name, torch.empty(0, device=device))
    # The encoder's fused paths read the weights themselves.
    for path, module in model.named_modules() if skips else ():
        if isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer) and any(
            skipped.startswith(f"{path}." if path else "") for skipped in skips
        ):
            fast = "use_nested_tensor" if isinstance(module, nn.TransformerEncoder) else "activation_relu_or_gelu"
            journal.assign(module, fast, False)


def _forward_methods(module: nn.Module) -> list[str]:
    """Code may put another in the place of `forward`, as Ultralytics does with `forward_fuse`.

    Hugging Face's kernels set `forward` again at each change of mode, so there the whole call is replaced too.
    """
    others = [name for name in own_methods(type(module)) if name.startswith("forward_")]
    return ["forward", *others, *["_call_impl"] * hasattr(type(module), "kernel_layer_name")]


def skips_in(keys: Iterable[str]) -> dict[str, str]:
    """The removed modules of a state dict."""
    return {path: name for path, _, name in (key.rpartition(".") for key in keys) if name.startswith(PREFIX)}


@torch.no_grad()
def restore_modules(model: nn.Module, paths: Iterable[str], layouts: Layouts) -> None:
    """With zeros for weights, and no undo: for a copy of the model, or for stand-ins."""
    for module in map(model.get_submodule, paths):
        if name := marker_of(module):
            del module._buffers[name], module.extra_repr
            for method in _forward_methods(module):
                vars(module).pop(method, None)
    for key in layouts.keys() & stored_tensors(model).keys():
        if not (tensor := get_attribute(model, key)).numel():
            tensor.set_(torch.empty_permuted(*layouts[key], dtype=tensor.dtype, device=tensor.device).zero_())
