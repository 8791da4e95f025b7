"""Save a run as it goes, and pick it up again."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..errors import PruneError, some
from ..integrations.loading import load_state_dict
from ..pruner.inspection import REPORT_VERSION
from ..runtime.files import write_atomically
from . import output
from .config import Config
from .data import Data
from .job import Job
from .listing import class_name
from .ownership import CHECKPOINT, DENSE, ONNX, REPORT, read_record
from .setup import Start

VERSION = 1
MIN_SECONDS_APART = 2.0
MAX_SHARE_OF_TIME = 0.02


class Saver:
    """Call after each step. Saves as often as it can without slowing the run."""

    def __init__(self, folder: Path, job: Job) -> None:
        self.path, self.job = output.checkpoint_path(folder, job.config), job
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
            "untuned": job.untuned,
            "weights_digest": job.digest,
            "model": job.model.state_dict(),
            "dense": job.dense_model.state_dict(),
            "optimizer": job.optimizer.state_dict(),
            "pruner": job.pruner.state_dict(),
        }
        write_atomically(self.path, lambda path: torch.save(state, path))
        self.due = start + max(MIN_SECONDS_APART, (time.monotonic() - start) / MAX_SHARE_OF_TIME)


def saved_run(folder: Path, config: Config, data: Data) -> Mapping[str, Any] | None:
    """The last checkpoint, or else the report of a finished run. None if the run was killed before either."""
    checkpoint = output.last_checkpoint(folder)  # a report beside it is that of the run that is being overwritten
    finished, path = not checkpoint, checkpoint or folder / REPORT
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
    _require_same_settings(path, saved["settings"], config.plain())
    _require_same_data(folder, saved.get("data", {}), data.plain())  # a checkpoint of release 1 has no record of it
    if finished and config.onnx and not (folder / ONNX).exists():
        raise PruneError(f"The run in {folder} finished without --onnx. Repeat it with --onnx and --overwrite.")
    return saved


def require_same_weights(folder: Path, saved: Mapping[str, Any], config: Config, start: Start) -> None:
    if "weights_digest" in saved:
        same = saved["weights_digest"] == start.digest
    elif start.digest and not config.epochs:  # an earlier release has them only as its dense model
        dense = torch.load(folder / DENSE, "cpu", weights_only=True) if "pruned" in saved else saved["dense"]
        same = output.has_weights(start.model, dense)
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
    load_state_dict(job.wrapped, state["model"])
    job.dense_model.load_state_dict(state["dense"])
    job.optimizer.load_state_dict(state["optimizer"])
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
