"""Run the model and record its operators, with each known layer as one step."""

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
from .mac_formulas import nonzeros
from .plain_tensors import held_tensors, unfit_plain_tensor
from .profiling import note_shapes
from .sandbox import Deterministic, intercept, replace_plain_tensors
from .tape import CHOICES
from .trace import (
    Boundary,
    Call,
    Fixed,
    Follower,
    Mark,
    Output,
    Place,
    Port,
    Ref,
    Role,
    Sized,
    Step,
    Stored,
    Watched,
    caller,
    can_carry,
    live_steps,
    operator_name,
    place_of,
)


@dataclass
class Usage:
    """How the layers were called."""

    calls: dict[str, int] = field(default_factory=dict)  # the most in one pass, in the order of first calls
    unhooked: set[str] = field(default_factory=set)  # called through .forward(), where no hook fires
    shapes: dict[tuple[str, At], tuple[int, ...]] = field(default_factory=dict)
    training_error: str | None = None  # of the first call that fails in train mode
    trains: list[bool] = field(default_factory=list)  # for each call, whether it works in train mode
    methods: set[str] = field(default_factory=set)  # those that the example calls in place of the model
    reached: set[str] = field(default_factory=set)  # the keys of the tensors that a pass read or replaced
    reads_sizes: bool = False  # whether the model's own Python code looked at a width
    used_sizes: set[str] | None = None  # the paths of the integers that it computed with, if those are known
    modules: set[str] = field(default_factory=set)  # those that ran and are not torch's, with or without a rule
    rewritten: set[str] = field(default_factory=set)  # the plain tensors that the forward pass changes
    routed: set[str] = field(default_factory=set)  # the members of a list that were given picked rows
    barred: set[str] = field(default_factory=set)  # the lengths that pk.adapt may not free
    routers: set[str] = field(default_factory=set)  # the modules inside which something was picked by its value


class Recorder(TorchDispatchMode):
    """Use inside a sandbox.

    `owned` has the keys of the tensors that belong to known layers, and `constants` those of the plain tensors that
    could be cut.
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
        self.model, self.usage, self._layers, self._owned = model, Usage(), layers, owned
        self._names = {module: name for name, module in model.named_modules()}
        self._steps: list[Step] = []
        self._storages = WeakIdKeyDictionary()  # the number of each that holds no constant
        self._count, self._constants, self._plain = 0, constants, dict[str, tuple[Tensor, int]]()
        self._sources: dict[str, Ref] = {}
        self._written: set[int | None] = set()
        self._picked: set[int | None] = set()  # by indices
        self._read: set[int] = set()  # the ids of the storages that this pass gave to an operator
        self._hidden, self._is_counted = 0, True
        self._calls: Counter[str] = Counter()
        self._hooked: Counter[str] = Counter()
        self._role, self._running, self.has_attribute_bounds = Role.MAIN, tuple[str, ...](), False
        for module, name in self._names.items():
            if name in layers or not is_torchs(module):
                module.register_forward_pre_hook(lambda *_, name=name: self._hooked.update([name]))
            if name in layers:
                intercept(module, partial(self._around_layer, layers[name], has_further_tensors(module, layers[name])))
            if not is_torchs(module) and not (name in layers and layers[name].opaque):
                intercept(module, partial(self._around_module, name, _other_forwards(module)))
            for expert in module.children() if isinstance(module, nn.ModuleList | nn.ModuleDict) else ():
                expert.register_forward_pre_hook(self._note_routing)
        for name in watched:
            intercept(model.get_submodule(name), partial(self._around_watched, name))

    def record(self, example: Example) -> list[Step]:
        """Each call in both modes. A later pass also meets what the earlier ones left on `self`."""
        for call in example.calls:
            self.usage.methods |= {call.method} - {""}
            self._run(call, training=False)
            count, self._is_counted = len(self._steps), False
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
                    step.is_end = False
                self._run(call, training=False)
        return live_steps(self._steps)

    @property
    def is_hidden(self) -> bool:
        return bool(self._hidden)

    def place(self) -> Place:
        """Of the call that a function mode is looking at."""
        depth = 1
        while sys._getframe(depth).f_globals.get("__name__", "").startswith("prunekit.graph."):
            depth += 1
        return place_of(caller(depth + 1), self._names)

    def note(self, mark: Sized | Boundary, *refs: Ref) -> None:
        if not self._hidden:
            self._steps.append(Step(mark, list(refs), [], role=self._role))

    def follower(self, constant: Tensor, dims: list[int]) -> Tensor:
        return constant if self._hidden else self._source(Follower(tuple(dims)), constant)

    def _run(self, example: Example, training: bool) -> None:
        self._calls.clear()
        self._hooked.clear()
        self._mark_stored()
        replace_plain_tensors(self.model, self._mark_plain)
        given = Fixed("it is tied to the model's input, whose width is fixed")
        before, self._read = held_tensors(self.model), set()
        storages = {key: list(map(_storage_of, tensors)) for key, tensors in before.items()}  # alive, so ids hold
        with Deterministic(self.model), self:
            result = example.run(self.model, training, partial(self._source, given))
        for key, tensors in held_tensors(self.model).items():
            is_replaced = list(map(id, tensors)) != list(map(id, before.get(key, ())))
            if is_replaced or not self._read.isdisjoint(map(id, storages[key])):
                self.usage.reached.add(key)
        self._end(Output(), result)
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
        """Make each stored tensor a source. One that the model wrote is also tied to what it wrote."""
        marked: dict[int, tuple[Tensor, Tensor]] = {}
        for key, table, name in slots(self.model):
            tensor, is_owned = table[name], key in self._owned
            if not can_carry(tensor):
                continue
            ref = self.ref(tensor)
            if self._sources.get(key) == ref and (is_owned or ref.storage not in self._written):
                continue
            if id(tensor) not in marked:
                # A source needs a storage to itself, and one that is not owned needs a place for each element.
                own = tensor if ref.storage is None and (is_owned or all(ref.strides)) else tensor.clone()
                wrote = [ref] if ref.storage is not None and key in self._sources and not is_owned else []
                self._steps.append(Step(Stored(key), wrote, [self.ref(own, new=True)], is_end=bool(wrote)))
                marked[id(tensor)] = tensor, own
            table[name] = marked[id(tensor)][1]
            self._sources[key] = self.ref(table[name])

    def _mark_plain(self, key: str, tensor: Tensor) -> Tensor:
        if key not in self._constants or key in self.usage.rewritten:
            return self._source(Fixed(unfit_plain_tensor(key)), tensor)
        own = self._source(Stored(key), tensor)
        self._steps[-1].inputs.clear()
        self._plain[key] = own, own._version
        return own

    def _source(self, mark: Mark, tensor: Tensor) -> Tensor:
        if not can_carry(tensor):
            return tensor
        with self._hiding():
            own = tensor.clone()
        self._steps.append(Step(mark, [self.ref(tensor)], [self.ref(own, new=True)], role=self._role))
        return own

    def _around_module(
        self, name: str, others: list[Any], forward: Callable[..., Any], args: tuple, kwargs: Any
    ) -> Any:
        if self._hidden or self._role is Role.ASIDE:
            return forward(*args, **kwargs)
        is_first, outer = name not in self.usage.modules, self._running
        self.usage.modules.add(name)
        self._calls[name] += name not in self._layers
        if is_first and (tensors := floats_in((args, kwargs))):
            self.note(Boundary(name, is_result=False), *map(self.ref, tensors))
        self._running = (*outer, name)
        try:
            result = forward(*args, **kwargs)
        finally:
            self._running = outer
        if is_first and (tensors := floats_in(result)):
            self.note(Boundary(name, is_result=True), *map(self.ref, tensors))
        for other in others if is_first else ():
            with self._acting(Role.ASIDE), unless_it_fails():  # it may need a state that the model is not in
                copies = map_floats(torch.clone, (args, kwargs))
                self._end(Watched(""), other(*copies[0], **copies[1]))
        return result

    def _around_layer(self, layer: Layer, look_inside: bool, forward: Any, args: tuple, kwargs: Any) -> Any:
        given = floats_in((args, kwargs))
        if self._role is not Role.ASIDE and (not given or any(x.numel() for x in given)):  # an expert may get no row
            self._calls[layer.name] += 1
            note_shapes(self.usage.shapes, layer, args, kwargs)
        if self._hidden or not layer.opaque:
            return forward(*args, **kwargs)
        reads: list[tuple[Ref, Port]] = []
        writes: list[tuple[Ref, Port]] = []

        def note_result(tensor: Tensor, *port: Any) -> Tensor:
            own = tensor.clone()  # it may be a view of an argument or a weight
            writes.append((self.ref(own, new=True), port))
            return own

        with self._hiding():
            layer.map_inputs(lambda x, *port: reads.append((self.ref(x), port)), args, kwargs)
        with self._acting(Role.INSIDE) if look_inside and self._role is Role.MAIN else self._hiding():
            result = forward(*args, **kwargs)
            self._end(Watched(""), result if not self._hidden else ())
        with self._hiding():
            result = layer.map_outputs(note_result, result)
        call = Call(layer, [port for _, port in reads], [port for _, port in writes])
        # A layer whose result is dropped must still fit its input.
        inputs, outputs = [ref for ref, _ in reads], [ref for ref, _ in writes]
        context: Any = {"is_counted": self._is_counted, "role": self._role, "modules": self._running}
        self._steps.append(Step(call, inputs, outputs, is_end=True, **context))
        return result

    def _note_routing(self, module: nn.Module, args: tuple) -> None:
        if any(self.ref(x).storage in self._picked for x in floats_in(args)[:1]):
            self.usage.routed.add(self._names[module])

    def _around_watched(self, name: str, forward: Callable[..., Any], args: tuple, kwargs: Any) -> Any:
        result = forward(*args, **kwargs)
        self._end(Watched(name), result)
        return result

    def _end(self, mark: Mark, value: Any) -> None:
        if refs := list(map(self.ref, tensors_in(value))):
            self._steps.append(Step(mark, refs, [], is_end=True, role=self._role))

    def ref(self, tensor: Tensor, new: bool = False) -> Ref:
        """`new` gives its storage a number, if it has none."""
        if not can_carry(tensor):
            shape = () if tensor.is_nested else tuple(tensor.shape)
            return Ref(None, shape, item_size=tensor.element_size(), nonzeros=nonzeros(tensor))
        storage = tensor.untyped_storage()
        if new and storage not in self._storages:
            self._storages[storage], self._count = self._count, self._count + 1
        layout = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.element_size()
        return Ref(self._storages.get(storage), *layout)

    def _with_refs(self, value: Any, refs: list[Ref]) -> Any:
        """An argument with a reference in place of each tensor. Those are added to `refs`."""
        if isinstance(value, Tensor):
            refs.append(self.ref(value))
            return refs[-1]
        return [self._with_refs(item, refs) for item in value] if isinstance(value, list | tuple) else value

    @contextmanager
    def _acting(self, role: Role) -> Iterator[None]:
        before, self._role = self._role, role
        try:
            yield
        finally:
            self._role = before

    @contextmanager
    def _hiding(self) -> Iterator[None]:
        self._hidden += 1
        try:
            yield
        finally:
            self._hidden -= 1

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._role is not Role.ASIDE:
            self._read.update(id(_storage_of(x)) for x in arg_tree_leaves(*args, **kwargs) if isinstance(x, Tensor))
        if self._hidden:
            return func(*args, **kwargs)
        if (result := as_on_other_devices(self, func, args, kwargs)) is not None:
            return result
        inputs: list[Ref] = []
        positional = self._with_refs(args, inputs)
        named = {name: self._with_refs(value, inputs) for name, value in kwargs.items() if name != "out"}
        result = func(*args, **kwargs)
        if storages := {ref.storage for ref in inputs} - {None}:
            results = result if isinstance(result, list | tuple) else [result]
            outputs = [self.ref(x, new=True) for x in results if isinstance(x, Tensor) and can_carry(x)]
            writes = func._schema.is_mutable and torch.Tag.inplace_view not in func.tags
            is_view = not writes and all(ref.storage in storages for ref in outputs)
            self._written.update(ref.storage for ref in outputs if writes)
            details = positional, named, self._is_counted, place_of(caller(), self._names), self._role, self._running
            self._steps.append(Step(func, inputs, outputs, False, is_view, writes, *details, self.has_attribute_bounds))
            if operator_name(func) in ("index", "index_select") and self.usage.routers.intersection(self._running[-1:]):
                self._picked.update(ref.storage for ref in outputs)
            if operator_name(func) in CHOICES:
                self.usage.routers.update(self._running)
        return result


def _storage_of(tensor: Tensor) -> Any:
    """What its views share with it. A sparse tensor has no storage, and stands for itself."""
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _other_forwards(module: nn.Module) -> list[Callable[..., Any]]:
    """Methods such as `forward_split` that can take the place of `forward`, and read an integer attribute."""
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
