"""List the images below a folder, without the clutter that operating systems and editors leave there."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from ..errors import PruneError

DEEPEST_FOLDER = 32
# Also those that Pillow may not read, so that they stop the run instead of being left out of it.
_PICTURES = set(
    ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm .pbm .pnm .avif .jp2 .tga .heic .heif .jxl".split()
)
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir"}


def is_picture(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in _PICTURES


def class_name(name: str) -> str:
    """macOS may store an accent apart from its letter, which looks the same and compares unequal."""
    return unicodedata.normalize("NFC", name)


def entries(folder: Path) -> tuple[list[str], list[str]]:
    """The names of its files and of its folders, sorted. Links count as what they lead to, unless that is a loop."""
    files: list[str] = []
    folders: list[str] = []
    with os.scandir(folder) as found:
        for entry in (entry for entry in found if entry.name[0] != "." and entry.name.lower() not in _CLUTTER):
            if entry.is_symlink() and not os.path.exists(entry):
                raise PruneError(f"{entry.path} links to {os.readlink(entry)}, which is missing. Mend or remove it.")
            if not entry.is_dir():
                files.append(entry.name)
            elif not (entry.is_symlink() and _leads_back(Path(entry))):
                folders.append(entry.name)
    return sorted(files), sorted(folders)


def _leads_back(link: Path) -> bool:
    target = link.resolve()
    return any(folder.resolve().is_relative_to(target) for folder in link.parents)


def files_in(folder: Path, visited: set[Path] | None = None, depth: int = 0) -> Iterator[str]:
    """Its own, then those of its subfolders, as paths from it. A folder that two paths reach is listed once."""
    if depth > DEEPEST_FOLDER:
        raise PruneError(f"{folder} lies more than {DEEPEST_FOLDER} folders below its class. Move its images up.")
    visited = set() if visited is None else visited
    if (real := folder.resolve()) in visited:
        return
    visited.add(real)
    files, folders = entries(folder)
    yield from files
    for name in folders:
        yield from (f"{name}/{file}" for file in files_in(folder / name, visited, depth + 1))


def picture_folders(folder: Path) -> list[Path]:
    """Its subfolders that have an image somewhere below them."""
    return [folder / name for name in entries(folder)[1] if any(map(is_picture, files_in(folder / name)))]


def holds_pictures(folder: Path) -> bool:
    """Whether any image lies in the folder itself."""
    return any(map(is_picture, entries(folder)[0]))
