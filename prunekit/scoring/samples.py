"""A `Sample` is one recorded call of the model, with masks for its padding, which `recovery` can run again.

`prune_once` records its samples in `recovery/calibration.py`. In a training loop they come from `recent_inputs.py`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime import map_tensors, tensors_in, widened
from ..runtime.devices import unless_it_fails

MAX_EXAMPLES = 32  # in one sample, so that a step of refinement is quick
MIN_SAMPLES = 8  # so that some can be held out for validation


@dataclass(frozen=True)
class Sample:
    """One call of the model."""

    arguments: tuple[tuple, dict[str, Any]]
    masks: Sequence[Tensor]  # [examples, positions], true where the loss depends on the position
    call: Callable[[nn.Module], Any] | None = None  # for a loss that runs the model's parts instead of the model
    entry: str = ""  # the part of the model that takes the arguments
    devices: Sequence[torch.device] = ()  # where the model takes each tensor, if they wait on the host
    # By layer: each row's squared gradient at its output, if this call was scored.
    importance: Mapping[str, Tensor] = field(default_factory=dict)

    @classmethod
    def on_host(cls, arguments: tuple[tuple, dict[str, Any]]) -> "Sample":
        """Copy a call. Its padding is read from an `attention_mask`, if it has one."""
        devices, mask = list[torch.device](), arguments[1].get("attention_mask")

        def copy(x: Tensor) -> Tensor:
            devices.append(x.device)
            return x.detach().to("cpu", copy=True)

        masks = [mask.ne(0).cpu()] if isinstance(mask, Tensor) and mask.dim() == 2 and not mask.all() else []
        return cls(map_tensors(copy, arguments), masks, devices=devices)

    @property
    def size(self) -> int:
        return next((len(x) for x in tensors_in(self.arguments) if x.dim()), 1)

    def loaded(self) -> "Sample":
        """Return this sample with its tensors where the model takes them."""
        devices = iter(self.devices)
        return replace(self, arguments=map_tensors(lambda x: x.to(next(devices, x.device)), self.arguments), devices=())

    def run(self, model: nn.Module) -> Any:
        args, kwargs = map_tensors(Tensor.clone, self.loaded().arguments)  # the model may write to its input
        return self.call(model) if self.call else model.get_submodule(self.entry)(*args, **kwargs)

    def part(self, rows: slice) -> "Sample":
        size, whole = self.size, (self.arguments, list(self.masks), dict(self.importance))
        arguments, masks, importance = map_tensors(lambda x: x[rows] if x.dim() and len(x) == size else x, whole)
        return replace(self, arguments=arguments, masks=masks, importance=importance)


def real_rows(shape: torch.Size, masks: Sequence[Tensor]) -> Tensor | None:
    """Give a flat mask of the token vectors in a tensor that are not padding, or None if no padding is known."""
    return next((mask.flatten() for mask in masks if shape[:-1] in (mask.shape, (mask.numel(),))), None)


def can_split(model: nn.Module, sample: Sample) -> bool:
    """Test whether the first dimension holds examples that the model treats one by one."""
    if sample.call or sample.size < 2:
        return False
    half = sample.size // 2
    whole = [x for x in tensors_in(sample.run(model)) if x.dim()]
    with unless_it_fails():  # the model may insist on its batch size
        part = [x for x in tensors_in(sample.part(slice(half)).run(model)) if x.dim()]
        return bool(whole) and all(_are_close(a[:half], b) for a, b in zip(whole, part, strict=True))
    return False


def _are_close(first: Tensor, second: Tensor) -> bool:
    first, second = (widened(x).nan_to_num(0, 0, 0) for x in (first, second))
    return first.shape == second.shape and bool((first - second).abs().max() <= 0.05 * first.abs().max())


def split(samples: Sequence[Sample]) -> list[Sample]:
    """Split samples along their first dimension, into at least `MIN_SAMPLES` where there are enough examples."""
    size = min(max(sum(sample.size for sample in samples) // MIN_SAMPLES, 1), MAX_EXAMPLES)
    return [sample.part(slice(start, start + size)) for sample in samples for start in range(0, sample.size, size)]
