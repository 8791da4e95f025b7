"""Chooses the inner feature maps at which a pruned model is compared with the dense one.

They are found once, while the model is dense. `kept_after` then follows their channels through each cut, and
`distances.py` does the comparing.
"""

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ..graph.graph import Graph
from ..graph.tracing.sandbox import intercept, sandbox
from ..layers.rules import LayerAxis
from ..runtime import get_attribute, tensors_in
from ..surgery.plan import Plan


class Feature(NamedTuple):
    """A module's output. Its channels go with one dimension of a stored tensor, so a plan says which of them stay."""

    module: str
    dim: int  # where the output has its channels
    key: str  # of the stored tensor
    key_dim: int


def find_features(model: nn.Module, graph: Graph, run: Callable[[nn.Module], Any]) -> list[Feature]:
    """Return the feature at the end of each stage, in forward order. `run(model)` makes one forward pass.

    A stage is the modules whose outputs have one shape apart from the channels, and its end is the last of the
    outermost of them. An output's channels are taken to be those of the last layer that ran, if their number fits.
    """
    found: list[tuple[torch.Size, Feature, Any]] = []
    calls: Counter[str] = Counter()
    last_axes: list[LayerAxis] = []

    def record(name: str, forward: Callable[..., Any], args: tuple, kwargs: Any) -> Any:
        nonlocal last_axes
        result = forward(*args, **kwargs)
        if graph.is_routed(name):  # the two models may send other rows to an expert
            return result
        axes = graph.layers[name].axes if name in graph.layers else ()
        if output_axes := [axis for axis in axes if axis.spec.outputs and axis.spans]:
            # A layer with no input channels is an embedding, which has nothing to learn from.
            last_axes = output_axes if any(axis.spec.inputs for axis in axes) else []
        calls[name] += 1
        x = next(tensors_in(result), None)
        if x is not None and x.is_floating_point() and x.dim() > 1 and last_axes and not graph.blocks_of(name):
            span, layer_dim = last_axes[-1].spans[0], last_axes[-1].spec.outputs[0].dim
            layer_dim = graph.port_dims.get(last_axes[-1], -1) if layer_dim is None else layer_dim
            length = get_attribute(model, span.key).shape[span.dim]
            # A module may move its channels to the other end after its last layer.
            if dims := [dim % x.dim() for dim in (layer_dim, 1, -1) if x.shape[dim % x.dim()] == length]:
                feature = Feature(name, dims[0], *_outside_blocks(graph, graph.canonical[span.key], span.dim))
                found.append((x.select(dims[0], 0).shape, feature, weakref.ref(x)))
        return result

    with sandbox(model):
        for name, module in itertools.islice(model.eval().named_modules(), 1, None):
            intercept(module, partial(record, name))
        outputs = list(tensors_in(run(model)))
    stages: dict[torch.Size, Feature] = {}
    for grid, feature, reference in found:
        outermost = grid not in stages or feature.module.count(".") <= stages[grid].module.count(".")
        if outermost and calls[feature.module] == 1 and not any(reference() is output for output in outputs):
            stages.pop(grid, None)  # so that they stay in the order in which they ran
            stages[grid] = feature
    # A pooled vector says less than the map that it came from.
    return [feature for grid, feature in stages.items() if grid[1:].numel() > 1] or list(stages.values())


def _outside_blocks(graph: Graph, key: str, dim: int) -> tuple[str, int]:
    """Return a tensor's key and dimension with the same channels, preferring one that stays if blocks are removed."""
    units = graph.layouts.get(key, {}).get(dim, ())
    if len(units) and graph.blocks_of(key):
        for other_key, layout in graph.layouts.items():
            for other_dim, other_units in layout.items():
                if np.array_equal(other_units, units) and not graph.blocks_of(other_key):
                    return other_key, other_dim
    return key, dim


def kept_after(plan: Plan, features: Sequence[Feature], kept: Mapping[str, Sequence[int]]) -> dict[str, list[int]]:
    """Return `kept` as it is after the plan. It lists the dense channels left in each feature that has lost any."""
    cuts, after = plan.by_key(), {name: list(channels) for name, channels in kept.items()}
    for feature in features:
        cut = cuts.get(feature.key, {}).get(feature.key_dim)
        if cut and cut.keep:
            before = kept.get(feature.module, range(cut.length))
            after[feature.module] = [before[index] for index in cut.keep]
    return after
