"""A run's folder."""

import itertools
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import torch
from torch import Tensor, nn

from ..errors import PruneError, warn
from ..inspection import REPORT_VERSION
from ..reporting.page import page, write_page
from ..utils import require
from ..utils.files import write_atomically
from .config import Config
from .ownership import CHECKPOINT, DENSE, MARK, ONNX, OTHER_CHECKPOINT, PAGE, REPORT, WEIGHTS, written_by_a_run

LOCK = ".prunekit.lock"


def choose_folder(config: Config) -> Path:
    """Checked, but not yet made: bad settings leave nothing behind."""
    if config.out is None:
        stem = re.sub(r"[^\w.-]+", "-", f"{config.model}-{Path(config.data).name}").lstrip(".-")
        return next(path for n in itertools.count(1) if not (path := Path("runs", f"{stem}-{n}")).exists())
    nearest = next(path for path in (config.out, *config.out.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise PruneError(f"Cannot write to --out {config.out}: {nearest} is not a writable folder. Choose another.")
    require_free(config.out, config)
    if config.overwrite and config.weights and config.weights.resolve() == (config.out / WEIGHTS).resolve():
        warn(
            f"This run will replace its own --weights, and {DENSE} too. To keep them, stop it and choose another --out."
        )
    return config.out


def require_free(folder: Path, config: Config) -> None:
    ours = written_by_a_run(folder)
    for name in (REPORT, WEIGHTS, DENSE, PAGE, OTHER_CHECKPOINT, *[ONNX] * config.onnx):
        if name not in ours and os.path.lexists(folder / name):
            raise PruneError(
                f"{folder / name} was not written by `prunekit run`, or is damaged, and this run would replace it. "
                "Move it, or choose another --out."
            )
    resumable = bool(ours) and ours[0] in (REPORT, CHECKPOINT, OTHER_CHECKPOINT)
    if ours and not config.overwrite and not (config.resume and resumable):
        options = "--resume or --overwrite" if resumable else "--overwrite"
        raise PruneError(f"{folder} already holds a run ({ours[0]}). Choose another --out, or pass {options}.")


def checkpoint_path(folder: Path) -> Path:
    """The run's own, or else a name that is free."""
    own = [name for name in written_by_a_run(folder) if name in (CHECKPOINT, OTHER_CHECKPOINT)]
    return folder / (own[0] if own else OTHER_CHECKPOINT if os.path.lexists(folder / CHECKPOINT) else CHECKPOINT)


def abandon_earlier_run(folder: Path) -> None:
    """Its weights stay until new ones replace them, since this run may have started from them."""
    for name in written_by_a_run(folder):
        if name not in (WEIGHTS, DENSE):
            (folder / name).unlink()


def host_copy(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict()
    state.update({key: x.to("cpu", copy=True, memory_format=torch.contiguous_format) for key, x in state.items()})
    return state


def write_results(folder: Path, model: nn.Module, dense: nn.Module, report: dict[str, Any]) -> None:
    """The report goes last, so that it never describes other weights than those beside it."""
    report = {"version": REPORT_VERSION, **report}
    text, safetensors = json.dumps(report, indent=1, allow_nan=False), require("safetensors.torch")
    state = host_copy(dense)
    vars(state).setdefault("_metadata", {})[MARK] = {}
    write_atomically(folder / DENSE, lambda path: torch.save(state, path))
    write_atomically(folder / WEIGHTS, lambda path: safetensors.save_file(host_copy(model), path, {"source": MARK}))
    write_page(folder / PAGE, f"{page(report)}<!-- {MARK} -->\n")
    write_atomically(folder / REPORT, lambda path: path.write_text(text + "\n", encoding="utf-8"))


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Keep other runs out. The system frees the lock if this one is killed."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise PruneError(f"Another run is writing to {folder}. Wait for it, or choose another --out.") from None
    with lock:
        try:
            yield
        finally:
            with suppress(PermissionError):  # Windows deletes it on release
                (folder / LOCK).unlink(missing_ok=True)
