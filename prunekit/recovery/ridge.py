"""The ridge regression that `layerwise_fit.py` solves for each layer.

The penalty is chosen on validation rows, and outliers are scaled down so that no single row decides the fit.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.devices import solve_with_factor
from ..scoring.input_statistics import SHARED_RIDGE

RIDGES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0)  # the penalties to try, as shares of each feature's variance
MAX_RELATIVE_NORM = 3.0  # a row is scaled down to this many times the median norm


class Observations(NamedTuple):
    inputs: Tensor  # [conv groups, rows, features]
    errors: Tensor  # [conv groups, rows, outputs]: what the layer should add to its result
    norms: Tensor  # [rows]: of the dense result

    @classmethod
    def concatenate(cls, parts: Sequence["Observations"]) -> "Observations":
        inputs, errors, norms = zip(*parts, strict=True)
        return cls(torch.cat(inputs, 1), torch.cat(errors, 1), torch.cat(norms))


def regress(
    train: Observations, validation: Observations, importance: Tensor, constant: bool
) -> tuple[Tensor, Tensor] | None:
    """Return slopes [conv groups, features, outputs] and a constant, or None if no fit lowers the validation error.

    `importance` [conv groups, 1, outputs] weighs the outputs in that error.
    """
    weights, val_weights = _row_weights(train, train), _row_weights(validation, train)
    share = weights.square() / weights.square().sum().clamp(min=1e-30)
    x, y, val_x, val_y = (part.nan_to_num(0, 0, 0) for part in (*train[:2], *validation[:2]))
    mean_x, mean_y = (share.T @ part * constant for part in (x, y))
    x, y = x.sub_(mean_x).mul_(share.sqrt()), y.sub_(mean_y).mul_(share.sqrt())
    covariance, cross = x.mT @ x, x.mT @ y
    # A feature that is seldom active would get a huge slope, so part of its ridge comes from the others' variance.
    variance = covariance.diagonal(0, 1, 2)
    spread = (variance + SHARED_RIDGE * variance.median(1, keepdim=True).values + 1e-6 * variance.mean()).sqrt()
    scale = torch.where(spread > 0, 1 / spread, 0)[..., None]
    covariance, cross = covariance * scale * scale.mT, cross * scale

    def error(residual: Tensor) -> float:
        return (residual * val_weights * importance).square().sum().item()

    best, best_error, previous = None, error(val_y), math.inf
    for ridge in reversed(RIDGES):
        system = covariance.clone()
        system.diagonal(0, 1, 2).add_(ridge)
        factor, failed = torch.linalg.cholesky_ex(system)
        slopes = solve_with_factor(factor, cross) * scale
        found = error(val_y - mean_y - (val_x - mean_x) @ slopes)
        if failed.any() or not found < previous:
            break
        previous = found
        if found < best_error:
            best, best_error = (slopes, mean_y - mean_x @ slopes), found
    return best


def _row_weights(rows: Observations, reference: Observations) -> Tensor:
    """Return [rows, 1] weights, which scale down outliers among the inputs or results, and zero non-finite rows."""
    weights = rows.errors.isfinite().all(2).all(0).to(rows.inputs.dtype)
    input_norms = [torch.linalg.vector_norm(each.inputs, dim=(0, 2)) for each in (rows, reference)]
    for norms, usual in (input_norms, (rows.norms, reference.norms)):
        limit = MAX_RELATIVE_NORM * usual[usual > 0].nanmedian().nan_to_num(1)
        weights = torch.minimum(weights, (limit / norms).nan_to_num(0, 1))
    return weights[:, None]
