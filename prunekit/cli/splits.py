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
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir"}
_TRAINING = ("train", "training")
_HELD_OUT = ("val", "valid", "validation", "test", "testing", "dev", "eval", "evaluation", "holdout")  # by preference
_SUFFIX = "(set|data|images|split)?"
_REMEDY = (
    "To choose, pass --splits TRAIN,TEST, or --splits TRAIN to hold out a fifth of that, or --splits none if the "
    "folders are classes."
)

Subfolders = dict[Path, set[str]]  # the names of the folders with images, for each folder of the root


def find_splits(root: Path, chosen: str | None) -> tuple[Path, Path | None]:
    """The folders that hold the class folders for training and, if there is one, for evaluation."""
    if chosen == NO_SPLITS:
        return root, None
    if chosen:
        return _chosen(root, chosen.split(","))
    root = _unwrapped(root)
    inside = {folder: {path.name for path in _picture_folders(_unwrapped(folder))} for folder in _picture_folders(root)}
    if not (training := _training_folder(inside)):
        _require_classes(root, inside)
        return root, None
    held = _held_out_folder(training, inside)
    if unused := [folder.name for folder in inside if folder not in (training, held)]:
        warn(f"Training on {training}, and leaving out {some(unused)} beside it. {_REMEDY}")
    return _unwrapped(training), held and _unwrapped(held)


def _training_folder(inside: Subfolders) -> Path | None:
    named = _named(inside, _TRAINING)
    if not (training := next((folder for folder in named if len(inside[folder]) > 1), None)):
        return None
    # Among cars and boats, "trains" is a class, also where it has subfolders.
    has_partner = _named(inside, _HELD_OUT) or len(_alike(training, inside)) == 1
    return training if training.name.lower() in _TRAINING or (len(named) == 1 and has_partner) else None


def _held_out_folder(training: Path, inside: Subfolders) -> Path | None:
    if named := [folder for folder in _named(inside, _HELD_OUT) if folder != training and inside[folder]]:
        return named[0]
    if len(alike := _alike(training, inside)) != 1:
        return None
    warn(f"{alike[0]} has the classes of {training.name}, so it is taken for the test set. {_REMEDY}")
    return alike[0]


def _alike(training: Path, inside: Subfolders) -> list[Path]:
    """The folders that share classes with it, but for other training folders."""
    trainings = _named(inside, _TRAINING)
    return [folder for folder in inside if folder not in trainings and inside[folder] & inside[training]]


def _require_classes(root: Path, inside: Subfolders) -> None:
    """Refuse folders that look as much like splits."""
    counts, names = Counter(name for below in inside.values() for name in below), [folder.name for folder in inside]
    trainings, tests = _named(inside, _TRAINING), _named(inside, _HELD_OUT)
    share_subfolders = 2 * sum(sum(counts[name] > 1 for name in below) > 1 for below in inside.values()) > len(inside)
    one_holds_the_others = any(len(below.intersection(names)) > 1 for below in inside.values())
    named_as_splits = trainings and tests and len(inside) <= len({*trainings, *tests}) + 1
    if share_subfolders or one_holds_the_others or named_as_splits:
        raise PruneError(
            f"Cannot tell whether the folders of {root} ({some(names)}) are classes or splits. "
            f"Each split needs a folder of its own, which holds only its class folders. {_REMEDY}"
        )
    if suspects := [name for name in names if re.fullmatch(f"({'|'.join(_HELD_OUT)})[ _-]?{_SUFFIX}", name.lower())]:
        warn(f"{root / suspects[0]} is taken for a class. If it is a split, move it out. If not, pass --splits none.")


def _chosen(root: Path, names: list[str]) -> tuple[Path, Path | None]:
    paths = [root / Path(name.strip()).expanduser() for name in names]
    for name, path in zip(names, paths, strict=True):
        if not name.strip() or not path.is_dir():
            choices = [folder.name for folder in _picture_folders(root)]
            raise PruneError(f"--splits names {name!r}, which is not a folder in {root}. {closest(name, choices)}")
    if len(paths) > 2 or (len(paths) == 2 and paths[0].samefile(paths[1])):
        raise PruneError("--splits takes the folder to train on, and perhaps one other to evaluate on: TRAIN,TEST.")
    return _unwrapped(paths[0]), _unwrapped(paths[1]) if paths[1:] else None


def _named(folders: Subfolders, words: tuple[str, ...]) -> list[Path]:
    """Those with one of the words in their name, as in seg_train or TestSet. The plainest names come first."""
    patterns = [re.compile(f"(?<![a-z]){word}{_SUFFIX}(?![a-z])") for word in words]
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
