"""A probe runs the model with some units sliced away, and compares it with the whole model.

The comparison goes layer by layer. Each layer's result is replaced with fresh noise, so no branch is too faint to show
and no depth lets errors grow. Two things are then checked:

- between layers: every argument equals the whole model's, less the removed channels;
- in a layer: sliced, it computes what the whole layer computes with the removed columns zeroed.

Together they say that slicing equals zeroing. Weights are random, and are cut by the same `apply` as a prune. A
functional layer, such as `F.linear` on a bare parameter, counts as code between layers, so the whole model runs with
its removed columns zeroed.
"""

import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ...errors import brief
from ...graph.example import Example
from ...graph.graph import Graph
from ...graph.tracing.sandbox import Deterministic, intercept, replace_plain_tensors, sandbox
from ...graph.tracing.trace import is_users, package_of, quoted
from ...layers.rules import At, Layer, LayerAxis, is_parametrized, spread
from ...runtime import floats_in, full_precision, get_attribute, is_stock, map_tensors, take, tensors_in, widened
from ...runtime.devices import raise_if_out_of_memory, unless_it_fails
from .stand_ins import Noise, StandIns, enclosing, placeholder
from .statistics import constant_statistics

# Past these sizes, torch's own Linear, conv and Embedding are taken on trust: only what surrounds them is checked.
MAX_CHECKED_WEIGHTS = 1 << 20
MAX_CHECKED_MACS = 1 << 25
# The largest error that passes, relative to the root mean square of the expected tensor.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 0.02, torch.bfloat16: 0.1}

_P = TypeVar("_P", bound="Probe")


class _Mismatch(Exception):
    pass


@dataclass
class _Call:
    """What the whole model did at one layer."""

    layer: str
    inputs: list[tuple[torch.Size, Tensor]] = field(default_factory=list)  # each one's shape and channel sums
    result: Any = None  # with placeholders of the right shapes
    has_extras: bool = False  # results that the rule leaves out, such as attention weights


class Probe:
    """Making a probe records one pass of the whole model, and raises if that fails. `fault` compares a cut with it."""

    def __init__(self, model: nn.Module, example: Example, graph: Graph, training: bool, dtype: torch.dtype):
        self.model, self.example, self.graph, self.training, self.dtype = model, example, graph, training, dtype
        self.tolerance = TOLERANCES[dtype]
        self._modules, self._layers, self._noise = dict(model.named_modules()), _checked_layers(graph), Noise(dtype)
        self._weights = StandIns(model, graph, self._layers, self._noise)
        self._columns = [
            x for axes in self._weights.functional_columns.values() for axis in axes for x in graph.units_of(axis)
        ]
        self._large: set[str] = set()
        self._passed: set[tuple] = set()  # a search for faults meets the same cut of a layer many times
        self._record(graph.whole())

    def _record(self, zeroed: np.ndarray) -> None:
        """Record a pass of the whole model. In functional layers, the columns that the mask leaves out are zeroed."""
        self._calls: list[_Call] = []
        self._zeroed = ~self.graph.whole()  # so that a run which fails is not compared with
        self._outputs = self._run(self.graph.whole(), thorough=False, zeroed=zeroed)
        self._zeroed = zeroed

    def fault(self, mask: np.ndarray, thorough: bool) -> str | None:
        """Describe what goes wrong when only the units in `mask` remain, or return None. See `_run` for `thorough`."""
        try:
            if any((mask[units] != self._zeroed[units]).any() for units in self._columns):
                self._record(mask)
            outputs = self._run(mask, thorough)
            if self._position != len(self._calls) or len(outputs) != len(self._outputs):
                return "the forward pass takes another path"
            for got, want in zip(outputs, self._outputs, strict=True):
                self._compare(got, want, "an output of the model")
        except _Mismatch as mismatch:
            return str(mismatch)
        except Exception as error:
            raise_if_out_of_memory(error)
            return f"{_last_line(error) or 'the model'} fails with {brief(error)}"
        return None

    def _run(self, mask: np.ndarray, thorough: bool, zeroed: np.ndarray | None = None) -> list[Tensor]:
        """Run the model once, on the units in `mask`. With `zeroed` the pass is recorded, and otherwise compared."""
        self._mask, self._position, self._in_layer, self._recording = mask, 0, False, zeroed is not None
        # Torch's own layers are recomputed in a thorough eval pass, others in any eval or thorough one.
        stock, others = thorough and not self.training, thorough or not self.training
        self._to_check = {n for n in self._layers if (stock if is_stock(self._modules[n]) else others)} - self._large
        with sandbox(self.model), full_precision(self.model), ExitStack() as stack:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self.dtype)
            deterministic = Deterministic(self.model, self.dtype)
            replace_plain_tensors(self.model, lambda _, tensor: tensor.to(self.dtype))
            self._weights.begin(mask, zeroed)
            for name, layer in self._layers.items():
                intercept(self._modules[name], partial(self._around, layer))
            with deterministic, constant_statistics(self.graph):
                outputs = self.example.run_all(self.model, self.training, self._prepare_input)
        return [x.detach() for x in tensors_in(outputs)]

    def _prepare_input(self, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        if tensor.layout != torch.strided or tensor.any():
            return tensor.to(self.dtype)
        return self._noise("input", tensor.shape, tensor.device).clone()

    def _around(self, layer: Layer, forward: Callable[..., Any], args: tuple, kwargs: Any) -> Any:
        if self._in_layer:
            return forward(*args, **kwargs)
        self._in_layer = True
        try:
            return self._step(layer, forward, args, kwargs)
        finally:
            self._in_layer = False

    def _step(self, layer: Layer, forward: Callable[..., Any], args: tuple, kwargs: Any) -> Any:
        """Take the place of one call of a layer: check its inputs and the layer itself, and return noise."""
        if self._recording:
            self._calls.append(_Call(layer.name))
        call = self._calls[self._position] if self._position < len(self._calls) else None
        if call is None or call.layer != layer.name:
            raise _Mismatch(f"the forward pass takes another path before `{layer.name}`")
        self._position += 1
        layer.map_inputs(partial(self._check_input, call, iter(call.inputs)), args, kwargs)
        if layer.name in self._to_check and not self._recording:
            self._to_check.remove(layer.name)
            self._check_layer(layer, call, forward, args, kwargs)

        result = call.result
        if self._recording and _is_large(self._modules[layer.name], floats_in((args, kwargs))):
            self._large.add(layer.name)
            result = _shaped_like_result(self._modules[layer.name], args, kwargs)
        elif self._recording or call.has_extras:
            with self._weights.installed(layer.name, sliced=True):
                result = forward(*args, **kwargs)
        if self._recording:
            call.result = layer.map_outputs(lambda x, *_: placeholder(x, x.shape), result)
            call.has_extras = bool(floats_in(layer.map_outputs(lambda x, _, port: None if port else x, result)))
        whole = enumerate(floats_in(call.result))
        # Training code may call `autograd.grad` or `retain_grad`, so the noise must stay in its inputs' autograd graph.
        tracked = [x for x in floats_in((args, kwargs)) if x.requires_grad and self.training]

        def substitute(tensor: Tensor, axis: LayerAxis | None, port: At | None) -> Tensor:
            number, like = next(whole)
            if port is None:
                return tensor
            noise = self._noise(f"{self._position}:{number}", like.shape, like.device)
            narrow = self._narrow(noise, axis, port)
            for x in tracked:
                narrow = narrow + x.to_dense().flatten()[:0].sum().to(narrow)  # adds exactly zero
            return noise.clone() if narrow is noise else narrow

        return layer.map_outputs(substitute, result)

    def _check_input(self, call: _Call, expected: Iterator, x: Tensor, axis: LayerAxis | None, port: At | None) -> None:
        x = (x.to_dense() if x.is_sparse else x).detach()  # in train mode, the model's own code may turn gradients on
        dim = self._dim(axis, port, x) if axis in self.graph.units else None
        sums = self._channel_sums(x.to(self.dtype), dim)
        if not sums.isfinite().all():
            sums = self._channel_sums(x.to(self.dtype).nan_to_num(1, 2, -2), dim)
        if self._recording:
            call.inputs.append((x.shape, sums))
            return
        shape, want = next(expected)
        if dim is not None and axis and port:
            want = self._narrow(want, axis, At(0, 0, port.repeat))
            shape = list(shape)
            shape[dim] = len(want)
        if list(x.shape) != list(shape):
            raise _Mismatch(f"`{call.layer}` gets shape {tuple(x.shape)} where {tuple(shape)} is due")
        self._compare(sums, want, f"the input of `{call.layer}`")

    def _channel_sums(self, x: Tensor, dim: int | None) -> Tensor:
        """A randomly weighted sum over each channel, which is stored and compared in place of the tensor."""
        shape = (1, 1, x.numel()) if dim is None else (x.shape[:dim].numel(), x.shape[dim], x.shape[dim:][1:].numel())
        x, weights = widened(x), widened(self._noise("", (shape[0], shape[2], 1), x.device))
        if shape[2] == 1:
            return weights.flatten() @ x.reshape(shape[:2])
        return (x.reshape(shape) @ weights).sum((0, 2))

    def _check_layer(self, layer: Layer, call: _Call, forward: Callable[..., Any], args: tuple, kwargs: Any) -> None:
        """On random inputs, the sliced layer must equal the whole layer with the removed columns zeroed."""
        stays = {axis: self.graph.stays(axis, self._mask) for axis in self._weights.axes[layer.name]}
        changed = [axis for axis, own in stays.items() if not own.all()]
        case = layer.name, *(own.tobytes() for own in stays.values())
        if not changed or case in self._passed:
            return
        shapes = enumerate(shape for shape, _ in call.inputs)

        def whole(x: Tensor, axis: LayerAxis | None, port: At | None) -> Tensor:
            number, shape = next(shapes)
            if not port or not axis:
                return x
            x = self._noise(f"argument {number}", shape, x.device).clone()
            # A parametrization may turn zeroed columns into other values, so there the inputs are zeroed too.
            if axis in changed and any(is_parametrized(span.key) for span in axis.spans_of("column")):
                dim = self._dim(axis, port, x) or 0
                gone = _entries(~stays[axis], port, x.shape[dim])
                x.index_fill_(dim, torch.as_tensor(gone, device=x.device), 0)
            return x

        args, kwargs = layer.map_inputs(whole, args, kwargs)
        sliced_args, sliced_kwargs = layer.map_inputs(lambda *port: self._narrow(*port).clone(), args, kwargs)
        with self._weights.installed(layer.name, sliced=False):
            want = layer.map_outputs(
                lambda x, axis, port: port and self._narrow(x, axis, port), forward(*args, **kwargs)
            )
        with self._weights.installed(layer.name, sliced=True):
            got = layer.map_outputs(lambda x, _, port: port and x, forward(*sliced_args, **sliced_kwargs))
        # Statistics across the channels are bound to change, so there only the shapes must agree.
        exact = all(axis.spec.exact for axis in changed)
        for a, b in zip(floats_in(got), floats_in(want), strict=True):
            self._compare(a, b, f"the result of `{layer.name}`", values=exact)
        if len(args) + len(kwargs) == 1:  # a further argument could be a size that differs next time
            self._passed.add(case)

    def _compare(self, got: Tensor, want: Tensor, what: str, values: bool = True) -> None:
        if got.shape != want.shape:
            raise _Mismatch(f"{what} has shape {tuple(got.shape)} where {tuple(want.shape)} is due")
        if values and not torch.equal(got, want):
            got, want = (widened(x.to(self.dtype)).nan_to_num(1, 2, -2) for x in (got, want))
            if not (got - want).abs().max() <= self.tolerance * want.square().mean().sqrt():
                raise _Mismatch(f"{what} differs from what zeroing the channels gives")

    def _dim(self, axis: LayerAxis | None, port: At | None, tensor: Tensor) -> int | None:
        if axis is None or port is None:
            return None
        dim = self.graph.port_dims.get(axis, -1) if port.dim is None else port.dim
        return dim if -tensor.dim() <= dim < tensor.dim() else None

    def _narrow(self, tensor: Tensor, axis: LayerAxis | None, port: At | None) -> Tensor:
        """The tensor without its removed channels."""
        dim = self._dim(axis, port, tensor)
        if dim is None or port is None or axis is None or axis not in self.graph.units:
            return tensor
        mask = self.graph.stays(axis, self._mask)
        return tensor if mask.all() else take(tensor, dim, _entries(mask, port, tensor.shape[dim]))


def _entries(channels: np.ndarray, port: At, length: int) -> np.ndarray:
    """Where the channels of a mask lie, in a port's dimension of this length."""
    return np.flatnonzero(spread(channels, port.repeat, length // (port.repeat * len(channels))))


def _last_line(error: Exception) -> str | None:
    """The last line of the user's code that ran before the error."""
    lines = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if is_users(frame)]
    return next((quoted(x.f_code.co_filename, line) for x, line in reversed(lines) if package_of(x) != "einops"), None)


def precise_probe(model: nn.Module, example: Example, graph: Graph, training: bool, kind: Callable[..., _P]) -> _P:
    """A probe in the widest type that runs. Some devices have no float64, and some kernels only half precision."""
    with suppress(Exception):
        return kind(model, example, graph, training, torch.float64)
    try:
        return kind(model, example, graph, training, torch.float32)
    except Exception as error:
        raise_if_out_of_memory(error)
        for dtype in (torch.float16, torch.bfloat16):
            with unless_it_fails():
                return kind(model, example, graph, training, dtype)
        raise


def _is_large(module: nn.Module, inputs: list[Tensor]) -> bool:
    plain = isinstance(module, nn.Linear | nn.Embedding | nn.modules.conv._ConvNd) and is_stock(module)
    weight = module._parameters.get("weight")
    if not plain or weight is None:
        return False
    positions = sum(x.numel() for x in inputs) // getattr(module, "in_channels", weight.shape[1])
    return weight.numel() > MAX_CHECKED_WEIGHTS or weight.numel() * positions > MAX_CHECKED_MACS


def _shaped_like_result(module: nn.Module, args: tuple, kwargs: Any) -> Tensor:
    """A placeholder for the result. This calls the class's `forward`, since a device hook would move meta tensors."""
    weights = dict(module._parameters)
    args, kwargs, on_meta = map_tensors(lambda x: torch.empty_like(x, device="meta"), (args, kwargs, weights))
    module._parameters.update(on_meta)
    shape = type(module).forward(module, *args, **kwargs).shape
    module._parameters.update(weights)
    return placeholder(get_attribute(module, "weight"), shape)


def _checked_layers(graph: Graph) -> dict[str, Layer]:
    """The layers that a probe intercepts: the outermost opaque ones, except those among an attention's heads."""
    opaque = {name: layer for name, layer in graph.layers.items() if layer.opaque and name not in graph.within_heads}
    sealed = {name for name, layer in graph.layers.items() if any(axis.spec.sealed for axis in layer.axes)}
    return {
        name: layer
        for name, layer in opaque.items()
        if enclosing(name, opaque)[0] == name
        and (not enclosing(name, sealed) or any(axis in graph.units for axis in layer.axes))
    }
