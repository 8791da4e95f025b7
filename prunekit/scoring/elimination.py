"""Orders a group's units by the error that is left once the layers that read it are refitted.

With H the correlation of a layer's inputs and W its weights, dropping the inputs r and refitting the others leaves the
error tr(Wr^T inv(inv(H)rr) Wr). The cheapest units go, W and inv(H) are updated by the Schur complement, and so on.
Every step has a fixed shape, so the host reads only the final result.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.devices import from_host, solve_with_factor
from .least_squares import Correlation

STEPS = 24  # in which all of a group's units are dropped
MAX_ERROR_RATIO = 10  # a unit whose error is over this many times its group's 90th percentile is weighted down


class Reader:
    """Inputs of one layer that are fitted from one another.

    `weight` is [conv groups, features, outputs], and `units` gives each feature's index in the group, or -1. The
    matrices get a last row of zeros, at which a unit with fewer features than the others points.
    """

    def __init__(self, inputs: Correlation, weight: Tensor, units: np.ndarray, width: int) -> None:
        order, counts = np.argsort(units, kind="stable"), np.bincount(units + 1, minlength=width + 1)
        places = np.cumsum(counts)[:-1, None] + np.arange(counts[1:].max())
        features = np.where(places < np.cumsum(counts)[1:, None], order.take(places, mode="clip"), len(units))
        self.features = from_host(features, weight.device)  # [width, the most features of a unit]
        self.weight = F.pad(weight * (inputs.deviation * (inputs.ridge < 1))[..., None], (0, 0, 0, 1))
        rows, inside = self.weight[:, self.features], self.features.clamp(max=len(units) - 1)
        # Each unit's error if nothing is refitted: from its variation, and from its mean.
        self.plain = (rows * (_blocks(inputs.matrix, inside) @ rows)).sum((0, 2, 3))
        means = F.pad(weight * inputs.mean[..., None], (0, 0, 0, 1))[:, self.features]
        self.of_means = means.sum(2).square().sum((0, 2))
        self.inverse = F.pad(_inverse(inputs.matrix), (0, 1, 0, 1))

    def to(self, device: torch.device | str) -> "Reader":
        for name, tensor in vars(self).items():
            setattr(self, name, tensor.to(device))
        return self

    def errors_alone(self) -> Tensor:
        """Return each unit's error if it were the only one to go next."""
        rows, blocks = self.weight[:, self.features], _blocks(self.inverse, self.features)
        rows = rows / _clamped(blocks).sqrt() if blocks.shape[-1] == 1 else _whitened(blocks, rows)
        return rows.square_().sum((0, 2, 3))

    def errors_in_turn(self, units: Tensor, drops: bool) -> Tensor:
        """Return each of these units' errors once those before it have gone. With `drops`, they then do go."""
        features = self.features[units].flatten()
        rows = self.weight[:, features]
        if drops:
            rows = torch.cat([rows, self.inverse[:, features]], 2)
        rows = _whitened(_blocks(self.inverse, features), rows)
        weight, inverse = rows.tensor_split([self.weight.shape[2]], 2)
        if drops:
            self.weight.baddbmm_(inverse.mT, weight, alpha=-1)
            self.inverse.baddbmm_(inverse.mT, inverse, alpha=-1)
        return weight.square().sum((0, 2)).view(len(units), -1).sum(1)


def removal_errors(readers: Sequence[Reader]) -> np.ndarray:
    """Return each unit's error when its turn comes. The errors sort in the order in which the units should go."""
    width, device = len(readers[0].features), readers[0].features.device
    is_gone, step = torch.zeros(width, dtype=torch.bool, device=device), max(width // STEPS, 1)
    order, errors = [], []
    for left in range(width, 0, -step):
        alone = _total([reader.errors_alone() for reader in readers]).nan_to_num(0, 0).masked_fill_(is_gone, torch.inf)
        units = alone.argsort(stable=True)[: min(2 * step - 1, left)]
        if len(units) > step:  # of two twins each looks free, but only the first is
            in_turn = _total([reader.errors_in_turn(units, drops=False) for reader in readers])
            units = units[in_turn.argsort(stable=True)[:step]]
        errors.append(_total([reader.errors_in_turn(units, drops=True) for reader in readers]))
        order.append(units)
        is_gone.index_fill_(0, units, True)
    rising = np.sort(torch.cat(errors).cpu().double().numpy())
    rising = rising * (1 + 1e-9 * np.arange(width)) + 1e-30 * np.arange(width)  # no ties
    return rising[torch.cat(order).argsort().cpu().numpy()]


def loss_per_error(scores: np.ndarray, plain: np.ndarray) -> float:
    """Compare a group's Taylor scores with the errors of a plain cut.

    A transformer has a few huge activations that the loss hardly feels. They would make their group look free.
    """
    most = MAX_ERROR_RATIO * np.quantile(plain[plain > 0], 0.9, method="lower")
    weights = most / plain.clip(min=most)
    return np.average(scores, weights=weights) / np.average(plain, weights=weights)


def _total(parts: list[Tensor]) -> Tensor:
    return torch.stack(parts).sum(0)


def _inverse(matrix: Tensor) -> Tensor:
    identity = torch.eye(matrix.shape[1], dtype=matrix.dtype, device=matrix.device)
    factor, failed = torch.linalg.cholesky_ex(matrix)
    inverse = solve_with_factor(factor, identity) if matrix.is_mps else torch.cholesky_inverse(factor)
    return inverse.masked_fill_(failed[:, None, None] > 0, torch.nan)


def _blocks(matrix: Tensor, features: Tensor) -> Tensor:
    return matrix[:, features[..., :, None], features[..., None, :]]


def _clamped(blocks: Tensor) -> Tensor:
    """The inverse of a correlation has a diagonal of at least 1, but the row of zeros does not."""
    blocks.diagonal(0, -2, -1).clamp_(min=1)
    return blocks


def _whitened(blocks: Tensor, rows: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(torch.linalg.cholesky_ex(_clamped(blocks))[0], rows, upper=False)
