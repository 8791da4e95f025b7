"""What the pruner sees in the trained dense model, for the report and its plots."""

import warnings
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import PruneWarning
from ..inspection import Inspection
from ..pruner import Pruner
from .batches import Batches
from .measuring import heads

SCORED_BATCHES, CHECKED_UNITS, SHARES = 4, 48, (0.25, 0.5, 0.75)
TILES, LARGEST_SIDE = 16, 16


def inspect_dense(model: nn.Module, source: Batches, options: dict[str, Any]) -> dict[str, Any]:
    """In eval mode, which leaves the model's statistics as they are, and on training batches."""
    batches = [source.training_batch(step, 0, 1) for step in range(SCORED_BATCHES)]

    def loss(model: nn.Module, batch: tuple[Tensor, Tensor] = batches[0]) -> Tensor:
        return F.cross_entropy(heads(model(batch[0]))[0], batch[1])

    with warnings.catch_warnings():  # the run's own pruner has given any that apply
        warnings.simplefilter("ignore", PruneWarning)
        pruner = Pruner(model.eval(), None, source.example(2), **options)
        with pruner.scoring():
            for batch in batches:
                loss(model, batch).backward()
        model.zero_grad()
        inspection = Inspection(pruner)
        return {
            "ranking": inspection.ranking(),
            "kernels": inspection.kernels(inspection.convs(), TILES),
            "feature_maps": inspection.feature_maps(inspection.convs(), source.example(2), TILES, LARGEST_SIDE),
            "loss_changes": inspection.loss_changes(loss, CHECKED_UNITS),
            "sensitivity": inspection.sensitivity(loss, SHARES) | {"metric": "loss on a training batch"},
        }
