"""Replaces several files of a folder in one step, so that a killed `save_pretrained` never leaves a mix of two models.

A rename is atomic for one file only. So each file first becomes a symbolic link through one shared link, `current`,
which points at the old files. One rename points it at the new files, and those then take the places of their links.

    config.json -> .saving/current/config.json        .saving/current -> old, and then new
"""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

STAGING, LOCK = ".saving", ".saving.lock"
_CURRENT = Path(STAGING, "current")


@contextmanager
def replacing_files(folder: Path, is_obsolete: Callable[[str], bool]) -> Iterator[Path]:
    """Yield an empty folder to write to. Its files then replace those in `folder`, and obsolete files are deleted.

    Whenever the process dies, a reader finds all the old files or all the new ones. Where the file system has no links,
    it may find some of either missing, but never a mix. The next call clears what was left.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / LOCK):  # the system frees it if this process is killed
        try:
            _settle(folder)
            (new := folder / STAGING / "new").mkdir(parents=True)
            yield new
            for file in new.iterdir():
                with open(file, "rb+") as written:
                    os.fsync(written.fileno())
            _switch(folder, {*os.listdir(new), *filter(is_obsolete, os.listdir(folder))})
        finally:
            _settle(folder)
            with suppress(PermissionError):  # Windows deletes it on release
                (folder / LOCK).unlink(missing_ok=True)


def _switch(folder: Path, names: set[str]) -> None:
    if os.name == "posix" and _link_old_files(folder, names):
        for name in sorted(names):
            _point(folder, Path(name), _CURRENT / name)
        _point(folder, _CURRENT, Path("new"))
    else:
        for name in sorted(names):
            (folder / name).unlink(missing_ok=True)
        (folder / STAGING / "new").rename(folder / _CURRENT)


def _link_old_files(folder: Path, names: set[str]) -> bool:
    """Point `current` at the old files. Returns False without links, as on exFAT and many mounted buckets."""
    (old := folder / STAGING / "old").mkdir()
    try:
        for file in filter(Path.exists, map(folder.joinpath, names)):
            (os.symlink if file.is_symlink() else os.link)(file.resolve(), old / file.name)
        _point(folder, _CURRENT, Path("old"))
    except OSError:
        return False
    return True


def _point(folder: Path, link: Path, target: Path) -> None:
    """Make a symbolic link by a rename, which alone can replace an existing file in one step."""
    (temporary := folder / STAGING / "link").symlink_to(target)
    temporary.replace(folder / link)


def _settle(folder: Path) -> None:
    """Put the files that `current` holds in their places, and delete the rest of the staging folder."""
    current = folder / _CURRENT
    for name in sorted({*os.listdir(folder), *(os.listdir(current) if current.is_dir() else ())}):
        file = folder / name
        if not os.path.lexists(file) or (file.is_symlink() and file.readlink() == _CURRENT / name):
            if (current / name).exists():
                (current / name).replace(file)
            else:
                file.unlink(missing_ok=True)
    earlier = folder.glob(f"{STAGING}-" + "[a-z0-9_]" * 8)  # as earlier releases named it
    for staging in (folder / STAGING, *earlier):
        if staging.is_dir():
            shutil.rmtree(staging)
