"""Writes one file, such as a checkpoint or a report, whole or not at all. `replacing` does so for several files.

It also turns tensors into text, for the trainers that store a pruner's state as JSON.
"""

import base64
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..errors import PruneError, brief


def write_atomically(path: Path, write: Callable[[Path], Any]) -> None:
    """Let `write` fill a temporary file, and rename that. Whenever the process dies, the old or the new file stands."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.touch()
        mode = partial.stat().st_mode
        write(partial)
        if partial.stat().st_mode != mode:  # safetensors lets only the owner read
            partial.chmod(mode)
        with open(partial, "rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except PruneError:
        raise
    except Exception as error:  # torch and safetensors each report a full disk in a way of their own
        raise PruneError(
            f"Cannot write {path} ({brief(error)}). Check its folder. If the disk is full, free some space and resume."
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def tensors_to_text(value: Any) -> str:
    torch.save(value, file := io.BytesIO())
    return base64.b64encode(file.getvalue()).decode()


def tensors_from_text(text: str) -> Any:
    return torch.load(io.BytesIO(base64.b64decode(text)), "cpu", weights_only=True)
