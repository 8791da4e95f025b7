"""An accelerator that is simulated on the CPU. It refuses to mix its tensors with the host's, and counts its memory."""

import weakref

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

DEVICE = torch.device("meta")  # the one other device that autograd knows without a driver
aten = torch.ops.aten
TAKE_HOST_TENSORS = (aten._to_copy, aten.copy_, aten.index, aten.index_put_, aten._index_put_impl_)


class OnDevice(torch.Tensor):
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        tensor.held = values
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise AssertionError(f"{func} met a tensor of the device outside the simulation")

    def tolist(self):
        return self.held.tolist()


class FromLists(TorchFunctionMode):
    """A tensor that is made from Python's numbers never reaches a dispatch mode, so it is made on the host first."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.new_tensor:
            func, args, kwargs = torch.tensor, args[1:], {"dtype": args[0].dtype, "device": args[0].device} | kwargs
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            return func(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        return func(*args, **kwargs)


class Simulation(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.bytes, self.peak, self._storages = 0, 0, weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, tensors = dict(kwargs or {}), [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        there = [x for x in tensors if isinstance(x, OnDevice)]
        if there and func.overloadpacket not in TAKE_HOST_TENSORS:
            assert all(isinstance(x, OnDevice) or not x.dim() for x in tensors), f"{func} mixes two devices"
        lands_there = kwargs["device"] == DEVICE if kwargs.get("device") else bool(there)
        if func.overloadpacket in (aten.copy_, aten.index):
            lands_there = isinstance(args[0], OnDevice)
        if kwargs.get("device") == DEVICE:
            kwargs["device"] = torch.device("cpu")
        args, kwargs = tree_map(lambda x: x.held if isinstance(x, OnDevice) else x, (args, kwargs))
        result, wrappers = func(*args, **kwargs), {id(x.held): x for x in there}

        def wrapped(x):
            if not isinstance(x, torch.Tensor) or not lands_there:
                return x
            return wrappers[id(x)] if id(x) in wrappers else OnDevice(self._counted(x))

        return tree_map(wrapped, result)

    def _counted(self, tensor):
        if (storage := tensor.untyped_storage()) not in self._storages:
            self._storages.add(storage)
            self._change(storage.nbytes())
            weakref.finalize(storage, self._change, -storage.nbytes())
        return tensor

    def _change(self, size):
        self.bytes += size
        self.peak = max(self.peak, self.bytes)
