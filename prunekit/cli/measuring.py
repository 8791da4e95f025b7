"""Measures the dense and the pruned model of a finished `Job`, and returns the content of report.json."""

import json
import warnings
from functools import partial
from typing import Any

import torch

from ..errors import PruneError, PruneWarning, warn
from ..graph.example import Example
from ..graph.tracing.profiling import count
from ..planning.explanation import SHARES
from ..planning.targets.latency import Latency
from ..planning.targets.stopwatch import time_models
from ..pruner import Pruner
from ..pruner.inspection import REPORT_VERSION, Inspection
from ..reporting.compare import compare_answers
from .job import Job

# These bound the work and the file size that the dense model's plots take.
SCORED_BATCHES, CHECKED_UNITS, MAX_TILES, MAX_TILE_SIDE = 4, 48, 16, 16
TIMING_SECONDS = 2.0  # for the latency of both models together


def build_report(job: Job) -> dict[str, Any]:
    batches, example = job.batches, job.batches.example(1)
    models = {"dense": job.dense_model.to(batches.device), "pruned": job.model}
    seconds, doubt = time_models(
        [x.eval() for x in models.values()], Example(batches.example(batches.batch_size)), TIMING_SECONDS
    )
    calls = (
        (Example(x, lambda model, x: {"logits": job.setup.logits(model(x))}), y) for x, y in batches.held_out_batches()
    )
    comparison, accuracies = compare_answers(models, calls, batches.data.classes)
    results = {
        name: {"accuracy": accuracy, **count(model, example)._asdict(), "latency_ms": 1000 * time}
        for (name, model), accuracy, time in zip(models.items(), accuracies, seconds, strict=True)
    }
    target = job.pruner.engine.settings.keep
    timing = {"asked": target.share if isinstance(target, Latency) else None, "doubt": doubt}
    mean, std = batches.statistics
    run = Inspection(job.pruner).run()
    steps = {"dense_steps": job.schedule.dense, "extra_steps": job.extra_steps}
    return {
        "version": REPORT_VERSION,
        **results,
        "comparison": comparison,
        "timing": timing | {"elsewhere": job.config.runtime != "torch"},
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
            options: dict[str, Any] = {**job.pruner_options, "keep": job.pruner.engine.settings.targets}
            pruner = Pruner(model, None, example, **options)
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
                "sensitivity": inspection.sensitivity(loss, SHARES) | {"metric": "loss on a training batch"},
            }
        json.dumps(found, allow_nan=False)
    except (PruneError, ValueError) as error:  # no reason to lose a finished run
        warn(f"The report will lack the dense model's ranking: {error}")
        return {}
    return found
