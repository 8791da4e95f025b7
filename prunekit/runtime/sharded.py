"""Tensors that FSDP2 has spread over processes."""

from typing import Any

from torch import Tensor


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


def gathered(tensor: Any) -> Tensor:
    """The whole tensor, detached. For a sharded one, every rank must call this."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()
