"""Takes rows of data from a layer's activations, weighs them, and adds them to the sums for least squares.

A row is an example, a token or a position in an image. It counts by its squared gradient where scoring has measured
that, and is the more likely to be chosen for it. Outliers are scaled down, so that no single row decides a fit.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime import widened
from ..scoring.least_squares import Sums
from ..scoring.samples import Sample, real_rows
from .linear_ops import LinearOp
from .streams import Stream

CHUNK = 4096  # rows that are added at a time
MAX_RELATIVE_NORM = 3.0  # a row is scaled down to this many times the median norm
GRADIENT_SHARE = 0.5  # of the rows' weight; the rest is spread evenly


class Rows(NamedTuple):
    inputs: Tensor  # [conv groups, rows, features]
    targets: Tensor  # [conv groups, rows, targets]
    norms: Tensor  # [rows]: of the dense result
    weights: Tensor  # [rows]


class Choice(NamedTuple):
    """Some of a layer's rows, by their flat index."""

    indices: Tensor
    weights: Tensor

    def of(self, x: Tensor, row_dims: int) -> Tensor:
        """Copy them from a tensor whose first dimensions hold the rows, as [rows, the rest] in float32 or better."""
        x = x[torch.unravel_index(self.indices, x.shape[:row_dims])] if row_dims else x[None][self.indices]
        return widened(x.flatten(1))


def choose(op: LinearOp, x: Tensor, stream: Stream, count: int) -> Iterator[Choice]:
    """Choose about `count` of the rows of the inputs `x` that are not padding, in chunks. The choice is repeatable.

    A row's chance follows its share of the squared weight. Its weight is then divided by the root of that chance, so
    the expected sums are those of an even choice, and they vary less.
    """
    weights = row_weights(op, x.shape, stream.sample)
    if count < (real := int(weights.count_nonzero())):
        squares = weights.square()
        chances = (squares * (count / squares.sum())).clamp(max=1)
        generator = torch.Generator().manual_seed(hash((stream.number, op.position)))
        is_chosen = torch.rand(op.rows, generator=generator, device="cpu") < chances
        weights = torch.where(is_chosen, weights * (count / real / chances).sqrt(), 0)
    index = weights.nonzero()[:, 0]
    return (Choice(part, weights[part].to(x.device)) for part in index.split(CHUNK) if len(part))


def row_weights(op: LinearOp, shape: torch.Size, sample: Sample) -> Tensor:
    """Return a factor on the host for each row, which is 0 for padding. `shape` is that of the inputs or results."""
    weights, importance = torch.ones(op.rows, device="cpu"), sample.importance.get(op.layer)
    if importance is not None and importance.numel() == op.rows:
        weights = weights.lerp(importance.flatten().float(), GRADIENT_SHARE).sqrt()
    real = None if op.is_conv else real_rows(shape, sample.masks)
    return weights if real is None else weights * real.cpu()


def by_group(op: LinearOp, rows: Tensor) -> Tensor:
    """Turn [rows, channels] into [conv groups, rows, channels of one group]."""
    return rows.unflatten(1, (op.groups, -1)).transpose(0, 1)


def outlier_limit(norms: Tensor) -> Tensor:
    usual = torch.where((norms > 0) & norms.isfinite(), norms, torch.nan).nanmedian()
    return MAX_RELATIVE_NORM * usual.nan_to_num(1)


class Accumulator:
    """The sums of one layer: `sums[0]` for the training rows and, if asked for, `sums[1]` for the held-out ones."""

    def __init__(self, op: LinearOp, targets: int, like: Tensor, holds_out: bool) -> None:
        self.sums = [Sums(op.groups, op.features, targets, like) for _ in range(1 + holds_out)]
        self.counts = [0.0] * len(self.sums)
        self._waiting: list[tuple[Rows, bool]] = []
        self._limits: list[Tensor] = []  # on the norms of inputs and results, from the first chunk

    def add(self, rows: Rows, held_out: bool = False) -> None:
        self._waiting.append((rows, held_out))
        self.counts[held_out] += len(rows.norms)
        if sum(len(each.norms) for each, _ in self._waiting) >= CHUNK:
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        norms = [(torch.linalg.vector_norm(rows.inputs, dim=(0, 2)), rows.norms) for rows, _ in waiting]
        self._limits = self._limits or [outlier_limit(torch.cat(parts)) for parts in zip(*norms, strict=True)]
        for (rows, held_out), both in zip(waiting, norms, strict=True):
            shares = [
                (limit / each).nan_to_num(0, 1).clamp(max=1) for limit, each in zip(self._limits, both, strict=True)
            ]
            is_finite = rows.targets.sum((0, 2)).isfinite()
            self.sums[held_out].add(rows.inputs, rows.targets, rows.weights * torch.minimum(*shares) * is_finite)
