"""The identity function of `hooks.py`, in a form that torch.compile can trace.

Compiled code cannot hold a Python object, so the backward passes a key to a custom operator, which calls the listener.
"""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

_listeners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_keys = itertools.count()
_TAGS: dict[str, Any] = {"tags": (torch.Tag.cudagraph_unsafe,)} if hasattr(torch.Tag, "cudagraph_unsafe") else {}


def listen(listener: Any) -> int:
    """Give the key under which `listener.report(x, gradient, training)` is called, while the listener lives."""
    key = next(_keys)
    _listeners[key] = listener
    return key


@torch.library.custom_op("prunekit::report", mutates_args=(), **_TAGS)
def _report(x: Tensor, gradient: Tensor, key: int, training: bool) -> Tensor:
    if listener := _listeners.get(key):
        listener.report(x, gradient, training)
    return torch.zeros((), device="cpu")


@_report.register_fake
def _(x: Tensor, gradient: Tensor, key: int, training: bool) -> Tensor:
    return torch.zeros((), device="cpu")


class TraceableIdentity(torch.autograd.Function):
    """The report is passed off as the gradient of `anchor`, so that no compiler drops it as unused."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor, key: int, training: bool) -> Tensor:
        ctx.save_for_backward(x)
        ctx.key, ctx.training = key, training
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        return gradient, _report(ctx.saved_tensors[0], gradient, ctx.key, ctx.training), None, None
