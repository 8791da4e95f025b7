"""Keeps tensors off the device, and brings each back for as long as an operation needs it.

Reconstruction uses this for its copy of the dense model, and for a model that stays in host memory while a GPU works on
it. A large copy lies in a temporary file that is mapped into memory, so it takes no room until it is read.
"""

import copy
import mmap
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import psutil
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .tensors import map_arguments, tensors_in

MAX_HOST_BYTES = 1 << 28  # a larger copy goes to a file
MAX_DEVICE_BYTES = 1 << 31  # of activations that wait on an accelerator; the rest wait on the host
_ALIGNMENT = 64  # bytes
_NEEDS_NO_VALUES = {"shape", "size", "dim", "ndim", "numel", "dtype", "requires_grad", "data", "detach"}
_NEEDS_NO_VALUES |= {"_version", "_base", "is_inference", "untyped_storage", "layout", "is_nested", "__set__"}
_Key = TypeVar("_Key")


def free_bytes(device: torch.device) -> int:
    """Return the memory that is left on a device. One that shares the host's, as MPS does, reports that."""
    if device.type not in ("cuda", "xpu"):
        return psutil.virtual_memory().available
    backend = torch.get_device_module(device)
    return backend.mem_get_info(device)[0] + backend.memory_reserved(device) - backend.memory_allocated(device)


def room_for_activations(device: torch.device) -> int:
    return min(MAX_DEVICE_BYTES, free_bytes(device) // 4)


def held_tensors(model: nn.Module) -> list[Tensor]:
    """List the parameters and buffers, and the tensors in plain attributes and containers."""
    values = (x for module in model.modules() for x in vars(module).values())
    return list(dict.fromkeys(tensors_in([x for x in values if isinstance(x, Tensor | dict | list | tuple)])))


def copy_with(model: nn.Module, copies: Mapping[Tensor, Tensor]) -> nn.Module:
    """Copy a model around given copies of its `held_tensors`, so that its device never holds a second one."""
    memo = {id(old): nn.Parameter(new, False) if isinstance(old, nn.Parameter) else new for old, new in copies.items()}
    return copy.deepcopy(model, memo)


class Offloaded(dict[_Key, Tensor]):
    """Copies of some tensors on the host, under the same keys. Their file, if any, goes with the last of them."""

    def __init__(self, tensors: Mapping[_Key, Tensor], max_bytes: int | None = None) -> None:
        dense = {key: x.detach() for key, x in tensors.items() if x.layout == torch.strided and x.numel()}
        self._map: mmap.mmap | None = None
        if sum(x.nbytes for x in dense.values()) > (MAX_HOST_BYTES if max_bytes is None else max_bytes):
            self._write(dense)
        for key in tensors.keys() - self.keys():
            self[key] = tensors[key].detach().to("cpu", copy=True)

    def _write(self, tensors: Mapping[_Key, Tensor]) -> None:
        offsets = []
        with tempfile.TemporaryFile(prefix="prunekit-") as file:
            for x in tensors.values():
                offsets.append(file.seek(-file.tell() % _ALIGNMENT, 1))
                file.write(x.permute(x.dim_order()).cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
            file.flush()
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        for (key, x), offset in zip(tensors.items(), offsets, strict=True):
            flat = torch.frombuffer(self._map, dtype=x.dtype, count=x.numel(), offset=offset)
            self[key] = flat.as_strided(x.shape, torch.empty_permuted(x.shape, x.dim_order(), device="meta").stride())

    @property
    def is_mapped(self) -> bool:
        return self._map is not None

    def release(self) -> None:
        """Give back the pages that have been read. Windows cannot be asked to, and does so when it needs them."""
        if self._map and hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)


class Fetcher(TorchFunctionMode):
    """Gives each of some tensors on the device where it is used. As a context, it does so for every torch call inside.

    A tensor is known by its memory, so its views are fetched too.
    """

    def __init__(self, devices: Mapping[Tensor, torch.device], store: Offloaded | None = None) -> None:
        super().__init__()
        self._store = store if store is not None and store.is_mapped else None
        self._devices = {_address(x): device for x, device in devices.items() if self._store or x.device != device}
        self._devices.pop(0, None)
        self._held: dict[Tensor, Tensor] = {}
        self._holds = False
        self._sources = WeakIdKeyDictionary()

    def __call__(self, tensor: Tensor) -> Tensor:
        if not self._devices or _address(tensor) not in self._devices:
            return tensor
        if tensor in self._held:
            return self._held[tensor]
        fetched = tensor.to(self._devices[_address(tensor)], copy=True)
        self._sources[fetched] = tensor
        if self._store:
            self._store.release()
        if self._holds:
            self._held[tensor] = fetched
        return fetched

    def device_of(self, tensor: Tensor) -> torch.device:
        return self._devices.get(_address(tensor), tensor.device)

    def __enter__(self) -> "Fetcher":
        return super().__enter__() if self._devices else self

    def __exit__(self, *error: Any) -> None:
        if self._devices:
            super().__exit__(*error)

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name == "device":
            return self.device_of(args[0])
        if name not in _NEEDS_NO_VALUES:
            args, kwargs = map_arguments(Tensor, self, (args, kwargs))
        return func(*args, **(kwargs or {}))

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Inside, each tensor is fetched only once."""
        self._holds = True
        try:
            yield
        finally:
            self._holds, self._held = False, {}

    @contextmanager
    def training(self, parameters: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """Give frozen parameters as they are used, so that they can be trained there. They are written back on exit."""
        with self.holding():
            with torch.no_grad():
                working = [self(parameter).requires_grad_() for parameter in parameters]
            yield working
            for parameter, trained in zip(parameters, working, strict=True):
                parameter.detach().copy_(trained.requires_grad_(False))

    @contextmanager
    def saving_on_host(self, devices: Iterable[torch.device]) -> Iterator[None]:
        """Keep autograd from holding the fetched weights, and more activations than there is room for, on a device."""
        room = {device: room_for_activations(device) for device in devices if device.type != "cpu"}

        def pack(x: Tensor) -> Callable[[], Tensor]:
            device, geometry = x.device, (x.shape, x.stride(), x.storage_offset()) if _is_strided(x) else ()
            if (source := self._sources.get(x if x._base is None else x._base)) is not None:
                return lambda: self(source).as_strided(*geometry)
            is_weight, x = isinstance(x if x._base is None else x._base, nn.Parameter), x.detach()
            if device in room and geometry and not is_weight:
                room[device] -= x.nbytes
                x = x.cpu() if room[device] < 0 else x
            return lambda: x.to(device)

        with ExitStack() as stack:
            if room or self._devices:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack()))
            yield


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if _is_strided(tensor) else 0


def _is_strided(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested
