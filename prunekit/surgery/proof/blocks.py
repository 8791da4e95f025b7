"""Proves that a model without a residual block computes what it does with that block's result set to zero."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...errors import brief
from ...graph.example import Example
from ...graph.graph import Graph
from ...graph.tracing.sandbox import Deterministic, intercept, sandbox
from ...runtime import tensors_in, widened
from ...runtime.devices import raise_if_out_of_memory
from ..apply import trial
from ..plan import plan_between

TOLERANCE = 1e-3  # the removal runs with fused kernels, as it will for the user, and the reference without


def prove_blocks(model: nn.Module, example: Example, graph: Graph, modes: Sequence[bool]) -> Graph:
    """Lock the blocks that cannot go. Blocks of one nesting depth are tried together, with bisection on failure."""
    by_depth = defaultdict(list)
    for number in graph.blocks:
        if not graph.groups[number].locked:
            by_depth[len(graph.around.get(number, ()))].append(number)
    pending, locks = list(by_depth.values()), {}
    while pending:
        numbers = pending.pop()
        fault = removal_fault(model, example, graph, graph.whole(), numbers, modes)
        if fault and len(numbers) > 1:
            pending += [numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]]
        elif fault:
            remedy = "Move the whole branch into one module, and only add its result, as in `y = f(x) + x`"
            locks[numbers[0]] = {"locked": f"without it, {fault}. {remedy}"}
    graph = graph.with_groups(locks)
    return replace(graph, input_paths=_input_paths(model, example, graph))


def _input_paths(model: nn.Module, example: Example, graph: Graph) -> list[int]:
    """If an output ignores the input once all blocks are gone, find the blocks that each suffice to prevent that.

    A class token is such an output: only the attention blocks carry the input to it.
    """
    numbers = {number for number in graph.blocks if not graph.groups[number].locked}

    def varying(absent: set[int]) -> set[int]:
        results = (
            _without(model, each, graph, absent, training=False) for each in (example, example.mapped(_perturbed))
        )
        return {n for n, pair in enumerate(zip(*results, strict=True)) if not torch.equal(*pair)}

    try:
        constant = varying(set()) - varying(numbers) if numbers else set()
        if not constant:
            return []
        return [n for n in sorted(numbers) if constant <= varying(numbers - {n, *graph.around.get(n, ())})]
    except Exception as error:  # the model may refuse an input that was made up
        raise_if_out_of_memory(error)
        return []


def _perturbed(x: Tensor) -> Tensor:
    if x.is_floating_point():
        return x + torch.arange(x.numel(), device="cpu").sin().view(x.shape).to(x)
    # Tokens stay valid when reordered, and the first is the same in real inputs too.
    return torch.cat([x[:, :1], x[:, 1:].flip(1)], 1) if x.dim() > 1 else x


def removal_fault(
    model: nn.Module, example: Example, graph: Graph, present: np.ndarray, numbers: list[int], modes: Sequence[bool]
) -> str | None:
    """Describe what goes wrong without these blocks, or return None. `present` masks the units that the model has."""
    mask = present.copy()
    mask[[graph.groups[number].start for number in numbers]] = False
    for training in modes:
        try:
            want = _without(model, example, graph, numbers, training)
            with trial(plan_between(graph, present, graph.closed(mask)), model):
                got = outputs_of(model, example, training)
        except Exception as error:
            raise_if_out_of_memory(error)
            return f"the model fails with {brief(error)}"
        if [x.shape for x in got] != [x.shape for x in want]:
            return f"the model lacks an output in {'train' if training else 'eval'} mode"
        if not all(map(_close, got, want)):
            return "the model differs from one in which the branch gives zeros"
    return None


def _without(model: nn.Module, example: Example, graph: Graph, numbers: Iterable[int], training: bool) -> list[Tensor]:
    """The model's outputs when these blocks give zeros."""
    with sandbox(model):
        for end in (end for number in numbers for end in graph.blocks[number].ends):
            intercept(model.get_submodule(end.module), partial(zeroed, end.position))
        return outputs_of(model, example, training)


def outputs_of(model: nn.Module, example: Example, training: bool) -> list[Tensor]:
    with Deterministic(model), warnings.catch_warnings():
        # Reentrant checkpointing would warn, since the stand-in weights need no gradients.
        warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
        return [x.detach() for x in tensors_in(example.run_all(model, training)) if x.numel()]


def zeroed(position: int, forward: Callable[..., Any], args: tuple, kwargs: Any) -> Any:
    """For `intercept`: call the module, and replace its result, or that item of a tuple, with zeros."""
    result = forward(*args, **kwargs)
    if isinstance(result, Tensor):
        return torch.zeros_like(result)
    return tuple(torch.zeros_like(x) if n == position else x for n, x in enumerate(result))


def _close(got: Tensor, want: Tensor) -> bool:
    if not want.is_floating_point():
        return torch.equal(got, want)
    tolerance = max(TOLERANCE, 10 * torch.finfo(want.dtype).eps)
    got, want = (widened(x).nan_to_num(1, 2, -2) for x in (got, want))
    return bool((got - want).abs().max() <= tolerance * want.abs().max())
