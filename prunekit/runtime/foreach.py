"""In-place arithmetic on many tensors in few kernel launches. Scoring uses it to update its sums at every step."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor


def add_all(tensors: Sequence[Tensor], others: Sequence[Tensor]) -> None:
    if tensors:
        torch._foreach_add_(list(tensors), list(others))


def multiply_all(tensors: Sequence[Tensor], factor: Tensor) -> None:
    """Multiply each tensor by a scalar tensor, without reading that on the host."""
    by_type = defaultdict(list)
    for tensor in tensors:
        by_type[tensor.device, tensor.dtype].append(tensor)
    for part in by_type.values():
        torch._foreach_mul_(part, factor.to(part[0]))
