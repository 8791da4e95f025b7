"""Reads the batches of `prune_once`, scores as many as the ranking needs, and turns all of them into samples.

A scored batch runs forward and backward. That also shows its padding, as the positions that get no gradient in any
layer. Of the other batches only the model's arguments are noted, and the model does not run.
"""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import PruneError, brief
from ..runtime import map_tensors, tensors_in, widened
from ..runtime.devices import raise_if_out_of_memory
from ..runtime.gauges import trim_heap
from ..runtime.offloading import Fetcher
from ..runtime.progress import Progress
from ..scoring.input_layout import is_linear
from ..scoring.samples import Sample
from .outputs import outputs_of
from .sensitivity import Sensitivity

MAX_BYTES, MAX_BATCHES = 2 << 30, 4096  # beyond either, the batches are thinned out
# The ranking needs the gradients of this many examples, or of fewer that have this many output positions in all.
ENOUGH_EXAMPLES, MIN_EXAMPLES, ENOUGH_POSITIONS = 512, 32, 8192

_OWN_LOSS = (
    "loss(model, batch) fails, or gives no scalar with a gradient: {}. "
    "Pass one such as lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])."
)

Loss = Callable[[nn.Module, Any], Tensor]


def read_batches(batches: Iterable[Any]) -> list[Any]:
    """Read all the batches once. Of a long run, keep a random half, or quarter and so on, to stay within the limits."""
    kept, total, share, draws = list[tuple[float, int, Any]](), 0, 1.0, random.Random(0)

    def owned(x: Tensor) -> Tensor:
        """An iterator may write each batch into the same buffer, and autograd refuses inference tensors."""
        return x.detach().clone() if x.is_inference() or not isinstance(batches, Sequence) else x

    for batch in batches:
        if (draw := draws.random() if kept else 0) < share:
            with torch.inference_mode(False):
                batch = map_tensors(owned, batch)
            kept.append((draw, size := sum(x.numel() * x.element_size() for x in tensors_in(batch)), batch))
            total += size
        while len(kept) > MAX_BATCHES or (len(kept) > 2 and total > MAX_BYTES):
            share /= 2
            kept = [entry for entry in kept if entry[0] < share]
            total = sum(size for _, size, _ in kept)
    return [batch for *_, batch in kept]


class _Called(BaseException):
    """Ends a loss once it has called the model. No `except Exception` of the user's catches it."""


@dataclass
class Calibration:
    """`wrapped` is the model as the loss takes it, and `model` is the same without its wrappers."""

    wrapped: nn.Module
    model: nn.Module
    batches: list[Any]
    loss: Loss
    run: Loss  # repeats a batch, for a loss that never calls the model itself
    message: str  # for a batch that fails
    levels_gradients: bool = False  # whether each example's gradient at the output gets the same length
    scores_all: bool = False  # as for calls that reach different parts, or a sharded model's ranks, which run in step
    left_out: int = 0  # the batches that were not finite
    scored: list[Sample] = field(default_factory=list)
    _by_batch: dict[int, list[Sample]] = field(default_factory=dict)

    @classmethod
    def by_loss(cls, wrapped: nn.Module, model: nn.Module, batches: list[Any], loss: Loss) -> "Calibration":
        return cls(wrapped, model, batches, loss, loss, _OWN_LOSS, levels_gradients=True)

    def score(
        self, fetch: Fetcher, sensitivity: Sensitivity, progress: Progress, share: float, part: float = 1
    ) -> None:
        """Run batches forward and backward, spread over all of them. The caller has put the scoring hooks on.

        `part` is how much of the ranking's need to meet, and `share` how much of the progress bar's stage this is.
        """
        self._by_batch, self.left_out = {}, 0
        need = self._score(0, fetch, sensitivity)
        count = len(self.batches) if self.scores_all or not need else min(math.ceil(part / need), len(self.batches))
        # An even stride might meet only one of two kinds of batch that take turns.
        chosen = sorted(random.Random(0).sample(range(1, len(self.batches)), count - 1))
        for number in progress.over("scoring", chosen, share):
            self._score(number, fetch, sensitivity)
        if (part == 1 and self._needs_gradients()) or not any(self._by_batch.values()):
            for number in sorted({*range(len(self.batches))} - self._by_batch.keys()):
                self._score(number, fetch, sensitivity)
        self.scored = [sample for _, samples in sorted(self._by_batch.items()) for sample in samples]
        for sample in self.scored:
            sensitivity.normalise(dict(sample.importance))

    def samples(self) -> list[Sample]:
        """Return the calls of the model in all batches, in their order."""
        for number in sorted({*range(len(self.batches))} - self._by_batch.keys()):
            self._by_batch[number] = self._arguments(self.batches[number])
        return [sample for _, samples in sorted(self._by_batch.items()) for sample in samples]

    def _needs_gradients(self) -> bool:
        """Whether every batch must be scored: as the loss calls the model other than once, or to find padding."""
        samples = [sample for samples in self._by_batch.values() for sample in samples]
        if not samples or any(len(each) > 1 for each in self._by_batch.values()) or samples[0].call:
            return True
        masks = [mask for each in samples if "attention_mask" not in each.arguments[1] for mask in each.masks]
        return len({tuple(row) for mask in masks for row in mask.tolist()}) > 1

    def _arguments(self, batch: Any) -> list[Sample]:
        found: list[Sample] = []

        def note(module: nn.Module, *arguments: Any) -> None:
            found.append(Sample.on_host(arguments))
            raise _Called

        hook = self.model.register_forward_pre_hook(note, with_kwargs=True, prepend=True)
        with hook, suppress(_Called), reported_as(self.message):
            self.run(self.wrapped, batch)
            found.append(Sample(((), {}), [], partial(_call, self.run, batch)))  # it did not call the model itself
        is_finite = not any(x.isnan().any() for sample in found for x in tensors_in(sample.arguments))
        self.left_out += not is_finite
        return found if is_finite else []

    def _score(self, number: int, fetch: Fetcher, sensitivity: Sensitivity) -> float:
        """Score one batch, and return the share of the ranking's need that it meets."""
        batch, calls, positions = self.batches[number], list[Sample](), [0]
        reached: dict[torch.Size, Tensor] = {}

        def note_gradient(gradient: Tensor) -> None:
            rows = gradient.ne(0).any(-1).cpu()
            reached[rows.shape] = rows | reached.get(rows.shape, False)

        def note_layer(module: nn.Module, args: Any, output: Any) -> None:
            if isinstance(output, Tensor) and output.dim() == 3 and output.requires_grad:
                output.register_hook(note_gradient)

        def note_result(module: nn.Module, args: Any, result: Any) -> None:
            outputs = [x for x, _ in outputs_of(result) if x.requires_grad]
            positions.extend(x.shape[:2].numel() for x in outputs if x.dim() == 3)
            if self.levels_gradients and len(outputs) == 1 and outputs[0].dim() > 1:  # several have their own weights
                outputs[0].register_hook(_same_length)

        def note_call(module: nn.Module, *arguments: Any) -> None:
            calls.append(Sample.on_host(arguments))

        with ExitStack() as stack:
            stack.enter_context(self.model.register_forward_pre_hook(note_call, with_kwargs=True, prepend=True))
            stack.enter_context(self.model.register_forward_hook(note_result))
            for module in filter(is_linear, self.model.modules()):
                stack.enter_context(module.register_forward_hook(note_layer))
            stack.enter_context(sensitivity.watching())
            is_finite = self._backward(batch, fetch)
        trim_heap()
        self.left_out += not is_finite
        self._by_batch[number] = []
        if not is_finite:
            return 0
        # An example with no gradient at all is one that the loss is content with, not padding.
        masks = [mask for rows in reached.values() if not (mask := rows | ~rows.any(1, keepdim=True)).all()]
        calls = calls or [Sample(((), {}), [], partial(_call, self.run, batch))]
        importance = sensitivity.keep()
        self._by_batch[number] = [
            replace(x, masks=masks, importance=importance if len(calls) == 1 else {}) for x in calls
        ]
        return max(
            calls[0].size / ENOUGH_EXAMPLES, min(calls[0].size / MIN_EXAMPLES, max(positions) / ENOUGH_POSITIONS)
        )

    def _backward(self, batch: Any, fetch: Fetcher) -> bool:
        """Run one backward pass and put the user's gradients back. Returns whether the loss was finite."""
        gradients = {parameter: parameter.grad for parameter in self.model.parameters()}
        self.model.zero_grad()
        try:
            with reported_as(self.message):
                with fetch.saving_on_host(set(map(fetch.device_of, gradients))), fetch:
                    value = self.loss(self.wrapped, batch)
                if not isinstance(value, Tensor) or value.numel() != 1:
                    raise TypeError(f"it returns {getattr(value, 'shape', type(value).__name__)}")
                is_finite = bool(value.isfinite())
                # The hooks drop a pass that is not finite. Skipping it instead would leave the other ranks waiting.
                (value if is_finite else value * math.nan).backward()
                return is_finite
        finally:
            for parameter, gradient in gradients.items():
                parameter.grad = gradient


def _same_length(gradient: Tensor) -> Tensor:
    """Give each example's gradient at the output the same length.

    A trained model has almost no loss on its training data, so the few examples that it gets wrong would decide alone.
    """
    dims, dtype = list(range(1, gradient.dim())), widened(gradient[:0]).dtype
    lengths = torch.linalg.vector_norm(gradient, dim=dims, keepdim=True, dtype=dtype)
    return (gradient / torch.where(lengths > 0, lengths, 1)).to(gradient.dtype)


def _call(loss: Loss, batch: Any, model: nn.Module) -> Tensor:
    return loss(model, batch)


@contextmanager
def reported_as(message: str) -> Iterator[None]:
    try:
        yield
    except PruneError:
        raise
    except Exception as error:
        raise_if_out_of_memory(error, "Scoring", "Pass smaller batches, or free some memory")
        raise PruneError(message.format(brief(error))) from error
