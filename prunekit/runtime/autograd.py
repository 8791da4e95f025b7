"""Tells the scoring hooks what autograd is doing at this moment, which torch reveals only through private calls."""

import torch


def backward_pass_id() -> int:
    """Return the id of the running backward pass, or a negative number outside one."""
    return torch._C._current_graph_task_id()


def accumulates_gradients() -> bool:
    """Whether the running pass is a plain `backward()`, not `autograd.grad`."""
    return torch.autograd._is_checkpoint_valid()


def is_transforming() -> bool:
    """Whether the code runs under `torch.jit.trace` or a `torch.func` transform, such as `vmap`."""
    return torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()
