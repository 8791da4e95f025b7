"""Orders a group's units by the error that is left once the layers that read it are refitted.

With H the correlation of a layer's inputs and W its weights, dropping the inputs r and refitting the others leaves the
error tr(Wr^T inv(inv(H)rr) Wr). The cheapest units go, W and inv(H) are updated by the Schur complement, and so on.
Every step has a fixed shape, so the host reads only the final result, and groups of one shape share their operators.
"""

from collections.abc import Hashable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.batching import in_batches
from ..runtime.devices import from_host, solve_with_factor
from .least_squares import Correlation

STEPS = 24  # in which all of a group's units are dropped
MAX_STACKED = 1 << 22  # floats in the readers that wait to be stacked, which copies them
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

    @property
    def kind(self) -> Hashable:
        """Readers of one kind can be stacked."""
        return self.weight.shape, self.features.shape, self.weight.dtype, self.weight.device

    @property
    def floats(self) -> int:
        return self.weight.numel() + self.inverse.numel()


class _Stack:
    """Readers of one kind, equally many from each of several groups. Each tensor has them along a first dimension."""

    def __init__(self, groups: Sequence[Sequence[Reader]]) -> None:
        parts = zip(*((x.features, x.weight, x.inverse) for readers in groups for x in readers), strict=True)
        self.features, self.weight, self.inverse = (torch.stack(x) if len(x) > 1 else x[0][None] for x in parts)
        readers, copies = (torch.arange(length, device=self.weight.device) for length in self.weight.shape[:2])
        self.readers, self.copies, self.groups = readers[:, None, None], copies[:, None], len(groups)

    def errors_alone(self) -> Tensor:
        """Return each unit's error if it were the only one to go next."""
        readers, copies, features = self.readers[..., None], self.copies[..., None], self.features[:, None]
        rows = self.weight[readers, copies, features]
        blocks = self.inverse[readers[..., None], copies[..., None], features[..., :, None], features[..., None, :]]
        rows = rows / _clamped(blocks).sqrt() if blocks.shape[-1] == 1 else _whitened(blocks, rows)
        return rows.square_().unflatten(0, (self.groups, -1)).sum((1, 2, 4, 5))

    def errors_in_turn(self, units: Tensor, drops: bool) -> Tensor:
        """Return each of these units' errors once those before it have gone. With `drops`, they then do go."""
        features = self.features[self.readers.view(self.groups, -1, 1), units[:, None]].view(len(self.weight), 1, -1)
        rows, of_inverse = (matrix[self.readers, self.copies, features] for matrix in (self.weight, self.inverse))
        block = of_inverse.gather(3, features[:, :, None].expand(*of_inverse.shape[:3], -1))
        rows = _whitened(block, torch.cat([rows, of_inverse], 3) if drops else rows)
        weight, inverse = rows.flatten(0, 1).tensor_split([self.weight.shape[3]], 2)
        if drops:
            self.weight.flatten(0, 1).baddbmm_(inverse.mT, weight, alpha=-1)
            self.inverse.flatten(0, 1).baddbmm_(inverse.mT, inverse, alpha=-1)
        return weight.square().unflatten(0, (self.groups, -1)).unflatten(2, (units.shape[1], -1)).sum((1, 3, 4))


def eliminate(groups: Sequence[Sequence[Reader]]) -> Tensor:
    """Drop all units of groups whose readers are of the same kinds. `by_unit` reads one group's part of the result."""
    first = groups[0]
    alike = in_batches(range(len(first)), lambda n: first[n].kind, lambda n: first[n].floats, MAX_STACKED)
    stacks = [_Stack([[readers[n] for n in places] for readers in groups]) for places in alike]
    width, device = stacks[0].features.shape[1], stacks[0].features.device
    is_gone, step = torch.zeros(len(groups), width, dtype=torch.bool, device=device), max(width // STEPS, 1)
    order, errors = [], []
    for left in range(width, 0, -step):
        alone = _total([stack.errors_alone() for stack in stacks]).nan_to_num(0, 0).masked_fill_(is_gone, torch.inf)
        units = alone.argsort(stable=True)[:, : min(2 * step - 1, left)]
        if units.shape[1] > step:  # of two twins each looks free, but only the first is
            in_turn = _total([stack.errors_in_turn(units, drops=False) for stack in stacks])
            units = units.gather(1, in_turn.argsort(stable=True)[:, :step])
        errors.append(_total([stack.errors_in_turn(units, drops=True) for stack in stacks]))
        order.append(units)
        is_gone.scatter_(1, units, True)
    return torch.stack([torch.cat(errors, 1), torch.cat(order, 1).to(errors[0].dtype)], 1)


def by_unit(errors: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Return each unit's error when its turn comes. The errors sort in the order in which the units should go."""
    places = np.arange(len(errors))
    rising = np.sort(errors.astype(float)) * (1 + 1e-9 * places) + 1e-30 * places  # no ties
    return rising[order.argsort()]


def removal_errors(readers: Sequence[Reader]) -> np.ndarray:
    return by_unit(*eliminate([readers])[0].cpu().numpy())


def loss_per_error(scores: np.ndarray, plain: np.ndarray) -> float:
    """Compare a group's Taylor scores with the errors of a plain cut.

    A transformer has a few huge activations that the loss hardly feels. They would make their group look free.
    """
    most = MAX_ERROR_RATIO * np.quantile(plain[plain > 0], 0.9, method="lower")
    weights = most / plain.clip(min=most)
    return np.average(scores, weights=weights) / np.average(plain, weights=weights)


def _total(parts: list[Tensor]) -> Tensor:
    return torch.stack(parts).sum(0) if len(parts) > 1 else parts[0]


def _inverse(matrix: Tensor) -> Tensor:
    factor, failed = torch.linalg.cholesky_ex(matrix)
    if matrix.is_cpu:  # on other devices this operator is missing, or waits to check for errors
        inverse = torch.cholesky_inverse(factor)
    else:
        inverse = solve_with_factor(factor, torch.eye(matrix.shape[1], dtype=matrix.dtype, device=matrix.device))
    return inverse.masked_fill_(failed[:, None, None] > 0, torch.nan)


def _blocks(matrix: Tensor, features: Tensor) -> Tensor:
    return matrix[:, features[..., :, None], features[..., None, :]]


def _clamped(blocks: Tensor) -> Tensor:
    """The inverse of a correlation has a diagonal of at least 1, but the row of zeros does not."""
    blocks.diagonal(0, -2, -1).clamp_(min=1)
    return blocks


def _whitened(blocks: Tensor, rows: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(torch.linalg.cholesky_ex(_clamped(blocks))[0], rows, upper=False)
