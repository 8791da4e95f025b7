"""Run the model, and record it as a list of `Step`s for `channels.flow` to follow.

A layer whose rule describes its whole call becomes one step, and the operators inside it are hidden. Every other
operator becomes a step of its own, unless all its arguments are constants.
"""

import inspect
import sys
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ...errors import PruneError, brief
from ...layers.rules import At, Layer, has_further_tensors
from ...runtime import find_attribute, floats_in, is_torchs, map_floats, own_methods, slots, tensors_in
from ...runtime.devices import as_on_other_devices, raise_if_out_of_memory, unless_it_fails
from ...runtime.torch_private import TorchDispatchMode, arg_tree_leaves
from ..example import Example
from . import marks
from .mac_formulas import nonzeros
from .plain_tensors import held_tensors, plain_tensor_lock
from .profiling import note_shapes
from .sandbox import Deterministic, intercept, replace_plain_tensors
from .tape import CHOICES
from .trace import (
    Place,
    Ref,
    Step,
    StepKind,
    caller,
    can_hold_channels,
    is_integer_vector,
    operator_name,
    place_of,
    reads_integers_as_values,
)


@dataclass
class Usage:
    """Which of the model's layers, tensors and sizes the traced passes used, and how."""

    calls: dict[str, int] = field(default_factory=dict)  # each layer's most calls in a pass, in order of first call
    unhooked: set[str] = field(default_factory=set)  # the modules called through .forward(), where no hook fires
    shapes: dict[tuple[str, At], tuple[int, ...]] = field(default_factory=dict)  # by layer and port
    training_error: str | None = None  # the error of the first call that fails in train mode
    trains: list[bool] = field(default_factory=list)  # for each call, whether it works in train mode
    methods: set[str] = field(default_factory=set)  # the methods that the example calls in place of the model
    reached: set[str] = field(default_factory=set)  # the keys of the tensors that a pass read or replaced
    reads_sizes: bool = False  # whether the model's own Python code looked at a width
    used_sizes: set[str] | None = None  # the integer attributes that it used, or None if they could not be watched
    modules: set[str] = field(default_factory=set)  # the modules that ran and whose own code was traced
    rewritten: set[str] = field(default_factory=set)  # the plain tensors that the forward pass changes
    barred: set[str] = field(default_factory=set)  # the lengths that pk.adapt may not replace with attributes
    routers: set[str] = field(default_factory=set)  # the modules inside which topk, argmax or the like ran
    routed: set[str] = field(default_factory=set)  # the experts: members of a list that got the rows a router picked


class Recorder(TorchDispatchMode):
    """Records a model's steps. It hooks the model and replaces its tensors, so it must be used inside a sandbox.

    `owned` has the keys of the tensors that belong to layers with a rule. `constants` has the keys of the plain tensors
    that could be cut.
    """

    def __init__(
        self,
        model: nn.Module,
        layers: dict[str, Layer],
        watched: Collection[str],
        owned: Container[str],
        constants: Container[str],
    ) -> None:
        super().__init__()
        self.model, self.usage = model, Usage()
        self.is_hidden = False  # while true, operators are run but not recorded
        self.has_attribute_bounds = False  # SizeWatcher sets this while a slice such as `x[: self.width]` runs
        self._layers, self._owned, self._constants = layers, owned, constants
        self._names = {module: name for name, module in model.named_modules()}
        self._steps: list[Step] = []
        self._kind, self._running, self._counts_macs = StepKind.MAIN, tuple[str, ...](), True
        self._storages, self._next_storage = WeakIdKeyDictionary(), 0  # every storage but a constant's gets a number
        self._stored: dict[str, Ref] = {}  # by key: the parameters and buffers that are marked
        self._plain: dict[str, tuple[Tensor, int]] = {}  # by key: the marked plain tensors, with their versions
        self._written: set[int | None] = set()  # the storages that were written in place
        self._picked: set[int | None] = set()  # the storages of the rows that a router picked
        self._read: set[int] = set()  # the ids of the storages that this pass gave to an operator
        self._calls: Counter[str] = Counter()  # each module's calls in this pass
        self._hooked: Counter[str] = Counter()  # how many of those calls fired a hook
        for module, name in self._names.items():
            if name in layers or not is_torchs(module):
                module.register_forward_pre_hook(lambda *_, name=name: self._hooked.update([name]))
            if name in layers:
                intercept(module, partial(self._around_layer, layers[name], has_further_tensors(module, layers[name])))
            if not is_torchs(module) and not (name in layers and layers[name].opaque):
                intercept(module, partial(self._around_module, name, _other_forwards(module)))
            if isinstance(module, nn.ModuleList | nn.ModuleDict):
                for expert in module.children():
                    expert.register_forward_pre_hook(self._note_routing)
        for name in watched:
            intercept(model.get_submodule(name), partial(self._around_watched, name))

    def record(self, example: Example) -> list[Step]:
        """Record each call in eval mode and then in train mode. A pass sees what earlier ones left on the modules."""
        for call in example.calls:
            if call.method:
                self.usage.methods.add(call.method)
            self._run(call, training=False)
            count, self._counts_macs = len(self._steps), False
            try:
                self._run(call, training=True)
                self.usage.trains.append(True)
            except PruneError:
                raise
            except Exception as error:
                raise_if_out_of_memory(error)
                self.usage.trains.append(False)
                self.usage.training_error = self.usage.training_error or brief(error)
                for step in self._steps[count:]:
                    step.is_sink = False
                self._run(call, training=False)
        return _live_steps(self._steps)

    def ref(self, tensor: Tensor, new: bool = False, integers: bool = False) -> Ref:
        """Describe a tensor. With `new`, its storage gets a number if it has none, and so stops being a constant.

        A vector of integers counts as a constant too, unless `integers` is set.
        """
        if not can_hold_channels(tensor) and not (integers and is_integer_vector(tensor)):
            shape = () if tensor.is_nested else tuple(tensor.shape)
            return Ref(None, shape, item_size=tensor.element_size(), nonzeros=nonzeros(tensor))
        storage = tensor.untyped_storage()
        if new and storage not in self._storages:
            self._storages[storage] = self._next_storage
            self._next_storage += 1
        layout = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.element_size()
        return Ref(self._storages.get(storage), *layout)

    def place(self) -> Place:
        """Return the line that made the call which a function mode of this package is handling."""
        depth = 1
        while sys._getframe(depth).f_globals.get("__name__", "").startswith("prunekit.graph."):
            depth += 1
        return place_of(caller(depth + 1), self._names)

    def note(self, mark: marks.SizeArgument | marks.Boundary, *refs: Ref) -> None:
        if not self.is_hidden:
            self._steps.append(Step(mark, list(refs), [], kind=self._kind))

    def source(self, mark: Any, tensor: Tensor) -> Tensor:
        """Return a copy of the tensor that enters the trace at this mark."""
        if not can_hold_channels(tensor):
            return tensor
        with self._setting("is_hidden", True):
            own = tensor.clone()
        self._steps.append(Step(mark, [self.ref(tensor)], [self.ref(own, new=True)], kind=self._kind))
        return own

    def _sink(self, mark: marks.Output | marks.Watched, value: Any) -> None:
        if refs := list(map(self.ref, tensors_in(value))):
            self._steps.append(Step(mark, refs, [], is_sink=True, kind=self._kind))

    def _add_work(self, step: Step) -> None:
        """Append the step of an operator or a layer, with what is running around it."""
        step.kind, step.modules = self._kind, self._running
        step.is_counted = self._counts_macs and self._kind is StepKind.MAIN
        self._steps.append(step)

    @contextmanager
    def _setting(self, name: str, value: Any) -> Iterator[None]:
        before = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, before)

    def _run(self, example: Example, training: bool) -> None:
        self._calls.clear()
        self._hooked.clear()
        self._mark_stored()
        replace_plain_tensors(self.model, self._mark_plain)
        as_input = partial(self.source, marks.Fixed("it is tied to the model's input, whose width is fixed"))
        before, self._read = held_tensors(self.model), set()
        storages = {key: list(map(_storage_of, tensors)) for key, tensors in before.items()}  # alive, so ids hold
        with Deterministic(self.model), self:
            result = example.run(self.model, training, as_input)
        for key, tensors in held_tensors(self.model).items():
            is_replaced = list(map(id, tensors)) != list(map(id, before.get(key, ())))
            if is_replaced or not self._read.isdisjoint(map(id, storages[key])):
                self.usage.reached.add(key)
        self._sink(marks.Output(), result)
        for key, (tensor, version) in self._plain.items():
            if find_attribute(self.model, key) is not tensor or tensor._version != version:
                self.usage.rewritten.add(key)
        self._mark_stored()
        for name, calls in self._calls.items():
            if name in self._layers:
                self.usage.calls[name] = max(calls, self.usage.calls.get(name, 0))
            if self._hooked[name] < calls:
                self.usage.unhooked.add(name)

    def _mark_stored(self) -> None:
        """Let each parameter and buffer enter the trace. If the model wrote to one, couple it with what was written."""
        marked: dict[int, tuple[Tensor, Tensor]] = {}
        for key, table, name in slots(self.model):
            tensor, is_owned = table[name], key in self._owned
            if not can_hold_channels(tensor) and not is_integer_vector(tensor):
                continue
            ref = self.ref(tensor, integers=True)
            if self._stored.get(key) == ref and (is_owned or ref.storage not in self._written):
                continue
            if id(tensor) not in marked:
                # It needs a storage to itself. If no rule owns it, each element gets a label, so it can't be expanded.
                own = tensor if ref.storage is None and (is_owned or all(ref.strides)) else tensor.clone()
                wrote = [ref] if ref.storage is not None and key in self._stored and not is_owned else []
                self._steps.append(Step(marks.Stored(key), wrote, [self.ref(own, True, True)], is_sink=bool(wrote)))
                marked[id(tensor)] = tensor, own
            table[name] = marked[id(tensor)][1]
            self._stored[key] = self.ref(table[name], integers=True)

    def _mark_plain(self, key: str, tensor: Tensor) -> Tensor:
        if key not in self._constants or key in self.usage.rewritten:
            return self.source(marks.Fixed(plain_tensor_lock(key)), tensor)
        own = self.source(marks.Stored(key), tensor)
        self._steps[-1].inputs.clear()
        self._plain[key] = own, own._version
        return own

    def _around_module(self, name: str, others: list[Any], forward: Any, args: tuple, kwargs: Any) -> Any:
        """Run a module whose code is traced. Its first call also marks its boundary and tries its other forwards."""
        if self.is_hidden or self._kind is StepKind.OTHER_FORWARD:
            return forward(*args, **kwargs)
        is_first = name not in self.usage.modules
        self.usage.modules.add(name)
        self._calls[name] += name not in self._layers
        if is_first and (tensors := floats_in((args, kwargs))):
            self.note(marks.Boundary(name, is_result=False), *map(self.ref, tensors))
        with self._setting("_running", (*self._running, name)):
            result = forward(*args, **kwargs)
        if is_first:
            if tensors := floats_in(result):
                self.note(marks.Boundary(name, is_result=True), *map(self.ref, tensors))
            for other in others:
                with self._setting("_kind", StepKind.OTHER_FORWARD), unless_it_fails():  # it may need another state
                    copies = map_floats(torch.clone, (args, kwargs))
                    self._sink(marks.Watched(""), other(*copies[0], **copies[1]))
        return result

    def _around_layer(self, layer: Layer, look_inside: bool, forward: Any, args: tuple, kwargs: Any) -> Any:
        """Run a layer that has a rule. If the rule describes the whole call, record that as one step."""
        given = floats_in((args, kwargs))
        has_rows = not given or any(x.numel() for x in given)  # an expert may get none
        if has_rows and self._kind is not StepKind.OTHER_FORWARD:
            self._calls[layer.name] += 1
            note_shapes(self.usage.shapes, layer, args, kwargs)
        if self.is_hidden or not layer.opaque:
            return forward(*args, **kwargs)
        reads: list[tuple[Ref, marks.AxisPort]] = []
        writes: list[tuple[Ref, marks.AxisPort]] = []

        def note_result(tensor: Tensor, *port: Any) -> Tensor:
            own = tensor.clone()  # it may be a view of an argument or a weight
            writes.append((self.ref(own, new=True), port))
            return own

        with self._setting("is_hidden", True):
            layer.map_inputs(lambda x, *port: reads.append((self.ref(x), port)), args, kwargs)
            if look_inside and self._kind is StepKind.MAIN:
                with self._setting("is_hidden", False), self._setting("_kind", StepKind.INSIDE_LAYER):
                    result = forward(*args, **kwargs)
                    self._sink(marks.Watched(""), result)
            else:
                result = forward(*args, **kwargs)
            result = layer.map_outputs(note_result, result)
        call = marks.LayerCall(layer, [port for _, port in reads], [port for _, port in writes])
        # It is a sink because a layer whose result is dropped must still fit its input.
        self._add_work(Step(call, [ref for ref, _ in reads], [ref for ref, _ in writes], is_sink=True))
        return result

    def _around_watched(self, name: str, forward: Callable[..., Any], args: tuple, kwargs: Any) -> Any:
        result = forward(*args, **kwargs)
        self._sink(marks.Watched(name), result)
        return result

    def _note_routing(self, module: nn.Module, args: tuple) -> None:
        if any(self.ref(x).storage in self._picked for x in floats_in(args)[:1]):
            self.usage.routed.add(self._names[module])

    def _with_refs(self, value: Any, refs: list[Ref], integers: bool) -> Any:
        """Return an argument with a `Ref` in place of each tensor, and append those to `refs`."""
        if isinstance(value, Tensor):
            refs.append(self.ref(value, integers=integers))
            return refs[-1]
        return [self._with_refs(x, refs, integers) for x in value] if isinstance(value, list | tuple) else value

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._kind is not StepKind.OTHER_FORWARD:
            self._read.update(id(_storage_of(x)) for x in arg_tree_leaves(*args, **kwargs) if isinstance(x, Tensor))
        if self.is_hidden:
            if operator_name(func) in CHOICES:  # a router may be a subclass of Linear
                self.usage.routers.update(self._running)
            return func(*args, **kwargs)
        if (result := as_on_other_devices(self, func, args, kwargs)) is not None:
            return result
        step = Step(func, [], [], has_attribute_bounds=self.has_attribute_bounds)
        with_refs = partial(self._with_refs, refs=step.inputs, integers=reads_integers_as_values(func))
        step.args = with_refs(args)
        step.kwargs = {name: with_refs(value) for name, value in kwargs.items() if name != "out"}
        result = func(*args, **kwargs)
        if storages := {ref.storage for ref in step.inputs} - {None}:
            results = result if isinstance(result, list | tuple) else [result]
            step.outputs = [self.ref(x, new=True) for x in results if isinstance(x, Tensor) and can_hold_channels(x)]
            step.writes = func._schema.is_mutable and torch.Tag.inplace_view not in func.tags
            step.is_view = not step.writes and all(ref.storage in storages for ref in step.outputs)
            step.place = place_of(caller(), self._names)
            self._add_work(step)
            if step.writes:
                self._written.update(ref.storage for ref in step.outputs)
            if operator_name(func) in ("index", "index_select") and self.usage.routers.intersection(self._running[-1:]):
                self._picked.update(ref.storage for ref in step.outputs)
            if operator_name(func) in CHOICES:
                self.usage.routers.update(self._running)
        return result


def _live_steps(steps: list[Step]) -> list[Step]:
    """Drop the steps whose results reach no layer, output or stored tensor, such as a norm that is only logged."""
    refs, storages, live = set[Ref](), set[int | None](), []
    for step in reversed(steps):
        if isinstance(step.action, marks.SizeArgument | marks.Boundary):  # these stay, but keep no other step
            live.append(step)
        elif step.is_sink or any(ref in refs if step.is_view else ref.storage in storages for ref in step.outputs):
            refs.update(step.inputs)
            storages.update(ref.storage for ref in step.inputs)
            live.append(step)
    return live[::-1]


def _storage_of(tensor: Tensor) -> Any:
    """A sparse tensor has no storage, and stands for itself."""
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _other_forwards(module: nn.Module) -> list[Callable[..., Any]]:
    """Find the methods, such as `forward_split`, that can take the place of `forward` and read an integer attribute."""
    methods = {name: inspect.unwrap(x) for name, x in own_methods(type(module)).items() if "forward" in name}
    if (main := methods.pop("forward", None)) is None:
        return []
    sizes = {name for name, value in vars(module).items() if type(value) is int and value > 1}
    return [
        getattr(module, name)
        for name, method in methods.items()
        if name not in main.__code__.co_names and sizes.intersection(method.__code__.co_names)
        if method.__code__.co_argcount == main.__code__.co_argcount
    ]
