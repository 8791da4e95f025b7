"""Muon (Jordan and others, 2024), an optimizer for weight matrices, which refinement uses where its steps are cheap.

It steps along the momentum with all its singular values set near 1. A few strong input directions then no longer set
the pace, and a CIFAR ResNet needs about half the steps that it does with Adam.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9
STEP_SIZE = 0.2  # the root mean square of a step at a rate of 1, which is about Adam's
ITERATIONS, COEFFICIENTS = 5, (3.4445, -4.775, 2.0315)  # of the Newton-Schulz polynomial, as published


def is_matrix(weight: Tensor) -> bool:
    """Whether a weight mixes several inputs into several outputs, as a bias or a depthwise filter does not."""
    return weight.dim() > 1 and min(weight.shape[:2]) > 1


def macs_of_step(weights: Iterable[Tensor]) -> int:
    sides = (sorted(weight.flatten(1).shape) for weight in weights if is_matrix(weight))
    return sum(ITERATIONS * short**2 * (2 * long + short) for short, long in sides)


class Muon(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                gradient, state = weight.grad.flatten(1), self.state[weight]
                state["momentum"] = gradient.lerp(state.get("momentum", gradient.new_zeros(())), MOMENTUM)
                direction = orthogonalised(gradient.lerp(state["momentum"], MOMENTUM))
                weight.sub_(
                    direction.view(weight.shape), alpha=group["lr"] * STEP_SIZE * math.sqrt(max(gradient.shape))
                )


def orthogonalised(matrix: Tensor) -> Tensor:
    """Keep a matrix's singular vectors, and bring its singular values near 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T.contiguous()
    x, (linear, cubic, quintic) = matrix / matrix.norm().clamp(min=1e-30), COEFFICIENTS
    for _ in range(ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x
