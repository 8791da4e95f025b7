"""A model's floating-point outputs, and the scale on which each is compared with the dense model's."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime import tensors_in, widened

MASKED = -1e4  # logits are masked with -inf, or with a number that is at least this low
MIXED_UNITS = 16  # how many times a column's variance the whole tensor's may be, before the columns count one by one
SCALE_PASSES = 16  # of the dense model, to find the columns in
MIN_ROWS = 8  # to estimate a column's variance from


class Output(NamedTuple):
    values: Tensor
    is_logits: bool  # only a result that names its `logits`, as Hugging Face's do, is known to hold any


def outputs_of(result: Any) -> list[Output]:
    """All but the scalars, such as a loss."""
    logits = result.get("logits") if isinstance(result, Mapping) else getattr(result, "logits", None)
    tensors = (torch.view_as_real(x) if x.is_complex() else x for x in tensors_in(result))
    floats = (x for x in tensors if x.is_floating_point() and x.dim())
    return [Output(x, x is logits and x.dim() in (2, 3) and x.shape[-1] > 1) for x in floats]


def is_unmasked(x: Tensor) -> Tensor:
    """False for the entries that a mask has filled in, which say nothing about the weights."""
    finite = x.isfinite()
    return finite & ((x > MASKED) | (x > torch.where(finite, x, math.inf).min()))


def filled(x: Tensor, like: Tensor, counted: Tensor) -> Tensor:
    """With the mean of `like` in the entries that do not count."""
    return torch.where(counted, x, torch.where(counted, like, 0).sum() / counted.sum().clamp(min=1))


def scale_of(x: Tensor) -> Tensor:
    """The variance, which a squared error is divided by."""
    return x.var(correction=0).clamp(min=1e-10 * x.square().mean() + 1e-30)


def logits_scale(logits: Tensor) -> Tensor:
    """What a KL divergence is divided by beside other outputs: the distance from a uniform guess, up to one nat."""
    classes, p = is_unmasked(logits).sum(-1).clamp(min=1), logits.softmax(-1).nan_to_num(0)
    return (classes.log() + torch.xlogy(p, p).sum(-1)).mean().clamp(1e-4, 1)


class Columns(NamedTuple):
    """The columns of an output that holds quantities in different units, such as pixels beside probabilities."""

    dim: int
    deviations: Tensor

    def fits(self, x: Tensor) -> bool:
        return x.dim() > 1 and x.shape[self.dim] == len(self.deviations)

    def standardised(self, x: Tensor) -> Tensor:
        """With the columns last."""
        return x.movedim(self.dim, -1) / self.deviations


def find_columns(passes: Iterable[Sequence[Output]]) -> dict[int, Columns]:
    """From some passes of the dense model: the outputs whose columns need scales of their own, by position."""
    moments: dict[tuple[int, int, int], list[Tensor]] = {}
    for position, (x, is_logits) in (item for outputs in passes for item in enumerate(outputs)):
        # Channels come first or last.
        for dim in () if is_logits or not x.numel() else (-1, 1)[: x.dim() - 1]:
            moments.setdefault((position, dim, x.shape[dim]), []).append(_moments(x.detach().movedim(dim, -1)))
    candidates = [(position, dim, *_deviations(torch.stack(parts))) for (position, dim, _), parts in moments.items()]
    return {
        position: Columns(dim, deviations)
        for position, dim, deviations, ratio in sorted(candidates, key=lambda candidate: candidate[3])
        if ratio > MIXED_UNITS
    }


def _moments(x: Tensor) -> Tensor:
    """For each entry of the last dimension: its count, mean, variance, least and greatest value, and any exact zero."""
    x = widened(x).reshape(-1, x.shape[-1])
    counted = is_unmasked(x)
    count = counted.sum(0).to(x.dtype)
    mean = torch.where(counted, x, 0).sum(0) / count.clamp(min=1)
    x = torch.where(counted, x, mean)
    variance = (x - mean).square().sum(0) / count.clamp(min=1)
    return torch.stack([count, mean, variance, x.amin(0), x.amax(0), (x == 0).any(0).to(x.dtype)])


def _deviations(parts: Tensor) -> tuple[Tensor, float]:
    """Each column's, and how many times the smallest variance that of the whole tensor is."""
    counts, means, variances, lows, highs, zeros = parts.unbind(1)
    shares = counts / counts.sum(0).clamp(min=1)
    mean = (shares * means).sum(0)
    variance = (shares * (variances + (means - mean).square())).sum(0)
    whole = variance.mean() + mean.var(correction=0)
    # Probabilities share a unit, however seldom one of them rises.
    is_share = (lows.amin(0) >= 0) & (highs.amax(0) <= 1)
    variance = torch.where(is_share, (variance * is_share).sum() / is_share.sum().clamp(min=1), variance)
    # A column that is constant, or that a ReLU switches off, does not show its unit.
    shows = (counts.sum(0) >= MIN_ROWS) & (highs.amax(0) > lows.amin(0)) & (zeros.sum(0) == 0) & (variance > 0)
    variance = torch.where(shows, variance, whole)
    return variance.sqrt(), float((whole / variance.min()).nan_to_num(0))
