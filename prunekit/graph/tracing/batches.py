"""Work out an example's batch size and batch dimension, so that `profiling` can give the MACs for one example."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ...runtime import tensors_in, widened
from ...runtime.devices import unless_it_fails
from ..example import Example
from .sandbox import Deterministic, sandbox

ROUNDING_NOISE = 1e-3  # a change below this share of an output's largest change is taken for rounding


def find_batch(
    model: nn.Module, example: Example, shapes: Mapping[tuple[str, Any], tuple[int, ...]]
) -> tuple[int, int]:
    """Return the batch size and its dimension, which is the first unless the model shows otherwise.

    `shapes` holds the shapes that the model's layers met, in order.
    """
    value = example.value
    argument = value[0] if type(value) is tuple and value else value
    if isinstance(argument, PackedSequence):
        return int(argument.batch_sizes[0]), 0
    tensors = [tensor for tensor in tensors_in(value) if tensor.dim()]
    # A mask or an adjacency matrix may come first, and be shared by all the examples.
    read = (x for shape in list(shapes.values())[:1] for x in tensors if x.shape == shape and x.dim() > 1)
    if (first := next(itertools.chain(read, (x for x in tensors if x.numel() > 1), tensors), None)) is None:
        return 1, 0
    for position, ((name, port), shape) in enumerate(shapes.items()):
        module = model.get_submodule(name)
        if position == 0 and isinstance(module, nn.modules.conv._ConvNd):
            if len(shape) == len(module.kernel_size) + 1:
                return 1, 0
            if len(shape) > first.dim() or shape == first.shape:
                return shape[0], 0
        if hasattr(module, "batch_first") and port.where == 0 and shape[:-1] == first.shape[: len(shape) - 1]:
            if len(shape) == 2 and first.dim() <= 2:
                return 1, 0  # one sequence
            if len(shape) == 3 and not module.batch_first and shape[0] != shape[1]:
                return shape[1], 1
    if first.dim() > 1 + first.is_floating_point() and _is_sequence_first(model, example, first):
        return first.shape[1], 1
    return (1 if first.dim() == 1 and first.is_floating_point() else len(first)), 0


def _is_sequence_first(model: nn.Module, example: Example, first: Tensor) -> bool:
    """Return whether entries along the input's first dimension affect one another, and along its second do not."""
    if len(first) < 2 or first.layout != torch.strided or first.is_nested:
        return False
    with unless_it_fails():  # the model may refuse an input that was made up
        plain = _outputs(model, example, first, None)
        spreads = (_spreads(plain, _outputs(model, example, first, dim), first.shape[dim]) for dim in (0, 1))
        return next(spreads) is True and next(spreads) is False
    return False


def _outputs(model: nn.Module, example: Example, first: Tensor, dim: int | None) -> list[Tensor]:
    """Run the model with index 0 along `dim` of the input `first` changed. With no `dim`, nothing is changed."""
    waiting = [] if dim is None else [dim]

    def change(x: Tensor) -> Tensor:
        if waiting and (x.shape, x.dtype) == (first.shape, first.dtype):
            part = x.select(waiting.pop(), 0)
            wave = torch.arange(1, part.numel() + 1, device=x.device).sin().view(part.shape)
            part.copy_(part + wave if x.is_floating_point() else (part == 1) + 1)
        return x

    with sandbox(model), Deterministic(model):
        results = tensors_in(replace(example, size=1).run(model, False, change))
        return [widened(x).nan_to_num(0, 0, 0) for x in results if x.is_floating_point() and x.numel()]


def _spreads(plain: list[Tensor], changed: list[Tensor], length: int) -> bool | None:
    """Return whether the change reached output entries beyond index 0, or None if no output changed."""
    differences = [(new - old).abs() for old, new in zip(plain, changed, strict=True) if not torch.equal(old, new)]

    def is_confined(x: Tensor) -> bool:
        places = (x > ROUNDING_NOISE * x.max()).nonzero()
        dims = [dim for dim, size in enumerate(x.shape) if size == length]
        return any(not places[:, dim].any() for dim in dims)

    return not all(map(is_confined, differences)) if differences else None
