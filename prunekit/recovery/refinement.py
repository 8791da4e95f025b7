"""The stage of reconstruction after the layer-wise fit: a short run of Adam on the whole pruned model.

`Reconstruction` supplies the samples and the loss, which is the distance from the dense model.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from ..runtime import progress, widened
from ..scoring.samples import Sample

WARM_UP = 0.1  # of the steps
MAX_RATE = 0.02  # as a share of a tensor's root mean square
PEAK_FACTOR = 4  # the peak rate is this many times the largest at which a first step does not double the loss

Loss = Callable[[Sample], Tensor]


def refine(parameters: Sequence[Tensor], loss: Loss, samples: Iterator[Sample], steps: int, rate_scale: float) -> None:
    """Minimise the loss in place. Each tensor's learning rate is in proportion to its root mean square."""
    masters = [widened(p.detach()) for p in parameters]  # the parameters themselves, unless they are in half precision
    scales = [master.square().mean().sqrt().item() for master in masters]

    def gradients(sample: Sample) -> list[Tensor]:
        with torch.enable_grad():
            found = torch.autograd.grad(loss(sample), parameters, materialize_grads=True)
        return [widened(gradient).nan_to_num(0, 0, 0) for gradient in found]

    rate = rate_scale * _find_rate(parameters, scales, gradients(next(samples)), partial(loss, next(samples)))
    optimizer = torch.optim.Adam([{"params": [m], "lr": rate * s} for m, s in zip(masters, scales, strict=True)])
    schedule = LambdaLR(optimizer, lambda n: min((n + 1) / (WARM_UP * steps), (steps - n) / ((1 - WARM_UP) * steps), 1))
    for _, sample in zip(progress(range(steps), "refining"), samples, strict=False):
        for master, gradient in zip(masters, gradients(sample), strict=True):
            master.grad = gradient
        with torch.device("cpu"):  # where Adam counts its steps, whatever the default device
            optimizer.step()
        schedule.step()
        for parameter, master in zip(parameters, masters, strict=True):
            if parameter.dtype != master.dtype:
                parameter.copy_(master)


def _find_rate(
    parameters: Sequence[Tensor], scales: list[float], gradients: list[Tensor], loss: Callable[[], Tensor]
) -> float:
    """Find the peak learning rate by trying Adam's first step. A language model needs a far lower one than a CNN."""
    before, start, rate = [parameter.clone() for parameter in parameters], loss().item(), MAX_RATE / PEAK_FACTOR
    try:
        while rate > 1e-6:
            for parameter, old, scale, gradient in zip(parameters, before, scales, gradients, strict=True):
                parameter.copy_(old - rate * scale * gradient.sign())
            if loss().item() <= 2 * start:
                break
            rate /= 2
    finally:
        for parameter, old in zip(parameters, before, strict=True):
            parameter.copy_(old)
    return PEAK_FACTOR * rate
