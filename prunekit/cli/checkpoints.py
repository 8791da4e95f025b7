"""Save a run as it goes, and pick it up again."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..errors import PruneError, brief, some
from ..surgery.loading import load_state_dict
from ..utils.files import write_atomically
from . import output
from .config import Config
from .job import Job

VERSION = 1
LEAST_SECONDS_APART = 2.0
MOST_SHARE_OF_TIME = 0.02


class Saver:
    """Call after each step. Saves as often as it can without slowing the run."""

    def __init__(self, folder: Path, job: Job) -> None:
        self.path, self.job = folder / output.CHECKPOINT, job
        self.due = 0.0

    def __call__(self) -> None:
        start, job = time.monotonic(), self.job
        if start < self.due:
            return
        state = {
            "version": VERSION,
            "settings": job.config.plain(),
            "step": job.step,
            "losses": job.losses,
            "model": job.model.state_dict(),
            "dense": job.dense_model.state_dict(),
            "optimizer": job.optimizer.state_dict(),
            "pruner": job.pruner.state_dict(),
        }
        write_atomically(self.path, lambda path: torch.save(state, path))
        self.due = start + max(LEAST_SECONDS_APART, (time.monotonic() - start) / MOST_SHARE_OF_TIME)


def restore(folder: Path, job: Job) -> None:
    """A run that was killed before its first checkpoint starts afresh."""
    path = folder / output.CHECKPOINT
    if not path.exists():
        if job.process.rank == 0:
            print(f"{folder} holds no checkpoint, so the run starts from the beginning.")
        return
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise PruneError(f"{path} is damaged ({brief(error)}). Start again with --overwrite.") from error
    _require_same_run(path, state, VERSION, job.config)
    if job.config.distill and "distillation" not in state["pruner"] and state["step"] > job.schedule.dense:
        job.model.load_state_dict(state["dense"])  # an earlier release kept the teacher only there
        job.pruner.__enter__()
    load_state_dict(job.wrapped, state["model"])
    job.dense_model.load_state_dict(state["dense"])
    job.optimizer.load_state_dict(state["optimizer"])
    job.pruner.load_state_dict(state["pruner"])
    job.step, job.losses = state["step"], state["losses"]


def finished_report(folder: Path, config: Config) -> dict[str, Any] | None:
    path = folder / output.REPORT
    if not path.exists():
        return None
    try:
        report = json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise PruneError(f"{path} is damaged ({brief(error)}). Start again with --overwrite.") from error
    _require_same_run(path, report, output.REPORT_VERSION, config)
    if config.onnx and not (folder / output.ONNX).exists():
        raise PruneError(f"The run in {folder} finished without --onnx. Repeat it with --onnx and --overwrite.")
    return report


def _require_same_run(path: Path, saved: Any, version: int, config: Config) -> None:
    if not isinstance(saved, Mapping) or "settings" not in saved:
        raise PruneError(f"{path} was not written by `prunekit run`. Choose another --out.")
    if saved.get("version") != version:
        raise PruneError(
            f"{path} has format version {saved.get('version')}, and this prunekit reads {version}. Upgrade it."
        )
    now, then = config.plain(), saved["settings"]
    names = [name for name in now if then.get(name, now[name]) != now[name]]
    changed = [f"--{name.replace('_', '-')} was {then[name]}, not {now[name]}" for name in names]
    if changed:
        raise PruneError(
            f"The run in {path.parent} had other settings: {some(changed, 6, '; ')}. Repeat them to resume it."
        )
