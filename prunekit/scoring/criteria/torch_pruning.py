"""Lets `score=` take one of torch-pruning's importance objects, by presenting each group to it as a `tp.Group`."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import nn

from ...errors import PruneError, brief
from ...layers.rules import LayerAxis, spread
from .criterion import ScoreInputs

_KINDS: dict[type[nn.Module], str] = {
    nn.modules.conv._ConvNd: "conv",
    nn.Linear: "linear",
    nn.modules.batchnorm._BatchNorm: "batchnorm",
    nn.modules.instancenorm._InstanceNorm: "instancenorm",
    nn.LayerNorm: "layernorm",
    nn.GroupNorm: "groupnorm",
    nn.PReLU: "prelu",
    nn.Embedding: "embedding",
}
_UNKNOWN = "{} scores none of its layers. Use another score for such groups, or pass them in `ignore`"


def is_importance(kind: type) -> bool:
    """Check by name, since importing torch-pruning also imports timm and torchvision where they are installed."""
    return any(base.__name__ == "Importance" and base.__module__.startswith("torch_pruning") for base in kind.__mro__)


def score_with_importance(importance: Any, inputs: ScoreInputs, number: int) -> np.ndarray | str:
    """A unit gets the sum of the scores of its channels in the group's first layer."""
    import torch_pruning as tp

    group, kind = tp.Group(), type(importance).__name__
    if number in inputs.graph.mixtures or not (members := list(_members(inputs, number))):
        return _UNKNOWN.format(kind)
    root_units = members[0][3]
    for module, function, indices, units in members:
        node, handler = tp.Node(module, None), getattr(tp, function)
        group.add_dep(tp.Dependency(handler, handler, node, node), indices.tolist())
        group[-1].root_idxs = _root_indices(root_units, units)
    try:
        if (scores := importance(group)) is None:
            return _UNKNOWN.format(kind)
        if not scores.isfinite().all():  # it divides by the mean, which zeroed gradients make 0
            raise ValueError("its scores are not finite")
        return np.bincount(root_units, scores.detach().cpu().double().numpy(), len(inputs.units(number)))
    except Exception as error:
        raise PruneError(
            f"{kind} fails on `{inputs.graph.groups[number].name}` with {brief(error)}. If it reads gradients, prune "
            "after backward() and before zero_grad(). Otherwise pass that group in `ignore`, or use another score."
        ) from error


def _members(inputs: ScoreInputs, number: int) -> Iterator[tuple[nn.Module, str, np.ndarray, np.ndarray]]:
    """Yield each layer, the name of its pruning function, its channels in the group, and the unit of each."""
    graph, present = inputs.graph, inputs.units(number)
    for axis in graph.groups[number].axes:
        if axis.layer not in graph.layers:
            continue
        module: Any = inputs.model.get_submodule(axis.layer)
        if function := _function(module, axis):
            port = [*axis.spec.outputs, *axis.spec.inputs][0]
            inner = module.out_channels // module.groups if "depthwise" in function else 1
            units = spread(graph.present(axis, inputs.mask, number), port.repeat, inner)
            indices = np.flatnonzero(np.isin(units, present))
            yield module, function, indices, np.searchsorted(present, units[indices])


def _function(module: nn.Module, axis: LayerAxis) -> str | None:
    kind = next((name for base, name in _KINDS.items() if isinstance(module, base)), None)
    if kind == "conv" and axis.spec.inputs and axis.spec.outputs:
        kind = "depthwise_conv"
    side = "out" if axis.spec.outputs else "in" if axis.spec.inputs else None
    return kind and side and f"prune_{kind}_{side}_channels"


def _root_indices(root_units: np.ndarray, units: np.ndarray) -> list[int]:
    """Map a layer's channels to those of the first layer. Each unit cycles through the channels that it has there."""
    places = defaultdict(list)
    for index, unit in enumerate(root_units.tolist()):
        places[unit].append(index)
    cycles = {unit: itertools.cycle(indices) for unit, indices in places.items()}
    return [next(cycles[unit]) for unit in units.tolist()]
