"""The linear algebra behind repair, the order of units and the refit of a layer.

All three start from the sums of x x^T over a layer's inputs x, with a last feature that is always 1. `Sums` adds those
up, `correlation` standardises them and adds a ridge, and `solve` regresses on that. `elimination.py` orders units by
it. Every tensor has a leading dimension for a conv's groups. Nothing here waits for the device.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.devices import solve_with_factor

MIN_RIDGE = 1e-4  # relative to a feature's variance, however many rows there are
SHARED_RIDGE = 0.5  # how much of the typical variance joins each feature's own in its ridge
BAND, MAX_BANDS = 64, 16  # x x^T is symmetric, so only its lower part is summed, in bands of a multiple of 64 features
BATCH_FLOATS = 1 << 18  # of small matrices that are worked on together, which is few enough to stay in the cache


class Sums:
    """Running sums of x x^T and x y^T, in float32 or better. Their size does not depend on the number of rows."""

    def __init__(self, groups: int, features: int, targets: int, like: Tensor) -> None:
        dtype = torch.promote_types(like.dtype, torch.float32)
        self._lower = like.new_zeros(groups, features + 1, features + 1, dtype=dtype)
        self.cross = like.new_zeros(groups, features + 1, targets, dtype=dtype)
        self._band = BAND * math.ceil((features + 1) / (BAND * MAX_BANDS))

    @property
    def tensors(self) -> list[Tensor]:
        """What to add up over the ranks."""
        return [self._lower, self.cross]

    def add(self, x: Tensor, y: Tensor, weights: Tensor) -> None:
        """Add rows x [groups, rows, features] and y [groups, rows, targets], each multiplied by its weight."""
        weights = weights[:, None]
        padded = self.cross.new_empty(*x.shape[:2], x.shape[2] + 1)
        torch.mul(x, weights, out=padded[..., :-1])
        padded[..., -1:] = weights
        x, y = padded.nan_to_num_(0, 0, 0), y.to(self.cross).mul(weights).nan_to_num_(0, 0, 0)
        for start in range(0, x.shape[2], self._band):
            band = slice(start, start + self._band)
            self._lower[:, start:, band].baddbmm_(x[..., start:].mT, x[..., band])
        self.cross.baddbmm_(x.mT, y)

    def gram(self) -> Tensor:
        """Return the whole of x x^T."""
        for start in range(self._band, self._lower.shape[1], self._band):
            end = start + self._band
            self._lower[:, :start, start:end] = self._lower[:, start:end, :start].mT
        return self._lower

    def error_change(self, solution: Tensor) -> Tensor:
        """Return by how much subtracting `x @ solution` changes the sum of y^2, as [groups, targets]."""
        return (self.gram() @ solution).sub_(self.cross, alpha=2).mul_(solution).sum(1)


class Correlation(NamedTuple):
    """The correlation of a layer's input features. Each tensor is [groups, features, ...]."""

    matrix: Tensor
    ridge: Tensor  # the part of each diagonal entry that was added: 1 for a feature that does not vary
    deviation: Tensor  # what each feature was divided by
    mean: Tensor  # zero where no constant is fitted
    rows_a_feature: float

    @property
    def scale(self) -> Tensor:
        """What standardises each feature, and drops those that do not vary."""
        return (self.ridge < 1) / self.deviation


def correlation(gram: Tensor, rows: float, has_constant: bool, ridge: float | None = None) -> Correlation:
    """Standardise the sums of this many rows. The fewer those are, the larger is the default ridge."""
    features = gram.shape[1] - 1
    count = gram[:, -1:, -1].clamp(min=1e-9)
    mean = gram[:, -1, :-1] / count * has_constant
    square = gram.diagonal(0, 1, 2)[:, :-1] / count
    variance = square - mean.square()
    # A dead or constant feature, or one whose variance is lost in rounding, predicts nothing.
    varies = variance > 1e3 * torch.finfo(gram.dtype).eps * square
    # A feature that is seldom active would get a huge slope, so part of its ridge comes from the others' variance.
    typical = _median(variance, varies)
    variance = torch.where(varies, variance, 0)
    ridge = max(features / rows / 2, MIN_RIDGE) if ridge is None else ridge
    added = torch.where(varies, ridge * (variance + SHARED_RIDGE * typical), 1)
    deviation = (variance + added).sqrt()
    scale = varies / deviation
    matrix = gram[:, :-1, :-1] * (scale / count)[:, :, None]
    matrix.mul_(scale[:, None]).addcmul_((mean * scale)[:, :, None], (mean * scale)[:, None], value=-1)
    matrix.nan_to_num_(0, 0, 0).diagonal(0, 1, 2).fill_(1)
    return Correlation(matrix, added / (variance + added), deviation, mean.nan_to_num(0, 0, 0), rows / features)


def _median(values: Tensor, counted: Tensor) -> Tensor:
    """`nanquantile` waits for the device in torch 2.6, and `nanmedian` has no deterministic kernel on CUDA."""
    count = counted.sum(1, keepdim=True)
    middle = torch.cat([count - 1, count], 1).clamp(min=0) // 2
    return torch.where(counted, values, torch.inf).sort(1).values.gather(1, middle).mean(1, keepdim=True)


def solve(sums: Sums, rows: float, has_constant: bool, ridge: float) -> Tensor:
    """Regress y on x. The result is [groups, features + 1, targets], with the constant last, or NaN if it failed."""
    inputs = correlation(sums.gram(), rows, has_constant, ridge)
    means = sums.cross / sums.gram()[:, -1:, -1:].clamp(min=1e-9)
    mean_x, mean_y, scale = inputs.mean[..., None], means[:, -1:] * has_constant, inputs.scale[..., None]
    factor, failed = torch.linalg.cholesky_ex(inputs.matrix)
    del inputs
    slopes = solve_with_factor(factor, means[:, :-1].addcmul_(mean_x, mean_y, value=-1).mul_(scale)).mul_(scale)
    return torch.cat([slopes, mean_y - mean_x.mT @ slopes], 1).masked_fill_(failed[:, None, None] > 0, torch.nan)
