"""In-place arithmetic on many tensors in few operators, which torch offers only through private calls."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor


def add_all(tensors: Sequence[Tensor], others: Sequence[Tensor]) -> None:
    if tensors:
        torch._foreach_add_(list(tensors), list(others))


def multiply_all(tensors: Sequence[Tensor], factor: Tensor) -> None:
    """The factor is a scalar."""
    alike = defaultdict(list)
    for tensor in tensors:
        alike[tensor.device, tensor.dtype].append(tensor)
    for part in alike.values():
        torch._foreach_mul_(part, factor.to(part[0]))
