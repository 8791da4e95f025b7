"""Hides what differs between CPU, CUDA and MPS: copies, missing kernels, and the errors for running out of memory.

The analysis takes most errors as a sign that a group cannot shrink, and locks that group. Running out of memory says
nothing about the model, so the handlers here always raise it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import PruneError, brief

_OUT_OF_MEMORY_WORDS = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed")


class OutOfMemory(PruneError, torch.OutOfMemoryError):
    """Some work ran out of memory, on any device."""


def raise_if_out_of_memory(
    error: BaseException,
    work: str = "The analysis",
    remedy: str = "Pass a smaller example, free some memory, or make the pruner while the model is on the CPU",
) -> None:
    """Raise `OutOfMemory` if that is what the error means. Call this first in a handler that swallows errors."""
    if isinstance(error, OutOfMemory):
        raise error
    says_so = isinstance(error, RuntimeError) and any(words in str(error).lower() for words in _OUT_OF_MEMORY_WORDS)
    if says_so or isinstance(error, MemoryError | torch.OutOfMemoryError):
        raise OutOfMemory(f"{work} ran out of memory ({brief(error)}). {remedy}.") from error


@contextmanager
def explaining(work: str, remedy: str) -> Iterator[None]:
    """Raise any error again as a PruneError that says which work failed, and what to do about it."""
    try:
        yield
    except (PruneError, Warning):  # the user may have made warnings errors
        raise
    except Exception as error:
        raise_if_out_of_memory(error, work, f"Free some memory, or pass smaller batches. {remedy}")
        raise PruneError(f"{work} failed ({brief(error)}). {remedy}.") from error


@contextmanager
def unless_it_fails() -> Iterator[None]:
    """Suppress every error except running out of memory."""
    try:
        yield
    except Exception as error:
        raise_if_out_of_memory(error)


def from_host(values: np.ndarray, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copy an array to a device. Only CUDA does so without blocking: MPS might read the array after its deletion."""
    return torch.from_numpy(values).to(dtype).to(device, non_blocking=device.type == "cuda")


def solve_with_factor(factor: Tensor, right: Tensor) -> Tensor:
    """Compute `torch.cholesky_solve`, which MPS lacks, from a lower triangular factor."""
    halfway = torch.linalg.solve_triangular(factor, right, upper=False)
    return torch.linalg.solve_triangular(factor.mT, halfway, upper=True)


def as_on_other_devices(mode: Any, func: Any, args: tuple, kwargs: Any) -> Any:
    """Run `aten.linear` as `mm` or `addmm` under a dispatch mode, and return None for any other operator.

    Other devices decompose it before the mode sees it, but MPS has a kernel for the whole operator.
    """
    if func is not torch.ops.aten.linear.default:
        return None
    x, weight, bias = (*args, kwargs.get("bias"))[:3]
    with mode:
        rows, matrix = x.contiguous().view(x.shape[:-1].numel(), x.shape[-1]), weight.view(-1, weight.shape[-1]).t()
        product = rows.mm(matrix) if bias is None else torch.addmm(bias, rows, matrix)
        return product.view(*x.shape[:-1], *weight.shape[:-1])
