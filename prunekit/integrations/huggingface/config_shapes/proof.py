"""Check that the model which transformers builds from a changed config computes what the pruned model does.

Equal shapes are not enough, since a config also gives head sizes, scales and rotary tables. So both models run the
example with the same random weights.
"""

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
from ..config_fields import Fields
from ..meta_models import on_meta, with_empty_weights
from ..model_updates import delete_experts, delete_layers
from ..models import strip_adapters
from .space import ConfigSpace

TOLERANCE = 1e-6  # relative; it can be tight, since both models run the same kernels on the same weights


def rebuild_mismatch(
    model: nn.Module,
    example: Example,
    space: ConfigSpace,
    graph: Graph,
    widths: Sequence[int],
    fields: Fields,
    cut_first: bool = False,
) -> str | None:
    """Say why the model that these fields build is not the model at these widths, or return None if it is.

    With `cut_first`, the model still has its traced widths, and is cut for the trial. It is left unchanged either way.
    """
    counts, layers = space.layer_changes(widths)
    plan = Plan({}, [], {})
    if cut_first:
        kept = [np.arange(group.width) < width for group, width in zip(graph.groups, widths, strict=True)]
        plan = plan_between(graph, graph.whole(), graph.closed(np.concatenate([*kept, [True]])))
    try:
        with trial(plan, model), full_precision(model):
            strip_adapters(model)
            _remove_autocast(model)
            _randomise(model)
            expected, again = _outputs(model, example), _outputs(model, example)
            inner = model.get_submodule(space.path)
            delete_layers(Journal(), inner, layers)
            delete_experts(Journal(), inner)
            rebuilt = _with_weights_of(inner, on_meta(space.shell, {**fields, **counts}))
            owner, _, name = space.path.rpartition(".")
            if space.path:
                model.get_submodule(owner)._modules[name] = rebuilt
            found = _outputs(model if space.path else rebuilt, example)
    except Exception as error:  # the model's own code, run at new widths
        raise_if_out_of_memory(error)
        return f"a model built from the config fails with {brief(error)}"
    if expected and not any(x.isfinite().any() for x in expected):
        return "the model's outputs are not finite with random weights, so nothing can be compared"
    is_same = len(found) == len(expected) and all(map(_agree, expected, again, found))
    return None if is_same else "a model built from the config computes something else with the same weights"


def _remove_autocast(model: nn.Module) -> None:
    """Accelerate's mixed precision wraps `forward` in an autocast, which the rebuilt model would lack."""
    for module in model.modules():
        if "_original_forward" in vars(module):
            vars(module)["forward"] = vars(module)["_original_forward"]


def _randomise(model: nn.Module) -> None:
    """Use large random weights, since small ones would hide a difference. To save memory, equal shapes share them."""
    made, generator = dict[Any, Tensor](), torch.Generator().manual_seed(0)
    for module in model.modules():
        for name, x in module._parameters.items():
            if x is not None and x.is_floating_point() and x.numel():
                if (kind := (x.shape, x.dtype, x.device)) not in made:
                    noise = torch.randn(x.shape, generator=generator, device="cpu")
                    made[kind] = (noise.div_(x[0].numel() ** 0.5) if x.dim() > 1 else 0.5 + noise / 4).to(x)
                module._parameters[name] = made[kind]  # type: ignore[assignment]


def _outputs(model: nn.Module, example: Example) -> list[Tensor]:
    torch.manual_seed(0)
    return [widened(x) for x in tensors_in(example.run_all(model, False)) if x.is_floating_point()]


def _agree(expected: Tensor, again: Tensor, found: Tensor) -> bool:
    """`again` is a second run of the same model, which shows how much its kernels vary by themselves."""
    if expected.shape != found.shape or not expected.numel():
        return expected.shape == found.shape
    if not torch.equal(expected.isfinite(), found.isfinite()):
        return False
    expected, again, found = (x.nan_to_num(0, 0, 0) for x in (expected, again, found))
    return bool((found - expected).abs().max() <= TOLERANCE * expected.abs().max() + 4 * (again - expected).abs().max())


def _with_weights_of(model: Any, shell: Any) -> nn.Module:
    """Imitate saving and loading: the result shares the model's saved tensors, and computes the others itself."""
    rebuilt = with_empty_weights(shell, model.dtype)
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
