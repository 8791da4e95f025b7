"""Proves that a mixture without some experts computes what it does when its router never picks them.

To mask an expert in a router of any kind, its row of the router's weight is filled with NaN, and the NaN that a product
then gives is replaced with a very low logit. The same comparison finds how many experts must stay.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...errors import PruneError, brief, some
from ...graph.example import Example
from ...graph.graph import Graph
from ...graph.tracing.sandbox import Deterministic, intercept, sandbox
from ...graph.tracing.trace import operator_name
from ...runtime import floats_in, map_floats, slots, widened
from ...runtime.devices import raise_if_out_of_memory
from ...runtime.torch_private import TorchDispatchMode
from ..apply import apply, trial
from ..plan import plan_between
from .blocks import outputs_of
from .stand_ins import Noise

MASKED_LOGIT = -3e4  # float16 can hold it
TOLERANCE = 1e-4
MIN_UNITS = 2  # a single expert would no longer trace as a mixture


def prove_mixtures(model: nn.Module, example: Example, graph: Graph, modes: Sequence[bool]) -> Graph:
    """Lock each group of experts, or give it a minimum width. Mixtures that are built alike pass or fail together."""
    kinds, changes = defaultdict(list), dict[int, dict[str, Any]]()
    for number, mixture in graph.mixtures.items():
        modules = model.get_submodule(mixture.module).modules()
        sizes = [x for each in modules for name, x in vars(each).items() if type(x) is int and "idx" not in name]
        kinds[type(model.get_submodule(mixture.module)), len(mixture.weights), tuple(sizes)].append(number)
    for numbers in kinds.values():
        width, fault = graph.groups[numbers[0]].width, partial(_fault, model, example, graph, numbers[0])
        if width <= MIN_UNITS:
            change: dict[str, Any] = {"locked": f"a mixture keeps {MIN_UNITS} experts"}
        elif why := fault(width - 1):
            change = {"locked": f"with fewer experts, {why}"}
        else:
            least = bisect_left(range(width - 1), True, lo=MIN_UNITS, key=lambda kept: not fault(kept))
            change = {"least": least, "least_because": "its router needs that many experts to choose from"}
        changes |= dict.fromkeys(numbers, change)
    graph = graph.with_groups(changes)
    numbers = [number for number in graph.mixtures if not graph.groups[number].locked]
    if numbers and (why := _model_fault(model, example, graph, numbers, modes)):
        remedy = "To prune them, switch off whatever else reads the routers' logits, such as output_router_logits"
        return graph.with_groups({number: {"locked": f"with fewer experts, {why}. {remedy}"} for number in numbers})
    return graph


def require_fit_for_flags(
    model: nn.Module, example: Example, graph: Graph, numbers: list[int], flags: Collection[str]
) -> None:
    """The user's own calls may switch on what the example does not, such as a loss that counts the experts."""

    def forward(model: nn.Module, value: Any) -> Any:
        with model.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | switches), with_kwargs=True):
            return example.call(model, value)

    switches = dict.fromkeys(sorted(flags), True)
    fault = partial(_model_fault, model, replace(example, forward=forward, further=()), graph, modes=[False])
    if (why := fault(numbers)) and not fault([]):  # a flag may also need inputs that the example lacks
        raise PruneError(
            f"The model was called with {some(f'{name}=True' for name in switches)}, and with fewer experts, {why}. "
            "Put that into the example too, so that the experts stay, or leave it out of your calls."
        )


def _keeping(graph: Graph, counts: dict[int, int]) -> np.ndarray:
    """Return a mask in which some groups keep so many units, picked at random."""
    mask = graph.whole()
    for number, kept in counts.items():
        mask[graph.groups[number].start + np.random.default_rng(0).permutation(graph.groups[number].width)[kept:]] = 0
    return graph.closed(mask)


def _fault(model: nn.Module, example: Example, graph: Graph, number: int, kept: int) -> str | None:
    mask = _keeping(graph, {number: kept})
    try:
        want, got = (_result(model, example, graph, number, mask, cuts) for cuts in (False, True))
    except Exception as error:
        raise_if_out_of_memory(error)
        return f"the model fails with {brief(error)}"
    if got.shape == want.shape:
        # Rounding may send a token to another expert, so the median token decides.
        errors = widened(got - want).norm(dim=-1) - max(TOLERANCE, 4 * torch.finfo(got.dtype).eps) * want.norm(dim=-1)
        if errors.median() <= 0:
            return None
    return "the mixture differs from one whose router never picks the others"


class _Reached(BaseException):
    """Ends a forward pass at the mixture, and carries its result. The model's own code must not catch it."""


def _result(model: nn.Module, example: Example, graph: Graph, number: int, mask: np.ndarray, cuts: bool) -> Tensor:
    """Run a mixture on noise, with a random router. The experts that `mask` lacks are cut, or else masked."""
    mixture, noise = graph.mixtures[number], Noise(torch.float32)
    routers, keys = dict(mixture.routers), {span.key for axis in graph.groups[number].axes for span in axis.spans}

    def on_noise(forward: Callable[..., Any], args: tuple, kwargs: Any) -> Any:
        first = floats_in((args, kwargs))[0]
        random = noise("input", first.shape, first.device).to(first.dtype, copy=True)
        args, kwargs = map_floats(lambda x: random if x is first else x, (args, kwargs))
        with nullcontext() if cuts else _MaskedLogits():
            raise _Reached(floats_in(forward(*args, **kwargs))[0])

    with sandbox(model):
        for key, table, name in slots(model):
            x = table[name]
            if key in routers:
                table[name] = (noise(key, x.shape, x.device) * (len(mixture.weights) / x.numel()) ** 0.5).to(x.dtype)
                if not cuts:
                    gone = torch.as_tensor(np.flatnonzero(~mask[graph.expert_units(number)]), device=x.device)
                    table[name].index_fill_(routers[key], gone, torch.nan)
            elif key in keys and x.is_floating_point() and x.numel() == len(mixture.weights):
                table[name] = (1 + noise(key, x.shape, x.device) / 100).to(x.dtype)  # no bias outweighs the mask
        if cuts:
            apply(plan_between(graph, graph.whole(), mask), model)
        intercept(model.get_submodule(mixture.module), on_noise)
        try:
            with Deterministic(model):
                example.run_all(model, False)
        except _Reached as reached:
            return reached.args[0].detach()
    raise LookupError("a mixture that runs only in train mode")


class _MaskedLogits(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_product = operator_name(func) in ("mm", "addmm", "bmm", "convolution")
        return result.masked_fill_(result.isnan(), MASKED_LOGIT) if is_product else result


def _model_fault(
    model: nn.Module, example: Example, graph: Graph, numbers: list[int], modes: Sequence[bool]
) -> str | None:
    """The whole model must still run, and give outputs of the same shapes. Few experts stay, so little is copied."""
    plan = plan_between(graph, graph.whole(), _keeping(graph, {n: graph.groups[n].least for n in numbers}))
    for training in modes:
        try:
            with sandbox(model):
                shapes = [x.shape for x in outputs_of(model, example, training)]
            with trial(plan, model):
                if [x.shape for x in outputs_of(model, example, training)] != shapes:
                    return "an output of the model changes its shape"
        except Exception as error:
            raise_if_out_of_memory(error)
            return f"the model fails with {brief(error)}"
    return None
