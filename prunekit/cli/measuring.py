"""Measures the dense and the pruned model of a finished `Job`, and returns the content of report.json."""

import json
import warnings
from collections.abc import Sequence
from functools import partial
from timeit import timeit
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import PruneError, PruneWarning, warn
from ..graph.tracing.profiling import count
from ..planning.targets.stopwatch import take_turns
from ..pruner import Pruner
from ..pruner.inspection import REPORT_VERSION, Inspection
from ..runtime import tensors_in
from .job import Job

# These bound the work and the file size that the dense model's plots take.
SCORED_BATCHES, CHECKED_UNITS, MAX_TILES, MAX_TILE_SIDE = 4, 48, 16, 16
TIMING_SECONDS = 2.0  # for the latency of both models together


def build_report(job: Job) -> dict[str, Any]:
    batches, example = job.batches, job.batches.example(1)
    models = {"dense": job.dense_model.to(batches.device), "pruned": job.model}
    latencies = latencies_ms(list(models.values()), batches.example(batches.batch_size), TIMING_SECONDS)
    results = {
        name: {"accuracy": job.accuracy(model, batches), **count(model, example)._asdict(), "latency_ms": latency}
        for (name, model), latency in zip(models.items(), latencies, strict=True)
    }
    mean, std = batches.statistics
    run = Inspection(job.pruner).run()
    steps = {"dense_steps": job.schedule.dense, "extra_steps": job.extra_steps}
    return {
        "version": REPORT_VERSION,
        **results,
        "settings": job.config.plain() | {"device": str(batches.device), "batch_size": batches.batch_size},
        "input": {"shape": list(example.shape[1:]), "mean": mean, "std": std},
        "data": batches.data.plain(),
        "weights_digest": job.setup.digest,
        "training": {**steps, "reconstruction": job.reconstruction},
        "groups": run["groups"],
        "history": run["history"],
        "metrics": {"training loss": job.losses},
        "inspection": _inspect_dense(job),
        "torch": str(torch.__version__),
    }


def _inspect_dense(job: Job) -> dict[str, Any]:
    """Score the dense model on training batches for the plots. Eval mode leaves its statistics as they are."""
    model, scoring_loss = job.dense_model.eval(), job.setup.logits.scoring_loss
    try:
        example, batches = job.batches.example(2), list(job.batches.training_batches(range(SCORED_BATCHES)))
        loss = partial(scoring_loss, batch=batches[0])
        with warnings.catch_warnings():  # the run's own pruner has given any that apply
            warnings.simplefilter("ignore", PruneWarning)
            pruner = Pruner(model, None, example, **job.pruner_options)
            with pruner.scoring():
                for batch in batches:
                    scoring_loss(model, batch).backward()
            model.zero_grad()
            inspection = Inspection(pruner)
            found = {
                "ranking": inspection.ranking(),
                "kernels": inspection.kernels(inspection.convs(), MAX_TILES),
                "feature_maps": inspection.feature_maps(inspection.convs(), example, MAX_TILES, MAX_TILE_SIDE),
                "loss_changes": inspection.loss_changes(loss, CHECKED_UNITS),
                "sensitivity": inspection.sensitivity(loss, (0.25, 0.5, 0.75)) | {"metric": "loss on a training batch"},
            }
        json.dumps(found, allow_nan=False)
    except (PruneError, ValueError) as error:  # no reason to lose a finished run
        warn(f"The report will lack the dense model's ranking: {error}")
        return {}
    return found


@torch.no_grad()
def latencies_ms(models: Sequence[nn.Module], batch: Tensor, seconds: float) -> list[float]:
    """Return the median time of each model, as they take turns for that many seconds."""

    def timed(model: nn.Module) -> float:
        return timeit(lambda: next(tensors_in(model(batch))).sum().item(), number=1)  # .item() waits for the device

    return (1000 * np.median(take_turns([partial(timed, m.eval()) for m in models], 5, seconds, 1), axis=0)).tolist()
