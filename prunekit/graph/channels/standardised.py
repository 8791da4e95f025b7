"""Find the convs and Linear layers that normalise their own weight, as in weight standardisation.

The statistic that they take changes when part of the weight is cut. `analysis` therefore marks the axes that it runs
across as inexact, before the model is traced.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ...layers.rules import Layer, LayerAxis, is_custom_mixer
from ...runtime import floats_in
from ...runtime.torch_private import TorchDispatchMode
from ..example import Example
from ..operators import STATISTICS, SUM_LIKE
from ..tracing.sandbox import Deterministic, intercept, sandbox
from ..tracing.trace import operator_name


def mark_standardised(model: nn.Module, layers: dict[str, Layer], example: Example) -> dict[str, Layer]:
    """Return the layers, with `exact=False` on each axis that such a statistic runs across."""
    counts: dict[str, int] = {}  # by layer: the fewest values that a statistic of its weight has

    def around(name: str, module: nn.Module, forward: Callable[..., Any], args: tuple, kwargs: Any) -> Any:
        with _Statistics(module._parameters["weight"]) as found:
            result = forward(*args, **kwargs)
        if found.counts:
            counts[name] = min(found.counts)
        return result

    modules = {name: model.get_submodule(name) for name in layers}
    if not (custom := {name: x for name, x in modules.items() if is_custom_mixer(x) and "weight" in x._parameters}):
        return layers
    with sandbox(model), Deterministic(model):
        for name, module in custom.items():
            intercept(module, partial(around, name, module))
        example.run_all(model, training=False)
    return layers | {name: _loosened(layers[name], count, modules[name]) for name, count in counts.items()}


def _loosened(layer: Layer, count: int, module: Any) -> Layer:
    """A statistic with one value runs across every axis, and one with a value for each filter across the inputs."""

    def is_across(axis: LayerAxis) -> bool:
        return count == 1 or (bool(axis.spec.columns) and count <= len(module.weight))

    axes = (replace(x, spec=replace(x.spec, exact=False)) if is_across(x) else x for x in layer.axes)
    return replace(layer, axes=tuple(axes))


class _Statistics(TorchDispatchMode):
    """Notes how many values each statistic has that is taken of a weight, or of a tensor computed from it."""

    def __init__(self, weight: Any) -> None:
        super().__init__()
        self.counts: list[int] = []
        self._size, self._derived = weight.numel(), WeakIdKeyDictionary({weight: True})

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), operator_name(func)
        if args and isinstance(args[0], Tensor) and args[0] in self._derived and (results := floats_in(result)):
            if name in STATISTICS and name not in SUM_LIKE:
                self.counts.append(results[0].numel())
            elif "batch_norm" in name:
                self.counts.append(args[0].shape[1])
            if results[0].numel() == self._size:
                self._derived[results[0]] = True
        return result
