"""Run the model so that autograd records all of its wiring, with each known layer as one node."""

import linecache
import os
import sys
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..errors import PruneError, brief
from ..rules import At, Layer, LayerAxis
from ..utils import map_floats, map_tensors, slots, tensors_in
from .example import Example
from .profiling import note_shapes
from .sandbox import Deterministic, intercept, replace_plain_tensors

Port = tuple[LayerAxis | None, At | None]


@dataclass(frozen=True)
class Fixed:
    """A tensor whose width is not ours to change."""

    reason: str


@dataclass(frozen=True)
class Output:
    """What the model returns."""


@dataclass(frozen=True)
class Stored:
    """A parameter or buffer."""

    key: str


@dataclass(frozen=True)
class Call:
    layer: Layer
    inputs: Sequence[Port]
    outputs: Sequence[Port]


@dataclass(frozen=True)
class Watched:
    """The result of a module that the user named."""

    name: str


Mark = Fixed | Output | Stored | Call | Watched | None


class _Marked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mark: Mark, values: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.mark = mark
        return tuple(value.data for value in values)


@dataclass
class Usage:
    """How the layers were called."""

    calls: dict[str, int] = field(default_factory=dict)  # the most in one pass, in the order of first calls
    unhooked: set[str] = field(default_factory=set)  # called through .forward(), where no hook fires
    shapes: dict[tuple[str, At], tuple[int, ...]] = field(default_factory=dict)
    training_error: str | None = None


class Recorder(TorchFunctionMode):
    """Use inside a sandbox."""

    def __init__(self, model: nn.Module, layers: dict[str, Layer], watched: Collection[str]) -> None:
        super().__init__()
        self.model = model
        self.usage = Usage()
        self.eval_end = 0
        self._names = {module: name for name, module in model.named_modules()}
        self._anchor = torch.zeros((), requires_grad=True)
        self._ends: list[Tensor] = []
        self._sources: dict[str, tuple[Tensor, Any]] = {}
        self._places: list[tuple[int, Any]] = [(0, None)]
        self._hidden = 0
        self._calls: Counter[str] = Counter()
        self._hooked: Counter[str] = Counter()
        for name, layer in layers.items():
            model.get_submodule(name).register_forward_pre_hook(lambda *_, name=name: self._hooked.update([name]))
            intercept(model.get_submodule(name), partial(self._around_layer, layer))
        for name in watched:
            intercept(model.get_submodule(name), partial(self._around_watched, name))

    def record(self, example: Example) -> Tensor:
        """Both modes in one graph, whose root is returned. The second pass also meets what the first left on `self`."""
        with Deterministic(self.model) as deterministic:
            budget = deterministic.left
            self._run(example, training=False)
            self.eval_end = torch.autograd._get_sequence_nr()
            ends, deterministic.left = len(self._ends), budget
            try:
                self._run(example, training=True)
            except PruneError:
                raise
            except Exception as error:
                self.usage.training_error = brief(error)
                del self._ends[ends:]
                self._run(example, training=False)
            return self._mark(None, [torch.zeros(1)], self._ends)[0]

    def place(self, sequence_number: int) -> str:
        """The user's line or layer that made an autograd node."""
        place = self._places[bisect_right(self._places, sequence_number, key=lambda entry: entry[0]) - 1][1]
        if isinstance(place, nn.Module):
            return f"`{self._names.get(place, '')}` ({type(place).__name__})"
        if place is None:
            return "an autograd function"
        return f"`{linecache.getline(*place).strip()[:100]}` ({os.path.basename(place[0])}:{place[1]})"

    def _run(self, example: Example, training: bool) -> None:
        self._calls.clear()
        self._hooked.clear()
        self._mark_stored()
        replace_plain_tensors(self.model, self._mark_plain)
        given = Fixed("it is tied to the model's input, whose width is fixed")

        def mark_input(tensor: Tensor) -> Tensor:
            return self._mark(given, [tensor], [])[0] if tensor.is_floating_point() else tensor

        with self:
            result = example.run(self.model, training, mark_input)
        self._end(Output(), result)
        self._mark_stored()
        for name, calls in self._calls.items():
            self.usage.calls[name] = max(calls, self.usage.calls.get(name, 0))
            if self._hooked[name] < calls:
                self.usage.unhooked.add(name)

    def _mark_stored(self) -> None:
        """Make each stored tensor a source. One that the model wrote is also tied to what it wrote."""
        marked: dict[int, tuple[Tensor, Tensor]] = {}
        for key, table, name in slots(self.model):
            tensor = table[name]
            source, node = self._sources.get(key, (None, None))
            if not tensor.is_floating_point() or tensor.is_sparse or (tensor.grad_fn is node and tensor is source):
                continue
            if id(tensor) not in marked:
                marked[id(tensor)] = tensor, self._mark(Stored(key), [tensor], [tensor])[0]
                if tensor.requires_grad:
                    self._ends.append(self._mark(None, [torch.zeros(1)], [marked[id(tensor)][1]])[0])
            table[name] = marked[id(tensor)][1]
            self._sources[key] = table[name], table[name].grad_fn

    def _mark_plain(self, key: str, tensor: Tensor) -> Tensor:
        reason = (
            f"it is tied to `{key}`, a plain tensor that the forward pass reads; "
            "make that a buffer with register_buffer, or create it in forward from the layer's size"
        )
        return tensor if tensor.is_sparse else self._mark(Fixed(reason), [tensor], [tensor])[0]

    def _around_layer(self, layer: Layer, forward: Callable[..., Any], args: tuple, kwargs: Any) -> Any:
        self._calls[layer.name] += 1
        with self._hiding():
            note_shapes(self.usage.shapes, layer, args, kwargs)
        if self._hidden or not layer.opaque:
            return forward(*args, **kwargs)
        inputs: list[tuple[Tensor, Port]] = []
        outputs: list[tuple[Tensor, Port]] = []
        with self._hiding(), torch.no_grad():
            layer.map_inputs(lambda x, *port: inputs.append((x, port)), args, kwargs)
            result = forward(*args, **kwargs)
            layer.map_outputs(lambda x, *port: outputs.append((x, port)), result)
            call = Call(layer, [port for _, port in inputs], [port for _, port in outputs])
            *marked, end = self._mark(call, [*(x for x, _ in outputs), torch.zeros(1)], [x for x, _ in inputs])
            self._ends.append(end)  # a layer whose result is dropped must still fit its input
            return layer.map_outputs(lambda *_: marked.pop(0), result)

    def _around_watched(self, name: str, forward: Callable[..., Any], args: tuple, kwargs: Any) -> Any:
        result = forward(*args, **kwargs)
        self._end(Watched(name), result)
        return result

    def _end(self, mark: Mark, value: Any) -> None:
        with self._hiding():
            tensors = [tensor for tensor in tensors_in(value) if tensor.requires_grad]
            self._ends += self._mark(mark, [torch.zeros(1)], tensors)

    def _mark(self, mark: Mark, values: list[Tensor], inputs: list[Tensor]) -> tuple[Tensor, ...]:
        with self._hiding(), torch.inference_mode(False), torch.enable_grad():
            return _Marked.apply(mark, values, *inputs, self._anchor)

    @contextmanager
    def _hiding(self) -> Iterator[None]:
        self._hidden += 1
        try:
            yield
        finally:
            self._hidden -= 1

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
            if name not in ("data", "T", "mT"):
                return func(*args)
        if self._hidden or name == "_set_grad_enabled":
            return func(*args, **kwargs)
        start = torch.autograd._get_sequence_nr()
        try:
            # Detached and no_grad branches carry channels like any other, so they are recorded too.
            with torch.inference_mode(False), torch.enable_grad():
                if name in ("data", "detach", "detach_") and args[0].requires_grad:
                    return args[0].clone()
                result = func(*args, **kwargs)
                if name.endswith("_like") and args and args[0].requires_grad and result.is_floating_point():
                    return result + 0 * args[0].to(result).nan_to_num()  # it has the same channels
                # An in-place operation on a view would reach autograd as an anonymous copy.
                return map_floats(lambda x: x.clone() if x.requires_grad and x._is_view() else x, result)
        except RuntimeError:
            args, kwargs = map_tensors(Tensor.detach, (args, kwargs))
            return func(*args, **kwargs)
        finally:
            if torch.autograd._get_sequence_nr() > start:
                self._places.append((start, _caller(sys._getframe(1))))


def _caller(frame: FrameType | None) -> Any:
    while frame:
        if frame.f_globals.get("__name__", "").partition(".")[0] != "torch":
            return frame.f_code.co_filename, frame.f_lineno
        if frame.f_code.co_name == "forward" and isinstance(frame.f_locals.get("self"), nn.Module):
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


@dataclass(eq=False)
class Step:
    name: str  # such as "Cat"; empty for a user's autograd function
    inputs: list[tuple["Step", int] | None]  # the step and which of its results; None for a constant
    shapes: list[tuple[int, ...]]  # of the results
    rearranges: bool
    mark: Mark
    node: Any
    in_eval: bool
    place: Callable[[], str]
