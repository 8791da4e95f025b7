"""The loss that `prune_once` ranks units by if the user gives none.

It projects the model's outputs on a random direction. Averaged over directions, its squared change is the change in the
outputs as `distances.py` measures it, so a unit's Taylor score becomes its effect on the outputs.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import PruneError
from ..graph.example import Example
from ..graph.tracing.sandbox import sandbox
from ..graph.tracing.snapshots import guarded
from ..runtime import map_tensors, tensors_in, widened
from .outputs import (
    SCALE_PASSES,
    Columns,
    error_scale,
    fill_masked,
    find_columns,
    is_unmasked,
    logits_scale,
    outputs_of,
)


class OutputLoss:
    """A `loss(model, call)` for each of `self.calls`, since a batch may hold several. Make it from the dense model."""

    def __init__(self, model: nn.Module, example: Example, batches: list[Any]) -> None:
        self.calls = [call for batch in batches for call in _calls(example, batch)]
        self._device = next((x.device for x in tensors_in(example.value)), None)
        self._generator = torch.Generator().manual_seed(0)
        methods = dict.fromkeys(call.method for call in self.calls)
        self._columns = guarded(model, lambda: {method: self._find_columns(model, method) for method in methods})

    def __call__(self, model: nn.Module, call: Example) -> Tensor:
        mask = call.value.get("attention_mask") if isinstance(call.value, Mapping) else None
        mask = mask.to(self._device) if isinstance(mask, Tensor) else None
        return _random_projection(self.outputs(model, call), mask, self._columns[call.method], self._generator)

    def _find_columns(self, model: nn.Module, method: str) -> dict[int, Columns]:
        calls = [call for call in self.calls if call.method == method][:SCALE_PASSES]
        with sandbox(model, fused=True):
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
        values, direction = widened(x.detach()), torch.randn(x.shape, generator=generator, device="cpu").to(x.device)
        unmasked = is_unmasked(values)
        if is_logits:  # the direction's covariance becomes the softmax's Fisher matrix
            p = values.softmax(-1).nan_to_num(0)
            direction = direction * p.sqrt()
            direction = direction - p * direction.sum(-1, keepdim=True)
            direction = direction / logits_scale(values).sqrt() if len(outputs) > 1 else direction
        elif position in columns and columns[position].fits(x):
            direction = columns[position].standardised(direction).movedim(-1, columns[position].dim)
        else:
            direction = direction / error_scale(fill_masked(values, values, unmasked)).sqrt()
        if attention_mask is not None and x.dim() == 3 and x.shape[:2] == attention_mask.shape:
            direction = direction * attention_mask.ne(0)[..., None]
        # A large output must not swamp a small one, so each counts as a mean over its rows or entries.
        entries = x.numel() // x.shape[-1] if is_logits else x.numel()
        share = (len(x) / entries) ** 0.5 if len(outputs) > 1 else 1
        terms.append((torch.where(unmasked | x.isnan(), x, 0) * direction).sum() * share)
    if not terms and any(not x.numel() for x, _ in outputs):  # as when a detector finds nothing in this batch
        return torch.zeros((), requires_grad=True)
    if not terms:
        raise PruneError("The model returns no tensor with a gradient, so pass a function loss(model, batch).")
    return torch.stack(terms).sum()
