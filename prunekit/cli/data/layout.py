"""Tells which folders under `--data` are splits, such as train and test, and which are classes.

`folders` calls it before it lists any class. A layout that can be read in two ways is refused, with the flag to pass.
"""

import re
from collections import Counter
from pathlib import Path

from ...errors import PruneError, closest, some, warn
from .listing import class_name, has_loose_images, image_folders

_TRAINING = ("train", "training")
_HELD_OUT = ("val", "valid", "validation", "test", "testing", "dev", "eval", "evaluation", "holdout")  # by preference
_SUFFIX = "(set|data|images|split)?"


def find_splits(root: Path, chosen: str | None, level: int | None) -> tuple[Path, Path | None]:
    """Return the folder of classes to train on, and the one to evaluate on if there is one."""
    if chosen == "none":
        return root, None
    training, held = _splits_from_flag(root, chosen.split(",")) if chosen else _splits_from_names(_skip_wrapper(root))
    training, held = _skip_wrapper(training, level), held and _skip_wrapper(held, level)
    if not level:
        _require_clear_class_level(training)
    return training, held


def _splits_from_names(root: Path) -> tuple[Path, Path | None]:
    folders = image_folders(root)
    class_counts = {folder: len(image_folders(_skip_wrapper(folder))) for folder in folders}
    trainings, tests = _named_like(folders, _TRAINING), _named_like(folders, _HELD_OUT)
    training = next((folder for folder in trainings if class_counts[folder] > 1), None)
    if not training:  # "train" and "test_tube" may be classes
        plain_test_names = (
            re.fullmatch(f"({'|'.join(_HELD_OUT)})[ _-]?{_SUFFIX}", test.name.lower()) for test in tests
        )
        if any(plain_test_names) or (trainings and tests and len(folders) <= len({*trainings, *tests}) + 1):
            raise _unclear(root, folders)
        return root, None
    held = next((folder for folder in tests if folder != training and class_counts[folder]), None)
    others = [folder for folder in folders if folder not in (training, held)]
    if any(folder not in tests and (class_counts[folder] or not held) for folder in others):
        raise _unclear(root, folders)
    if unlabelled := [folder.name for folder in others if not class_counts[folder]]:
        warn(f"Training on {training}, and leaving out {some(unlabelled)} beside it, for lack of class folders.")
    return training, held


def _unclear(root: Path, folders: list[Path]) -> PruneError:
    return PruneError(
        f"Cannot tell whether the folders of {root} ({some(folder.name for folder in folders)}) are classes or "
        f"splits. Each split needs a folder of its own, which holds only its class folders. To choose, pass --splits "
        "TRAIN,TEST, or --splits TRAIN to hold out a fifth of that, or --splits none if the folders are classes."
    )


def _require_clear_class_level(split: Path) -> None:
    """batch1/cat and siamese/2021 have the same form, and only the user knows which part is the class."""
    inside = {folder: [class_name(path.name) for path in image_folders(folder)] for folder in image_folders(split)}
    counts = Counter(name for names in inside.values() for name in names)
    if len(counts) == 1 and counts.keys().isdisjoint(class_name(folder.name) for folder in inside):
        return  # as in cat/images and dog/images: one name cannot be the classes
    counts.update(class_name(folder.name) for folder in inside)
    for folder, names in inside.items():
        if names and (not has_loose_images(folder) or sum(counts[name] > 1 for name in names) > 1):
            raise PruneError(
                f"Cannot tell whether the folders of {split}, such as {folder.name}, are the classes, or those inside "
                f"them, such as {names[0]}. Pass --class-level 1 for the first or --class-level 2 for the second. "
                "If the outer ones are splits, pass --splits TRAIN,TEST."
            )


def _splits_from_flag(root: Path, names: list[str]) -> tuple[Path, Path | None]:
    paths = [root / Path(name.strip()).expanduser() for name in names]
    for name, path in zip(names, paths, strict=True):
        if not name.strip() or not path.is_dir():
            choices = [folder.name for folder in image_folders(root)]
            raise PruneError(f"--splits names {name!r}, which is not a folder in {root}. {closest(name, choices)}")
    if len(paths) > 2 or (len(paths) == 2 and paths[0].samefile(paths[1])):
        raise PruneError("--splits takes the folder to train on, and perhaps one other to evaluate on: TRAIN,TEST.")
    return paths[0], paths[1] if paths[1:] else None


def _named_like(folders: list[Path], words: tuple[str, ...]) -> list[Path]:
    """Return the folders with one of the words in their name, as in seg_train or TestSet. Exact names come first."""
    patterns = [re.compile(f"(?<![a-z]){word}{_SUFFIX}(?![a-z])") for word in words]
    spaced = {folder: re.sub("(?<=[a-z])(?=[A-Z])", " ", folder.name).lower() for folder in folders}
    found = dict.fromkeys(folder for pattern in patterns for folder in spaced if pattern.search(spaced[folder]))
    return sorted(found, key=lambda folder: folder.name.lower() not in words)


def _skip_wrapper(folder: Path, level: int | None = None) -> Path:
    """Unpacking an archive often leaves photos/photos/CLASS. Without --class-level, the names may differ."""
    inner = image_folders(folder)
    is_wrapper = len(inner) == 1 and (inner[0].name == folder.name or (not level and len(image_folders(inner[0])) > 1))
    return inner[0] if is_wrapper and not has_loose_images(folder) else folder
