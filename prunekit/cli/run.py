"""Train or load a dense model, prune it, fine-tune it and compare the two."""

import time
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from ..errors import PruneError, warn
from ..integrations import onnx
from ..reporting.comparison import comparison, conditions, guessing_advice, speed_advice, tuning_advice
from ..utils import require, table
from ..utils.files import write_atomically
from . import checkpoints, output
from .config import Config
from .job import Job
from .launch import Process, launched
from .ownership import MARK, ONNX, PAGE, REPORT, WEIGHTS
from .setup import find_data

_NEEDED = dict.fromkeys(["safetensors", "matplotlib"], "recipes")
_NEEDED_FOR_ONNX = dict.fromkeys(["onnx", "onnxscript", "onnxruntime"], "onnx")


def run(config: Config) -> None:
    for name, extra in (_NEEDED | _NEEDED_FOR_ONNX if config.onnx else _NEEDED).items():
        require(name, extra)
    with launched(config.device) as process:
        _run(config, process)


def _run(config: Config, process: Process) -> None:
    start = time.perf_counter()
    first = process.rank == 0
    folder = output.choose_folder(config) if first else config.out or Path()
    data = find_data(config)
    saved = checkpoints.saved_run(folder, config, data) if config.resume else None
    if saved and "pruned" in saved:
        return process.say(f"{_outcome(saved)}\n\nThe run in {folder} had already finished.")
    job = Job(config, data, process)
    with output.claimed(folder) if first else nullcontext():
        if first:
            output.require_free(folder, config)  # another run may have finished here meanwhile
            if config.overwrite:
                output.abandon_earlier_run(folder)
        if saved:
            checkpoints.restore(saved, job)
            del saved
        elif config.resume:
            process.say(f"{folder} holds no checkpoint, so the run starts from the beginning.")
        if not first:
            return job.train(lambda: None)
        job.train(saver := checkpoints.Saver(folder, job))
        if config.onnx:
            example = job.batches.example(2)
            write_atomically(folder / ONNX, lambda path: onnx.export(job.model, example, path, MARK))
        report = job.report() | {"seconds": round(time.perf_counter() - start, 1)}
        output.write_results(folder, job.model, job.dense_model, report)
        saver.path.unlink(missing_ok=True)
    print(f"\n{_outcome(report)}\n\nWrote {WEIGHTS}, {REPORT} and {PAGE} to {folder} in {report['seconds']:.0f} s.")
    for advice in filter(None, (guessing_advice(report), speed_advice(report), tuning_advice(report))):
        warn(advice)
    if not job.pruner.done:
        raise PruneError(f"The run ended short of keep={config.keep}. See the warnings above, or try --score l2.")


def _outcome(report: Mapping[str, Any]) -> str:
    return "\n".join([table(comparison(report)), "", *conditions(report)])
