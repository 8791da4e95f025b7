"""A `Sample` is one recorded call of the model, with masks for its padding, which `recovery` can run again.

`prune_once` records its samples with `SampleRecorder`. In a training loop they come from `recent_inputs.py`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime import map_tensors, tensors_in, widened
from ..runtime.devices import unless_it_fails
from .input_layout import is_linear

MAX_EXAMPLES = 32  # in one sample, so that a step of refinement is quick
MIN_SAMPLES = 8  # so that some can be held out for validation


@dataclass(frozen=True)
class Sample:
    """One call of the model."""

    arguments: tuple[tuple, dict[str, Any]]
    masks: Sequence[Tensor]  # [examples, positions], true where the loss depends on the position
    call: Callable[[nn.Module], Any] | None = None  # for a loss that runs the model's parts instead of the model
    entry: str = ""  # the part of the model that takes the arguments

    @property
    def size(self) -> int:
        return next((len(x) for x in tensors_in(self.arguments) if x.dim()), 1)

    def run(self, model: nn.Module) -> Any:
        args, kwargs = map_tensors(Tensor.clone, self.arguments)  # the model may write to its input
        return self.call(model) if self.call else model.get_submodule(self.entry)(*args, **kwargs)

    def part(self, rows: slice) -> "Sample":
        size = self.size
        parts = map_tensors(lambda x: x[rows] if x.dim() and len(x) == size else x, (self.arguments, list(self.masks)))
        return replace(self, arguments=parts[0], masks=parts[1])


class SampleRecorder:
    """Records how a loss calls the model, and finds padding as the positions that get no gradient in any layer."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.samples: list[Sample] = []

    @contextmanager
    def recording(self, call: Callable[[nn.Module], Any]) -> Iterator[None]:
        """Run a batch and its backward pass inside. `call` repeats that batch, if the model itself is not called."""
        calls: list[tuple[tuple, dict[str, Any]]] = []
        reached: dict[torch.Size, Tensor] = {}

        def note_gradient(gradient: Tensor) -> None:
            reached[gradient.shape[:2]] = gradient.ne(0).any(-1) | reached.get(gradient.shape[:2], False)

        def note_output(module: nn.Module, args: Any, output: Any) -> None:
            if isinstance(output, Tensor) and output.dim() == 3 and output.requires_grad:
                output.register_hook(note_gradient)

        def note_call(module: nn.Module, *arguments: Any) -> None:
            calls.append(map_tensors(lambda x: x.detach().clone(), arguments))

        with ExitStack() as stack:
            stack.enter_context(self.model.register_forward_pre_hook(note_call, with_kwargs=True, prepend=True))
            for module in filter(is_linear, self.model.modules()):
                stack.enter_context(module.register_forward_hook(note_output))
            yield
        # An example with no gradient at all is one that the loss is content with, not padding.
        masks = [mask | ~mask.any(1, keepdim=True) for mask in reached.values()]
        masks = [mask for mask in masks if not mask.all()]
        self.samples += [Sample(arguments, masks) for arguments in calls] or [Sample(((), {}), masks, call)]


def real_rows(x: Tensor, masks: Sequence[Tensor]) -> Tensor | None:
    """Give a flat mask of the token vectors in `x` that are not padding, or None if no padding is known."""
    return next((m.flatten().to(x.device) for m in masks if x.shape[:-1] in (m.shape, (m.numel(),))), None)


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
