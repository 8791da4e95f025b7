"""Tell a folder of splits, such as training_set and test_set, from a folder of classes."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from ..errors import PruneError, closest, some, warn

DEEPEST_FOLDER = 32
NO_SPLITS = "none"
_PICTURES = set(".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm .avif".split())
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__"}
_TRAINING = ("train", "training")
_HELD_OUT = ("val", "valid", "validation", "test", "testing", "dev", "eval", "evaluation", "holdout")  # by preference


def find_splits(root: Path, chosen: str | None) -> tuple[Path, Path | None]:
    """The folders that hold the class folders for training and, if there is one, for evaluation."""
    if chosen == NO_SPLITS:
        return root, None
    if chosen:
        return _chosen(root, chosen.split(","))
    root = _unwrapped(root)
    parts = {folder: _unwrapped(folder) for folder in _picture_folders(root)}
    inside = {folder: {path.name for path in _picture_folders(inner)} for folder, inner in parts.items()}
    trainings, tests = _named(parts, _TRAINING), _named(parts, _HELD_OUT)
    for training in (folder for folder in trainings if len(inside[folder]) > 1):
        alike = [folder for folder in parts if folder not in trainings and inside[folder] & inside[training]]
        labelled = [folder for folder in tests if folder != training and inside[folder]] or alike
        # Among cars and boats, "trains" is a class, also where it has subfolders.
        if training.name.lower() not in _TRAINING and (len(trainings) > 1 or not (tests or len(alike) == 1)):
            break
        held = labelled[0] if labelled and (labelled[0] in tests or len(labelled) == 1) else None
        if unused := [folder.name for folder in parts if folder not in (training, held)]:
            warn(
                f"Training on {training}, and leaving out {some(unused)} beside it. To use other folders, pass "
                f"--splits TRAIN,TEST or, if these are all classes, --splits {NO_SPLITS}."
            )
        return parts[training], held and parts[held]
    counts = Counter(name for names in inside.values() for name in names)
    alike = [folder for folder, names in inside.items() if sum(counts[name] > 1 for name in names) > 1]
    if 2 * len(alike) > len(parts) or (trainings and tests and len(parts) <= len({*trainings, *tests}) + 1):
        raise PruneError(
            f"Cannot tell whether the folders of {root} ({some(folder.name for folder in parts)}) are classes or "
            "splits. If they are splits, give each a folder for every class, and name the ones for training and "
            f"evaluation, as in --splits TRAIN,TEST. If they are classes, pass --splits {NO_SPLITS}."
        )
    return root, None


def _chosen(root: Path, names: list[str]) -> tuple[Path, Path | None]:
    paths = [root / Path(name.strip()).expanduser() for name in names]
    for name, path in zip(names, paths, strict=True):
        if not name.strip() or not path.is_dir():
            choices = [folder.name for folder in _picture_folders(root)]
            raise PruneError(f"--splits names {name!r}, which is not a folder in {root}. {closest(name, choices)}")
    if len(paths) > 2 or (len(paths) == 2 and paths[0].samefile(paths[1])):
        raise PruneError("--splits takes the folder to train on, and perhaps one other to evaluate on: TRAIN,TEST.")
    return _unwrapped(paths[0]), _unwrapped(paths[1]) if paths[1:] else None


def _named(folders: dict[Path, Path], words: tuple[str, ...]) -> list[Path]:
    """Those with one of the words in their name, as in seg_train or TestSet. The plainest names come first."""
    patterns = [re.compile(f"(?<![a-z]){word}(set|data|images|split)?(?![a-z])") for word in words]
    spaced = {folder: re.sub("(?<=[a-z])(?=[A-Z])", " ", folder.name).lower() for folder in folders}
    found = dict.fromkeys(folder for pattern in patterns for folder in folders if pattern.search(spaced[folder]))
    return sorted(found, key=lambda folder: folder.name.lower() not in words)


def _unwrapped(folder: Path) -> Path:
    """Unpacking an archive often leaves photos/photos/CLASS."""
    inner = _picture_folders(folder)
    is_wrapper = len(inner) == 1 and (inner[0].name == folder.name or len(_picture_folders(inner[0])) > 1)
    return inner[0] if is_wrapper and not any(map(is_picture, entries(folder)[0])) else folder


def _picture_folders(folder: Path) -> list[Path]:
    return [folder / name for name in entries(folder)[1] if _has_pictures(folder / name)]


def _has_pictures(folder: Path) -> bool:
    """A split's class folders may be links."""
    files, folders = entries(folder)
    return any(map(is_picture, chain(files, *(files_in(folder / name, 1) for name in folders))))


def is_picture(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in _PICTURES


def entries(folder: Path) -> tuple[list[str], list[str]]:
    """The names of its files and of its folders, sorted, without hidden ones."""
    files: list[str] = []
    folders: list[str] = []
    with os.scandir(folder) as found:
        for entry in (entry for entry in found if entry.name[0] != "." and entry.name.lower() not in _CLUTTER):
            (folders if entry.is_dir() else files).append(entry.name)
    return sorted(files), sorted(folders)


def files_in(folder: Path, depth: int = 0) -> Iterator[str]:
    """Its own, then those of its subfolders, as paths from it. A link to a folder may loop, so it counts as a file."""
    if depth > DEEPEST_FOLDER:
        raise PruneError(f"{folder} lies more than {DEEPEST_FOLDER} folders below its class. Move its images up.")
    files, folders = entries(folder)
    yield from files
    for name in folders:
        below = folder / name
        yield from [name] if below.is_symlink() else (f"{name}/{x}" for x in files_in(below, depth + 1))
