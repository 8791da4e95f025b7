"""`pk.adapt`, which the user calls before making a pruner, so that more kinds of attention can lose heads.

A block of torch or torchvision gets an equivalent subclass. Any other is marked for `head_sizes` to rewrite.
"""

from typing import Any, TypeVar

from torch import nn

from ..errors import warn
from .attention import PrunableAttention
from .head_sizes import PERMIT, can_be_freed

_M = TypeVar("_M", bound=nn.Module)


def adapt(model: _M) -> _M:
    """Let attention that takes its sizes from its input width lose heads and input width, each by itself.

    That is `nn.MultiheadAttention`, torchvision's Swin attention, and your own blocks with code such as `C // heads`.
    Each block keeps its parameters, keys, hooks and results. It warns if it finds none.

    Args:
        model: The module that holds the blocks.

    Returns:
        The same model.

    Examples:
        >>> encoder = pk.adapt(nn.TransformerEncoderLayer(8, 2, 16))
    """
    custom = [module for module in model.modules() if not prunable_equal(module) and can_be_freed(module)]
    changes = adaptations(model) + [(module, PERMIT, True) for module in custom]
    if not changes:
        warn("pk.adapt found no attention that takes its sizes from its input width, so it changed nothing.")
    for change in changes:
        setattr(*change)
    return model


def adaptations(model: nn.Module) -> list[tuple[nn.Module, str, Any]]:
    """List what `adapt` sets on the blocks of torch and torchvision, as arguments for `setattr`."""
    changes: list[tuple[nn.Module, str, Any]] = []
    for module in model.modules():
        if equal := prunable_equal(module):
            changes.append((module, "__class__", equal))
        # The encoder's fused paths read the weights themselves, and assume the old shapes.
        if equal is PrunableAttention:
            changes.append((module, "_qkv_same_embed_dim", False))
        if isinstance(module, nn.TransformerEncoder) and any(map(prunable_equal, module.modules())):
            changes.append((module, "use_nested_tensor", False))
    return changes


def prunable_equal(block: nn.Module) -> type[nn.Module] | None:
    """Return the subclass that computes the same as this block and can lose heads, if there is one."""
    if type(block) is nn.MultiheadAttention:
        return PrunableAttention
    if type(block).__module__.startswith("torchvision.") and "WindowAttention" in type(block).__name__:
        from .swin import EQUALS

        return EQUALS.get(type(block))
    return None
