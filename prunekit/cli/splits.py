"""Find the folders that are splits and those that are classes. Where a layout allows two readings, ask for a flag."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from ..errors import PruneError, closest, some, warn
from .listing import class_name, holds_pictures, picture_folders

NO_SPLITS = "none"
_TRAINING = ("train", "training")
_HELD_OUT = ("val", "valid", "validation", "test", "testing", "dev", "eval", "evaluation", "holdout")  # by preference
_SUFFIX = "(set|data|images|split)?"
_REMEDY = (
    "To choose, pass --splits TRAIN,TEST, or --splits TRAIN to hold out a fifth of that, or --splits none if the "
    "folders are classes."
)


def find_splits(root: Path, chosen: str | None, level: int | None) -> tuple[Path, Path | None]:
    """The folders that hold the class folders for training and, if there is one, for evaluation."""
    if chosen == NO_SPLITS:
        return root, None
    training, held = _chosen(root, chosen.split(",")) if chosen else _by_name(_unwrapped(root))
    training, held = _unwrapped(training, level), held and _unwrapped(held, level)
    if not level:
        _require_plain_classes(training)
    return training, held


def _by_name(root: Path) -> tuple[Path, Path | None]:
    folders = picture_folders(root)
    classes = {folder: len(picture_folders(_unwrapped(folder))) for folder in folders}
    trainings, tests = _named(folders, _TRAINING), _named(folders, _HELD_OUT)
    training = next((folder for folder in trainings if classes[folder] > 1), None)
    if not training:  # "train" and "test_tube" may be classes
        is_plain_test = (re.fullmatch(f"({'|'.join(_HELD_OUT)})[ _-]?{_SUFFIX}", test.name.lower()) for test in tests)
        if any(is_plain_test) or (trainings and tests and len(folders) <= len({*trainings, *tests}) + 1):
            raise _unclear(root, folders)
        return root, None
    held = next((folder for folder in tests if folder != training and classes[folder]), None)
    others = [folder for folder in folders if folder not in (training, held)]
    if any(folder not in tests and (classes[folder] or not held) for folder in others):
        raise _unclear(root, folders)
    if unlabelled := [folder.name for folder in others if not classes[folder]]:
        warn(f"Training on {training}, and leaving out {some(unlabelled)} beside it, for lack of class folders.")
    return training, held


def _unclear(root: Path, folders: list[Path]) -> PruneError:
    return PruneError(
        f"Cannot tell whether the folders of {root} ({some(folder.name for folder in folders)}) are classes or "
        f"splits. Each split needs a folder of its own, which holds only its class folders. {_REMEDY}"
    )


def _require_plain_classes(split: Path) -> None:
    """batch1/cat and siamese/2021 have the same form, and only the user knows which part is the class."""
    inside = {folder: [class_name(path.name) for path in picture_folders(folder)] for folder in picture_folders(split)}
    counts = Counter(name for names in inside.values() for name in names)
    if len(counts) == 1 and counts.keys().isdisjoint(class_name(folder.name) for folder in inside):
        return  # as in cat/images and dog/images: one name cannot be the classes
    counts.update(class_name(folder.name) for folder in inside)
    for folder, names in inside.items():
        if names and (not holds_pictures(folder) or sum(counts[name] > 1 for name in names) > 1):
            raise PruneError(
                f"Cannot tell whether the folders of {split}, such as {folder.name}, are the classes, or those inside "
                f"them, such as {names[0]}. Pass --class-level 1 for the first or --class-level 2 for the second. "
                "If the outer ones are splits, pass --splits TRAIN,TEST."
            )


def _chosen(root: Path, names: list[str]) -> tuple[Path, Path | None]:
    paths = [root / Path(name.strip()).expanduser() for name in names]
    for name, path in zip(names, paths, strict=True):
        if not name.strip() or not path.is_dir():
            choices = [folder.name for folder in picture_folders(root)]
            raise PruneError(f"--splits names {name!r}, which is not a folder in {root}. {closest(name, choices)}")
    if len(paths) > 2 or (len(paths) == 2 and paths[0].samefile(paths[1])):
        raise PruneError("--splits takes the folder to train on, and perhaps one other to evaluate on: TRAIN,TEST.")
    return paths[0], paths[1] if paths[1:] else None


def _named(folders: Iterable[Path], words: tuple[str, ...]) -> list[Path]:
    """Those with one of the words in their name, as in seg_train or TestSet. The plainest names come first."""
    patterns = [re.compile(f"(?<![a-z]){word}{_SUFFIX}(?![a-z])") for word in words]
    spaced = {folder: re.sub("(?<=[a-z])(?=[A-Z])", " ", folder.name).lower() for folder in folders}
    found = dict.fromkeys(folder for pattern in patterns for folder in spaced if pattern.search(spaced[folder]))
    return sorted(found, key=lambda folder: folder.name.lower() not in words)


def _unwrapped(folder: Path, level: int | None = None) -> Path:
    """Unpacking an archive often leaves photos/photos/CLASS. With a level, a lone folder of another name counts."""
    inner = picture_folders(folder)
    is_wrapper = len(inner) == 1 and (
        inner[0].name == folder.name or (not level and len(picture_folders(inner[0])) > 1)
    )
    return inner[0] if is_wrapper and not holds_pictures(folder) else folder
