"""The multiply-accumulates (MACs) of each operator, for `profiling`. Only convolutions and matrix products count."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from ...errors import some
from .trace import operator_name

# An operator with no formula is taken to be free only if it is torch's own, and is not named like a product.
_LIKE_A_PRODUCT = re.compile(
    r"mm$|mm_|matmul|conv(?!ert)|(^|_)linear(_|$)|rnn(_layer)?$|^quantized_|attention|transformer"
)
_TORCHS = ("aten", "prim", "prims", "profiler", "c10d", "_c10d_functional", "quantized_decomposed", "torchvision")
# The position of the left factor among each matrix product's arguments.
_FIRST_FACTOR = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "addbmm": 1, "_sparse_addmm": 1, "_int_mm": 0}


def product_macs(
    left: Sequence[int], right: Sequence[int], left_nonzeros: int | None, right_nonzeros: int | None
) -> int:
    """Count a matrix product from its factors' shapes, or from the stored entries of a sparse factor."""
    if right_nonzeros is not None and left_nonzeros is None:
        return left[-2] * right_nonzeros
    return (math.prod(left) if left_nonzeros is None else left_nonzeros) * right[-1]


def attention_macs(query: Sequence[int], key: Sequence[int], value: Sequence[int]) -> int:
    return math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def nonzeros(tensor: Tensor) -> int | None:
    """Return how many entries a sparse tensor stores, or None for a dense one."""
    return tensor._nnz() if tensor.layout not in (torch.strided, torch.jagged) else None


def _trilinear(args: Sequence[Any], result: Tensor) -> int:
    """Count nn.Bilinear as one product with the weight, and one with the second input."""
    first, weight, _ = args[:3]
    return result.numel() * (first.shape[-1] + 1) * weight.shape[-1]


_FORMULAS: dict[str, Callable[[Sequence[Any], Any], int]] = {
    "mv": lambda args, _: args[0].numel(),
    "addmv": lambda args, _: args[1].numel(),
    "_trilinear": _trilinear,
    "conv_tbc": lambda args, result: result.numel() * args[1].shape[:2].numel(),
    "_lstm_mps": lambda args, _: args[0].shape[:-1].numel() * sum(x.numel() for x in args[2] if x.dim() > 1),
    "torchvision::deform_conv2d": lambda args, result: result.numel() * args[1].shape[1:].numel(),
    **dict.fromkeys(
        ["_grouped_mm", "transformers::grouped_mm_fallback", "_cdist_forward", "_euclidean_dist"],
        lambda args, result: result.numel() * args[0].shape[-1],
    ),
}


def macs_of(operator: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int | None:
    """Return the MACs of one call of an operator, or None if they are unknown."""
    name, packet = operator_name(operator), getattr(operator, "overloadpacket", operator)
    if name in _FIRST_FACTOR:
        left, right = args[_FIRST_FACTOR[name] :][:2]
        return product_macs(left.shape, right.shape, nonzeros(left), nonzeros(right))
    if name.startswith("_scaled_dot_product"):
        return attention_macs(*(tensor.shape for tensor in args[:3]))
    if name in _FORMULAS:
        return _FORMULAS[name](args, result)
    if packet in flop_registry:
        return flop_registry[packet](*args, **kwargs, out_val=result) // 2
    is_free = operator.namespace in _TORCHS and not _LIKE_A_PRODUCT.search(name)
    return 0 if is_free else None


def unknown_work(operators: Iterable[str]) -> str:
    return (
        f"the model calls {some(f'`{name}`' for name in operators)}, whose MACs are unknown. Give a formula, or 0, "
        "with torch.utils.flop_counter.register_flop_formula"
    )
