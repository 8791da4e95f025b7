"""Swap blocks that cannot lose a head for equal ones that can."""

from typing import Any, TypeVar

from torch import nn

from ..errors import warn
from .attention import PrunableAttention

_M = TypeVar("_M", bound=nn.Module)


def adapt(model: _M) -> _M:
    """Let `nn.MultiheadAttention` and torchvision's Swin attention lose heads and input width.

    Each block changes class in place, so it keeps its parameters, keys, hooks and results. It warns if it finds none.

    Args:
        model: The module that holds the blocks.

    Returns:
        The same model.

    Example:
        >>> encoder = pk.adapt(nn.TransformerEncoderLayer(8, 2, 16))
    """
    changes = adaptations(model)
    if not changes:
        warn("pk.adapt found no nn.MultiheadAttention or torchvision Swin attention to swap, so it changed nothing.")
    for change in changes:
        setattr(*change)
    return model


def adaptations(model: nn.Module) -> list[tuple[nn.Module, str, Any]]:
    """The attributes that `adapt` sets."""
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
    if type(block) is nn.MultiheadAttention:
        return PrunableAttention
    if type(block).__module__.startswith("torchvision.") and "WindowAttention" in type(block).__name__:
        from .swin import EQUALS

        return EQUALS.get(type(block))
    return None
