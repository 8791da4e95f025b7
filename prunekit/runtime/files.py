"""Write a file whole, or not at all."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import PruneError, brief


def write_atomically(path: Path, write: Callable[[Path], Any]) -> None:
    """A reader finds the old file or the new one, whenever the process dies."""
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
