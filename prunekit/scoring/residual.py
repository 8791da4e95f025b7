"""Scores a loop's units by the error that repair will leave, for `planning/ranking.py`.

It hands the correlations that the hooks gathered to `elimination.py`. A group's Taylor scores, set against the errors
of a plain cut, then say how much loss one unit of that error costs.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..runtime import get_attribute, join, widened
from ..runtime.distributed import gathered
from .criteria.criterion import ScoreInputs
from .elimination import Reader, loss_per_error, removal_errors
from .input_layout import InputLayout
from .least_squares import Correlation


@torch.no_grad()
def residual_errors(
    inputs: ScoreInputs, number: int, scores: np.ndarray, correlations: Mapping[InputLayout, Correlation]
) -> np.ndarray | None:
    """Give a group's errors, or None if a norm mixes its channels or a layer that reads it cannot be refitted."""
    group, units = inputs.graph.groups[number], inputs.units(number)
    layouts = [layout for layout in correlations if (inputs.graph.group_of[layout.units] == number).any()]
    counts = sum((np.isin(units, layout.units) for layout in layouts), np.zeros(len(units)))
    if not group.exact or not layouts or not np.array_equal(counts, inputs.graph.consumer_counts[units]):
        return None
    readers = [each for layout in layouts for each in _readers(inputs.model, layout, correlations[layout], units)]
    readers = [reader.to(readers[0].weight.device) for reader in readers]
    plain = torch.stack([reader.plain for reader in readers]).sum(0).cpu().double().numpy()
    if not (plain > 0).any():
        return None
    errors = removal_errors(readers) * loss_per_error(scores, plain)
    return errors if np.isfinite(errors).all() else None


def _readers(model: nn.Module, layout: InputLayout, correlation: Correlation, units: np.ndarray) -> Iterator[Reader]:
    """Yield a reader for each of the layer's blocks of features that holds any of these units."""
    places = layout.by_feature(np.where(np.isin(layout.units, units), np.searchsorted(units, layout.units), -1), -1)
    weight = _weights(model, layout, correlation)
    for block in np.flatnonzero((places >= 0).any(1)).tolist():
        own = slice(block, None, layout.blocks)  # in each conv group
        inputs = Correlation._make([*(part[own] for part in correlation[:4]), correlation.rows_a_feature])
        yield Reader(inputs, weight[own], places[block], len(units))


def _weights(model: nn.Module, layout: InputLayout, correlation: Correlation) -> Tensor:
    """Give the weight as [conv groups x blocks, features, outputs], for a result of unit variance."""
    weight = widened(layout.matrix(gathered(get_attribute(model, join(layout.layer, "weight")))))
    norm = get_attribute(model, layout.norm) if layout.norm else None
    if norm is not None and norm.running_var is not None:
        scale = (norm.running_var + norm.eps).rsqrt() * (1 if norm.weight is None else gathered(norm.weight))
        weight = weight * scale.view(-1, *[1] * (weight.dim() - 1))
    weight = (weight.flatten(1) if layout.spread else weight).unflatten(0, (layout.copies, -1)).movedim(2, 1).flatten(2)
    weight = F.pad(weight, (0, 0, 0, layout.blocks * layout.size - weight.shape[1]))
    weight = weight.reshape(*correlation.mean.shape, -1)
    standard = weight * (correlation.deviation * (correlation.ridge < 1))[..., None]
    return weight / (standard * (correlation.matrix @ standard)).sum().sqrt().clamp(min=1e-20)
