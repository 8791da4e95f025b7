"""Lists files and folders for `layout` and `folders`. It follows links, and skips hidden files and clutter."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from ...errors import PruneError

MAX_DEPTH = 32  # a documented limit, which keeps the recursion short
# Formats that Pillow may not read are included, so that they stop the run instead of being left out of it.
_IMAGE_SUFFIXES = set(
    ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm .pbm .pnm .avif .jp2 .tga .heic .heif .jxl".split()
)
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir"}


def is_image(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in _IMAGE_SUFFIXES


def class_name(name: str) -> str:
    """macOS may store an accent apart from its letter, which looks the same and compares unequal."""
    return unicodedata.normalize("NFC", name)


def entries(folder: Path) -> tuple[list[str], list[str]]:
    """Return the sorted names of the files, and of the subfolders. A link that makes a loop is left out."""
    files, folders = [], []
    for entry in list(os.scandir(folder)):
        if entry.name.startswith(".") or entry.name.lower() in _CLUTTER:
            continue
        if entry.is_symlink() and not os.path.exists(entry):
            raise PruneError(f"{entry.path} links to {os.readlink(entry)}, which is missing. Mend or remove it.")
        if not entry.is_dir():
            files.append(entry.name)
        elif not (entry.is_symlink() and _is_loop(Path(entry))):
            folders.append(entry.name)
    return sorted(files), sorted(folders)


def _is_loop(link: Path) -> bool:
    target = link.resolve()
    return any(folder.resolve().is_relative_to(target) for folder in link.parents)


def files_in(folder: Path, visited: set[Path], depth: int = 0) -> Iterator[str]:
    """Yield the relative path of every file below a folder. A subfolder that two links reach is listed once."""
    if depth > MAX_DEPTH:
        raise PruneError(f"{folder} lies more than {MAX_DEPTH} folders below its class. Move its images up.")
    if (real := folder.resolve()) in visited:
        return
    visited.add(real)
    files, folders = entries(folder)
    yield from files
    for name in folders:
        yield from (f"{name}/{file}" for file in files_in(folder / name, visited, depth + 1))


def image_folders(folder: Path) -> list[Path]:
    """Return the subfolders that have an image somewhere below them."""
    return [folder / name for name in entries(folder)[1] if any(map(is_image, files_in(folder / name, set())))]


def has_loose_images(folder: Path) -> bool:
    return any(map(is_image, entries(folder)[0]))
