"""Saves a `Job` as it trains, and restores it for `--resume`.

A run resumes only with the settings, data and starting weights that it began with, and the checks here see to that.
"""

import os
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..errors import PruneError, some
from ..integrations.loading import load_state_dict
from ..pruner.inspection import REPORT_VERSION
from ..runtime.files import write_atomically
from .config import Config
from .data.listing import class_name
from .data.splits import Data
from .job import Job
from .ownership import CHECKPOINTS, DENSE, ONNX, REPORT, has_weights, read_record, written_by_a_run
from .setup import Setup

VERSION = 1
MAX_SHARE_OF_TIME = 0.02  # that a run spends on saving checkpoints


class Saver:
    """Is called after each step, and saves as often as it can without slowing the run."""

    def __init__(self, folder: Path, job: Job) -> None:
        self.job, self.due = job, 0.0
        usual, if_taken, if_overwriting = (folder / name for name in CHECKPOINTS)
        if last := _last_checkpoint(folder):
            self.path = last if job.config.resume else if_overwriting
        else:
            self.path = if_taken if os.path.lexists(usual) else usual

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
            "untuned": job.untuned,
            "weights_digest": job.setup.digest,
            "model": job.model.state_dict(),
            "dense": job.dense_model.state_dict(),
            "optimizer": job.trainer.optimizer.state_dict(),
            "scaler": job.trainer.scaler and job.trainer.scaler.state_dict(),
            "pruner": job.pruner.state_dict(),
        }
        write_atomically(self.path, lambda path: torch.save(state, path))
        self.due = start + (time.monotonic() - start) / MAX_SHARE_OF_TIME


def _last_checkpoint(folder: Path) -> Path | None:
    names = [name for name in written_by_a_run(folder) if name in CHECKPOINTS]
    return folder / names[-1] if names else None


def saved_run(folder: Path, config: Config, data: Data) -> Mapping[str, Any] | None:
    """Load the last checkpoint, or else the report of a finished run. Return None if there is neither."""
    checkpoint = _last_checkpoint(folder)  # a report beside it is that of the run that is being overwritten
    path, version = (checkpoint, VERSION) if checkpoint else (folder / REPORT, REPORT_VERSION)
    saved = read_record(path)
    if not saved:
        if (other := folder / CHECKPOINTS[0]).exists():
            raise PruneError(f"{other} was not written by `prunekit run`, or is damaged. Leave out --resume.")
        return None
    if saved["version"] != version:
        raise PruneError(f"{path} has format version {saved['version']}, not {version}. Upgrade prunekit.")
    config.keep_schedule(saved["settings"])
    _require_same_settings(path, saved["settings"], config.plain())
    _require_same_data(folder, saved.get("data", {}), data.plain())  # a checkpoint of release 1 has no record of it
    if not checkpoint and config.onnx and not (folder / ONNX).exists():
        raise PruneError(f"The run in {folder} finished without --onnx. Repeat it with --onnx and --overwrite.")
    return saved


def require_same_weights(folder: Path, saved: Mapping[str, Any], config: Config, setup: Setup) -> None:
    if "weights_digest" in saved:
        same = saved["weights_digest"] == setup.digest
    elif setup.digest and not config.epochs:  # an earlier release has them only as its dense model
        dense = torch.load(folder / DENSE, "cpu", weights_only=True) if "pruned" in saved else saved["dense"]
        same = has_weights(setup.model, dense)
    else:
        return
    if not same:
        raise PruneError(
            f"{config.weights or config.model} has changed since the run began, and gives other weights. "
            "Restore it, or start again with --overwrite."
        )


def restore(state: Mapping[str, Any], job: Job) -> None:
    if job.config.distill and "distillation" not in state["pruner"] and state["step"] > job.schedule.dense:
        job.model.load_state_dict(state["dense"])  # an earlier release kept the teacher only there
        job.pruner.__enter__()
    load_state_dict(job.trainer.wrapped, state["model"])
    job.dense_model.load_state_dict(state["dense"])
    job.trainer.optimizer.load_state_dict(state["optimizer"])
    if job.trainer.scaler and state.get("scaler"):
        job.trainer.scaler.load_state_dict(state["scaler"])
    with warnings.catch_warnings():  # the flags are the same, but a search has since found a size
        warnings.filterwarnings("ignore", "Going on with the saved settings")
        job.pruner.load_state_dict(state["pruner"])
    job.step, job.losses, job.reconstruction = state["step"], state["losses"], state.get("reconstruction", {})
    job.untuned = state.get("untuned", {})


def _require_same_settings(path: Path, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    # --splits only chooses the data, which are compared themselves.
    names = [name for name in now if then.get(name, now[name]) != now[name] and name != "splits"]
    if "weights" in names and then["weights"] and now["weights"] and not now["epochs"]:
        names.remove("weights")  # the file may move, since its content is compared
    if changed := [f"--{name.replace('_', '-')} was {then[name]}, not {now[name]}" for name in names]:
        raise PruneError(
            f"The run that wrote {path} had other settings: {some(changed, 6, '; ')}. "
            "Repeat them to resume it, or start again with --overwrite."
        )


def _require_same_data(folder: Path, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    then = {**now, **then}
    then["classes"] = list(map(class_name, then["classes"]))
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
