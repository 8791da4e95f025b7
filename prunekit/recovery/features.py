"""The inner features in which a pruned model should match the dense one, and the distance between the two."""

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..graph.graph import Graph
from ..graph.tracing.sandbox import intercept, sandbox
from ..layers.rules import LayerAxis
from ..runtime import get_attribute, tensors_in
from ..surgery.plan import Plan


class Feature(NamedTuple):
    """A module's result. Its channels are those of one dimension of a stored tensor, so a plan says which stay."""

    module: str
    dim: int
    key: str
    key_dim: int


def find_features(model: nn.Module, graph: Graph, run: Callable[[nn.Module], Any]) -> list[Feature]:
    """The end of each stage: for each grid of positions, the last of the outermost modules that give it.

    A result's channels are taken to be those of the last layer that ran, if their number fits.
    """
    found: list[tuple[torch.Size, Feature, Any]] = []
    calls: Counter[str] = Counter()
    latest: list[LayerAxis] = []

    def around(name: str, forward: Callable[..., Any], args: tuple, kwargs: Any) -> Any:
        result, axes = forward(*args, **kwargs), graph.layers[name].axes if name in graph.layers else ()
        if graph.is_routed(name):  # the two models may send it other rows
            return result
        if made := [axis for axis in axes if axis.spec.outputs and axis.spans]:
            latest[:] = made if any(axis.spec.inputs for axis in axes) else []  # an embedding has nothing to learn from
        calls[name] += 1
        x = next(tensors_in(result), None)
        if x is not None and x.is_floating_point() and x.dim() > 1 and latest and not graph.blocks_of(name):
            span, own = latest[-1].spans[0], latest[-1].spec.outputs[0].dim
            own = graph.port_dims.get(latest[-1], -1) if own is None else own
            length = get_attribute(model, span.key).shape[span.dim]
            # A block may move its channels to the other end after its last layer.
            for dim in [dim % x.dim() for dim in (own, 1, -1) if x.shape[dim % x.dim()] == length][:1]:
                feature = Feature(name, dim, *_outside_blocks(graph, graph.canonical[span.key], span.dim))
                found.append((x.select(dim, 0).shape, feature, weakref.ref(x)))
        return result

    with sandbox(model):
        for name, module in itertools.islice(model.eval().named_modules(), 1, None):
            intercept(module, partial(around, name))
        outputs = list(tensors_in(run(model)))
    stages: dict[torch.Size, Feature] = {}
    for grid, feature, x in found:
        outermost = grid not in stages or feature.module.count(".") <= stages[grid].module.count(".")
        if outermost and calls[feature.module] == 1 and not any(x() is output for output in outputs):
            stages.pop(grid, None)  # so that they stay in the order in which they ran
            stages[grid] = feature
    # A pooled vector says less than the map that it came from.
    return [feature for grid, feature in stages.items() if grid[1:].numel() > 1] or list(stages.values())


def _outside_blocks(graph: Graph, key: str, dim: int) -> tuple[str, int]:
    """A dimension with the same channels, of a tensor that no removed block can take along."""
    units = graph.layouts.get(key, {}).get(dim, np.zeros(0))
    others = graph.layouts.items() if len(units) and graph.blocks_of(key) else ()
    alike = (
        (k, d) for k, dims in others for d, x in dims.items() if np.array_equal(x, units) and not graph.blocks_of(k)
    )
    return next(alike, (key, dim))


@contextmanager
def capturing(model: nn.Module, features: Sequence[Feature]) -> Iterator[dict[str, Tensor]]:
    captured: dict[str, Tensor] = {}

    def note(name: str, module: nn.Module, args: Any, result: Any) -> None:
        captured[name] = next(tensors_in(result))

    with ExitStack() as stack:
        for feature in features:
            stack.enter_context(
                model.get_submodule(feature.module).register_forward_hook(partial(note, feature.module))
            )
        yield captured


def kept_after(plan: Plan, features: Sequence[Feature], kept: Mapping[str, Sequence[int]]) -> dict[str, list[int]]:
    """The dense channels that each feature has once the plan is applied. One that is not listed has them all."""
    cuts, after = plan.by_key(), {name: list(channels) for name, channels in kept.items()}
    for feature in features:
        if (cut := cuts.get(feature.key, {}).get(feature.key_dim)) and cut.keep:
            after[feature.module] = [kept.get(feature.module, range(cut.length))[index] for index in cut.keep]
    return after
