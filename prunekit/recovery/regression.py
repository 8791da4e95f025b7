"""Ridge regression that no one row can dominate, and that must do well on rows that it did not see."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.devices import solve_with_factor
from ..scoring.input_statistics import SHARED_RIDGE

RIDGES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0)  # as shares of each feature's variance
LARGEST_PULL = 3.0  # times the median row's length


class Observations(NamedTuple):
    inputs: Tensor  # [conv groups, rows, features]
    errors: Tensor  # [conv groups, rows, outputs]: what the layer should add to its result
    lengths: Tensor  # [rows]: of the dense result


def regress(
    seen: Observations, unseen: Observations, importance: Tensor, constant: bool
) -> tuple[Tensor, Tensor] | None:
    """Slopes [conv groups, features, outputs] and a constant, or None if the unseen rows are better off without.

    `importance` [conv groups, 1, outputs] weighs the outputs in that test.
    """
    weights, test_weights = _weights(seen, seen), _weights(unseen, seen)
    share = weights.square() / weights.square().sum().clamp(min=1e-30)
    x, y, test_x, test_y = (part.nan_to_num(0, 0, 0) for part in (*seen[:2], *unseen[:2]))
    mean_x, mean_y = (share.T @ part * constant for part in (x, y))
    x, y = x.sub_(mean_x).mul_(share.sqrt()), y.sub_(mean_y).mul_(share.sqrt())
    covariance, cross = x.mT @ x, x.mT @ y
    # A feature that is seldom active would get a huge slope, so part of its ridge comes from the others' variance.
    variance = covariance.diagonal(0, 1, 2)
    spread = (variance + SHARED_RIDGE * variance.median(1, keepdim=True).values + 1e-6 * variance.mean()).sqrt()
    scale = torch.where(spread > 0, 1 / spread, 0)[..., None]
    covariance, cross = covariance * scale * scale.mT, cross * scale

    def error(residual: Tensor) -> float:
        return (residual * test_weights * importance).square().sum().item()

    best, least, previous = None, error(test_y), math.inf
    for ridge in reversed(RIDGES):
        system = covariance.clone()
        system.diagonal(0, 1, 2).add_(ridge)
        factor, failed = torch.linalg.cholesky_ex(system)
        slopes = solve_with_factor(factor, cross) * scale
        found = error(test_y - mean_y - (test_x - mean_x) @ slopes)
        if failed.any() or not found < previous:
            break
        previous = found
        if found < least:
            best, least = (slopes, mean_y - mean_x @ slopes), found
    return best


def _weights(rows: Observations, reference: Observations) -> Tensor:
    """[rows, 1]. A long row is scaled down to the longest that is allowed, and one that is not finite counts zero."""
    weights = rows.errors.isfinite().all(2).all(0).to(rows.inputs.dtype)
    for lengths, usual in zip(
        *((torch.linalg.vector_norm(r.inputs, dim=(0, 2)), r.lengths) for r in (rows, reference)), strict=True
    ):
        longest = LARGEST_PULL * usual[usual > 0].nanmedian().nan_to_num(1)
        weights = torch.minimum(weights, (longest / lengths).nan_to_num(0, 1))
    return weights[:, None]
