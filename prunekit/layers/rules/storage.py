"""Finds the tensors that are stored behind a layer's weight.

That is usually the weight itself. Under a parametrization, `weight_norm`, `spectral_norm` or `torch.nn.utils.prune`,
the weight is computed from other tensors, and a prune must cut those instead.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from ...errors import Misfit
from ...runtime import find_attribute, get_attribute


class Storage(NamedTuple):
    """The tensors behind one weight, as paths from the layer that owns it."""

    main: str  # the one that has the weight's shape
    mask: str | None = None  # that of torch.nn.utils.prune
    gain: str | None = None  # weight_norm's g
    singular: tuple[str, str] | None = None  # spectral_norm's u and v
    dim: int = 0  # the dimension that spectral_norm's u runs along

    @property
    def renormalised(self) -> bool:
        return bool(self.gain or self.singular)

    def cut_together(self, owner: nn.Module, dim: int) -> Iterator[tuple[str, int]]:
        """Yield the path and dimension of each tensor that shrinks with this dimension of the weight."""
        yield self.main, dim
        if self.mask:
            yield self.mask, dim
        if self.gain and (gain := get_attribute(owner, self.gain)).dim() and gain.shape[dim] > 1:
            yield self.gain, dim
        if self.singular:
            yield self.singular[0 if dim == self.dim else 1], 0


def storage_of(owner: nn.Module, name: str) -> Storage | None:
    """Return what is stored behind a layer's tensor, or None if that is computed in some unknown way."""
    if name in owner._parameters or name in owner._buffers:
        return Storage(name)
    if parametrize.is_parametrized(owner, name):
        root = f"parametrizations.{name}"
        steps = list(get_attribute(owner, root))
        if len(steps) == 1 and isinstance(steps[0], parametrizations._WeightNorm):
            return Storage(f"{root}.original1", gain=f"{root}.original0")
        if len(steps) == 1 and isinstance(steps[0], parametrizations._SpectralNorm) and hasattr(steps[0], "_u"):
            return Storage(f"{root}.original", singular=(f"{root}.0._u", f"{root}.0._v"), dim=steps[0].dim)
        if get_attribute(owner, root).is_tensor:  # the proof locks it unless the parametrization is elementwise
            return Storage(f"{root}.original")
    for hook in owner._forward_pre_hooks.values():
        if isinstance(hook, WeightNorm) and hook.name == name:
            return Storage(f"{name}_v", gain=f"{name}_g")
        if isinstance(hook, SpectralNorm) and hook.name == name:
            return Storage(f"{name}_orig", singular=(f"{name}_u", f"{name}_v"), dim=hook.dim)
        if isinstance(hook, BasePruningMethod) and hook._tensor_name == name:
            return Storage(f"{name}_orig", mask=f"{name}_mask")
    return None


def owner_path(key: str) -> str:
    """Return the path of the layer that a stored tensor belongs to, even under a parametrization."""
    steps = key.split(".")
    return ".".join(steps[: steps.index("parametrizations") if "parametrizations" in steps else -1])


def is_parametrized(key: str) -> bool:
    return "parametrizations" in key.split(".")


def shape_of(owner: nn.Module, name: str, dims: int) -> torch.Size:
    """Return a weight's shape without computing the weight, which under `spectral_norm` would change its state."""
    storage = storage_of(owner, name)
    weight = find_attribute(owner, storage.main if storage else name)
    if not isinstance(weight, Tensor) or weight.dim() != dims:
        raise Misfit(f"it has no `{name}` of {dims} dimensions")
    return weight.shape


def renormalised_weights(owner: nn.Module) -> Iterator[Storage]:
    hooked = [hook.name for hook in owner._forward_pre_hooks.values() if isinstance(hook, WeightNorm | SpectralNorm)]
    parametrized = list(get_attribute(owner, "parametrizations")) if parametrize.is_parametrized(owner) else []
    for name in hooked + parametrized:
        storage = storage_of(owner, name)
        if storage and storage.renormalised:
            yield storage


@torch.no_grad()
def refresh(owner: nn.Module) -> None:
    """Recompute the plain `weight` attribute that the hook-based wrappers keep."""
    for hook in owner._forward_pre_hooks.values():
        if isinstance(hook, SpectralNorm):
            setattr(owner, hook.name, hook.compute_weight(owner, do_power_iteration=False))
        elif isinstance(hook, WeightNorm | BasePruningMethod):
            hook(owner, None)
