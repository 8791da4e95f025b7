"""What differs between devices: copies, solvers, missing kernels and running out of memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import PruneError, brief

_SIGNS = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed")


class OutOfMemory(PruneError, torch.OutOfMemoryError):
    """It says nothing about the model, so it must never become a lock."""


def raise_if_out_of_memory(
    error: BaseException,
    work: str = "The analysis",
    remedy: str = "Pass a smaller example, free some memory, or make the pruner while the model is on the CPU",
) -> None:
    """For a handler that would take any other failure for a property of the model."""
    if isinstance(error, OutOfMemory):
        raise error
    says_so = isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in _SIGNS)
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
    """Pass over any error but a lack of memory."""
    try:
        yield
    except Exception as error:
        raise_if_out_of_memory(error)


def from_host(values: np.ndarray, device: torch.device) -> Tensor:
    """Without waiting, where that is safe. MPS would read the array later, when it may have been freed."""
    return torch.from_numpy(values).to(device, non_blocking=device.type == "cuda")


def solve_with_factor(factor: Tensor, right: Tensor) -> Tensor:
    """`torch.cholesky_solve`, which MPS lacks."""
    halfway = torch.linalg.solve_triangular(factor, right, upper=False)
    return torch.linalg.solve_triangular(factor.mT, halfway, upper=True)


def as_on_other_devices(mode: Any, func: Any, args: tuple, kwargs: Any) -> Any:
    """MPS has a kernel for a whole `linear`, so a dispatch mode would not see its product. None for other operators."""
    if func is not torch.ops.aten.linear.default:
        return None
    x, weight, bias = (*args, kwargs.get("bias"))[:3]
    with mode:
        rows, matrix = x.contiguous().view(x.shape[:-1].numel(), x.shape[-1]), weight.view(-1, weight.shape[-1]).t()
        product = rows.mm(matrix) if bias is None else torch.addmm(bias, rows, matrix)
        return product.view(*x.shape[:-1], *weight.shape[:-1])
