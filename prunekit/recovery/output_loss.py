"""The loss that `prune_once` ranks units by if the user gives none.

It projects the model's outputs on a random direction. Averaged over directions, its squared change is the change in the
outputs as `distances.py` measures it, so a unit's Taylor score becomes its effect on the outputs.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import PruneError
from ..graph.example import Example
from ..graph.tracing.sandbox import sandbox
from ..graph.tracing.snapshots import guarded
from ..runtime import map_tensors, tensors_in, widened
from ..runtime.offloading import Fetcher
from .outputs import (
    Columns,
    error_scale,
    fill_masked,
    find_columns,
    in_chunks,
    is_unmasked,
    logits_scale,
    outputs_of,
)

MAX_DRAWN = 1024  # a longer row of signs is not drawn whole on the host


class OutputLoss:
    """A `loss(model, call)` for each of `self.calls`, since a batch may hold several. Make it from the dense model."""

    def __init__(self, model: nn.Module, example: Example, batches: list[Any], fetch: Fetcher) -> None:
        self.calls = [call for batch in batches for call in _calls(example, batch)]
        self._fetch, first = fetch, next(model.parameters())
        self._device = next((x.device for x in tensors_in(example.value)), None)
        self._device = self._device if fetch.device_of(first) == first.device else fetch.device_of(first)
        self.generator = torch.Generator().manual_seed(0)
        methods = dict.fromkeys(call.method for call in self.calls)
        self._columns = guarded(model, lambda: {method: self._find_columns(model, method) for method in methods})

    def __call__(self, model: nn.Module, call: Example) -> Tensor:
        mask = call.attention_mask(model)
        mask = None if mask is None else mask.to(self._device)
        return _random_projection(self.outputs(model, call), mask, self._columns[call.method], self.generator)

    def _find_columns(self, model: nn.Module, method: str) -> dict[int, Columns]:
        calls = [call for call in self.calls if call.method == method]
        with self._fetch, sandbox(model, fused=True):
            return find_columns(outputs_of(self.outputs(model.eval(), call)) for call in calls)

    def outputs(self, model: nn.Module, call: Example) -> Any:
        return call.call(model, map_tensors(lambda x: x.detach().to(self._device, copy=True), call.value))


def _calls(example: Example, batch: Any) -> list[Example]:
    """Return the calls of the model in a batch, which gets the form of the example."""
    if isinstance(batch, list | tuple) and isinstance(example.value, Tensor | Mapping):
        batch = batch[0]  # a DataLoader gives a list, perhaps with labels
    if type(batch) is list and type(example.value) is tuple:
        batch = tuple(batch[: len(example.value)])
    return Example(batch, example.forward, method=example.method).calls


def _random_projection(
    result: Any, attention_mask: Tensor | None, columns: Mapping[int, Columns], generator: torch.Generator
) -> Tensor:
    outputs, terms = outputs_of(result), []
    for position, (x, is_logits) in enumerate(outputs):
        if not x.requires_grad or not x.numel():
            continue
        values, direction = x.detach(), _random_signs(x, generator)
        if is_logits:
            _shape_by_softmax(direction, values)
            direction = direction / logits_scale(widened(values)).sqrt() if len(outputs) > 1 else direction
        elif position in columns and columns[position].fits(x):
            direction = columns[position].standardised(direction).movedim(-1, columns[position].dim) * is_unmasked(
                values
            )
        else:
            values, unmasked = widened(values), is_unmasked(values)
            direction = direction * unmasked / error_scale(fill_masked(values, values, unmasked)).sqrt()
        if attention_mask is not None and x.dim() == 3 and x.shape[:2] == attention_mask.shape:
            direction.mul_(attention_mask.ne(0)[..., None])
        if len(outputs) > 1:  # a large output must not swamp a small one, so each counts as a mean
            direction.mul_((len(x) / (x.numel() // x.shape[-1] if is_logits else x.numel())) ** 0.5)
        terms.append(_WithGradient.apply(x, direction))
    if not terms and any(not x.numel() for x, _ in outputs):  # as when a detector finds nothing in this batch
        return torch.zeros((), requires_grad=True)
    if not terms:
        raise PruneError("The model returns no tensor with a gradient, so pass a function loss(model, batch).")
    return torch.stack([term.to(terms[0].device) for term in terms]).sum()


def _random_signs(like: Tensor, generator: torch.Generator) -> Tensor:
    """Return uncorrelated signs. The host draws two short vectors a row, and the device makes their outer product."""
    rows, length = like.shape[:-1].numel(), like.shape[-1]
    side = math.isqrt(length - 1) + 1 if length > MAX_DRAWN else length
    shapes = (rows, math.ceil(length / side), 1), (rows, 1, side)
    first, second = (
        torch.randint(2, shape, generator=generator, device="cpu").mul(2).sub(1).to(like) for shape in shapes
    )
    return (first * second).flatten(1)[:, :length].view(like.shape)


def _shape_by_softmax(direction: Tensor, logits: Tensor) -> None:
    """Give the direction the softmax's Fisher matrix as its covariance, a few rows at a time."""
    for signs, rows in zip(in_chunks(direction), in_chunks(logits), strict=True):
        p = widened(rows).softmax(-1).nan_to_num_(0)
        scaled = p.sqrt().mul_(signs)
        signs.copy_(scaled.addcmul_(p, scaled.sum(-1, keepdim=True), value=-1))


class _WithGradient(torch.autograd.Function):
    """A scalar whose gradient at `x` is `direction`. Its value is 0, or NaN if `x` holds one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, direction: Tensor) -> Tensor:
        ctx.direction = direction.to(x.dtype)
        return torch.where(x.max().isnan(), torch.nan, 0.0).float()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return vars(ctx).pop("direction").mul_(gradient), None
