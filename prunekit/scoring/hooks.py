"""The hooks that read input x gradient at each consumer, during the user's own backward passes.

A forward pre-hook wraps the consumer's input in `_Identity`. Its backward sums the product by example and channel, and
hands that to the `Collector`. Where the input cannot be hooked, as inside a recurrent layer, weight x gradient is read
instead. The `Calibrator` puts these hooks on and takes them off.
"""

import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..graph.graph import Graph
from ..graph.parts import BlockEnd, Consumer, ConsumerInput
from ..layers.rules import At, Axis, Layer, LayerAxis, Span
from ..runtime import floats_in, get_attribute, widened
from ..runtime.autograd import backward_pass_id, is_transforming
from ..runtime.compiling import is_exporting
from .attachment import Attachment
from .collector import AxisUnits, Collector
from .input_statistics import Source
from .traceable import TraceableIdentity, listen

CPU_CHUNK = 1 << 19  # products at a time on the CPU, where a larger temporary would miss the cache
MIN_DOT_LENGTH = 256  # a CPU takes longer to start a shorter dot product than to multiply and sum
FROZEN = "is frozen, and its weights are the only place to read gradients"
_AUTOCAST_LAYERS = (
    nn.Linear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)


def pooled_units(graph: Graph) -> np.ndarray:
    """Mark the units with a consumer that cannot tell examples apart. Their sums run over the whole batch."""
    pooled = ~graph.whole()
    for consumer in graph.consumers:
        axes = [reading.axis for reading in consumer.readings if reading.example_dim is None]
        for axis in axes + [axis for axis, _ in consumer.weights]:
            pooled[np.concatenate(graph.units_of(axis))] = True
    pooled |= np.isin(graph.group_of, list(graph.mixtures))
    for number, block in graph.blocks.items():
        pooled[graph.groups[number].units] = any(end.example_dim is None for end in block.ends)
    return pooled


class ConsumerHooks:
    """The hooks of one consumer. `before` wraps its inputs, and `after` hooks any weights that are read instead."""

    def __init__(self, graph: Graph, consumer: Consumer) -> None:
        self.consumer = consumer
        self.collector: Any = lambda: None  # a weak reference, while the hooks are on
        self.groups = {int(g) for x in self.units(graph, graph.whole()).values() for g in np.unique(graph.group_of[x])}
        self.readers = {(r.axis, r.port.where): _Reader(self, r) for r in consumer.readings}
        # Compiled code finds a reader by the position or the name of its argument.
        self.keys = {where: reader.key for (_, where), reader in self.readers.items()}
        self.keys |= {name: self.keys[n] for n, name in enumerate(consumer.layer.arguments) if n in self.keys}
        self.anchor = torch.zeros((), requires_grad=True, device="cpu")  # makes autograd run our backward

    def units(self, graph: Graph, mask: np.ndarray) -> AxisUnits:
        return {x: np.stack(graph.units_of(x))[:, graph.stays(x, mask)] % len(mask) for x in self.consumer.axes}

    def attachment(self, model: nn.Module) -> Attachment:
        consumer = self.consumer
        after = torch.compiler.disable(self.after) if consumer.weights else None
        before = self.before if self.readers else None
        return Attachment(model.get_submodule(consumer.layer.name), before, after, consumer.hooked)

    def before(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
        if not torch.compiler.is_compiling():
            self._record_forward(module, args, kwargs)
        if not torch.is_grad_enabled() or is_exporting():
            return None
        if torch.compiler.is_compiling():
            args = tuple(self._wrap_traceably(module, position, x) for position, x in enumerate(args))
            return args, {name: self._wrap_traceably(module, name, x) for name, x in kwargs.items()}
        return self._begin() and self.consumer.layer.map_inputs(partial(self._wrap, module), args, kwargs)

    def after(self, module: nn.Module, args: tuple, kwargs: dict[str, Any], result: Any) -> None:
        """Hook the nodes of this call that feed a weight. The weight's own gradient would include any penalty."""
        if not torch.is_grad_enabled() or not self._begin():
            return
        start = len(self.consumer.layer.name)
        weights = {id(get_attribute(module, s.key[start:].lstrip("."))): (axis, s) for axis, s in self.consumer.weights}
        found = set()
        for node, slot, weight in edges_between((args, kwargs), result):
            if id(weight) in weights:
                found.add(id(weight))
                place = weight, *weights[id(weight)], slot
                if self.is_new(node, slot):
                    node.register_hook(partial(_report_weight, self.collector, *place, module.training))
        if len(found) < len(weights):
            self.skip(FROZEN)

    def is_new(self, node: Any, slot: int) -> bool:
        """Autocast casts a weight once for all calls. That node gets the sum of their gradients, and one hook."""
        is_new = node.metadata.get(key := (id(self), slot)) is not self.collector
        node.metadata[key] = self.collector
        return is_new

    def skip(self, why: str) -> None:
        """Note that the groups which this layer reads get no complete scores."""
        if collector := self.collector():
            collector.gradients.unscored |= dict.fromkeys(self.groups, f"`{self.consumer.layer.name}` {why}")

    def _record_forward(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        """Give repair the inputs of a forward pass, as long as no backward pass has supplied any."""
        inputs, name = getattr(self.collector(), "inputs", None), self.consumer.layer.name
        # A pass on stand-in weights, as in a count, a plot or a timing, is not the user's data.
        if inputs and inputs.wants_forward(name) and isinstance(module.weight, nn.Parameter) and not is_transforming():
            rows = inputs.sample(name, Source.FORWARD, floats_in((args, kwargs))[0].detach())
            if rows:
                inputs.add([rows])
                inputs.end_pass(None)

    def _begin(self) -> Collector | None:
        """Give the collector, if this forward pass is scored. A new forward pass ends the last backward pass."""
        collector = self.collector()
        if collector is None or is_transforming():
            return None
        if backward_pass_id() < 0:  # checkpointing runs forward hooks again within backward
            collector.end_pass()
        return collector

    def _wrap(self, module: nn.Module, x: Tensor, axis: LayerAxis | None, port: At | None) -> Tensor:
        reader = self.readers.get((axis, port.where)) if axis and port else None
        if reader is None:
            return x
        trains = any(parameter.requires_grad for parameter in module.parameters())
        if x.is_nested or x.layout != torch.strided:
            self.skip("takes a sparse or nested tensor")
            return x
        if not trains and not x.requires_grad and not self.collector().reads_frozen:
            self.skip("and everything before it is frozen")
            return x
        kind = x.device.type
        autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        if autocast and x.dtype == torch.float32 and type(module) in _AUTOCAST_LAYERS:
            x = x.to(torch.get_autocast_dtype(kind))  # the copy that the layer would make and save
        elif not trains:
            x = x.clone()  # a frozen layer need not save its input, so the model may overwrite that
        # Behind frozen layers the input has no gradient, but a consumer that trains can still yield one.
        return _Identity.apply(x, None if x.requires_grad else self.anchor, reader, module.training)

    def _wrap_traceably(self, module: nn.Module, where: int | str, x: Any) -> Any:
        if where not in self.keys or not isinstance(x, Tensor):
            return x
        if not x.requires_grad and not any(parameter.requires_grad for parameter in module.parameters()):
            return x
        return TraceableIdentity.apply(x, self.anchor, self.keys[where], module.training)


class BlockHooks(ConsumerHooks):
    """Reads result x gradient at the end of a residual branch: the first-order change in loss if the branch went."""

    def __init__(self, graph: Graph, number: int, end: BlockEnd) -> None:
        self.end, self.unit = end, np.array([[graph.groups[number].start]])
        axis = LayerAxis(graph.groups[number].name, Axis(1), (), {})
        reading = ConsumerInput(axis, At(0, -1), end.example_dim, end.dims)
        super().__init__(graph, Consumer(Layer(end.module, (), ()), (reading,), (), True, False))
        (self.reader,) = self.readers.values()

    def units(self, graph: Graph, mask: np.ndarray) -> AxisUnits:
        return {self.consumer.readings[0].axis: self.unit}

    def attachment(self, model: nn.Module) -> Attachment:
        return Attachment(model.get_submodule(self.end.module), None, self.wrap, hooked=True)

    def wrap(self, module: nn.Module, args: tuple, kwargs: dict[str, Any], result: Any) -> Any:
        x = result[self.end.position] if isinstance(result, tuple) else result
        if not isinstance(x, Tensor) or not x.requires_grad or is_exporting():
            return None
        if torch.compiler.is_compiling():
            x = TraceableIdentity.apply(x, self.anchor, self.keys[0], module.training)
        elif self._begin():
            x = _Identity.apply(x, None, self.reader, module.training)
        x = x.clone()  # the sum may be written into it
        return x if isinstance(result, Tensor) else (*result[: self.end.position], x, *result[self.end.position + 1 :])


class _Reader:
    """Reduces input x gradient for one argument of one consumer, and hands it to the collector."""

    def __init__(self, hooks: ConsumerHooks, reading: ConsumerInput) -> None:
        self.hooks, self.reading = weakref.ref(hooks), reading
        self.repeated = hooks.consumer.repeated
        self.key = listen(self)

    def collector(self) -> Collector | None:
        hooks = self.hooks()
        return hooks.collector() if hooks else None

    def next_call(self, collector: Collector) -> int:
        """A layer that one forward pass calls repeatedly adds all its calls to the same examples."""
        return 0 if self.repeated else collector.gradients.next_call(self.key)

    def add(self, collector: Collector, x: Tensor, gradient: Tensor, call: int, training: bool) -> None:
        reading = self.reading
        dims = [(reading.port.dim or 0) % x.dim()]
        if reading.example_dim is not None and x.dim() == reading.dims:
            dims.insert(0, reading.example_dim)
        if x.numel():
            values = sum_of_products(x, gradient, dims)
            collector.add(reading.axis, reading.port.repeat, values, call, training, x, gradient)

    def report(self, x: Tensor, gradient: Tensor, training: bool) -> None:
        """Take a gradient from compiled code, whose forward pass runs no Python that could end the last pass."""
        if collector := self.collector():
            if collector.backward_pass != backward_pass_id():
                collector.end_pass()
            self.add(collector, x.detach(), gradient, self.next_call(collector), training)


class _Identity(torch.autograd.Function):
    """Sees the gradient of one consumer alone. Saving `x` is free, as the layer saves it anyway."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor | None, reader: _Reader, training: bool) -> Tensor:
        ctx.save_for_backward(x)
        ctx.reader, ctx.training, ctx.call, ctx.collector = reader, training, None, weakref.ref(reader.collector())
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, None, None]:
        if collector := ctx.collector():
            try:
                (x,) = ctx.saved_tensors
            except RuntimeError as error:
                if type(error) is not RuntimeError:  # the layer's own backward has passed, so only a write is left
                    raise
                ctx.reader.hooks().skip("has its input overwritten in place before the backward pass")
            else:
                ctx.call = ctx.reader.next_call(collector) if ctx.call is None else ctx.call
                ctx.reader.add(collector, x.detach(), gradient.detach(), ctx.call, ctx.training)
        return gradient if ctx.needs_input_grad[0] else None, None, None, None


def edges_between(arguments: Any, result: Any) -> Iterator[tuple[Any, int, Any]]:
    """Yield the autograd nodes of one call: each with the number of an input, and the parameter there if it is one."""
    visited, nodes = {x.grad_fn for x in floats_in(arguments)}, [x.grad_fn for x in floats_in(result)]
    while nodes:
        node: Any = nodes.pop()
        if node is not None and node not in visited:
            visited.add(node)
            for slot, (source, _) in enumerate(node.next_functions):
                nodes.append(source)
                yield node, slot, getattr(source, "variable", None)


def _report_weight(
    collector: Any, weight: Tensor, axis: LayerAxis, span: Span, slot: int, training: bool, gradients: tuple, _: Any
) -> None:
    if collector() and gradients[slot] is not None:
        values = sum_of_products(weight.detach(), gradients[slot].detach(), [span.dim])
        collector().add(axis, span.repeat, values, 0, training)


def sum_of_products(x: Tensor, gradient: Tensor, keep: list[int]) -> Tensor:
    """Sum x * gradient, in float32 or better, over all but the `keep` dimensions, which come out in that order."""
    if x.is_cpu and keep == [0, 1] and _are_long_rows(x, gradient):  # one pass, and no temporary
        sums = x.new_empty(x.shape[:2].numel(), 1, 1)
        return torch.bmm(x.view(len(sums), 1, -1), gradient.view(len(sums), 1, -1).mT, out=sums).view(x.shape[:2])
    if x.is_cpu and keep[0] == 0 and len(x) > 1 and x.numel() > 2 * CPU_CHUNK:
        rows = max(CPU_CHUNK * len(x) // x.numel(), 1)
        pieces = zip(x.split(rows), gradient.split(rows), strict=True)
        return torch.cat([sum_of_products(*piece, keep) for piece in pieces])
    # bfloat16 has the range for a product, and rounds it no more than its factors. That spares a float32 temporary.
    products = x * gradient if x.dtype == torch.bfloat16 else widened(x) * gradient
    others = [dim for dim in range(x.dim()) if dim not in keep]
    sums = products.sum(others, dtype=torch.float32 if products.itemsize < 4 else None) if others else widened(products)
    return sums.T if keep != sorted(keep) else sums


def _are_long_rows(x: Tensor, gradient: Tensor) -> bool:
    is_dense = x.dtype == gradient.dtype and x.itemsize >= 4 and x.is_contiguous() and gradient.is_contiguous()
    return is_dense and x.shape[2:].numel() >= MIN_DOT_LENGTH
