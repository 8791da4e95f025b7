"""Tells the scoring hooks what autograd is doing at this moment, which torch reveals only through private calls."""

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

_P = ParamSpec("_P")
_T = TypeVar("_T")
_is_unscored = ContextVar("is_unscored", default=False)


def backward_pass_id() -> int:
    """Return the id of the running backward pass, or a negative number outside one."""
    return torch._C._current_graph_task_id()


def accumulates_gradients() -> bool:
    """Whether the running pass is a plain `backward()`, not `autograd.grad`."""
    return torch.autograd._is_checkpoint_valid()


def is_transforming() -> bool:
    """Whether the code runs under `unscored`, `torch.jit.trace` or a `torch.func` transform, such as `vmap`."""
    return _is_unscored.get() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()


def unscored(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Hide a function's forward passes from the scoring hooks, which would take stand-in weights for frozen ones."""

    @wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        context = copy_context()  # unlike a flag that is reset afterwards, this cannot be left set by Ctrl-C
        context.run(_is_unscored.set, True)
        return context.run(function, *args, **kwargs)

    return call
