"""Keeps a `torch.compile`d model compiled while a pruner adds hooks to it and shrinks its weights.

By default dynamo specialises on parameter shapes, ignores new hooks, and falls back to eager after a few recompiles.
`Wrappers` relaxes these settings for as long as more prunes may come.
"""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from ..errors import PruneError

# A back end may still specialise on widths. Then each prune compiles afresh, which beats falling back to eager.
_NO_LIMIT = 1_000_000
_SETTINGS = {
    "force_parameter_static_shapes": False,
    "force_nn_module_property_static_shapes": False,
    "skip_nnmodule_hook_guards": False,
    "recompile_limit": _NO_LIMIT,
    "accumulated_recompile_limit": _NO_LIMIT,
}
Changing = Mapping[Tensor, tuple[str, Iterable[int]]]  # each tensor's key, and its dimensions that will shrink
# torch 2.6 cannot tell exporting from compiling, but compiled code is not scored there anyway.
is_exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)


def is_compiled(model: nn.Module) -> bool:
    return any("_orig_mod" in m._modules or m._compiled_call_impl is not None for m in model.modules())


def require_scorable() -> None:
    """Refuse a version of torch in which a compiled model cannot be scored by its gradients."""
    if torch.__version__ < "2.10":
        raise PruneError(
            f"In torch {torch.__version__} compiled code loses the gradients that scoring reads. Upgrade torch, "
            "compile after pruning, or use score='l2'."
        )


def allow_changing_shapes(dims: Changing) -> ExitStack:
    """Compile once for all widths of these tensors' dimensions. Closing the result restores everything."""
    with ExitStack() as stack:
        torch.compiler.reset()  # old entries would ignore new hooks, and count toward the recompile limit
        stack.callback(torch.compiler.reset)  # so that the finished model is compiled for its exact shapes
        for name, value in _SETTINGS.items():
            name = name if hasattr(torch._dynamo.config, name) else name.replace("recompile", "cache_size")  # torch 2.6
            stack.callback(setattr, torch._dynamo.config, name, getattr(torch._dynamo.config, name))
            setattr(torch._dynamo.config, name, value)
        for tensor, (_, changing) in dims.items():
            if not hasattr(tensor, "_dynamo_weak_dynamic_indices"):  # the user's own marks stay
                before = set(vars(tensor))
                torch._dynamo.maybe_mark_dynamic(tensor, list(changing))
                for name in vars(tensor).keys() - before:
                    stack.callback(vars(tensor).pop, name, None)
        return stack.pop_all()
