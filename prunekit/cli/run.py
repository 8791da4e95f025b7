"""`prunekit run` from start to end: find the data and the model, resume or begin a `Job`, and write its results.

Under torchrun every rank trains, and only rank 0 writes to the folder.
"""

import time
from contextlib import closing, nullcontext
from pathlib import Path

from ..errors import PruneError, some, warn
from ..reporting.findings import guessing_advice, speed_advice, summary, tuning_advice
from ..runtime import require
from . import checkpoints, output
from .assessment import assess
from .config import Config
from .data.workers import Workers
from .job import Diverged, Job
from .launch import Process, launched
from .measuring import build_report
from .ownership import PAGE, REPORT, WEIGHTS, require_free, require_other_weights, written_by_a_run
from .setup import Setup, find_data, prepare


def run(config: Config) -> None:
    for name in ("safetensors", "matplotlib"):  # now, rather than after the training
        require(name)
    if config.onnx:
        for name in ("onnx", "onnxscript", "onnxruntime"):
            require(name, "onnx")
    with launched(config.device) as process, closing(Workers(config.workers)) as workers:
        _run(config, process, workers)


def _run(config: Config, process: Process, workers: Workers) -> None:
    began, is_main = time.perf_counter(), process.rank == 0
    folder = output.choose_folder(config) if is_main else config.out or Path()
    process.broadcast(True)  # the others read the folder once rank 0 has put it in order
    data = find_data(config)
    saved = checkpoints.saved_run(folder, config, data) if config.resume else None
    setup = prepare(config, data, process.device, workers)
    if saved:
        checkpoints.require_same_weights(folder, saved, config, setup)
        if "pruned" in saved:
            return process.print(f"{summary(saved)}\n\nThe run in {folder} had already finished.")
    job = _make_job(config, setup, process, resumes=bool(saved))
    with output.locked(folder) if is_main else nullcontext():
        if is_main:
            require_free(folder, config)  # another run may have finished here meanwhile
            if config.overwrite and (setup.trained or config.trained is False) and not config.weights:
                require_other_weights(folder, config, setup.model)
        if saved:
            checkpoints.restore(saved, job)
            del saved
        elif config.resume:
            process.print(f"{folder} holds no checkpoint, so the run starts from the beginning.")
        if not is_main:
            return job.train(lambda: None)
        replaces_results, saver = WEIGHTS in written_by_a_run(folder), checkpoints.Saver(folder, job)
        try:
            job.train(saver)
        except Diverged:
            if config.overwrite and not 0 < job.schedule.dense <= job.step:  # else it holds a newly trained model
                saver.path.unlink(missing_ok=True)  # so that --resume finds the earlier run
            raise
        if replaces_results:
            _require_target(job)
        report = build_report(job) | {"seconds": round(time.perf_counter() - began, 1)}
        output.write_results(folder, job, report)
    print(f"\n{summary(report)}\n\nWrote {WEIGHTS}, {REPORT} and {PAGE} to {folder} in {report['seconds']:.0f} s.")
    for advice in filter(None, (guessing_advice(report), speed_advice(report), tuning_advice(report))):
        warn(advice)
    _require_target(job)


def _make_job(config: Config, setup: Setup, process: Process, resumes: bool) -> Job:
    """Settle the schedule, build the job, and tell the user what it starts from."""
    data, batch_size = setup.batches.data, setup.batches.batch_size
    if batch_size < 2 * process.world_size:
        raise PruneError(f"A batch of {batch_size} is too small for {process.world_size} processes. Use fewer.")
    note = assess(setup, config) if setup.trained and not resumes else ""
    if ":" in config.model and config.trained is None and not setup.trained:
        note = f"{config.model} starts with random weights, so it is taken for untrained."
    config.fill_schedule(setup.trained)
    job = Job(config, setup, process)
    process.print(
        f"There are {len(data.train):,} images to train on, and {len(data.held_out):,} to evaluate on "
        f"({data.held_out_from}).\nThe {len(data.classes)} classes are, in order, {some(data.classes, 12)}."
    )
    process.print(note)
    return job


def _require_target(job: Job) -> None:
    if not job.pruner.done:
        raise PruneError(f"The run ended short of keep={job.config.keep}. See the warnings above, or try --score l2.")
