"""Prove that the model which transformers builds from a config computes what the pruned one does."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ....errors import brief
from ....graph.example import Example
from ....graph.graph import Graph
from ....runtime import full_precision, plain_name, stored_tensors, tensors_in, widened
from ....runtime.devices import raise_if_out_of_memory
from ....surgery.apply import trial
from ....surgery.journal import Journal
from ....surgery.plan import Plan, plan_between
from ..config_updates import drop_layers
from ..configs import Fields, on_meta, unfilled
from ..models import without_adapters
from .space import ConfigSpace

TOLERANCE = 1e-6  # both run the same kernels on the same weights


def rebuilt_fault(
    model: nn.Module,
    example: Example,
    space: ConfigSpace,
    graph: Graph,
    widths: Sequence[int],
    fields: Fields,
    cuts: bool = False,
) -> str | None:
    """Shapes are not enough: a config also gives head sizes, scales and rotary tables.

    With `cuts`, the model is as it was traced, and is cut to these widths for the trial. Otherwise it has them.
    """
    (counts, layers), plan = space.shortened(widths), Plan({}, [], {})
    if cuts:
        kept = [np.arange(group.width) < width for group, width in zip(graph.groups, widths, strict=True)]
        plan = plan_between(graph, graph.whole(), graph.closed(np.concatenate([*kept, [True]])))
    try:
        with trial(plan, model), full_precision(model):
            without_adapters(model)
            _without_autocast(model)
            _randomise(model)
            expected, again = _results(model, example), _results(model, example)
            drop_layers(Journal(), inner := model.get_submodule(space.path), layers)
            rebuilt = _with_weights_of(inner, on_meta(space.shell, {**fields, **counts}))
            owner, _, name = space.path.rpartition(".")
            if space.path:
                model.get_submodule(owner)._modules[name] = rebuilt
            found = _results(model if space.path else rebuilt, example)
    except Exception as error:  # the model's own code, run at new widths
        raise_if_out_of_memory(error)
        return f"a model built from the config fails with {brief(error)}"
    if expected and not any(x.isfinite().any() for x in expected):
        return "the model's outputs are not finite with random weights, so nothing can be compared"
    is_same = len(found) == len(expected) and all(map(_agree, expected, again, found))
    return None if is_same else "a model built from the config computes something else with the same weights"


def _without_autocast(model: nn.Module) -> None:
    """Accelerate's mixed precision wraps `forward` in an autocast, which the rebuilt model would lack."""
    for module in model.modules():
        if "_original_forward" in vars(module):
            vars(module)["forward"] = vars(module)["_original_forward"]


def _randomise(model: nn.Module) -> None:
    """Small or zero weights would hide a difference. Tensors of one shape share their values, which saves memory."""
    made, generator = dict[Any, Tensor](), torch.Generator().manual_seed(0)
    for module in model.modules():
        for name, x in module._parameters.items():
            if x is not None and x.is_floating_point() and x.numel():
                if (kind := (x.shape, x.dtype, x.device)) not in made:
                    noise = torch.randn(x.shape, generator=generator, device="cpu")
                    made[kind] = (noise.div_(x[0].numel() ** 0.5) if x.dim() > 1 else 0.5 + noise / 4).to(x)
                module._parameters[name] = made[kind]  # type: ignore[assignment]


def _results(model: nn.Module, example: Example) -> list[Tensor]:
    torch.manual_seed(0)
    return [widened(x) for x in tensors_in(example.run_all(model, False)) if x.is_floating_point()]


def _agree(expected: Tensor, again: Tensor, found: Tensor) -> bool:
    if expected.shape != found.shape or not expected.numel():
        return expected.shape == found.shape
    if not torch.equal(expected.isfinite(), found.isfinite()):
        return False
    expected, again, found = (x.nan_to_num(0, 0, 0) for x in (expected, again, found))
    return bool((found - expected).abs().max() <= TOLERANCE * expected.abs().max() + 4 * (again - expected).abs().max())


def _with_weights_of(model: Any, shell: Any) -> nn.Module:
    """It shares the tensors that would be saved, and makes the others itself."""
    rebuilt = unfilled(shell, model.dtype)
    own = {plain_name(key): tensor for key, tensor in stored_tensors(model).items()}
    saved = rebuilt.state_dict().keys() - (shell._keys_to_ignore_on_save or set())
    for key, tensor in stored_tensors(rebuilt).items():
        if key in saved and own[key].shape != tensor.shape:
            raise ValueError(f"`{key}` has shape {tuple(own[key].shape)}, not {tuple(tensor.shape)}")
        like, (owner, _, name) = own.get(key, tensor), key.rpartition(".")
        module = rebuilt.get_submodule(owner)
        table = module._parameters if name in module._parameters else module._buffers
        table[name] = like if key in saved else tensor.to(like.device, like.dtype)
    return rebuilt
