"""Carries out a `Plan` on a model, in place. Pruning, loading, timing and the proof all cut through `apply`.

Each parameter keeps its identity. Its gradient, its optimizer state and its copies in the followers shrink with it.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..errors import PruneError
from ..graph.tracing.sandbox import sandbox
from ..layers.head_sizes import freed_class, is_freed_length
from ..layers.own_sizes import AT, is_scale, scale_at, with_size
from ..layers.removed import running_modules
from ..layers.rules import KIND, is_depthwise, looks_depthwise, owner_path, renormalised_weights
from ..runtime import find_attribute, get_attribute, stored_tensors
from .blocks import skip_modules
from .derived import has_derived_tensors, refresh_derived, renormaliser
from .journal import Journal
from .optimizers import restart_lbfgs, state_cuts
from .plan import Cuts, Located, Plan
from .reported_widths import follow_widths
from .size_buffers import is_recorded, record_sizes
from .unsaved import make_persistent


def locate(plan: Plan, models: Mapping[str, nn.Module]) -> Located:
    """Find the tensors that a plan cuts, and check their lengths. `models` is keyed by what a message calls each."""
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

    Only the journal of a `transaction` can undo this. Leave it out for weights that are thrown away afterwards.
    """
    models = {"the model": model, **(followers or {})}
    tensors = locate(plan, models)
    states = dict(state_cuts(optimizers, tensors))
    emptied = {tensor for tensor, (_, cuts) in tensors.items() if not all(cut.keep for cut in cuts.values())}
    shrunk_keys = [key for tensor, (key, _) in tensors.items() if tensor not in emptied]
    width_updates = [follow_widths(each, emptied, plan.sizes) for each in models.values() if journal and tensors]
    journal = journal or Journal()
    paths = dict.fromkeys(map(owner_path, shrunk_keys))
    owners = [owner for m in models.values() for owner in map(m.get_submodule, paths) if has_derived_tensors(owner)]
    journal.on_undo(partial(refresh_derived, owners))
    renormalisers = [
        renormaliser(journal, owner, storage, tensors)
        for owner in owners
        for storage in renormalised_weights(owner)
        if get_attribute(owner, storage.main) in tensors
    ]

    for tensor, (_, cuts) in tensors.items():
        _cut_with_gradient(journal, tensor, cuts, states)
    for tensor, cuts in states.items():
        if tensor not in tensors:
            journal.cut(tensor, cuts)
    for renormalise in renormalisers:
        renormalise()
    for each, (key, gain) in itertools.product(models.values(), plan.gains.items()):
        journal.scale(get_attribute(each, key), *gain)
    for tensor in emptied:  # or DistributedDataParallel would wait for their gradients
        journal.assign(tensor, "grad", None)
        journal.assign(tensor, "requires_grad", False)

    for each in models.values():
        make_persistent(journal, each, shrunk_keys)
        _set_sizes(journal, each, plan.sizes)
        recorded = [*plan.recorded, *(path for path in plan.sizes if is_recorded(each, path))]
        record_sizes(journal, each, {path: plan.sizes[path] for path in recorded})
        skip_modules(journal, each, plan.skips)
    for update in width_updates:
        update(journal)
    refresh_derived(owners)
    restart_lbfgs(journal, optimizers, tensors)


@contextmanager
def trial(plan: Plan, model: nn.Module) -> Iterator[None]:
    """Try a plan out: the model is pruned inside the `with` block, and as it was afterwards."""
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
        elif is_scale(scale := getattr(owner, name, None)):
            size = scale_at(scale, size)
        elif not isinstance(size, int):
            size = type(getattr(owner, name))(size)
        elif is_freed_length(owner, name):
            journal.assign(owner, "__class__", freed_class(owner.__class__))
        journal.assign(owner, name, size)
    for conv, depthwise in convs.items():  # the new sizes alone may no longer tell which kind of conv it is
        if looks_depthwise(conv) != depthwise:
            journal.assign(conv, KIND, depthwise)


def _cut_with_gradient(journal: Journal, tensor: Tensor, cuts: Cuts, states: dict[Tensor, Cuts]) -> None:
    gradient = tensor.grad if tensor.is_leaf else None
    if gradient is None:
        journal.cut(tensor, cuts)
        return
    journal.assign(tensor, "grad", None)
    journal.cut(tensor, cuts)
    if gradient.is_sparse:
        gradient = journal.sliced(gradient, cuts)
    else:
        journal.cut(gradient, states.pop(gradient, cuts))
    journal.assign(tensor, "grad", gradient)


@torch.no_grad()
def set_values(model: nn.Module, values: Mapping[str, Tensor]) -> None:
    """Overwrite every parameter and buffer. `values` has the keys of `stored_tensors`."""
    for key, tensor in stored_tensors(model).items():
        if tensor.numel():  # an empty buffer only records a size, and `values` may lack it
            tensor.copy_(values[key])
    refresh_derived(running_modules(model))
