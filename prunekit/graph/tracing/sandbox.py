"""Run a user's model repeatably, and leave it as it was.

The model is borrowed and not copied, since a copy would double its memory and fails for many real models. `sandbox`
puts its attributes back afterwards. `Deterministic` removes randomness, and stops writes to its parameters' memory.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from ...errors import PruneError
from ...runtime import floats_in, join, map_floats, slots
from ...runtime.distributed import is_sharded
from ...runtime.torch_private import TorchDispatchMode
from .bounds import require_valid_indices
from .quantisers import bypass_quantisers
from .snapshots import snapshot

MAX_OPERATIONS = 500_000  # stops a forward pass that never ends; docs/models.md lists this limit

aten = torch.ops.aten
# Random masks would differ between widths, so each draw becomes the constant that keeps every branch switched on.
_DRAWS = {
    **dict.fromkeys([aten.bernoulli, aten.bernoulli_], 1.0),
    **dict.fromkeys([aten.rand, aten.rand_like, aten.uniform_], 0.96875),
    **dict.fromkeys([aten.randn, aten.randn_like, aten.normal_], 0.5),
}
_GROUPED = getattr(aten, "_grouped_mm", NotImplemented)  # torch 2.6 has none
_HOLDERS = (Tensor, list, tuple, dict)
BOOKKEEPING = {*vars(nn.Module()), "_flat_weights"}  # the attributes that are torch's, and not the model's


@contextmanager
def sandbox(model: nn.Module, fused: bool = False) -> Iterator[None]:
    """Give the model stand-ins for its tensors, and undo any change to its modules afterwards.

    A parameter's stand-in shares its memory, which only `Deterministic` protects from writes. `fused` keeps torch's
    fused kernels on, for timing.
    """
    with ExitStack() as stack:
        stack.callback(snapshot(model))
        stack.enter_context(kept_random_state(model))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        if not fused:
            stack.enter_context(_plain_kernels(model))
        stand_ins: dict[int, tuple[Tensor, Tensor]] = {}
        for _, table, name in slots(model):
            real = table[name]
            if id(real) not in stand_ins:
                stand_ins[id(real)] = real, _stand_in(real)
            table[name] = stand_ins[id(real)][1]
        replace_plain_tensors(model, lambda _, tensor: tensor.detach().clone())
        for module in model.modules():
            if vars(module).get("_use_kernels"):  # or transformers resets each `forward` when the mode changes
                vars(module)["_use_kernels"] = False
            for hooks in (module._forward_pre_hooks, module._forward_hooks):
                for key in [key for key, hook in hooks.items() if _gathers_shards(hook)]:
                    del hooks[key]
        yield


def _stand_in(real: Tensor) -> Tensor:
    if is_sharded(real):  # wiring does not depend on the values, so nothing is gathered
        constant = torch.full((), len(real) / real.numel(), dtype=real.dtype, device=real.device)
        return constant.expand(real.shape)
    return real.data if isinstance(real, nn.Parameter) else real.detach().clone()


def _gathers_shards(hook: Any) -> bool:
    return (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith("torch.distributed.fsdp.")


def replace_plain_tensors(model: nn.Module, replace: Callable[[str, Tensor], Tensor]) -> None:
    """Replace the tensors kept on `self` that are neither parameters nor buffers."""
    for path, module in model.named_modules():
        attributes = vars(module)
        for name in attributes.keys() - BOOKKEEPING:
            if isinstance(attributes[name], _HOLDERS) and floats_in(attributes[name]):
                attributes[name] = map_floats(partial(replace, join(path, name)), attributes[name])


def intercept(module: nn.Module, around: Callable[..., Any]) -> None:
    """Route a module through `around(forward, args, kwargs)`. Unlike a hook, this sees `.forward()` calls."""
    forward = module.forward
    vars(module)["forward"] = lambda *args, **kwargs: around(forward, args, kwargs)


class Deterministic(TorchDispatchMode):
    """Replaces random draws, checks indices, skips writes to the weights, and forces a float `dtype` if given one.

    Make it inside a sandbox, since it also replaces the model's quantisers.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        bypass_quantisers(model)
        self.dtype = dtype
        self.left = MAX_OPERATIONS
        self.shared = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()} - {0}

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.left -= 1
        if self.left < 0:
            raise PruneError(
                f"The forward pass did not end within {MAX_OPERATIONS:,} tensor operations. "
                "Pass a shorter example, or a `forward` that runs one step of the loop."
            )
        packet = getattr(func, "overloadpacket", None)
        if packet is aten.native_dropout:
            return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        if packet is _GROUPED and self.dtype and (args[0].dim(), args[1].dim()) == (2, 3):
            # The kernel has no float64, and refuses most widths. Planning keeps to those that it takes.
            parts = args[0].tensor_split(args[2][:-1].tolist())
            return torch.cat([rows @ matrix for rows, matrix in zip(parts, args[1], strict=True)])
        if packet in (aten.rrelu_with_noise, aten.rrelu_with_noise_):
            args = args[:4]  # drops `training`, and with it the random slope
        elif packet and func._schema.is_mutable and self._is_real_weight(args[0]):
            return args[0]
        if self.dtype and kwargs.get("dtype") and kwargs["dtype"].is_floating_point:
            kwargs["dtype"] = self.dtype
        if packet:
            require_valid_indices(func, args)
        result = func(*args, **kwargs)
        return result.fill_(_DRAWS[packet]) if packet in _DRAWS else result

    def _is_real_weight(self, target: Any) -> bool:
        if not isinstance(target, Tensor) or target.layout != torch.strided:
            return False
        placeholder = target.numel() > 1 and not any(target.stride())
        return placeholder or target.untyped_storage().data_ptr() in self.shared


@contextmanager
def kept_random_state(model: nn.Module) -> Iterator[None]:
    """Restore the random generators of torch, Python and NumPy afterwards."""
    devices = {parameter.device for parameter in model.parameters() if parameter.device.type != "cpu"}
    with torch.random.fork_rng(devices, device_type=next((d.type for d in devices), "cpu")), ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        yield


@contextmanager
def _plain_kernels(model: nn.Module) -> Iterator[None]:
    """Switch off the fused paths that would hide layers and their arithmetic."""
    with ExitStack() as stack:
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        if "apply" not in vars(CheckpointFunction):  # reentrant checkpointing would hide its block from the trace
            CheckpointFunction.apply = lambda run, _, *args: run(*args)
            stack.callback(delattr, CheckpointFunction, "apply")
        if any(isinstance(module, nn.RNNBase) for module in model.modules()):
            for backend in (torch.backends.cudnn, torch.backends.mkldnn):
                stack.callback(setattr, backend, "enabled", backend.enabled)
                backend.enabled = False  # type: ignore[attr-defined]
        yield
