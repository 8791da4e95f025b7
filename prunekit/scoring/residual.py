"""Scores each unit by the error that is left once the layers that read it are refitted, for `planning/ranking.py`.

With H the covariance of a layer's inputs and W its weights, dropping the inputs r and refitting the others leaves the
error tr(Wr^T inv(inv(H)rr) Wr). The cheapest unit goes, W and inv(H) are updated, and so on, which orders a group.
Its Taylor scores, set against the errors of a plain cut, say how much loss one unit of that error costs.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..runtime import get_attribute, join, take, widened
from ..runtime.distributed import gathered
from .criteria.criterion import ScoreInputs
from .input_layout import InputLayout
from .input_statistics import Correlation

CHUNKS = 24  # a wide group's matrices are updated this many times, and only its candidates' in between
MAX_ERROR_RATIO = 10  # a unit whose error is over this many times its group's 90th percentile is weighted down


@dataclass
class _Block:
    """Inputs of one layer that are fitted from one another. Both matrices end in a row of zeros."""

    inverse: Tensor
    weight: Tensor
    members: np.ndarray  # the units that it holds
    features: Tensor  # [members, features]; a unit that has fewer points at the last row

    @classmethod
    def of(cls, inverse: Tensor, weight: Tensor, units: np.ndarray) -> "_Block":
        """`units` gives each feature's index in the group, or -1."""
        members, counts = np.unique(units[units >= 0], return_counts=True)
        features = np.argsort(units != members[:, None], axis=1, kind="stable")[:, : counts.max()]
        index = torch.from_numpy(np.where(units[features] == members[:, None], features, len(units)))
        return cls(F.pad(inverse, (0, 1, 0, 1)), F.pad(weight, (0, 0, 0, 1)), members, index.to(weight.device))

    def only(self, units: np.ndarray) -> "_Block":
        """Give a copy in which dropping these units has the same effect on one another."""
        held = np.flatnonzero(np.isin(self.members, units))
        rows, features = take(self.features, 0, held).unique(return_inverse=True)
        return _Block(self.inverse[rows[:, None], rows], self.weight[rows], self.members[held], features)

    def errors(self, width: int) -> np.ndarray:
        rows, errors = self.weight[self.features], np.zeros(width)
        errors[self.members] = (self._solve(self.features, rows) * rows).sum((1, 2)).cpu().numpy()
        return errors

    def drop(self, units: Sequence[int]) -> None:
        features = take(self.features, 0, np.flatnonzero(np.isin(self.members, units))).flatten()
        gain = self._solve(features[None], self.inverse[features][None])[0].T
        self.weight.addmm_(gain, self.weight[features], alpha=-1)
        self.inverse.addmm_(gain, self.inverse[features], alpha=-1)

    def _solve(self, features: Tensor, right: Tensor) -> Tensor:
        system = self.inverse[features[:, :, None], features[:, None]]
        system.diagonal(0, 1, 2).clamp_(min=1.0)  # the inverse of a correlation has no less, but a row of zeros does
        return right / system if system.shape[1] == 1 else torch.linalg.solve_ex(system, right)[0]


@torch.no_grad()
def residual_errors(
    inputs: ScoreInputs, number: int, scores: np.ndarray, correlations: Mapping[InputLayout, Correlation]
) -> np.ndarray | None:
    """Give a group's errors, or None if a norm mixes its channels or a layer that reads it cannot be refitted."""
    group, units = inputs.graph.groups[number], inputs.units(number)
    readers = [layout for layout in correlations if (inputs.graph.group_of[layout.units] == number).any()]
    counts = sum((np.isin(units, layout.units) for layout in readers), np.zeros(len(units)))
    if not group.exact or not readers or not np.array_equal(counts, inputs.graph.consumer_counts[units]):
        return None
    blocks, plain = [], np.zeros(len(units))
    for layout in readers:
        correlation, present = correlations[layout], np.isin(layout.units, units)
        places = itertools.cycle(layout.by_feature(np.where(present, np.searchsorted(units, layout.units), -1), -1))
        for matrix, weight, place in zip(correlation.matrix, _weights(inputs.model, layout, correlation), places):  # noqa: B905
            if (place >= 0).any():
                blocks.append(_Block.of(torch.linalg.inv_ex(matrix)[0], weight, place))
                features, rows = blocks[-1].features, blocks[-1].weight[blocks[-1].features]
                own = F.pad(matrix, (0, 1, 0, 1))[features[:, :, None], features[:, None]]
                plain[blocks[-1].members] += (rows * (own @ rows)).sum((1, 2)).cpu().numpy()
    if not (plain > 0).any():
        return None
    errors = _in_greedy_order(blocks, len(units)) * _loss_per_error(scores, plain)
    return errors if np.isfinite(errors).all() else None


def _loss_per_error(scores: np.ndarray, plain: np.ndarray) -> float:
    """A transformer has a few huge activations that the loss hardly feels. They would make their group look free."""
    most = MAX_ERROR_RATIO * np.quantile(plain[plain > 0], 0.9, method="lower")
    weights = most / plain.clip(min=most)
    return np.average(scores, weights=weights) / np.average(plain, weights=weights)


def _weights(model: nn.Module, layout: InputLayout, correlation: Correlation) -> Tensor:
    """Give the weight as [conv groups x blocks, features, outputs], for features and a result of unit variance."""
    weight = widened(layout.matrix(gathered(get_attribute(model, join(layout.layer, "weight")))))
    norm = get_attribute(model, layout.norm) if layout.norm else None
    if norm is not None and norm.running_var is not None:
        scale = (norm.running_var + norm.eps).rsqrt() * (1 if norm.weight is None else gathered(norm.weight))
        weight = weight * scale.view(-1, *[1] * (weight.dim() - 1))
    weight = (weight.flatten(1) if layout.spread else weight).unflatten(0, (layout.copies, -1)).movedim(2, 1).flatten(2)
    weight = F.pad(weight, (0, 0, 0, layout.blocks * layout.size - weight.shape[1])).reshape(
        *correlation.mean.shape, -1
    )
    weight = weight * (correlation.deviation * (correlation.ridge < 1))[..., None]
    return weight / (weight * (correlation.matrix @ weight)).sum().sqrt().clamp(min=1e-20)


def _in_greedy_order(blocks: list[_Block], width: int) -> np.ndarray:
    """Give each unit's error when its turn comes, raised where needed so that the errors sort in that order."""
    found, highest, chunk = np.full(width, np.nan), 0.0, max(width // CHUNKS, 8)
    while len(left := np.flatnonzero(np.isnan(found))):
        errors = np.sum([block.errors(width) for block in blocks], axis=0)
        candidates = left[np.argsort(errors[left], kind="stable")[: 2 * chunk]]
        small = [block.only(candidates) for block in blocks if np.isin(block.members, candidates).any()]
        parts, gone = np.stack([block.errors(width) for block in small]), []
        for _ in range(min(chunk, len(candidates))):
            totals = np.nan_to_num(parts[:, candidates].sum(0), nan=np.inf, posinf=np.inf)
            unit, candidates = candidates[totals.argmin()], np.delete(candidates, totals.argmin())
            found[unit] = highest = max(totals.min(), highest * (1 + 1e-9) + 1e-30)
            gone.append(unit)
            for row, block in enumerate(small):
                if unit in block.members:
                    block.drop([unit])
                    parts[row] = block.errors(width)
        for block in blocks:
            if np.isin(block.members, gone).any():
                block.drop(gone)
    return found
