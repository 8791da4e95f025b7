"""Save a run as it goes, and pick it up again."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..errors import PruneError, some
from ..inspection import REPORT_VERSION
from ..surgery.loading import load_state_dict
from ..utils.files import write_atomically
from . import output
from .config import Config
from .data import Data
from .job import Job
from .ownership import CHECKPOINT, ONNX, REPORT, read_record

VERSION = 1
LEAST_SECONDS_APART = 2.0
MOST_SHARE_OF_TIME = 0.02


class Saver:
    """Call after each step. Saves as often as it can without slowing the run."""

    def __init__(self, folder: Path, job: Job) -> None:
        self.path, self.job = output.checkpoint_path(folder), job
        self.due = 0.0

    def __call__(self) -> None:
        start, job = time.monotonic(), self.job
        if start < self.due:
            return
        state = {
            "version": VERSION,
            "settings": job.config.plain(),
            "data": job.batches.data.plain(),
            "step": job.step,
            "losses": job.losses,
            "reconstruction": job.reconstruction,
            "model": job.model.state_dict(),
            "dense": job.dense_model.state_dict(),
            "optimizer": job.optimizer.state_dict(),
            "pruner": job.pruner.state_dict(),
        }
        write_atomically(self.path, lambda path: torch.save(state, path))
        self.due = start + max(LEAST_SECONDS_APART, (time.monotonic() - start) / MOST_SHARE_OF_TIME)


def saved_run(folder: Path, config: Config, data: Data) -> Mapping[str, Any] | None:
    """Its report if it has finished, or else its checkpoint. None if it was killed before the first."""
    finished = (folder / REPORT).exists()
    path = folder / REPORT if finished else output.checkpoint_path(folder)
    if not (saved := read_record(path)):
        if (folder / CHECKPOINT).exists():
            raise PruneError(
                f"{folder / CHECKPOINT} was not written by `prunekit run`, or is damaged. Leave out --resume."
            )
        return None
    if saved["version"] != (version := REPORT_VERSION if finished else VERSION):
        raise PruneError(
            f"{path} has format version {saved['version']}, and this prunekit reads {version}. Upgrade it."
        )
    config.follow(saved["settings"])
    _require_same_settings(folder, saved["settings"], config.plain())
    _require_same_data(folder, saved.get("data", {}), data.plain())  # a checkpoint of release 1 has no record of it
    if finished and config.onnx and not (folder / ONNX).exists():
        raise PruneError(f"The run in {folder} finished without --onnx. Repeat it with --onnx and --overwrite.")
    return saved


def restore(state: Mapping[str, Any], job: Job) -> None:
    if job.config.weights and not job.schedule.dense and not _are_equal(job.dense_model.state_dict(), state["dense"]):
        raise PruneError(f"{job.config.weights} has changed since the run began. Restore it, or pass --overwrite.")
    if job.config.distill and "distillation" not in state["pruner"] and state["step"] > job.schedule.dense:
        job.model.load_state_dict(state["dense"])  # an earlier release kept the teacher only there
        job.pruner.__enter__()
    load_state_dict(job.wrapped, state["model"])
    job.dense_model.load_state_dict(state["dense"])
    job.optimizer.load_state_dict(state["optimizer"])
    job.pruner.load_state_dict(state["pruner"])
    job.step, job.losses, job.reconstruction = state["step"], state["losses"], state.get("reconstruction", {})


def _are_equal(first: Mapping[str, torch.Tensor], second: Mapping[str, torch.Tensor]) -> bool:
    return all(torch.equal(first[key], second[key]) for key in first.keys() & second.keys())


def _require_same_settings(folder: Path, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    names = [name for name in now if then.get(name, now[name]) != now[name]]
    if changed := [f"--{name.replace('_', '-')} was {then[name]}, not {now[name]}" for name in names]:
        raise PruneError(f"The run in {folder} had other settings: {some(changed, 6, '; ')}. Repeat them to resume it.")


def _require_same_data(folder: Path, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    then = {**now, **then}
    if then["classes"] != now["classes"]:
        change = f"the classes that differ are {some(sorted({*then['classes']} ^ {*now['classes']}), 6)}"
    elif (sizes := (then["train"], then["held_out"])) != (now["train"], now["held_out"]):
        change = f"it had {sizes[0]} and {sizes[1]} images, and now has {now['train']} and {now['held_out']}"
    elif then["digest"] != now["digest"]:
        change = "some images were renamed, replaced or moved to another class"
    else:
        return
    raise PruneError(
        f"The run in {folder} had other data: {change}. Restore the data, or start again with --overwrite."
    )
