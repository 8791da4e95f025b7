"""What a report says of a model: accuracy, latency, and the pruner's view of the dense one."""

import warnings
from collections.abc import Sequence
from functools import partial
from timeit import timeit
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import PruneWarning
from ..planning.targets.stopwatch import take_turns
from ..pruner import Pruner
from ..pruner.inspection import Inspection
from ..runtime import tensors_in
from .batches import Batches

SCORED_BATCHES, CHECKED_UNITS, SHARES = 4, 48, (0.25, 0.5, 0.75)
TILES, LARGEST_SIDE = 16, 16
TIMING_SECONDS = 2.0


def inspect_dense(model: nn.Module, source: Batches, options: dict[str, Any]) -> dict[str, Any]:
    """In eval mode, which leaves the model's statistics as they are, and on training batches."""
    batches = list(source.training_batches(range(SCORED_BATCHES)))
    loss = partial(source.logits.label_loss, batch=batches[0])
    with warnings.catch_warnings():  # the run's own pruner has given any that apply
        warnings.simplefilter("ignore", PruneWarning)
        pruner = Pruner(model.eval(), None, source.example(2), **options)
        with pruner.scoring():
            for batch in batches:
                source.logits.label_loss(model, batch).backward()
        model.zero_grad()
        inspection = Inspection(pruner)
        return {
            "ranking": inspection.ranking(),
            "kernels": inspection.kernels(inspection.convs(), TILES),
            "feature_maps": inspection.feature_maps(inspection.convs(), source.example(2), TILES, LARGEST_SIDE),
            "loss_changes": inspection.loss_changes(loss, CHECKED_UNITS),
            "sensitivity": inspection.sensitivity(loss, SHARES) | {"metric": "loss on a training batch"},
        }


@torch.no_grad()
def accuracy(model: nn.Module, batches: Batches) -> float:
    model.eval()
    right = sum((batches.logits(model(x)).argmax(1) == y).sum() for x, y in batches.held_out_batches())
    return int(right) / len(batches.data.held_out)


@torch.no_grad()
def latencies_ms(models: Sequence[nn.Module], batch: Tensor, seconds: float | None = None) -> list[float]:
    """The median time of each model, as they take turns."""

    def timed(model: nn.Module) -> float:
        return timeit(lambda: next(tensors_in(model(batch))).sum().item(), number=1)  # .item() waits for the device

    seconds = seconds or TIMING_SECONDS
    return (1000 * np.median(take_turns([partial(timed, m.eval()) for m in models], 5, seconds, 1), axis=0)).tolist()
