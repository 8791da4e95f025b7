"""The criteria that need no backward pass: "l1", "l2", "bn_scale" and "random"."""

import zlib
from collections.abc import Iterable
from functools import partial

import numpy as np
import torch
from torch import nn

from ...layers.rules import LayerAxis, Span
from ...runtime import get_attribute, widened
from ...runtime.distributed import gathered
from .criterion import ScoreInputs, criterion


def _filter_norms(power: int, inputs: ScoreInputs, number: int) -> np.ndarray:
    filters = ((axis, span) for axis in inputs.graph.groups[number].axes for span in axis.spans_of("filter"))
    if number in inputs.graph.mixtures:
        norms = _expert_sums(inputs, number, power) ** (1 / power)
    else:
        norms = _power_sums(inputs, number, filters, power) ** (1 / power)
    return norms / (norms.sum() or 1)  # raw norms grow with fan-in; a share also rises as its group narrows


criterion("l1")(partial(_filter_norms, 1))
criterion("l2")(partial(_filter_norms, 2))


@criterion("bn_scale", needs_layers=True)
def _batch_norm_scale(inputs: ScoreInputs, number: int) -> np.ndarray | str:
    scales = [
        (axis, span)
        for axis in inputs.graph.groups[number].axes
        for span in axis.spans
        if span.key.endswith(".weight")
        and isinstance(inputs.model.get_submodule(span.owner), nn.modules.batchnorm._BatchNorm)
    ]
    if not scales:
        return "it has no BatchNorm scale. Use another score for such groups, or pass them in `ignore`"
    return _power_sums(inputs, number, scales, 1) / _power_sums(inputs, number, scales, 0)  # the mean |scale|


@torch.no_grad()
def _power_sums(inputs: ScoreInputs, number: int, places: Iterable[tuple[LayerAxis, Span]], power: int) -> np.ndarray:
    """Sum |weight| ** power over the entries of each present unit. A tied weight counts once."""
    graph, group = inputs.graph, inputs.graph.groups[number]
    sums = np.zeros(group.width)
    once = {(graph.canonical[span.key], span.dim): (axis, span) for axis, span in places}
    for axis, span in once.values():
        weight = gathered(get_attribute(inputs.model, span.key))
        entries = widened(weight).abs().pow(power)
        others = [dim for dim in range(weight.dim()) if dim != span.dim]
        entries = entries.sum(others) if others else entries
        units = graph.present(axis, inputs.mask, number) - group.start
        values = entries.reshape(span.repeat, len(units), -1).sum((0, 2)).cpu().numpy()
        own = (units >= 0) & (units < group.width)
        np.add.at(sums, units[own], values[own])
    return sums[inputs.mask[group.units]]


@torch.no_grad()
def _expert_sums(inputs: ScoreInputs, number: int, power: int) -> np.ndarray:
    """Sum |weight| ** power over the matrices of each present expert."""
    mixture, units = inputs.graph.mixtures[number], inputs.graph.expert_units(number)
    present, sums = np.flatnonzero(inputs.mask[units]), []
    for position, expert in enumerate(present.tolist()):
        weights = (get_attribute(inputs.model, key) for key in mixture.weights[expert])
        own = (gathered(x) if mixture.members else gathered(x)[position] for x in weights)
        sums.append(torch.stack([widened(x).abs().pow(power).sum() for x in own]).sum())
    return np.bincount(np.searchsorted(inputs.units(number), units[present]), torch.stack(sums).cpu().numpy())


@criterion("random")
def _random(inputs: ScoreInputs, number: int) -> np.ndarray:
    group = inputs.view(number)
    return np.random.default_rng([*inputs.seed, zlib.crc32(group.name.encode())]).random(group.width)
