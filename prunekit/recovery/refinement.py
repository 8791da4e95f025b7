"""A short run of gradient descent that brings some of the pruned model's weights nearer to the dense model's results.

`block_refinement.py` runs it for each block, and `model_refinement.py` for the whole. They supply data and loss.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from ..runtime import widened
from ..runtime.ranks import Ranks
from .muon import Muon, is_matrix

WARM_UP = 0.1  # of the steps
MAX_RATE = 0.02  # as a share of a tensor's root mean square
PEAK_FACTOR = 4  # the peak rate is this many times the largest at which a first step does not double the loss

Loss = Callable[[Any], Tensor]


def refine(
    parameters: Sequence[Tensor],
    loss: Loss,
    samples: Iterator[Any],
    steps: Collection[int],
    ranks: Ranks,
    rate: float,
    shown: Callable[[Collection[int]], Iterable[int]] = iter,
    with_muon: bool = False,
) -> None:
    """Minimise the loss in place with Adam, or `with_muon` for the matrices.

    Each tensor's peak learning rate is `rate` times its root mean square.
    """
    masters = [widened(p.detach()) for p in parameters]  # the parameters themselves, unless they are in half precision
    groups: dict[Callable[..., Optimizer], list[dict[str, Any]]] = defaultdict(list)
    adam = partial(torch.optim.Adam, fused=all(master.device.type in ("cpu", "cuda") for master in masters))
    for master, scale in zip(masters, _scales(parameters), strict=True):
        groups[Muon if with_muon and is_matrix(master) else adam].append({"params": [master], "lr": rate * scale})
    schedules = [LambdaLR(kind(own), partial(_share_of_peak, len(steps))) for kind, own in groups.items()]
    for _, sample in zip(shown(steps), samples, strict=False):
        for master, gradient in zip(masters, _gradients(parameters, loss, sample, ranks), strict=True):
            master.grad = gradient
        for schedule in schedules:
            with torch.device("cpu"):  # where Adam counts its steps, whatever the default device
                schedule.optimizer.step()
            schedule.optimizer.zero_grad()
            schedule.step()
        for parameter, master in zip(parameters, masters, strict=True):
            if parameter.dtype != master.dtype:
                parameter.copy_(master)


def _share_of_peak(steps: int, step: int) -> float:
    return min((step + 1) / (WARM_UP * steps), (steps - step) / ((1 - WARM_UP) * steps), 1)


def find_rate(parameters: Sequence[Tensor], loss: Loss, samples: Iterator[Any], ranks: Ranks) -> float:
    """Find the peak learning rate by trying Adam's first step. A language model needs a far lower one than a CNN."""
    signs = [gradient.sign_() for gradient in _gradients(parameters, loss, next(samples), ranks)]
    before, scales, rate = [p.clone() for p in parameters], _scales(parameters), MAX_RATE / PEAK_FACTOR
    other = partial(loss, next(samples))
    start = ranks.total(other().item())[0]
    try:
        while rate > 1e-6:
            for parameter, old, scale, sign in zip(parameters, before, scales, signs, strict=True):
                parameter.copy_(old - rate * scale * sign)
            if ranks.total(other().item())[0] <= 2 * start:
                break
            rate /= 2
    finally:
        for parameter, old in zip(parameters, before, strict=True):
            parameter.copy_(old)
    return PEAK_FACTOR * rate


def _scales(parameters: Sequence[Tensor]) -> list[float]:
    return [widened(parameter.detach()).square().mean().sqrt().item() for parameter in parameters]


def _gradients(parameters: Sequence[Tensor], loss: Loss, sample: Any, ranks: Ranks) -> list[Tensor]:
    """Each has its parameter's memory layout, which the fused optimizer relies on."""
    with torch.enable_grad():
        value = loss(sample)
    found = (
        torch.autograd.grad(value, parameters, allow_unused=True) if value.requires_grad else [None] * len(parameters)
    )
    gradients = []
    for parameter, gradient in zip(parameters, found, strict=True):
        if gradient is None or gradient.is_sparse or gradient.stride() != parameter.stride():
            zeros = torch.zeros_like(parameter)
            gradient = zeros if gradient is None else zeros.add_(gradient)
        gradient = widened(gradient).nan_to_num(0, 0, 0)
        ranks.sum(gradient.permute(gradient.dim_order()) if ranks.count > 1 else gradient)
        gradients.append(gradient)
    return gradients
