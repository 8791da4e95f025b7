"""What autograd is doing now, which torch tells only through private calls."""

import torch


def backward_pass_id() -> int:
    """Of the backward pass that is running; negative outside one."""
    return torch._C._current_graph_task_id()


def accumulates_gradients() -> bool:
    """Whether the running pass is a plain `backward()`, not `autograd.grad`."""
    return torch.autograd._is_checkpoint_valid()


def is_transforming() -> bool:
    return torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()
