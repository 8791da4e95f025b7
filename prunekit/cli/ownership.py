"""Tell the files that a run wrote from the user's own, which may have the same names."""

import json
import mmap
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..runtime.devices import raise_if_out_of_memory

WEIGHTS, DENSE, REPORT, ONNX, CHECKPOINT = "model.safetensors", "dense.pt", "report.json", "model.onnx", "checkpoint.pt"
PAGE, OTHER_CHECKPOINT, ONNX_DATA = "report.html", "prunekit-checkpoint.pt", "model.onnx.data"
# The last is for a run that overwrites an unfinished one, whose checkpoint stays until the new results exist.
CHECKPOINTS = (CHECKPOINT, OTHER_CHECKPOINT, NEWER_CHECKPOINT := "prunekit-checkpoint-2.pt")
MARK = "written by prunekit run"  # in the metadata of the weights, the export and the page
# Release 1 set no mark. Beside one of its records, a file of the right kind counts.
_RELEASE_1_MARKS = {WEIGHTS: "data_offsets", DENSE: "torch", PAGE: "Locked groups", ONNX: "logits"}


def written_by_a_run(folder: Path) -> list[str]:
    """The records come first."""
    records = {name: read_record(folder / name, "meta") for name in (REPORT, *CHECKPOINTS)}
    names = [name for name, record in records.items() if record]
    marks = dict.fromkeys((WEIGHTS, DENSE, PAGE, ONNX), MARK)
    if any("digest" not in record.get("data", {}) for record in records.values() if record):
        marks = _RELEASE_1_MARKS
    names += [name for name, mark in marks.items() if _holds(folder / name, mark)]
    has_weights_beside = ONNX in names and (folder / ONNX_DATA).exists() and _holds(folder / ONNX, ONNX_DATA)
    return [*names, ONNX_DATA] if has_weights_beside else names


def read_record(path: Path, device: str = "cpu") -> Mapping[str, Any] | None:
    """A run's report or checkpoint, of any version. None for any other file."""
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


def _holds(path: Path, text: str) -> bool:
    if not path.is_file() or not path.stat().st_size:
        return False
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(text.encode()) >= 0
