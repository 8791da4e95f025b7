"""Works on many small tensors together. On a GPU each operator costs a launch, and each read makes the host wait."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

_T = TypeVar("_T")


def in_batches(
    items: Iterable[_T], kind: Callable[[_T], Hashable], size: Callable[[_T], int], enough: int
) -> Iterator[list[_T]]:
    """Yield lists of items of one kind. While the items that wait are `enough` in size, their largest list goes."""
    waiting, sizes = defaultdict[Hashable, list[_T]](list), defaultdict[Hashable, int](int)
    for item in items:
        waiting[key := kind(item)].append(item)
        sizes[key] += size(item)
        while sum(sizes.values()) >= enough:
            del sizes[key := max(sizes, key=sizes.__getitem__)]
            yield waiting.pop(key)
    yield from waiting.values()


def to_host(parts: Sequence[Tensor]) -> np.ndarray:
    """Concatenate tensors into one flat array, with one wait."""
    return torch.cat([part.flatten().to(parts[0].device) for part in parts]).cpu().numpy() if parts else np.zeros(0)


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
