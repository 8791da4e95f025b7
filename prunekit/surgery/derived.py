"""Keeps up to date what modules compute from their weights and store, when `apply` cuts those weights.

That is the weight of a `weight_norm` or `spectral_norm`, an RNN's flat weights, and caches that `eval()` fills.
"""

from collections.abc import Callable, Iterable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layers.rules import Storage, owner_path, refresh, renormalised_weights
from ..runtime import floats_in, get_attribute, join
from ..runtime.distributed import gathered
from .journal import Journal
from .plan import Located


def has_derived_tensors(module: nn.Module) -> bool:
    has_hooks = bool(module._forward_pre_hooks) or "parametrizations" in module._modules
    return has_hooks or isinstance(module, nn.RNNBase) or _has_cache(module)


def _has_cache(module: nn.Module) -> bool:
    """Whether the module's own `train` may have stored something computed from its weights, such as LeViT's biases."""
    if module.training or type(module).train is nn.Module.train or not module._parameters:
        return False
    return bool(floats_in([value for name, value in vars(module).items() if not name.startswith("_")]))


def refresh_derived(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        refresh(module)
        if isinstance(module, nn.RNNBase):
            module._init_flat_weights()
        if _has_cache(module):
            modes = {inner: inner.training for inner in module.modules()}
            module.train(True)
            module.train(False)
            for inner, mode in modes.items():
                inner.training = mode


def set_weight(model: nn.Module, key: str, weight: Tensor) -> Callable[[], None]:
    """Give the layer that stores `key` this weight, as nearly as its parametrization allows. Returns the undo."""
    parameter, path = get_attribute(model, key), owner_path(key)
    owner, before = model.get_submodule(path), {parameter: parameter.clone()}
    parameter.copy_(weight)
    for storage in (each for each in renormalised_weights(owner) if join(path, each.main) == key):
        others = [get_attribute(owner, name) for name in storage.singular or [storage.gain or ""]]
        before |= {tensor: tensor.clone() for tensor in others}
        if storage.singular:
            _power_iteration(Journal(), parameter, storage.dim, *others)
        else:
            others[0].copy_(_norms(parameter, others[0]))

    def undo() -> None:
        for tensor, values in before.items():
            tensor.copy_(values)

    return undo


def renormaliser(journal: Journal, owner: nn.Module, storage: Storage, tensors: Located) -> Callable[[], None]:
    """Call this before the cut. Its result corrects a weight_norm's gain, or a spectral_norm's vectors, afterwards."""
    weight = get_attribute(owner, storage.main)
    if storage.singular:
        vectors = (get_attribute(owner, path) for path in storage.singular)
        return partial(_power_iteration, journal, weight, storage.dim, *vectors)
    # The gain makes up for the removed entries' share of the norm, so the kept weights keep their values.
    gain = get_attribute(owner, storage.gain or "")
    ratio = gathered(gain) / _norms(weight, gain)
    if gain in tensors:
        ratio = journal.sliced(ratio, tensors[gain][1])
    return lambda: journal.replace(gain, ratio * _norms(weight, gain))


def _norms(weight: Tensor, gain: Tensor) -> Tensor:
    dims = [dim for dim in range(weight.dim()) if not gain.dim() or gain.shape[dim] == 1]
    return torch.linalg.vector_norm(gathered(weight), dim=dims, keepdim=bool(gain.dim()))


def _power_iteration(journal: Journal, weight: Tensor, dim: int, u: Tensor, v: Tensor) -> None:
    matrix = gathered(weight).movedim(dim, 0).flatten(1)
    left = u
    for _ in range(15):  # as many steps as torch's spectral_norm starts with
        right = F.normalize(matrix.T @ left, dim=0)
        left = F.normalize(matrix @ right, dim=0)
    journal.replace(u, left)
    journal.replace(v, right)
