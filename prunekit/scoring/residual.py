"""Scores a loop's units by the error that repair will leave, for `planning/ranking.py`.

It hands the correlations that the hooks gathered to `elimination.py`. A group's Taylor scores, set against the errors
of a plain cut, then say how much loss one unit of that error costs.
"""

from collections.abc import Hashable, Iterator, Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..runtime import get_attribute, join, widened
from ..runtime.batching import in_batches, to_host
from ..runtime.distributed import gathered
from .criteria.criterion import ScoreInputs
from .elimination import MAX_STACKED, Reader, by_unit, eliminate, loss_per_error
from .input_layout import InputLayout
from .least_squares import Correlation


@torch.no_grad()
def residual_errors(
    inputs: ScoreInputs, scores: Mapping[int, np.ndarray], correlations: Mapping[InputLayout, Correlation]
) -> dict[int, np.ndarray]:
    """Give the errors by group, except where a norm mixes its channels or a layer that reads it cannot be refitted."""
    groups = ((number, readers) for number in scores if (readers := _group_readers(inputs, number, correlations)))
    numbers, results = [], []
    for batch in in_batches(groups, _kinds, _floats, MAX_STACKED):
        plain = torch.stack([torch.stack([reader.plain for reader in readers]) for _, readers in batch]).sum(1)
        results.append(torch.cat([plain[:, None], eliminate([readers for _, readers in batch])], 1))
        numbers += [number for number, _ in batch]
    found, parts = {}, np.split(to_host(results), np.cumsum([3 * len(scores[number]) for number in numbers], dtype=int))
    for number, (plain_errors, errors, order) in zip(numbers, (x.reshape(3, -1) for x in parts), strict=False):
        if (plain_errors > 0).any():
            found[number] = by_unit(errors, order) * loss_per_error(scores[number], plain_errors.astype(float))
    return {number: found[number] for number in sorted(found) if np.isfinite(found[number]).all()}


def _kinds(group: tuple[int, list[Reader]]) -> Hashable:
    return tuple(reader.kind for reader in group[1])


def _floats(group: tuple[int, list[Reader]]) -> int:
    return sum(reader.floats for reader in group[1])


def _group_readers(inputs: ScoreInputs, number: int, correlations: Mapping[InputLayout, Correlation]) -> list[Reader]:
    group, units = inputs.graph.groups[number], inputs.units(number)
    layouts = [layout for layout in correlations if (inputs.graph.group_of[layout.units] == number).any()]
    counts = sum((np.isin(units, layout.units) for layout in layouts), np.zeros(len(units)))
    if not group.exact or not np.array_equal(counts, inputs.graph.consumer_counts[units]):
        return []
    readers = [each for layout in layouts for each in _readers(inputs.model, layout, correlations[layout], units)]
    return [reader.to(readers[0].weight.device) for reader in readers]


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
