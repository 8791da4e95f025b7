"""Profile one forward pass: its multiply-accumulates (MACs), and the shapes that its layers get.

`pk.count` reports the total. The analysis also needs to know what each part of the work is proportional to, so that it
can predict the MACs at other widths.
"""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ...errors import ExampleError, PruneError, brief, warn
from ...layers.rules import At, Layer, LayerAxis, layers_of
from ...runtime import stored_tensors, tensors_in
from ...runtime.devices import as_on_other_devices, raise_if_out_of_memory
from ...runtime.limits import require_shallow_model, require_shallow_value
from ...runtime.torch_private import TorchDispatchMode
from ..example import Example, Forward
from .batches import find_batch
from .mac_formulas import macs_of, unknown_work
from .sandbox import Deterministic, intercept, sandbox
from .snapshots import guarded
from .trace import operator_name


class Count(NamedTuple):
    macs: int
    params: int


def count(model: nn.Module, example: Any, *, forward: Forward | None = None) -> Count:
    """Count a model's work and size. MACs are those of convolutions and matrix products, in eval mode.

    The examples are taken to lie along the first dimension, unless the model's layers or its outputs show that the
    input is sequence-first or has no batch dimension.

    Args:
        model: The module. It is left as it was.
        example: A batch as the model takes it: a tensor, a tuple of arguments or a mapping of keywords. Of several
            `pk.Calls`, the first is counted.
        forward: A function `forward(model, example)`, for a model that a plain call does not run.

    Returns:
        A named tuple `(macs, params)`: the multiply-accumulates for one example, and the number of parameters.

    Raises:
        PruneError: If the model does not run on the example.

    Examples:
        >>> pk.count(nn.Linear(4, 3), torch.ones(2, 4))
        Count(macs=12, params=15)
    """
    require_shallow_model(model)
    found, batch = guarded(model, lambda: profile_example(model, layers_of(model), Example(example, forward)))
    if found.uncounted:
        warn(f"The count is too low: {unknown_work(sorted(found.uncounted))}.")
    return Count(round(found.macs.total() / batch.size), sum(p.numel() for p in model.parameters()))


@dataclass
class Profile:
    # The MACs by what they are proportional to: a weight's key, an axis of heads, or None if that is not known.
    macs: Counter[str | LayerAxis | None] = field(default_factory=Counter)
    unowned: Counter[str] = field(default_factory=Counter)  # the part of `macs[None]` in each module of `inside`
    uncounted: set[str] = field(default_factory=set)  # the operators whose work is unknown
    # The first shape that each layer met at each port, in the order of the calls.
    shapes: dict[tuple[str, At], tuple[int, ...]] = field(default_factory=dict)
    outputs: list[tuple[int, ...]] = field(default_factory=list)  # the shapes that the model returned
    # For each call of a layer: the BatchNorm that took its result unchanged, or None.
    norms: dict[str, list[str | None]] = field(default_factory=lambda: defaultdict(list))


def note_shapes(shapes: dict[tuple[str, At], tuple[int, ...]], layer: Layer, args: tuple, kwargs: Any) -> None:
    layer.map_inputs(lambda x, _, port: port and shapes.setdefault((layer.name, port), tuple(x.shape)), args, kwargs)


def profile_example(model: nn.Module, layers: dict[str, Layer], example: Example) -> tuple[Profile, Example]:
    """Profile the user's own example, and return it with its batch size and batch dimension filled in."""
    require_shallow_value(example.value, "The example")
    try:
        found = profile(model, layers, example)
    except PruneError:
        raise
    except Exception as error:
        raise_if_out_of_memory(error)
        if example.missing_decoder_input(model):
            raise ExampleError(
                f"The example has nothing for the model's decoder, which then fails ({brief(error)}). Give the example "
                "and the batches `labels`, as tokenizer(texts, text_target=answers) does, or `decoder_input_ids`."
            ) from error
        raise ExampleError(
            f"The model does not run on the example: {brief(error)}. Pass a batch as the model takes it, on its "
            "device: a tensor, a tuple of arguments or a mapping of keywords. Or pass forward(model, example)."
        ) from error
    size, batch_dim = find_batch(model, example, found.shapes)
    return found, replace(example, size=max(size, 1), batch_dim=batch_dim)


def profile(
    model: nn.Module,
    layers: dict[str, Layer],
    example: Example,
    reached: list[str] | None = None,
    inside: Iterable[str] = (),
) -> Profile:
    """Profile one pass in eval mode. Each layer that is called is appended to `reached`, even if the pass fails."""
    with sandbox(model):
        profiler = _Profiler(model, layers, [] if reached is None else reached)
        for name, layer in layers.items():
            intercept(model.get_submodule(name), partial(profiler.around_layer, layer, model.get_submodule(name)))
        for name in inside:
            intercept(model.get_submodule(name), partial(profiler.around_block, name))
        with Deterministic(model), profiler:
            profiler.found.outputs = [tuple(x.shape) for x in tensors_in(example.run(model, training=False))]
    return profiler.found


class _Profiler(TorchDispatchMode):
    def __init__(self, model: nn.Module, layers: dict[str, Layer], reached: list[str]) -> None:
        super().__init__()
        self.found, self._reached = Profile(), reached
        self._running: list[Layer] = []
        self._made_by = WeakIdKeyDictionary()  # for a layer's result: that layer, which call it was, and its version
        tensors = stored_tensors(model)
        keys = {span.key for layer in layers.values() for axis in layer.axes for span in axis.spans}
        weights = [(key, tensors[key]) for key in keys if tensors[key].dim() > 1 and any(tensors[key].stride())]
        self._addresses = sorted((x.data_ptr(), x.data_ptr() + x.nbytes, key) for key, x in weights)

    def around_layer(self, layer: Layer, module: nn.Module, forward: Any, args: tuple, kwargs: Any) -> Any:
        norms = self.found.norms
        note_shapes(self.found.shapes, layer, args, kwargs)
        self._reached.append(layer.name)
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and args and args[0] in self._made_by:
            source, call, version = self._made_by[args[0]]
            norms[source][call] = layer.name if args[0]._version == version else None
        self._running.append(layer)
        try:
            result = forward(*args, **kwargs)
        finally:
            self._running.pop()
        if isinstance(result, Tensor) and not result.is_inference():
            self._made_by.setdefault(result, (layer.name, len(norms[layer.name]), result._version))
            norms[layer.name].append(None)
        return result

    def around_block(self, name: str, forward: Any, args: tuple, kwargs: Any) -> Any:
        macs, unowned = self.found.macs, self.found.unowned
        before = macs[None] - unowned.total()
        result = forward(*args, **kwargs)
        unowned[name] += macs[None] - unowned.total() - before
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if (result := as_on_other_devices(self, func, args, kwargs or {})) is not None:
            return result
        result = func(*args, **(kwargs or {}))
        if (macs := macs_of(func, args, kwargs or {}, result)) is None:
            self.found.uncounted.add(operator_name(func))
        elif macs and not (operator_name(func) == "mv" and self._weight_among(args)):  # skips spectral_norm's own work
            self.found.macs[self._proportional_to(args)] += macs
        return result

    def _weight_among(self, operands: tuple) -> str | None:
        """Return the key of the first weight that one of the operands is a view of."""
        for operand in operands:
            if isinstance(operand, Tensor) and operand.layout == torch.strided:
                found = bisect_right(self._addresses, (operand.data_ptr(), math.inf)) - 1
                if found >= 0 and operand.data_ptr() < self._addresses[found][1]:
                    return self._addresses[found][2]
        return None

    def _proportional_to(self, operands: tuple) -> str | LayerAxis | None:
        described = any(layer.opaque or any(axis.spec.columns for axis in layer.axes) for layer in self._running)
        if described and (key := self._weight_among(operands)):
            return key
        for layer in reversed(self._running):
            for axis in layer.axes:
                if axis.spec.columns and not axis.spec.inputs:
                    return axis  # attention, which is proportional to the heads
            if layer.opaque:  # a weight that was cast or renormalised on the way
                return next((span.key for axis in layer.axes for span in axis.spans), None)
        return None
