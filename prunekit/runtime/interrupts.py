"""Keeps Ctrl-C from leaving the model or torch half changed.

A cut or an undo defers the interrupt until it has finished. The analysis lets it through, and then restores torch's
global state, since an interrupt inside a context manager's own entry or exit skips that manager's clean-up.
"""

import random
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import overrides
from torch.utils import _python_dispatch as dispatch
from torch.utils.checkpoint import CheckpointFunction


def _sigint_handler() -> Callable | None:
    """Return Python's handler for Ctrl-C, or None if there is none that this thread may replace."""
    handler = signal.getsignal(signal.SIGINT)
    return handler if callable(handler) and threading.current_thread() is threading.main_thread() else None


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    if not (handler := _sigint_handler()):
        yield
        return
    received: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(*received.pop())


def global_state() -> Callable[[], None]:
    """Note the global settings and random states that the analysis changes. Returns a function that restores them."""
    undo, backends, dynamo = ExitStack(), torch.backends, torch._dynamo.eval_frame
    undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())
    undo.callback(torch.set_default_dtype, torch.get_default_dtype())
    undo.callback(backends.mha.set_fastpath_enabled, backends.mha.get_fastpath_enabled())
    for backend in (backends.cudnn, backends.mkldnn):
        undo.callback(setattr, backend, "enabled", backend.enabled)
    for kind in ("cpu", "cuda"):
        undo.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
    undo.callback(setattr, dynamo, "_stance", dynamo._stance)
    undo.callback(torch.set_rng_state, torch.get_rng_state())
    undo.callback(random.setstate, random.getstate())
    undo.callback(np.random.set_state, np.random.get_state())
    if handler := _sigint_handler():
        undo.callback(signal.signal, signal.SIGINT, handler)
    flags = {name: value for name, value in vars(dispatch).items() if name.startswith("_is_in_")}
    undo.callback(vars(dispatch).update, flags)
    dispatch_modes, function_modes = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()
    has_own_apply = "apply" in vars(CheckpointFunction)

    def restore() -> None:
        while torch._C._len_torch_dispatch_stack() > dispatch_modes:
            dispatch._pop_mode()
        while torch._C._len_torch_function_stack() > function_modes:
            overrides._pop_mode()
        if "apply" in vars(CheckpointFunction) and not has_own_apply:
            del CheckpointFunction.apply
        undo.close()

    return restore
