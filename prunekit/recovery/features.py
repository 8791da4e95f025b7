"""The inner features in which a pruned model should match the dense one, and the distance between the two."""

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..graph.graph import Graph
from ..graph.sandbox import intercept, sandbox
from ..rules import LayerAxis
from ..surgery.plan import Plan
from ..utils import get_attribute, tensors_in


class Feature(NamedTuple):
    """A module's result. Its channels are those of one dimension of a stored tensor, so a plan says which stay."""

    module: str
    dim: int
    key: str
    key_dim: int


def find_features(model: nn.Module, graph: Graph, run: Callable[[nn.Module], Any]) -> list[Feature]:
    """The end of each stage: for each grid of positions, the last of the outermost modules that give it."""
    found: list[tuple[torch.Size, Feature, Any]] = []
    calls: Counter[str] = Counter()
    latest: list[LayerAxis] = []

    def around(name: str, forward: Callable[..., Any], args: tuple, kwargs: Any) -> Any:
        result, layer = forward(*args, **kwargs), graph.layers.get(name)
        latest.extend(axis for axis in (layer.axes if layer else ()) if axis.spec.outputs and axis.spans)
        calls[name] += 1
        x = next(tensors_in(result), None)
        if x is not None and x.is_floating_point() and latest:
            span, port = latest[-1].spans[0], latest[-1].spec.outputs[0]
            dim = graph.port_dims.get(latest[-1], -1) if port.dim is None else port.dim
            length = get_attribute(model, span.key).shape[span.dim]
            if -x.dim() <= dim < x.dim() and x.shape[dim] == length:
                feature = Feature(name, dim % x.dim(), graph.canonical[span.key], span.dim)
                found.append((x.select(dim, 0).shape, feature, weakref.ref(x)))
        return result

    with sandbox(model):
        for name, module in itertools.islice(model.eval().named_modules(), 1, None):
            intercept(module, partial(around, name))
        outputs = list(tensors_in(run(model)))
    inner = [(grid, f) for grid, f, x in found if calls[f.module] == 1 and not any(x() is y for y in outputs)]
    stages: dict[torch.Size, Feature] = {}
    for grid, feature in inner:
        if grid not in stages or feature.module.count(".") <= stages[grid].module.count("."):
            stages[grid] = feature
    # A pooled vector says less than the map that it came from.
    maps = [feature for grid, feature in stages.items() if grid[1:].numel() > 1]
    order = [feature for _, feature in inner]
    return sorted(maps or stages.values(), key=order.index)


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
        if cut := cuts.get(feature.key, {}).get(feature.key_dim):
            after[feature.module] = [kept.get(feature.module, range(cut.length))[index] for index in cut.keep]
    return after
