"""A short run of Adam on the calibration set, which moves the whole pruned model towards the dense one."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from ..runtime import progress, widened
from ..scoring.samples import Sample

WARM_UP = 0.1  # of the steps
LARGEST_RATE = 0.02
PEAK = 4  # the peak rate over the largest at which a first step does not double the loss

Loss = Callable[[Sample], Tensor]


def refine(parameters: Sequence[Tensor], loss: Loss, samples: Iterator[Sample], steps: int, rate_scale: float) -> None:
    """Each tensor's rate is a share of its root mean square, so no layer needs a rate of its own."""
    masters = [widened(p.detach()) for p in parameters]  # the parameters themselves, unless they are in half precision
    sizes = [master.square().mean().sqrt().item() for master in masters]

    def gradients(sample: Sample) -> list[Tensor]:
        with torch.enable_grad():
            found = torch.autograd.grad(loss(sample), parameters, materialize_grads=True, allow_unused=True)
        return [widened(gradient).nan_to_num(0, 0, 0) for gradient in found]

    def publish() -> None:
        for parameter, master in zip(parameters, masters, strict=True):
            if parameter.dtype != master.dtype:
                parameter.copy_(master)

    rate = rate_scale * _rate(parameters, sizes, gradients(next(samples)), partial(loss, next(samples)))
    optimizer = torch.optim.Adam([{"params": [m], "lr": rate * size} for m, size in zip(masters, sizes, strict=True)])
    schedule = LambdaLR(optimizer, lambda n: min((n + 1) / (WARM_UP * steps), (steps - n) / ((1 - WARM_UP) * steps), 1))
    for _, sample in zip(progress(range(steps), "refining"), samples, strict=False):
        for master, gradient in zip(masters, gradients(sample), strict=True):
            master.grad = gradient
        with torch.device("cpu"):  # where Adam counts its steps, whatever the default device
            optimizer.step()
        schedule.step()
        publish()


def _rate(
    parameters: Sequence[Tensor], sizes: list[float], gradients: list[Tensor], loss: Callable[[], Tensor]
) -> float:
    """By trial of a first step of Adam, on another sample. A language model needs a far lower one than a CNN."""
    before, start, rate = [parameter.clone() for parameter in parameters], loss().item(), LARGEST_RATE / PEAK
    try:
        while rate > 1e-6:
            for parameter, old, size, gradient in zip(parameters, before, sizes, gradients, strict=True):
                parameter.copy_(old - rate * size * gradient.sign())
            if loss().item() <= 2 * start:
                break
            rate /= 2
    finally:
        for parameter, old in zip(parameters, before, strict=True):
            parameter.copy_(old)
    return PEAK * rate
