"""Ctrl-C: make it wait, or put back the global state that it left half changed."""

import random
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.overrides import _get_current_function_mode_stack
from torch.overrides import _pop_mode as pop_function_mode
from torch.utils import _python_dispatch as dispatch
from torch.utils.checkpoint import CheckpointFunction


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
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
    """A function that puts back all that the analysis changes in torch for a while."""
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
    if threading.current_thread() is threading.main_thread() and callable(handler := signal.getsignal(signal.SIGINT)):
        undo.callback(signal.signal, signal.SIGINT, handler)
    flags = {name: value for name, value in vars(dispatch).items() if name.startswith("_is_in_")}
    undo.callback(vars(dispatch).update, flags)
    modes = len(dispatch._get_current_dispatch_mode_stack()), len(_get_current_function_mode_stack())
    has_own_apply = "apply" in vars(CheckpointFunction)

    def restore() -> None:
        while len(dispatch._get_current_dispatch_mode_stack()) > modes[0]:
            dispatch._pop_mode()
        while len(_get_current_function_mode_stack()) > modes[1]:
            pop_function_mode()
        if "apply" in vars(CheckpointFunction) and not has_own_apply:
            del CheckpointFunction.apply
        undo.close()

    return restore
