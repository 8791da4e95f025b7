"""Repair: makes up for a layer's removed inputs by predicting them from the kept ones.

Scoring has gathered the correlations of each layer's inputs. The engine wraps every cut in `refitting`, which regresses
the removed inputs on the kept ones, and folds the result into the layer's weight and bias.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..runtime import get_attribute, join, take
from ..runtime.devices import from_host, solve_with_factor
from ..runtime.distributed import gathered
from ..scoring.input_layout import InputLayout
from ..scoring.input_statistics import InputStatistics
from ..scoring.least_squares import Correlation
from ..surgery.journal import Journal
from ..surgery.plan import Cut, Plan

MAX_DEBIAS_STEPS = 3  # iterations that take the ridge's bias out of a solution
SAFE_ROWS_PER_FEATURE = 32  # with this many, a fit does as well on new rows as on its own, so it is not validated


class Fit(NamedTuple):
    """Predicts a layer's removed input features, the targets, as `slopes @ features + constant`.

    The features are fitted in blocks. Each block is padded with zeros to as many targets as the one that loses most.
    """

    targets: np.ndarray  # [blocks x targets], among the layer's features
    slopes: Tensor  # [conv groups, blocks, targets, size]
    constant: Tensor  # [conv groups, blocks x targets, 1]
    kept: np.ndarray  # the features that stay


@contextmanager
def refitting(journal: Journal, models: list[nn.Module], inputs: InputStatistics | None, plan: Plan) -> Iterator[None]:
    """Wrap a cut: read the weight columns that `plan` drops on entry, and fold them into the kept ones on exit."""
    folds, by_key, fits, stays = [], plan.by_key(), dict[InputLayout, Fit](), {}
    correlations = inputs.correlations() if inputs else {}
    for layout, correlation in correlations.items():
        if (cut := by_key.get(join(layout.layer, "weight"), {}).get(layout.dim)) and cut.keep:
            stays[layout] = np.bincount(cut.keep, minlength=cut.length)[:: layout.run] > 0
            fits[layout] = _fit(layout, correlation, stays[layout])
    doubtful = [layout for layout in fits if correlations[layout].rows_a_feature < SAFE_ROWS_PER_FEATURE]
    for layout, earlier, last in inputs.held_out(doubtful) if inputs else ():
        fit, is_better = fits[layout], _beats_a_plain_cut(_fit(layout, earlier, stays[layout]), last)
        constant = fit.constant.unflatten(1, (layout.blocks, -1)) * is_better
        fits[layout] = fit._replace(slopes=fit.slopes * is_better, constant=constant.flatten(1, 2))
    for layout, fit in fits.items():
        outputs = by_key[join(layout.layer, "weight")].get(1 - layout.dim)
        for model in models:
            weight = gathered(get_attribute(model, join(layout.layer, "weight")))
            folds.append((model, layout, _target_columns(layout, weight, outputs, fit), fit))
    yield
    for fold in folds:
        _fold(journal, *fold)


def _fit(layout: InputLayout, correlation: Correlation, stays: np.ndarray) -> Fit:
    kept, removed = layout.by_feature(stays, False), layout.by_feature(~stays, False)
    targets = np.argsort(~removed, axis=1, kind="stable")[:, : removed.sum(1).max()]
    needed = np.take_along_axis(removed, targets, 1)
    matrix, ridge, deviation, mean = (part.unflatten(0, (layout.copies, layout.blocks)) for part in correlation[:4])
    index = from_host(targets, matrix.device).expand(layout.copies, -1, -1)
    mask = from_host(kept, matrix.device)[..., None]
    covariances = matrix.gather(3, index[:, :, None].expand(-1, -1, layout.size, -1)) * mask
    system = matrix * (mask & mask.mT)
    system.diagonal(0, 2, 3).add_(~mask[..., 0])
    factor, failed = torch.linalg.cholesky_ex(system)
    solution = solve_with_factor(factor, covariances)
    # With rows to spare, take the ridge's bias out again, so that an exact copy is restored exactly.
    for _ in range(min(int(correlation.rows_a_feature / 2) - 1, MAX_DEBIAS_STEPS)):
        solution = solve_with_factor(factor, covariances + ridge[..., None] * solution)

    usable = from_host(needed, matrix.device)[..., None] & (failed == 0)[..., None, None]
    slopes = solution.mT * deviation.gather(2, index)[..., None] / deviation[:, :, None]
    constant = mean.gather(2, index)[..., None] - slopes @ mean[..., None]
    slopes, constant = (torch.where(usable, part, 0).nan_to_num_(0, 0, 0) for part in (slopes, constant))
    features = np.where(needed, targets + layout.size * np.arange(layout.blocks)[:, None], 0)
    return Fit(features.ravel(), slopes, constant.flatten(1, 2), np.flatnonzero(kept))


def _beats_a_plain_cut(fit: Fit, sums: Tensor) -> Tensor:
    """Whether the fit predicts held-out rows better than zeros do, as [conv groups, blocks, 1, 1]."""
    copies, blocks, targets, size = fit.slopes.shape
    predicted = torch.cat([fit.slopes, fit.constant.view(copies, blocks, targets, 1)], 3)
    wanted = from_host(fit.targets.reshape(blocks, targets, 1) % size == np.arange(size + 1), sums.device, sums.dtype)
    change = ((predicted @ sums.unflatten(0, (copies, blocks))) * (predicted - 2 * wanted)).sum((2, 3), keepdim=True)
    return change <= 0


def _target_columns(layout: InputLayout, weight: Tensor, outputs: Cut | None, fit: Fit) -> Tensor:
    """Return the targets' weights as [conv groups, kept outputs (x taps, unless those are features), targets]."""
    matrix = layout.matrix(weight)
    columns = take(matrix.flatten(1) if layout.spread else matrix, 1, fit.targets)
    columns = columns if outputs is None else take(columns, 0, np.array(outputs.keep))
    return columns.movedim(1, -1).reshape(layout.copies, -1, len(fit.targets)).to(fit.slopes.dtype)


def _fold(journal: Journal, model: nn.Module, layout: InputLayout, columns: Tensor, fit: Fit) -> None:
    """Add `columns @ slopes` to the cut weight, and `columns @ constant` to the bias or the norm that follows."""
    weight = get_attribute(model, join(layout.layer, "weight"))
    outputs, taps = weight.shape[1 - layout.dim], (layout.run,) if layout.run > 1 else weight.shape[2:]

    def change() -> Tensor:
        # Features come first, so that the kept ones are selected as whole rows.
        product = fit.slopes.to(columns.device).mT @ columns.unflatten(2, (layout.blocks, -1)).permute(0, 2, 3, 1)
        product = take(product.flatten(1, 2), 1, fit.kept).transpose(0, 1)
        if layout.spread:
            product = product.reshape(-1, *taps, outputs).movedim(-1, 0)
        else:
            product = product.reshape(-1, outputs, *taps).transpose(0, 1)
        return (product.flatten(1) if layout.run > 1 else product).movedim(1, layout.dim)

    journal.add(weight, change)
    shift = (columns @ fit.constant.to(columns.device)).view(outputs, -1).sum(1)
    if layout.bias:
        journal.add(get_attribute(model, layout.bias), lambda: shift)
    elif layout.norm and (mean := get_attribute(model, join(layout.norm, "running_mean"))) is not None:
        journal.add(mean, lambda: -shift)
