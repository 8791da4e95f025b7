"""Watch how the model's own Python code uses sizes while it is traced.

`SizeWatcher` sees calls such as `x.view(b, self.heads, -1)` before they become ATen operators. For each size in them,
it adds a `SizeArgument` mark to the trace, which says what that size was computed from.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...layers.head_sizes import LOOKUP, PERMIT, barred_lengths
from ...layers.own_sizes import AT, OwnSizes, is_config, is_einops_layer
from ...layers.rules import Layer
from ...runtime import is_torchs, join
from ..tracing.marks import Factor, SizeArgument, SizedConstant
from ..tracing.recording import Recorder
from ..tracing.trace import Ref, caller, is_users
from .tracked_integers import IntLog, TrackedInt, plain, summands_of

_READS = {"shape", "size", "numel", "nelement", "nbytes", "stride", "is_same_size", "__len__", "split", "unbind"}
_READS |= {"view_as", "reshape_as"}
_FACTORIES = {f"{prefix}{name}" for prefix in ("", "new_") for name in "zeros ones empty full rand randn".split()}
_SLICES = ("__getitem__", "__setitem__", "narrow")
_ARITHMETIC = ("mul", "div", "truediv")
MAX_LIST_LENGTH = 16  # a longer list of integers is taken for data, and not for sizes


class _Given(NamedTuple):
    """A size among a call's arguments, and the tensor and dimension that it counts."""

    size: Any
    tensor: Tensor
    dim: int
    part: tuple[int | None, int | None] = (None, None)


class SizeWatcher(TorchFunctionMode):
    """Replaces the modules' integers and tensors' lengths with `TrackedInt`s, so it must be used in a sandbox."""

    def __init__(self, recorder: Recorder, layers: Iterable[Layer], batch_size: int) -> None:
        super().__init__()
        self.recorder, self._batch_size = recorder, batch_size
        self.log = IntLog(on_equal=self._note_equal, on_number=self._note_number)
        self._with_rule = {path for layer in layers for axis in layer.axes for path in axis.attributes}
        self._reached: dict[str, set[str]] = defaultdict(set)  # by adapted module: the replaceable lengths it read
        module: Any
        for owner, module in recorder.model.named_modules():
            for name, value in vars(module).items():
                if not is_torchs(module) or join(owner, name) in self._with_rule:
                    vars(module)[name] = self._traced(join(owner, name), value)
            if is_einops_layer(module):  # it is copied without its buffers, so the module around it records its sizes
                lengths = tuple((x, self._traced(f"{owner}{AT}{x}", size)) for x, size in module.axes_lengths.items())
                vars(module)["_axes_lengths"] = lengths
            if getattr(module, PERMIT, False):
                vars(module)[LOOKUP] = partial(self._freeable, owner, module)

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self.log.on_equal = self.log.on_number = None

    def barred(self) -> set[str]:
        """Return the lengths that pk.adapt may not replace, because code that did not run uses them too."""
        blocks = ((path, self.recorder.model.get_submodule(path), names) for path, names in self._reached.items())
        return {join(path, name) for path, module, names in blocks for name in barred_lengths(module, names)}

    def _traced(self, path: str, value: Any) -> Any:
        if type(value) is int and (value > 1 or path in self._with_rule):
            has_rule = path in self._with_rule or path.partition(AT)[0] in self._with_rule
            return TrackedInt.of(Factor(value, path, has_rule=has_rule), self.log)
        if type(value) in (list, tuple) and 0 < len(value) <= MAX_LIST_LENGTH and all(type(x) is int for x in value):
            return type(value)(self._traced(f"{path}{AT}{index}", x) for index, x in enumerate(value))
        if AT not in path and is_config(value):
            return _WatchedConfig(value, lambda name, x: self._traced(f"{path}{AT}{name}", x) if type(x) is int else x)
        return value

    def _freeable(self, owner: str, module: nn.Module, name: str, length: Any) -> Any:
        """Look up a length for an adapted module, and track it under the attribute that could replace it."""
        self._reached[owner].add(name)
        if name in vars(module):
            return vars(module)[name]
        factor = length.factor if isinstance(length, TrackedInt) else None
        if factor is None or not factor.length:
            return length
        return TrackedInt.of(factor._replace(path=join(owner, name)), self.log)

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        if self.recorder.is_hidden and not is_users(caller()):
            return func(*args, **kwargs)
        sizes = list(_integers([*args, *kwargs.values()]))
        for size in sizes:
            size.note_use()
        self.recorder.has_attribute_bounds = name in _SLICES and any(map(_has_size_attribute, sizes))
        result = func(*args, **kwargs)
        self.recorder.has_attribute_bounds = False
        if name.strip("_").removeprefix("r") in _ARITHMETIC:
            for size in sizes:
                self._note_number(size)
        if name in _FACTORIES or name in ("expand", "repeat"):
            result = self._sized_constant(name, args, kwargs, result)
        if not args or not isinstance(args[0], Tensor) or not args[0].is_floating_point():
            return result
        for given in _given_sizes(name, args, kwargs, result):
            self._note(given.size, self.recorder.ref(given.tensor), given.dim, given.part)
        if name not in _READS or not is_users(caller()):
            return result
        if name in ("view_as", "reshape_as") and len(args) > 1:
            for dim, length in enumerate(self._shape(args[1])):
                self._note(length, self.recorder.ref(result), dim)
        asked = (*args[1:], *kwargs.values()) if name == "size" else (0,) * (name == "__len__")
        self.log.read_a_width |= asked != (0,) or result != self._batch_size  # anything but the batch size may be one
        if name not in ("shape", "size"):
            return result
        return self._shape(args[0])[asked[0]] if asked and asked[0] is not None else self._shape(args[0])

    def _shape(self, tensor: Tensor) -> torch.Size:
        ref = self.recorder.ref(tensor)
        return torch.Size(
            TrackedInt.of(Factor(size, length=(ref, dim)), self.log) for dim, size in enumerate(ref.shape)
        )

    def _sized_constant(self, name: str, args: tuple, kwargs: Any, result: Any) -> Any:
        """Let a constant that attributes sized enter the trace, so that they follow the channels that it meets."""
        if not isinstance(result, Tensor) or not result.is_floating_point():
            return result
        on_tensor = bool(args) and isinstance(args[0], Tensor)
        sizes = [*_listed(kwargs.get("size", ()), *args[on_tensor:])][: result.dim()]
        traced = {dim: x for dim, x in enumerate(sizes) if isinstance(x, TrackedInt) and x.log is self.log}
        dims = [dim for dim, x in traced.items() if _has_size_attribute(x) and result.shape[dim] == plain(x)]
        if name not in _FACTORIES:
            before = (1,) * result.dim() + tuple(args[0].shape)
            dims = [dim for dim in dims if before[dim - result.dim()] == 1]
        if dims and not self.recorder.is_hidden:
            result = self.recorder.source(SizedConstant(tuple(dims)), result)
        for dim in dims:
            self._note(traced[dim], self.recorder.ref(result), dim)
        return result

    def _note_equal(self, size: TrackedInt, other: Factor) -> None:
        """Treat a comparison such as `assert x.shape[1] == self.width` as giving that size for that dimension."""
        assert other.length
        self._note(size, *other.length)

    def _note_number(self, size: TrackedInt) -> None:
        for ref, dim in (x.length for summand in size.summands for x in summand.factors if x.length):
            self.recorder.note(SizeArgument((), dim, (None, None), self.recorder.place()), ref)

    def _note(self, size: Any, ref: Ref, dim: int, part: tuple[int | None, int | None] = (None, None)) -> None:
        if not isinstance(size, int) or abs(plain(size)) <= 1 or ref.storage is None:
            return
        summands = summands_of(size, self.log)
        if plain(size) < 0:
            summands = tuple(x._replace(value=-x.value) for x in summands)
        lengths = [x.length[0] for summand in summands for x in summand.factors + summand.divisors if x.length]
        self.recorder.note(SizeArgument(summands, dim, part, self.recorder.place()), ref, *lengths)


class _WatchedConfig(OwnSizes):
    """A view of a config whose integers are tracked."""

    def __init__(self, shared: Any, traced: Any) -> None:
        super().__init__(shared, {})
        vars(self)["_traced"] = traced

    def __getattr__(self, name: str) -> Any:
        return self._traced(name, super().__getattr__(name))


def _has_size_attribute(size: TrackedInt) -> bool:
    """Return whether the size was computed from an attribute that no layer's rule keeps up to date."""
    return any(x.path and not x.has_rule and not x.length for summand in size.summands for x in summand.factors)


def _listed(*values: Any) -> Iterator[Any]:
    """Flatten sizes that were given one by one or as a sequence."""
    for value in values:
        yield from value if isinstance(value, list | tuple) else [value]


def _integers(values: list[Any]) -> Iterator[TrackedInt]:
    for value in _listed(*values):
        parts = (value.start, value.stop, value.step) if isinstance(value, slice) else (value,)
        yield from (part for part in parts if isinstance(part, TrackedInt))


def _given_sizes(name: str, args: tuple, kwargs: Any, result: Any) -> Iterator[_Given]:
    """Yield the sizes among the arguments of the torch function called `name`."""
    x = args[0]
    sizes: Any

    def argument(position: int, *keywords: str, default: Any = None) -> Any:
        return args[position] if position < len(args) else next((kwargs[k] for k in keywords if k in kwargs), default)

    if name in ("view", "reshape", "expand"):
        sizes = _listed(kwargs.get("shape", kwargs.get("size", ())), *args[1:])
        yield from (_Given(size, result, dim) for dim, size in enumerate(sizes))
    elif name == "unflatten":
        sizes = enumerate(argument(2, "sizes"), plain(argument(1, "dim")) % x.dim())
        yield from (_Given(size, result, dim) for dim, size in sizes)
    elif name in ("split", "split_with_sizes") and len(result) > 1:
        sizes = argument(1, "split_size", "split_sizes", "split_size_or_sections")
        sizes = sizes if isinstance(sizes, list | tuple) else [sizes] * (len(result) - 1)
        dim = argument(2, "dim", default=0) % x.dim()
        yield from (_Given(size, part, dim) for size, part in zip(sizes, result, strict=False))
    elif name == "narrow":
        dim = argument(1, "dim") % x.dim()
        yield from (*_bounds(x, dim, argument(2, "start")), _Given(argument(3, "length"), result, dim))
    elif name in ("__getitem__", "__setitem__"):
        yield from _slice_bounds(x, args[1] if isinstance(args[1], tuple) else (args[1],))
    elif name in ("layer_norm", "rms_norm"):
        sizes = [*_listed(argument(1, "normalized_shape"))]
        yield from (_Given(size, x, dim) for dim, size in enumerate(sizes, x.dim() - len(sizes)))
    elif name in ("conv1d", "conv2d", "conv3d") and x.dim() == result.dim() > 2:
        groups = argument(6, "groups", default=1)
        if plain(groups) == x.shape[1]:
            yield _Given(groups, x, 1)


def _slice_bounds(x: Tensor, index: tuple) -> Iterator[_Given]:
    def dims_of(item: Any) -> int:
        is_mask = isinstance(item, Tensor) and item.dtype == torch.bool
        return item.dim() if is_mask else int(item is not None and item is not Ellipsis)

    dim = 0
    for item in index:
        if isinstance(item, slice):
            yield from _bounds(x, dim, item.start, item.stop)
        dim += x.dim() - sum(map(dims_of, index)) if item is Ellipsis else dims_of(item)


def _bounds(x: Tensor, dim: int, *bounds: Any) -> Iterator[_Given]:
    """A bound counts the entries before it or, if it is negative, those after it."""
    for bound in bounds:
        if isinstance(bound, int) and abs(position := plain(bound)) <= x.shape[dim]:
            yield _Given(bound, x, dim, (None, position) if position > 0 else (position, None))
