"""Finds a model's floating-point outputs, and the scale on which each is compared with the dense model's.

Without such scales, an output in large units would swamp the others. `distances.py` and `output_loss.py` share them.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime import tensors_in, widened

MAX_MASKED_LOGIT = -1e4  # models mask logits with -inf, or with a number that is at least this low
MAX_VARIANCE_RATIO = 16  # of a whole output to its flattest column; above it, each column gets its own scale
SCALE_EXAMPLES = 64  # from which those scales are estimated
MIN_ROWS = 8  # to estimate a column's variance from
CHUNK_ENTRIES = 1 << 22  # of logits that are worked on at a time


class Output(NamedTuple):
    values: Tensor
    is_logits: bool  # only a result that names its `logits`, as Hugging Face's do, is known to hold any


def outputs_of(result: Any) -> list[Output]:
    """Return the floating-point tensors in a model's result, except scalars such as a loss."""
    logits = result.get("logits") if isinstance(result, Mapping) else getattr(result, "logits", None)
    tensors = (torch.view_as_real(x) if x.is_complex() else x for x in tensors_in(result))
    floats = (x for x in tensors if x.is_floating_point() and x.dim())
    return [Output(x, x is logits and x.dim() in (2, 3) and x.shape[-1] > 1) for x in floats]


def in_chunks(logits: Tensor) -> Sequence[Tensor]:
    return logits.flatten(0, -2).split(max(CHUNK_ENTRIES // logits.shape[-1], 1))


def is_unmasked(x: Tensor) -> Tensor:
    """Mark the entries that no mask has overwritten. The others say nothing about the weights."""
    finite = x.isfinite()
    return finite & ((x > MAX_MASKED_LOGIT) | (x > torch.where(finite, x, math.inf).min()))


def fill_masked(x: Tensor, like: Tensor, unmasked: Tensor) -> Tensor:
    """Replace the masked entries of `x` with the mean of the unmasked entries of `like`."""
    return torch.where(unmasked, x, torch.where(unmasked, like, 0).sum() / unmasked.sum().clamp(min=1))


def error_scale(x: Tensor) -> Tensor:
    """Return what a squared error in `x` is divided by: its variance, kept above zero."""
    return x.var(correction=0).clamp(min=1e-10 * x.square().mean() + 1e-30)


def logits_scale(logits: Tensor) -> Tensor:
    """Return what a KL divergence is divided by beside other outputs: that from a uniform guess, up to one nat."""
    classes, p = is_unmasked(logits).sum(-1).clamp(min=1), logits.softmax(-1).nan_to_num(0)
    return (classes.log() + torch.xlogy(p, p).sum(-1)).mean().clamp(1e-4, 1)


class Columns(NamedTuple):
    """The columns of an output that holds quantities in different units, such as pixels beside probabilities."""

    dim: int
    deviations: Tensor

    def fits(self, x: Tensor) -> bool:
        return x.dim() > 1 and x.shape[self.dim] == len(self.deviations)

    def standardised(self, x: Tensor) -> Tensor:
        """Move the columns to the last dimension, and divide each by its standard deviation."""
        return x.movedim(self.dim, -1) / self.deviations


def find_columns(passes: Iterable[Sequence[Output]]) -> dict[int, Columns]:
    """From some passes of the dense model, find the outputs whose columns need scales of their own, by position."""
    moments: dict[tuple[int, int, int], list[Tensor]] = {}
    examples = 0
    for outputs in passes:
        for position, (x, is_logits) in enumerate(outputs):
            if x.numel() and not is_logits:
                for dim in (-1, 1)[: x.dim() - 1]:  # channels come last or first
                    moments.setdefault((position, dim, x.shape[dim]), []).append(_moments(x.detach().movedim(dim, -1)))
        examples += max(min((len(x) for x, _ in outputs), default=0), 1)
        if examples >= SCALE_EXAMPLES or (outputs and all(is_logits for _, is_logits in outputs)):
            break
    candidates = [(position, dim, *_deviations(torch.stack(parts))) for (position, dim, _), parts in moments.items()]
    return {  # of an output's two dimensions, the one with the greater ratio wins
        position: Columns(dim, deviations)
        for position, dim, deviations, ratio in sorted(candidates, key=lambda candidate: candidate[3])
        if ratio > MAX_VARIANCE_RATIO
    }


def _moments(x: Tensor) -> Tensor:
    """Stack each column's count, mean, variance, minimum, maximum, and whether it holds an exact zero."""
    x = widened(x).reshape(-1, x.shape[-1])
    unmasked = is_unmasked(x)
    count = unmasked.sum(0).to(x.dtype)
    mean = torch.where(unmasked, x, 0).sum(0) / count.clamp(min=1)
    x = torch.where(unmasked, x, mean)
    variance = (x - mean).square().sum(0) / count.clamp(min=1)
    return torch.stack([count, mean, variance, x.amin(0), x.amax(0), (x == 0).any(0).to(x.dtype)])


def _deviations(parts: Tensor) -> tuple[Tensor, float]:
    """Pool `_moments` into each column's deviation, and the ratio of the whole variance to the smallest column's."""
    counts, means, variances, lows, highs, zeros = parts.unbind(1)
    shares = counts / counts.sum(0).clamp(min=1)
    mean = (shares * means).sum(0)
    variance = (shares * (variances + (means - mean).square())).sum(0)
    whole = variance.mean() + mean.var(correction=0)
    # Probabilities share a unit, however seldom one of them rises.
    is_probability = (lows.amin(0) >= 0) & (highs.amax(0) <= 1)
    shared = (variance * is_probability).sum() / is_probability.sum().clamp(min=1)
    variance = torch.where(is_probability, shared, variance)
    # A column that is constant, or that a ReLU switches off, does not show its unit.
    is_reliable = (counts.sum(0) >= MIN_ROWS) & (highs.amax(0) > lows.amin(0)) & (zeros.sum(0) == 0) & (variance > 0)
    variance = torch.where(is_reliable, variance, whole)
    return variance.sqrt(), float((whole / variance.min()).nan_to_num(0))
