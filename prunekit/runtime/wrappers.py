"""Finds the plain model inside `torch.compile`, DDP and FSDP2, and keeps those wrappers working as it shrinks.

Pruning and loading begin here, so this is also where unsupported wrappers and tensor types are refused.
"""

from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..errors import PruneError
from . import distributed
from .compiling import Changing, allow_changing_shapes, is_compiled
from .limits import require_shallow_model
from .modules import is_a
from .ranks import Ranks

# By class name, so that none of these need be imported.
_REFUSED = {
    "DataParallel": "its replicas run in threads that scoring cannot follow; use DistributedDataParallel",
    "FullyShardedDataParallel": "FSDP1 flattens its parameters; use fully_shard (FSDP2)",
    "DeepSpeedEngine": "DeepSpeed partitions parameters and state; use DistributedDataParallel or fully_shard",
    "ScriptModule": "TorchScript runs no hooks and fixes its sizes; prune the Python model, then script it",
}
_QUANTISED = ("torch.ao.nn.quantized.", "bitsandbytes.")  # fake quantisation is not, since its weights are floats


class Wrappers:
    """The wrappers of one model. `model` is the unwrapped module, and `ranks` are the processes that train it."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise PruneError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
        require_shallow_model(model)
        self.compiled = is_compiled(model)
        self._replicated = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
        self._sharded: list[Any] = [module for module in model.modules() if is_a(module, "FSDPModule")]
        while isinstance(model, DistributedDataParallel) or "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod" if "_orig_mod" in model._modules else "module")
        self.model = model
        for wrapper in self._replicated:
            distributed.check_ddp(wrapper)
        self.reshard()
        self._records = {r.sharded_param: r for module in self._sharded for r in distributed.shard_records(module)}
        _refuse_unsupported(model, self._records)

        if self._replicated:
            groups = [self._replicated[0].process_group]
        else:
            groups = next(iter(self._records)).device_mesh.get_all_groups() if self._records else []
        self.ranks = Ranks(groups, next(model.parameters()).device if groups else None)
        self._relaxed: ExitStack | None = None  # closing it restores the compiler's settings

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_relaxed": None, "_replicated": []}

    @property
    def sharded(self) -> bool:
        return bool(self._sharded)

    def reshard(self) -> None:
        """Shard the parameters again. FSDP2 leaves them gathered after a forward pass with no backward."""
        for module in self._sharded:
            module.reshard()

    @contextmanager
    def unsynchronised(self) -> Iterator[None]:
        """Inside, DDP only calls its module, so that the ranks may run different numbers of batches."""
        with ExitStack() as stack:
            for wrapper in self._replicated:
                stack.callback(vars(wrapper).pop, "forward", None)
                vars(wrapper)["forward"] = wrapper.module
            yield

    def expect_changes(self, dims: Callable[[], Changing] | None) -> None:
        """Tell the compiler which tensors will shrink from now on. Pass None once no more prunes will come."""
        if dims is None and self._relaxed:
            self._relaxed.close()
            self._relaxed = None
        elif dims is not None and self.compiled and not self._relaxed:
            self._relaxed = allow_changing_shapes(dims())

    def rebuild(self) -> None:
        """Bring the wrappers up to date after a cut."""
        for wrapper in self._replicated:
            distributed.rebuild_reducer(wrapper)
        if self.compiled and not self._relaxed:
            torch.compiler.reset()

    def store_sharded(self, tensor: Any, whole: Tensor) -> None:
        """Give a DTensor this rank's shard of new values, which may have another shape."""
        from torch.distributed.tensor import DTensor, Replicate

        if tensor in self._records:
            distributed.reshard(self._records[tensor], whole)
        else:
            # Every rank holds the whole values, so each takes its shard with no communication.
            mesh = tensor.device_mesh
            replicated = DTensor.from_local(whole.contiguous(), mesh, [Replicate()] * mesh.ndim, run_check=False)
            distributed.replace_sharded(tensor, replicated.redistribute(mesh, tensor.placements).clone())


def is_redirected(module: nn.Module) -> bool:
    """Whether Lightning has replaced the module's `forward`, as it does under DDP to run `training_step`."""
    return getattr(vars(module).get("forward"), "__name__", "") == "wrapped_forward"


def _refuse_unsupported(model: nn.Module, sharded: Container[Tensor]) -> None:
    for name, module in model.named_modules():
        where = f"`{name}`" if name else "The model"
        for base in type(module).__mro__:
            if base.__name__ in _REFUSED:
                raise PruneError(f"{where} is a {base.__name__}, which is not supported: {_REFUSED[base.__name__]}.")
            if base.__module__.startswith(_QUANTISED) and not base.__name__.endswith("FloatFunctional"):
                raise PruneError(f"{where} is quantised, which is not supported. Prune first, then quantise.")
    for name, parameter in model.named_parameters():
        if isinstance(parameter, nn.UninitializedParameter):
            raise PruneError(f"`{name}` belongs to a lazy layer that has no size yet. Run the model once first.")
        if parameter.is_meta:
            raise PruneError(
                f"`{name}` is on the meta device. If the model is offloaded, load it whole into host memory, and pass "
                "`device` to prune_once. If it has no weights yet, give it memory with to_empty(), and fill that."
            )
        if type(parameter.data) is not Tensor and parameter not in sharded:
            kind = type(parameter.data).__name__
            raise PruneError(
                f"`{name}` is a {kind}, which is not supported. Prune the model while it has plain tensors."
            )
