"""Reads a file from `torch.save` or safetensors without running code from it, or says what is wrong with it."""

import os
import pickle
import re
from typing import Any

import torch

from ...errors import PruneError, brief
from ...runtime import require
from ...runtime.limits import require_room_for
from .plain_data import plain_globals

_LFS, _ZIP, _PICKLE = b"version https://git-lfs", b"PK\x03\x04", pickle.PROTO
_SAVE_WEIGHTS = "Write it with torch.save(model.state_dict(), path) or with safetensors."


def read_weights(path: str | os.PathLike) -> Any:
    """Read a file onto the CPU. Its format is told from its first bytes, and not from its suffix."""
    try:
        require_room_for(path)
        with open(path, "rb") as file:
            start = file.read(len(_LFS))
    except OSError as error:
        raise PruneError(f"Cannot read {os.fspath(path)}: {error.strerror or error}. Check the path.") from error
    refuse_lfs_pointer(path, start)
    safetensors = require("safetensors.torch") if start[8:9] == b"{" else None
    try:
        if safetensors:
            return safetensors.load_file(path)
        # From an open file, since torch.load goes by the suffix of a path.
        with open(path, "rb") as file, torch.serialization.safe_globals(plain_globals(path)):
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # damage shows as almost any error, depending on where it lies
        raise PruneError(f"{os.fspath(path)} {_fault(start, error)}") from error


def refuse_lfs_pointer(path: str | os.PathLike, content: bytes) -> None:
    if content.startswith(_LFS):
        raise PruneError(
            f"{os.fspath(path)} is a Git LFS pointer, and not the file that it stands for. "
            "Run `git lfs pull` in its repository, or download the file itself."
        )


def _fault(start: bytes, error: Exception) -> str:
    """The cause of a failed read and its remedy, worded to follow the file's name."""
    reason = str(error).rpartition("WeightsUnpickler error:")[2].strip()
    if isinstance(error, MemoryError) or "allocate memory" in reason:
        return f"does not fit in the free memory ({brief(error)}). Free some, or save the model's weights alone."
    if refused := re.search(r"GLOBAL (\S+)", reason):
        return f"holds no plain weights (it holds a {refused[1]}, which could run code). {_SAVE_WEIGHTS}"
    if len(start) > 8 and not start.startswith((_ZIP, _PICKLE)) and start[8:9] != b"{":
        return f"holds no plain weights (it starts with {start!r}, as no checkpoint does). {_SAVE_WEIGHTS}"
    if "TorchScript" in reason or (start.startswith(_PICKLE) and start[1:2] > b"\x02") or "operand 149" in reason:
        return f"holds no plain weights (it is TorchScript, or uses a pickle protocol above 2). {_SAVE_WEIGHTS}"
    if isinstance(error, pickle.UnpicklingError) and reason.startswith("Can only"):
        return f"holds no plain weights ({reason.splitlines()[0]}). {_SAVE_WEIGHTS}"
    return f"is cut off or damaged ({brief(error).partition('. ')[0]}). Copy or download it again."
