"""Apply a plan. The proof, the timer, a prune and loading all cut through here."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from ..errors import PruneError
from ..graph.tracing.sandbox import sandbox
from ..layers.head_sizes import freed_class, is_freed_length
from ..layers.own_sizes import AT, with_size
from ..layers.removed import running_modules
from ..layers.rules import KIND, Storage, is_depthwise, looks_depthwise, owner_path, refresh, renormalised_weights
from ..runtime import find_attribute, floats_in, get_attribute, stored_tensors
from ..runtime.distributed import gathered
from .blocks import skip_modules
from .journal import Cuts, Journal
from .optimizers import restart_curvature, state_cuts
from .plan import Plan
from .reported_widths import follow_widths
from .size_buffers import record_sizes
from .unsaved import make_persistent

Located = Mapping[Tensor, tuple[str, Cuts]]


def locate(plan: Plan, models: Mapping[str, nn.Module]) -> dict[Tensor, tuple[str, Cuts]]:
    """The tensors that a plan cuts, checked against the lengths that it expects. Messages use the models' keys."""
    found: dict[Tensor, tuple[str, Cuts]] = {}
    for (role, model), (key, cuts) in itertools.product(models.items(), plan.by_key().items()):
        tensor, (owner, _, name) = find_attribute(model, key), key.rpartition(".")
        if tensor is None and name in getattr(find_attribute(model, owner), "_buffers", ()):
            continue  # a state buffer that is not filled yet
        shape = tuple(getattr(tensor, "shape", ()))
        for _, dim, length, _ in cuts.values():
            if shape[dim : dim + 1] != (length,):
                state = "is missing" if tensor is None else f"has shape {shape}"
                raise PruneError(
                    f"`{key}` of {role} {state}, where the pruner expects {length} along dimension {dim}. "
                    "If it was resized elsewhere, make a new Pruner, or load its state from the same moment."
                )
        found[tensor] = key, cuts
    return found


@torch.no_grad()
def apply(
    plan: Plan,
    model: nn.Module,
    journal: Journal | None = None,
    optimizers: Sequence[Optimizer] = (),
    followers: Mapping[str, nn.Module] | None = None,
) -> None:
    """Validate everything, then cut tensor by tensor, so that no second copy of the model exists.

    Without the journal of a transaction there is no undo, which suits stand-in weights.
    """
    models = {"the model": model, **(followers or {})}
    tensors = locate(plan, models)
    states = dict(state_cuts(optimizers, tensors))
    emptied = [tensor for tensor, (_, cuts) in tensors.items() if not all(cut.keep for cut in cuts.values())]
    updates = [follow_widths(each, set(emptied), plan.sizes) for each in models.values() if journal and tensors]
    journal = journal or Journal()
    paths = dict.fromkeys(owner_path(key) for key, cuts in tensors.values() if all(cut.keep for cut in cuts.values()))
    owners = [module for m in models.values() for module in map(m.get_submodule, paths) if _derives_tensors(module)]
    weights = [(owner, storage) for owner in owners for storage in renormalised_weights(owner)]
    weights = [(owner, storage) for owner, storage in weights if get_attribute(owner, storage.main) in tensors]
    journal.on_undo(partial(rederive, owners))
    renormalise = [_renormaliser(journal, owner, storage, tensors) for owner, storage in weights]
    for tensor, (_, cuts) in tensors.items():
        _cut_with_gradient(journal, tensor, cuts, states)
    for tensor, cuts in states.items():
        if tensor not in tensors:
            journal.cut(tensor, cuts)
    for finish in renormalise:
        finish()
    for tensor in emptied:  # or DistributedDataParallel would wait for their gradients
        journal.assign(tensor, "grad", None)
        journal.assign(tensor, "requires_grad", False)
    for each in models.values():
        make_persistent(journal, each, [key for key, cuts in tensors.values() if all(x.keep for x in cuts.values())])
        _set_sizes(journal, each, plan.sizes)
        record_sizes(journal, each, {path: plan.sizes[path] for path in plan.stated})
        skip_modules(journal, each, plan.skips)
    for update in updates:
        update(journal)
    rederive(owners)
    restart_curvature(journal, optimizers, tensors)


@contextmanager
def trial(plan: Plan, model: nn.Module) -> Iterator[None]:
    """Inside, the plan is applied to stand-in weights. Afterwards the model is as it was."""
    with sandbox(model, fused=True):
        apply(plan, model)
        yield


def _set_sizes(journal: Journal, model: nn.Module, sizes: Mapping[str, Any]) -> None:
    places = [(get_attribute(model, path.rpartition(".")[0]), path.rpartition(".")[2]) for path in sizes]
    convs = {owner: is_depthwise(owner) for owner, _ in places if isinstance(owner, nn.modules.conv._ConvNd)}
    for (owner, name), size in zip(places, sizes.values(), strict=True):
        name, _, part = name.partition(AT)
        if part:
            size = with_size(getattr(owner, name), part, size)
        elif not isinstance(size, int):
            size = type(getattr(owner, name))(size)
        elif is_freed_length(owner, name):
            journal.assign(owner, "__class__", freed_class(owner.__class__))
        journal.assign(owner, name, size)
    for conv, depthwise in convs.items():
        if looks_depthwise(conv) != depthwise:
            journal.assign(conv, KIND, depthwise)


def _derives_tensors(module: nn.Module) -> bool:
    has_hooks = bool(module._forward_pre_hooks) or "parametrizations" in module._modules
    return has_hooks or isinstance(module, nn.RNNBase) or _has_cache(module)


def _has_cache(module: nn.Module) -> bool:
    """Whether its own `train` may have stored something that it computed from its weights, as LeViT's biases are."""
    if module.training or type(module).train is nn.Module.train or not module._parameters:
        return False
    return bool(floats_in([value for name, value in vars(module).items() if not name.startswith("_")]))


def rederive(modules: Iterable[nn.Module]) -> None:
    """Bring up to date what modules derive from their weights."""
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


def _cut_with_gradient(journal: Journal, tensor: Tensor, cuts: Cuts, states: dict[Tensor, Cuts]) -> None:
    gradient = tensor.grad if tensor.is_leaf else None
    if gradient is None:
        journal.cut(tensor, cuts)
        return
    journal.assign(tensor, "grad", None)
    journal.cut(tensor, cuts)
    if gradient.is_sparse:
        for dim, cut in cuts.items():
            gradient = gradient.index_select(dim, journal.indices(cut, gradient.device)[0])
    else:
        journal.cut(gradient, states.pop(gradient, cuts))
    journal.assign(tensor, "grad", gradient)


def _renormaliser(journal: Journal, owner: nn.Module, storage: Storage, tensors: Located) -> Any:
    """What to do to a weight_norm's gain, or a spectral_norm's vectors, once the weight is cut."""
    weight = get_attribute(owner, storage.main)
    if storage.singular:
        vectors = (get_attribute(owner, path) for path in storage.singular)
        return partial(_estimate_singular_vectors, journal, weight, storage.dim, *vectors)
    # The gain makes up for the removed entries' share of the norm, so the kept weights keep their values.
    gain = get_attribute(owner, storage.gain or "")
    dims = [dim for dim in range(weight.dim()) if not gain.dim() or gain.shape[dim] == 1]

    def norm() -> Tensor:
        return torch.linalg.vector_norm(gathered(weight), dim=dims, keepdim=bool(gain.dim()))

    ratio = gathered(gain) / norm()
    for dim, cut in tensors[gain][1].items() if gain in tensors else ():
        ratio = ratio.index_select(dim, journal.indices(cut, gain.device)[0])
    return lambda: journal.replace(gain, ratio * norm())


def _estimate_singular_vectors(journal: Journal, weight: Tensor, dim: int, u: Tensor, v: Tensor) -> None:
    matrix = gathered(weight).movedim(dim, 0).flatten(1)
    left = u
    for _ in range(15):
        right = F.normalize(matrix.T @ left, dim=0)
        left = F.normalize(matrix @ right, dim=0)
    journal.replace(u, left)
    journal.replace(v, right)


@torch.no_grad()
def set_values(model: nn.Module, values: Mapping[str, Tensor]) -> None:
    """Of every parameter and buffer, by the keys of `stored_tensors`."""
    for key, tensor in stored_tensors(model).items():
        if tensor.numel():  # an empty buffer only records a size, and `values` may lack it
            tensor.copy_(values[key])
    rederive(running_modules(model))
