"""A folder of class folders, as people really keep them."""

import filecmp
import hashlib
from pathlib import Path

import torch
from tqdm import tqdm

from ..errors import PruneError, some, warn
from .data import Data, Split
from .images import ImageFiles
from .splits import entries, files_in, find_splits, is_picture


def load(root: Path, size: int, splits: str | None = None) -> Data:
    """Listed, and then read once."""
    check(data := find(root, size, splits))
    return data


def find(root: Path, size: int, splits: str | None = None) -> Data:
    """Either root/CLASS/..., or a folder of that kind for each split. No image is opened."""
    training, held = find_splits(root, splits)
    files, counts = _listed(training, size)
    if len(counts) < 2:
        raise PruneError(f"{training} needs at least two class folders with images, as in {training}/cats/1.jpg.")
    classes = list(counts)
    everything = _split(files, counts, classes)
    if held is None:
        return Data(*everything.hold_out(0.2), classes, True, f"a fifth of {training}", _digest(files))
    held_files, held_counts = _listed(held, size)
    if not held_counts:
        raise PruneError(f"{held} has no class folders with images, as in {held}/{classes[0]}/1.jpg. Choose another.")
    if unknown := held_counts.keys() - counts.keys():
        raise PruneError(
            f"{held} has classes that {training} lacks: {some(sorted(unknown))}. Rename or remove them. "
            f"If it has no labels, pass --splits {training.relative_to(root) if not splits else 'TRAIN'} alone."
        )
    if absent := counts.keys() - held_counts.keys():
        warn(f"{held} has no images of {some(sorted(absent))}, so the accuracy says nothing of those.")
    _warn_of_copies(held_files, training)
    return Data(
        everything, _split(held_files, held_counts, classes), classes, True, str(held), _digest(files, held_files)
    )


def check(data: Data, workers: int = 0) -> None:
    """Read each file now, so that a corrupt one stops the run before any training."""
    for split in (data.train, data.held_out):
        parts = torch.arange(len(split)).split(64)
        for _ in tqdm(split.stream(parts, workers), "reading images", len(parts), leave=False, delay=1, unit="batch"):
            pass


def _listed(folder: Path, size: int) -> tuple[ImageFiles, dict[str, int]]:
    """The images, class by class, and how many each class has."""
    files, counts, others = ImageFiles(folder, size), {}, list[str]()
    loose, classes = entries(folder)
    for label in classes:
        before = len(files)
        for name in files_in(folder / label):
            (files if is_picture(name) else others).append(f"{label}/{name}")
        counts[label] = len(files) - before
    if others:
        warn(f"Leaving out files of {folder} that are not images: {some(others, 3)}.")
    if unlabelled := list(filter(is_picture, loose)):
        warn(f"Leaving out images of {folder} that are in no class folder: {some(unlabelled, 3)}.")
    if empty := [label for label, count in counts.items() if not count]:
        warn(f"Leaving out folders of {folder} that hold no images: {some(empty)}.")
    return files, {label: count for label, count in counts.items() if count}


def _warn_of_copies(held: ImageFiles, training: Path) -> None:
    """From a sample, and only where a copy has kept its name."""
    for path in map(held.path, range(0, len(held), -(-len(held) // 100))):
        if (twin := training / path.relative_to(held.root)).is_file() and filecmp.cmp(path, twin, shallow=False):
            return warn(f"{path} is a copy of {twin}. Evaluating on training images flatters a model, so remove such.")


def _split(files: ImageFiles, counts: dict[str, int], classes: list[str]) -> Split:
    numbers = {label: number for number, label in enumerate(classes)}
    labels = torch.tensor([numbers[label] for label in counts])
    return Split.whole(files, labels.repeat_interleave(torch.tensor(list(counts.values()))))


def _digest(*splits: ImageFiles) -> str:
    """Of each file's name and length, which change when images are added or classes trade names."""
    digest = hashlib.sha256()
    for files in splits:
        for index in range(len(files)):
            digest.update(b"%b\0%d\0" % (files.name(index), files.path(index).stat().st_size))
    return digest.hexdigest()
