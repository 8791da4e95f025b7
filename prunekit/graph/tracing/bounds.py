"""Check indices before a kernel gets them, for the sandbox's `Deterministic` mode.

The proof runs models at widths that their code may not expect. On CUDA, one bad index disables the device for the rest
of the process, so it must be raised as an ordinary error first.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .trace import operator_name

_ALONG_DIM = {"index_select", "index_add", "index_copy", "index_reduce", "gather", "scatter"}
_ALONG_DIM |= {"scatter_add", "scatter_reduce"}
_BY_LISTS = {"index", "index_put", "_index_put_impl", "_unsafe_index", "_unsafe_index_put"}
_INTO_ROWS = {"embedding", "embedding_renorm", "_embedding_bag", "_embedding_bag_forward_only"}


def require_valid_indices(operator: Any, args: Sequence[Any]) -> None:
    name = operator_name(operator)
    for index, length, wraps in _indices(name, args):
        if type(index) is Tensor and index.numel() and not index.is_meta:
            for position in map(int, index.aminmax()):
                if not -length * wraps <= position < length:
                    raise IndexError(f"`{name}` asks for position {position} of a dimension that has {length}")


def _indices(name: str, args: Sequence[Any]) -> Iterator[tuple[Any, int, bool]]:
    """Yield each tensor of indices, the length that it points into, and whether it may count from the end."""
    if name in _ALONG_DIM or name == "index_fill":
        yield args[2], (args[0].shape or [1])[args[1]], name == "index_fill"
    elif name in _BY_LISTS:
        dim = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if not is_mask and dim < args[0].dim():
                yield index, args[0].shape[dim], True
            dim += index.dim() if is_mask else 1
    elif name in _INTO_ROWS:
        yield args[1], len(args[0]), False
    elif name in ("take", "put"):
        yield args[1], args[0].numel(), True
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        yield args[1].masked_fill(args[1] == args[4], 0), args[0].shape[args[0].dim() > 1], False
