"""How a model's own Python code uses sizes: whether it reads a width, and which attributes state one."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..rules import Layer
from ..utils import get_attribute, join
from .recording import Recorder
from .trace import Ref, SameLength, Sized, caller, package_of, place_of

_READS = {"shape", "size", "numel", "nelement", "nbytes", "stride", "is_same_size", "__len__", "split", "unbind"}
_UNARY = "bool int float neg abs"
_BINARY = "add sub mul truediv floordiv mod divmod pow and or xor lshift rshift"


class SizeWatcher(TorchFunctionMode):
    """Use inside a sandbox, since it replaces the modules' integers with ones that tell where they came from.

    An attribute states a width if it is given for a dimension of a reshape or a split, or is compared with one.
    """

    def __init__(self, recorder: Recorder, layers: Iterable[Layer], batch_size: int) -> None:
        super().__init__()
        self.recorder: Recorder | None = recorder
        self.reads_widths, self._batch_size = False, batch_size
        known = {path: size for layer in layers for axis in layer.axes for path, size in axis.attributes.items()}
        for owner, module in recorder.model.named_modules():
            for name, value in vars(module).items() if not _is_torchs(module) else ():
                if type(value) is int and value > 1:
                    vars(module)[name] = _Size.of(value, self, path=join(owner, name))
        for path, size in known.items():
            owner, _, name = path.rpartition(".")
            if name in (attributes := vars(get_attribute(recorder.model, owner))):
                watched = [_Size.of(part, self) for part in ([size] if isinstance(size, int) else size)]
                attributes[name] = watched[0] if isinstance(size, int) else type(size)(watched)

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self.recorder = None  # a library's cache may keep one of the integers

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs := kwargs or {})), getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        if not self.recorder or not args or not isinstance(args[0], Tensor) or not args[0].is_floating_point():
            return result
        for size, tensor, dim in _given_sizes(name, args, kwargs, result):
            if isinstance(size, _Size) and size.watcher is self:
                self.note_length(size, ref := self.recorder.ref(tensor), dim)
                if size.source:
                    place = place_of(caller(), {})
                    self.recorder.note(SameLength((dim, size.source[1]), place), ref, size.source[0])
        if name not in _READS or not _is_users(caller()):
            return result
        asked = (*args[1:], *kwargs.values()) if name == "size" else (0,) * (name == "__len__")
        self.reads_widths |= asked != (0,) or result != self._batch_size
        if name not in ("shape", "size"):
            return result
        ref = self.recorder.ref(args[0])
        lengths = torch.Size(_Size.of(length, self, source=(ref, dim)) for dim, length in enumerate(ref.shape))
        return lengths[asked[0]] if asked and asked[0] is not None else lengths

    def note_length(self, size: "_Size", ref: Ref, dim: int) -> None:
        if self.recorder and size.path:
            self.recorder.note(Sized(size.path, dim), ref)


def _given_sizes(name: str, args: tuple, kwargs: Any, result: Any) -> Iterator[tuple[Any, Tensor, int]]:
    """Each size among the arguments, with the result and the dimension that has it."""
    if name in ("view", "reshape") and len(args) > 1:
        sizes = args[1] if isinstance(args[1], list | tuple) else args[1:]
        yield from ((size, result, dim) for dim, size in enumerate(sizes))
    elif name == "unflatten" and len(args) > 2:
        yield from ((size, result, dim) for dim, size in enumerate(args[2], args[1] % args[0].dim()))
    elif name == "split" and len(args) > 1 and len(result) > 1:
        dim = (args[2] if len(args) > 2 else kwargs.get("dim", 0)) % args[0].dim()
        sizes = args[1] if isinstance(args[1], list | tuple) else [args[1]]
        yield from ((size, part, dim) for size, part in zip(sizes, result, strict=False))


def _is_torchs(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.")


def _is_users(frame: Any) -> bool:
    return package_of(frame) not in ("torch", "prunekit")


class _Size(int):
    """An attribute that no rule knows has a `path`, and a tensor's length a `source`. A known attribute has neither."""

    watcher: SizeWatcher
    path: str | None
    source: tuple[Ref, int] | None

    @classmethod
    def of(cls, value: int, watcher: SizeWatcher, path: str | None = None, source: Any = None) -> "_Size":
        size = cls(value)
        size.watcher, size.path, size.source = watcher, path, source
        return size

    def __reduce__(self) -> tuple:
        return int, (int.__int__(self),)

    def __hash__(self) -> int:
        self.watcher.reads_widths |= not self.source
        self.path = self.source = None  # a cache may hand back an equal integer from elsewhere
        return int.__hash__(self)


def _noting(name: str) -> Callable[..., Any]:
    method = getattr(int, name)

    def noted(size: _Size, *others: Any) -> Any:
        if not size.path and not size.source:
            size.watcher.reads_widths |= _is_users(caller())
        if name in ("__eq__", "__ne__") and isinstance(others[0], _Size) and int.__eq__(size, others[0]):
            for attribute, length in ((size, others[0]), (others[0], size)):
                if length.source and length.watcher is attribute.watcher:
                    length.watcher.note_length(attribute, *length.source)
        return method(size, *others)

    return noted


for _name in f"{_UNARY} eq ne lt le gt ge {_BINARY} r{_BINARY.replace(' ', ' r')}".split():
    setattr(_Size, f"__{_name}__", _noting(f"__{_name}__"))
