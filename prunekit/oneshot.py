"""Prune with a few hundred examples and no training."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from .costs.cost import Target
from .errors import PruneError, brief
from .pruner import Pruner


def prune_once(
    model: nn.Module,
    example: Any,
    batches: Iterable[Any],
    loss: Callable[[Any, Any], Tensor],
    *,
    keep: Target,
    rounds: int = 4,
    **options: Any,
) -> Pruner:
    """Prune a trained model with full repair and no training.

    No optimizer step is taken. Modes, gradients and frozen flags are as they were.

    Args:
        model: The module, which shrinks in place.
        example: A batch as the model takes it.
        batches: A few hundred examples, in batches that `loss` takes.
        loss: A function `loss(model, batch)` that gives a scalar. It runs on every batch in each round.
        keep: How much to keep, such as `pk.Macs(0.5)`.
        rounds: How many prunes reach `keep`.
        **options: Those of `pk.Pruner`.

    Returns:
        The closed pruner, with its `history` and `summary()`.

    Raises:
        PruneError: If there are no batches, the loss fails, or the target cannot be reached.

    Example:
        >>> loss = lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])
        >>> pk.prune_once(model, x, loader, loss, keep=pk.Macs(0.5)).done
        True
    """
    batches = list(batches)
    if not batches or not callable(loss):
        raise PruneError("prune_once needs at least one batch, and a function loss(model, batch) that gives a scalar.")
    pruner = Pruner(model, None, example, keep=keep, rounds=rounds, **{"repair": True, **options})
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        for parameter in model.parameters():
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(parameter.is_floating_point())
        model.eval()
        if any(isinstance(module, nn.RNNBase) for module in model.modules()):
            stack.enter_context(torch.backends.cudnn.flags(enabled=False))  # it has no backward pass in eval mode
        with pruner:
            while not pruner.done:
                with pruner.scoring():
                    for batch in batches:
                        _backward(model, batch, loss)
                pruner.prune()
    return pruner


def _backward(model: nn.Module, batch: Any, loss: Callable[[Any, Any], Tensor]) -> None:
    gradients = {parameter: parameter.grad for parameter in model.parameters()}
    model.zero_grad()
    try:
        loss(model, batch).backward()
    except Exception as error:
        raise PruneError(
            f"loss(model, batch) fails, or gives no scalar with a gradient: {brief(error)}. "
            "Pass one such as lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])."
        ) from error
    finally:
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
