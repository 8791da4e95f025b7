"""Makes DistributedDataParallel and FSDP2 follow parameters that change shape, which needs their private parts.

`Wrappers` checks that those parts exist when a pruner is made, so a torch without them is refused before any cut.
"""

import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..errors import PruneError

_DDP_PARTS = """_remove_autograd_hooks _build_params_for_reducer _build_debug_param_to_name_mapping _ddp_init_helper
    _comm_hooks _register_builtin_comm_hook _get_ddp_logging_data _set_static_graph _has_rebuilt_buckets"""
_DDP_HELPER_ARGUMENTS = ["parameters", "expect_sparse_gradient", "param_to_name_mapping", "static_graph"]
_DDP_UNSUPPORTED = {
    "mixed_precision": "mixed_precision (use torch.autocast)",
    "_delay_all_reduce_params": "delay_all_reduce_named_params",
    "_use_python_reducer": "the Python reducer of compiled autograd",
}
_SHARD_PARTS = """_init_sharded_param _setattr_on_modules _init_sharded_post_forward_param_metadata sharded_param
    all_gather_outputs mesh_info post_forward_mesh_info fsdp_placement is_dtensor offload_to_cpu"""


def _require(holder: Any, names: str, signature_fits: bool = True) -> None:
    missing = [name for name in names.split() if not hasattr(holder, name)]
    if missing or not signature_fits:
        raise PruneError(
            f"In torch {torch.__version__}, {type(holder).__name__} has changed {', '.join(missing) or names}, "
            "so it would stop synchronising after a prune. Use an earlier torch, or prune in one process."
        )


def check_ddp(wrapper: DistributedDataParallel) -> None:
    _require(wrapper, _DDP_PARTS)
    arguments = list(inspect.signature(wrapper._ddp_init_helper).parameters)
    _require(wrapper, "_ddp_init_helper", signature_fits=arguments == _DDP_HELPER_ARGUMENTS)
    for name, option in _DDP_UNSUPPORTED.items():
        if getattr(wrapper, name, None):
            raise PruneError(f"DistributedDataParallel cannot be pruned with {option}. Wrap the model without it.")


def rebuild_reducer(wrapper: Any) -> None:
    """Give DDP a new reducer. The old one silently stops averaging the gradients of parameters that changed shape."""
    hooks, static = list(wrapper._comm_hooks), wrapper.static_graph
    builtin = wrapper._get_ddp_logging_data().get("comm_hook", "").partition("BuiltinCommHookType.")[2]
    wrapper._remove_autograd_hooks()
    parameters, sparse = wrapper._build_params_for_reducer()
    wrapper._ddp_init_helper(parameters, sparse, wrapper._build_debug_param_to_name_mapping(parameters), static)
    wrapper._has_rebuilt_buckets = False
    if static:
        wrapper.static_graph = False
        wrapper._set_static_graph()
    wrapper._comm_hooks.clear()
    for hook, state in hooks:
        if hasattr(state, "start_powerSGD_iter"):  # PowerSGD keeps state by bucket, and buckets settle in two steps
            for memory in (state.error_dict, state.p_memory_dict, state.q_memory_dict):
                memory.clear()
            state.start_powerSGD_iter = max(state.start_powerSGD_iter, state.iter + 2)
        wrapper.register_comm_hook(state, hook)
    if builtin:
        wrapper._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, builtin))


def shard_records(module: Any) -> list[Any]:
    """Return FSDP2's `FSDPParam` for each parameter that a `fully_shard` call on this module took over."""
    _require(module, "_get_fsdp_state")
    state = module._get_fsdp_state()
    if not hasattr(state, "_fsdp_param_groups"):
        _require(state, "_fsdp_param_group")
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    records = [record for group in groups if group for record in group.fsdp_params]
    for record in records:
        _require(record, _SHARD_PARTS)
        if record.is_dtensor or record.offload_to_cpu or record.fsdp_placement.dim != 0:
            raise PruneError(
                "fully_shard cannot be pruned with tensor parallelism, CPU offload or a shard_placement_fn. "
                "Shard the model without them."
            )
    return records


def reshard(record: Any, whole: Tensor) -> None:
    """Shard new values for a parameter, keeping the Parameter object that the optimizer holds."""
    old = record.sharded_param
    new = nn.Parameter(whole.contiguous(), old.requires_grad)
    takes_mesh = "mesh_info" in inspect.signature(record._init_sharded_param).parameters
    record._init_sharded_param(new, record.device, None, *([record.mesh_info] if takes_mesh else []))
    if record.post_forward_mesh_info:
        record._init_sharded_post_forward_param_metadata(new)
    replace_sharded(old, record.sharded_param)
    record.sharded_param = old
    record._setattr_on_modules(old)
    record.all_gather_outputs = []
    vars(record).pop("_unsharded_param", None)


def replace_sharded(old: Any, new: Any) -> None:
    """Give a DTensor another's contents. Unlike `swap_tensors`, this works while something else refers to it."""
    old.data = new.data
    old._local_tensor, old._spec = new._local_tensor.detach(), new._spec


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


def gathered(tensor: Any) -> Tensor:
    """Return the whole tensor, detached. If it is sharded, every rank must call this."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()
