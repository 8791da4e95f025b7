"""Train or load a dense model, prune it while it trains, fine-tune it and compare the two."""

import time
from contextlib import nullcontext
from pathlib import Path

from ..errors import PruneError, warn
from ..integrations import onnx
from ..reporting.page import comparison, speed_advice
from ..utils import require, table
from ..utils.files import write_atomically
from . import checkpoints, output
from .config import Config
from .job import Job
from .launch import Process, launched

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
    if config.resume and (report := checkpoints.finished_report(folder, config)):
        if first:
            print(f"{table(comparison(report))}\n\nThe run in {folder} had already finished.")
        return
    job = Job(config, process)
    with output.claimed(folder) if first else nullcontext():
        if first:
            output.require_free(folder, config)  # another run may have finished here meanwhile
            if config.overwrite:
                output.abandon_earlier_run(folder)
        if config.resume:
            checkpoints.restore(folder, job)
        job.train(checkpoints.Saver(folder, job) if first else lambda: None)
        if not first:
            return
        if config.onnx:
            example = job.batches.example(2)
            write_atomically(folder / output.ONNX, lambda path: onnx.export(job.model, example, path))
        report = job.report() | {"seconds": round(time.perf_counter() - start, 1)}
        output.write_results(folder, job.model, output.host_copy(job.dense_model), report)
    print(table(comparison(report)))
    print(f"\nWrote {output.WEIGHTS}, {output.REPORT} and {output.PAGE} to {folder} in {report['seconds']:.0f} s.")
    if advice := speed_advice(report):
        warn(advice)
    if not job.pruner.done:
        raise PruneError(f"The run ended short of keep={config.keep}. See the warnings above, or try --score l2.")
