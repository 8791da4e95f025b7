"""Tells the files that a run wrote from the user's own, which may have the same names.

Its checks stop a run that would replace a file of the user's, an earlier run unasked, or its own starting weights.
"""

import json
import mmap
import os
import pickle
import zipfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import PruneError
from ..runtime import require
from ..runtime.devices import raise_if_out_of_memory
from .config import Config
from .settings_file import SETTINGS

WEIGHTS, DENSE, REPORT, PAGE = "model.safetensors", "dense.pt", "report.json", "report.html"
ONNX, ONNX_DATA = "model.onnx", "model.onnx.data"
# A run uses the second name if the user has a file of the first, and the third while it overwrites an unfinished run.
CHECKPOINTS = ("checkpoint.pt", "prunekit-checkpoint.pt", "prunekit-checkpoint-2.pt")
MARK = "written by prunekit run"  # in the metadata of the weights, the export and the page
# Release 1 set no mark. Beside one of its reports or checkpoints, a file of the right kind counts.
_RELEASE_1_MARKS = {WEIGHTS: "data_offsets", DENSE: "torch", PAGE: "Locked groups", ONNX: "logits"}


def require_free(folder: Path, config: Config) -> None:
    ours = written_by_a_run(folder)
    exports = [ONNX, ONNX_DATA] if config.onnx else []
    for name in (REPORT, WEIGHTS, DENSE, PAGE, SETTINGS, *CHECKPOINTS[1:], *exports):
        if name not in ours and os.path.lexists(folder / name):
            raise PruneError(
                f"{folder / name} was not written by `prunekit run`, or is damaged, and this run would replace it. "
                "Move it, or choose another --out."
            )
    resumable = bool(ours) and ours[0] in (REPORT, *CHECKPOINTS)
    if ours and not config.overwrite and not (config.resume and resumable):
        options = "--resume or --overwrite" if resumable else "--overwrite"
        raise PruneError(f"{folder} already holds a run ({ours[0]}). Choose another --out, or pass {options}.")
    trains_dense = config.epochs or config.trained is False  # else the run leaves dense.pt as it is
    for name in ours:
        if is_weights_file(folder / name, config) and (name != DENSE or trains_dense):
            raise PruneError(
                f"This run would replace {folder / name}, which it starts from as --weights. "
                "Choose another --out, or copy that file elsewhere and pass the copy."
            )


def require_other_weights(folder: Path, config: Config, model: nn.Module) -> None:
    """A factory may load its weights from the folder, and only their values show that."""
    readers = {WEIGHTS: require("safetensors.torch").load_file}
    if config.epochs:  # else the new dense.pt has the same weights
        readers[DENSE] = partial(torch.load, map_location="cpu", weights_only=True)
    for name in written_by_a_run(folder):
        if name in readers and has_weights(model, readers[name](folder / name)):
            raise PruneError(
                f"This run would replace {folder / name}, whose weights {config.model} loads. Choose another --out."
            )


def has_weights(model: nn.Module, saved: Mapping[str, Tensor]) -> bool:
    state = model.state_dict()
    shared = state.keys() & saved.keys()
    return bool(shared) and all(torch.equal(state[key].cpu(), saved[key]) for key in shared)


def is_weights_file(path: Path, config: Config) -> bool:
    """Return whether --weights names this file, by any path or link, or by the folder of a model.safetensors."""
    weights = config.weights / WEIGHTS if config.weights and config.weights.is_dir() else config.weights
    return bool(weights) and weights.exists() and path.exists() and path.samefile(weights)


def written_by_a_run(folder: Path) -> list[str]:
    """Return the names of a run's files in the folder, with its report and checkpoints first."""
    records = {name: read_record(folder / name, "meta") for name in (REPORT, *CHECKPOINTS)}
    names = [name for name, record in records.items() if record]
    marks = dict.fromkeys((WEIGHTS, DENSE, PAGE, ONNX, SETTINGS), MARK)
    if any("digest" not in record.get("data", {}) for record in records.values() if record):
        marks |= _RELEASE_1_MARKS
    names += [name for name, mark in marks.items() if _contains(folder / name, mark)]
    has_weights_beside = ONNX in names and (folder / ONNX_DATA).exists() and _contains(folder / ONNX, ONNX_DATA)
    return [*names, ONNX_DATA] if has_weights_beside else names


def read_record(path: Path, device: str = "cpu") -> Mapping[str, Any] | None:
    """Load a run's report or checkpoint, of any version. Return None for any other file."""
    if not path.is_file() or (path.suffix != ".json" and not zipfile.is_zipfile(path)):
        return None
    try:
        if path.suffix == ".json":
            found = json.loads(path.read_bytes())
        else:
            found = torch.load(path, map_location=device, weights_only=True)
    except (ValueError, RuntimeError, pickle.UnpicklingError) as error:  # it is damaged, or holds other objects
        raise_if_out_of_memory(error)
        return None
    return found if isinstance(found, Mapping) and {"version", "settings", "dense"} <= found.keys() else None


def _contains(path: Path, text: str) -> bool:
    if not path.is_file() or not path.stat().st_size:
        return False
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(text.encode()) >= 0
