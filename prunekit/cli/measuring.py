"""Accuracy and latency."""

import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..utils.nested import tensors_in
from .batches import Batches


def heads(output: Any) -> list[Tensor]:
    """The logits, then those of any auxiliary classifiers."""
    return list(tensors_in(output))


@torch.no_grad()
def accuracy(model: nn.Module, batches: Batches) -> float:
    model.eval()
    right = sum((heads(model(x))[0].argmax(1) == y).sum() for x, y in batches.held_out_batches())
    return int(right) / len(batches.data.held_out)


@torch.no_grad()
def latencies_ms(models: Sequence[nn.Module], batch: Tensor, seconds: float = 2.0) -> list[float]:
    """The median time of each model. They take turns, so that a busy moment slows them alike."""
    times: list[list[float]] = [[] for _ in models]
    end = time.perf_counter() + seconds
    while len(times[0]) < 6 or time.perf_counter() < end:
        for model, taken in zip(models, times, strict=True):
            model.eval()
            start = time.perf_counter()
            heads(model(batch))[0].sum().item()  # waits for the device
            taken.append(time.perf_counter() - start)
    return [1000 * statistics.median(taken[1:]) for taken in times]
