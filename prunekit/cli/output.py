"""Chooses and locks the folder of a run, and writes the results so that a crash never mixes those of two runs."""

import itertools
import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import torch

from ..errors import PruneError
from ..integrations import onnx
from ..reporting.page import page, write_page
from ..runtime import require
from ..runtime.files import write_atomically
from .config import Config
from .job import Job, cpu_state_dict
from .logits import LogitsFirst
from .ownership import DENSE, MARK, ONNX, PAGE, REPORT, WEIGHTS, is_weights_file, require_free, written_by_a_run
from .settings_file import SETTINGS, settings_text

LOCK = ".prunekit.lock"
STAGING = ".prunekit-results"  # a run's results wait in this subfolder until all of them exist


def choose_folder(config: Config) -> Path:
    """Check the folder without making it, so that bad settings leave nothing behind."""
    if config.out is None:
        stem = re.sub(r"[^\w.-]+", "-", f"{config.model}-{Path(config.data).name}").lstrip(".-")
        return next(path for n in itertools.count(1) if not (path := Path("runs", f"{stem}-{n}")).exists())
    if (config.out / STAGING / REPORT).exists():  # a run was killed while it moved its results into place
        with locked(config.out):
            _publish(config.out)
    require_free(config.out, config)
    return config.out


def write_results(folder: Path, job: Job, report: dict[str, Any]) -> None:
    """An earlier run's files stay until all the new ones exist."""
    text, save_file = json.dumps(report, indent=1, allow_nan=False), require("safetensors.torch").save_file
    dense, staged = cpu_state_dict(job.dense_model), folder / STAGING
    vars(dense).setdefault("_metadata", {})[MARK] = {}
    shutil.rmtree(staged, ignore_errors=True)  # what a killed run left
    staged.mkdir()
    try:
        if job.config.onnx:
            model = LogitsFirst(job.model, job.setup.logits)
            onnx.export(model, job.batches.example(2), staged / ONNX, description=MARK)
        if not is_weights_file(folder / DENSE, job.config):
            write_atomically(staged / DENSE, lambda path: torch.save(dense, path))
        write_atomically(staged / WEIGHTS, lambda path: save_file(cpu_state_dict(job.model), path, {"source": MARK}))
        write_page(staged / PAGE, f"{page(report)}<!-- {MARK} -->\n")
        settings = settings_text(vars(job.config), MARK)
        write_atomically(staged / SETTINGS, lambda path: path.write_text(settings, "utf-8", "backslashreplace"))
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
def locked(folder: Path) -> Iterator[None]:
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
