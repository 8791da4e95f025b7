"""Builds `Data` from a folder of class folders, and warns of the files that it leaves out."""

import filecmp
import hashlib
import itertools
import os
from collections import defaultdict
from pathlib import Path

import torch
from tqdm import tqdm

from ...errors import PruneError, some, warn
from .images import ImageFiles, read_peaks
from .layout import find_splits
from .listing import class_name, entries, files_in, is_image
from .splits import Data, Split
from .workers import Workers


def load(
    root: Path, size: int, splits: str | None = None, level: int | None = None, white: float | None = None
) -> Data:
    """List the images without opening any. The arguments are --data, --size, --splits, --class-level and --white."""
    training, held = find_splits(root, splits, level)
    training_names = _images_by_class(training, level)
    classes = list(training_names)
    if len(classes) < 2:
        raise PruneError(f"{training} needs at least two class folders with images, as in {training}/cats/1.jpg.")

    def labelled(folder: Path, names: dict[str, list[str]]) -> tuple[ImageFiles, Split]:
        files = ImageFiles(folder, itertools.chain(*names.values()), size, white)
        counts = torch.tensor([len(names.get(label, ())) for label in classes])
        return files, Split.whole(files, torch.arange(len(classes)).repeat_interleave(counts))

    files, train = labelled(training, training_names)
    if held is None:
        return Data(*train.hold_out(0.2), classes, False, f"a fifth of {training}", _digest(files))
    held_names = _images_by_class(held, level)
    if not held_names:
        raise PruneError(f"{held} has no class folders with images, as in {held}/{classes[0]}/1.jpg. Choose another.")
    if unknown := held_names.keys() - classes:
        raise PruneError(
            f"{held} has classes that {training} lacks: {some(sorted(unknown))}. Rename or remove them. "
            f"If it has no labels, pass --splits {training.relative_to(root) if not splits else 'TRAIN'} alone."
        )
    held_files, held_out = labelled(held, held_names)
    flaws = []  # these go into the report, beside the accuracy
    if absent := classes - held_names.keys():
        flaws.append(f"has no images of {some(sorted(absent))}")
    if copy := _find_copied_image(held_files, training):
        flaws.append(f"repeats training images such as {copy}")
    for flaw in flaws:
        warn(f"{held} {flaw}, so the accuracy on it may flatter the model.")
    source = f"{held}, which {' and '.join(flaws)}" if flaws else str(held)
    return Data(train, held_out, classes, False, source, _digest(files, held_files))


def read_all(data: Data, workers: Workers) -> list[float]:
    """Decode every file, so that a corrupt one stops the run before any training. Return what `read_peaks` finds."""
    peaks = []
    for split in (data.train, data.held_out):
        if isinstance(split.images, ImageFiles):
            batches = split.indices.split(64)
            results = split.images.map(read_peaks, batches, workers)
            for found in tqdm(results, "reading images", len(batches), leave=False, delay=1, unit="batch"):
                peaks += found
    return peaks


def _images_by_class(root: Path, level: int | None) -> dict[str, list[str]]:
    """Return the relative paths of each class's images, with the classes in sorted order."""
    folders, loose = [Path()], list[str]()
    for _ in range(level or 1):
        listed = {folder: entries(root / folder) for folder in folders}
        loose += [(folder / name).as_posix() for folder, (names, _) in listed.items() for name in names]
        folders = [folder / name for folder, (_, names) in listed.items() for name in names]
    files, visited = defaultdict[str, list[str]](list), defaultdict[str, set[Path]](set)
    for folder in folders:
        label = class_name(folder.name)
        files[label] += [f"{folder.as_posix()}/{name}" for name in files_in(root / folder, visited[label])]
    images = {label: list(filter(is_image, files[label])) for label in sorted(files)}
    if others := [name for label in images for name in files[label] if not is_image(name)]:
        warn(f"Leaving out files of {root} that are not images: {some(others, 3)}.")
    if unlabelled := list(filter(is_image, loose)):
        warn(f"Leaving out images of {root} that are in no class folder: {some(unlabelled, 3)}.")
    if empty := [label for label, names in images.items() if not names]:
        warn(f"Leaving out folders of {root} that hold no images: {some(empty)}.")
    return {label: names for label, names in images.items() if names}


def _find_copied_image(held: ImageFiles, training: Path) -> Path | None:
    """Look in a sample of the held-out images for one that is also a training image of the same name."""
    for path in held.sample(100):
        twin = training / path.relative_to(held.root)
        if twin.is_file() and filecmp.cmp(path, twin, shallow=False):
            return twin
    return None


def _digest(*splits: ImageFiles) -> str:
    """Hash each file's name and length, which change when images are added or classes trade names."""
    digest = hashlib.sha256()
    for files in splits:
        for name in files.names:
            digest.update(b"%b\0%d\0" % (name, (files.root / os.fsdecode(name)).stat().st_size))
    return digest.hexdigest()
