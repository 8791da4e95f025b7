"""A run's folder."""

import itertools
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import filelock
import torch
from torch import Tensor, nn

from ..errors import PruneError
from ..pruner.inspection import REPORT_VERSION
from ..reporting.page import page, write_page
from ..runtime import require
from ..runtime.files import write_atomically
from .config import Config
from .ownership import (
    CHECKPOINT,
    CHECKPOINTS,
    DENSE,
    MARK,
    NEWER_CHECKPOINT,
    ONNX,
    ONNX_DATA,
    OTHER_CHECKPOINT,
    PAGE,
    REPORT,
    WEIGHTS,
    written_by_a_run,
)

LOCK = ".prunekit.lock"
STAGING = ".prunekit-results"  # a run's results wait in this subfolder until all of them exist


def choose_folder(config: Config) -> Path:
    """Checked, but not yet made: bad settings leave nothing behind."""
    if config.out is None:
        stem = re.sub(r"[^\w.-]+", "-", f"{config.model}-{Path(config.data).name}").lstrip(".-")
        return next(path for n in itertools.count(1) if not (path := Path("runs", f"{stem}-{n}")).exists())
    nearest = next(path for path in (config.out, *config.out.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise PruneError(f"Cannot write to --out {config.out}: {nearest} is not a writable folder. Choose another.")
    if (config.out / STAGING / REPORT).exists():  # a run was killed while it moved its results into place
        with claimed(config.out):
            _publish(config.out)
    require_free(config.out, config)
    return config.out


def require_free(folder: Path, config: Config) -> None:
    ours = written_by_a_run(folder)
    for name in (REPORT, WEIGHTS, DENSE, PAGE, OTHER_CHECKPOINT, NEWER_CHECKPOINT, *[ONNX, ONNX_DATA] * config.onnx):
        if name not in ours and os.path.lexists(folder / name):
            raise PruneError(
                f"{folder / name} was not written by `prunekit run`, or is damaged, and this run would replace it. "
                "Move it, or choose another --out."
            )
    resumable = bool(ours) and ours[0] in (REPORT, *CHECKPOINTS)
    if ours and not config.overwrite and not (config.resume and resumable):
        options = "--resume or --overwrite" if resumable else "--overwrite"
        raise PruneError(f"{folder} already holds a run ({ours[0]}). Choose another --out, or pass {options}.")
    for name in (name for name in ours if _is_read(folder / name, config)):
        if name != DENSE or config.epochs or config.trained is False:  # else the run leaves that file as it is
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


def _is_read(path: Path, config: Config) -> bool:
    """Under any spelling or link. --weights may also name the folder that holds model.safetensors."""
    weights = config.weights / WEIGHTS if config.weights and config.weights.is_dir() else config.weights
    return bool(weights) and weights.exists() and path.samefile(weights)


def last_checkpoint(folder: Path) -> Path | None:
    names = [name for name in written_by_a_run(folder) if name in CHECKPOINTS]
    return folder / names[-1] if names else None


def checkpoint_path(folder: Path, config: Config) -> Path:
    """The one that the run resumes from, or else a name that leaves every earlier file alone."""
    if last := last_checkpoint(folder):
        return last if config.resume else folder / NEWER_CHECKPOINT
    return folder / (OTHER_CHECKPOINT if os.path.lexists(folder / CHECKPOINT) else CHECKPOINT)


def host_copy(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict()
    state.update({key: x.to("cpu", copy=True, memory_format=torch.contiguous_format) for key, x in state.items()})
    return state


def write_results(
    folder: Path,
    config: Config,
    model: nn.Module,
    dense: nn.Module,
    report: dict[str, Any],
    export: Callable[[Path], Any],
) -> None:
    """An earlier run's files stay until all the new ones exist."""
    report = {"version": REPORT_VERSION, **report}
    text, safetensors = json.dumps(report, indent=1, allow_nan=False), require("safetensors.torch")
    state, staged = host_copy(dense), folder / STAGING
    vars(state).setdefault("_metadata", {})[MARK] = {}
    shutil.rmtree(staged, ignore_errors=True)  # what a killed run left
    staged.mkdir()
    try:
        if config.onnx:
            export(staged / ONNX)
        if not ((folder / DENSE).exists() and _is_read(folder / DENSE, config)):
            write_atomically(staged / DENSE, lambda path: torch.save(state, path))
        write_atomically(staged / WEIGHTS, lambda path: safetensors.save_file(host_copy(model), path, {"source": MARK}))
        write_page(staged / PAGE, f"{page(report)}<!-- {MARK} -->\n")
        write_atomically(staged / REPORT, lambda path: path.write_text(text + "\n", encoding="utf-8"))
    except BaseException:
        shutil.rmtree(staged)
        raise
    _publish(folder)


def _publish(folder: Path) -> None:
    """Move the staged results into place. If that is interrupted, calling it again finishes it.

    The old report goes first and the new one comes last, so that a report never describes other weights.
    """
    staged = folder / STAGING
    if (staged / WEIGHTS).exists():  # nothing has moved yet, so the files in the folder are all old
        for name in written_by_a_run(folder):
            if name not in (WEIGHTS, DENSE):
                (folder / name).unlink()
        (staged / WEIGHTS).replace(folder / WEIGHTS)
    for path in sorted(staged.iterdir(), key=lambda path: path.name == REPORT):
        path.replace(folder / path.name)
    staged.rmdir()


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
