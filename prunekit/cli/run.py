"""Train or load a dense model, prune it, fine-tune it and compare the two."""

import time
from collections.abc import Mapping
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import PruneError, warn
from ..integrations import onnx
from ..reporting.comparison import comparison, conditions, guessing_advice, speed_advice, tuning_advice
from ..runtime import require, table
from . import checkpoints, output
from .config import Config
from .job import Diverged, Job
from .launch import Process, launched
from .logits import LogitsFirst
from .ownership import MARK, PAGE, REPORT, WEIGHTS, written_by_a_run
from .setup import find_data, prepare
from .workers import Workers

_NEEDED = dict.fromkeys(["safetensors", "matplotlib"], "recipes")
_NEEDED_FOR_ONNX = dict.fromkeys(["onnx", "onnxscript", "onnxruntime"], "onnx")


def run(config: Config) -> None:
    for name, extra in (_NEEDED | _NEEDED_FOR_ONNX if config.onnx else _NEEDED).items():
        require(name, extra)
    with launched(config.device) as process, closing(Workers(config.workers)) as workers:
        _run(config, process, workers)


def _run(config: Config, process: Process, workers: Workers) -> None:
    began = time.perf_counter()
    first = process.rank == 0
    folder = output.choose_folder(config) if first else config.out or Path()
    process.agree(True)  # the others read the folder once the first has put it in order
    data = find_data(config)
    saved = checkpoints.saved_run(folder, config, data) if config.resume else None
    start = prepare(config, data, process.device, workers)
    if saved:
        checkpoints.require_same_weights(folder, saved, config, start)
        if "pruned" in saved:
            return process.say(f"{_outcome(saved)}\n\nThe run in {folder} had already finished.")
    job = Job(config, start, process, bool(saved))
    with output.claimed(folder) if first else nullcontext():
        if first:
            output.require_free(folder, config)  # another run may have finished here meanwhile
            if config.overwrite and (start.trained or config.trained is False) and not config.weights:
                output.require_other_weights(folder, config, start.model)
        if saved:
            checkpoints.restore(saved, job)
            del saved
        elif config.resume:
            process.say(f"{folder} holds no checkpoint, so the run starts from the beginning.")
        if not first:
            return job.train(lambda: None)
        replaces, saver = WEIGHTS in written_by_a_run(folder), checkpoints.Saver(folder, job)
        try:
            job.train(saver)
        except Diverged:
            if config.overwrite and not 0 < job.schedule.dense <= job.step:  # else it holds a newly trained model
                saver.path.unlink(missing_ok=True)  # so that --resume finds the earlier run
            raise
        if replaces:
            _require_target(job)
        report = job.report() | {"seconds": round(time.perf_counter() - began, 1)}
        exported = LogitsFirst(job.model, job.batches.logits)
        export = partial(onnx.export, exported, job.batches.example(2), description=MARK)
        output.write_results(folder, config, job.model, job.dense_model, report, export)
    print(f"\n{_outcome(report)}\n\nWrote {WEIGHTS}, {REPORT} and {PAGE} to {folder} in {report['seconds']:.0f} s.")
    for advice in filter(None, (guessing_advice(report), speed_advice(report), tuning_advice(report))):
        warn(advice)
    _require_target(job)


def _require_target(job: Job) -> None:
    if not job.pruner.done:
        raise PruneError(f"The run ended short of keep={job.config.keep}. See the warnings above, or try --score l2.")


def _outcome(report: Mapping[str, Any]) -> str:
    return "\n".join([table(comparison(report)), "", *conditions(report)])
