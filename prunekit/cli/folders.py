"""A folder of class folders, as people really keep them."""

import filecmp
import hashlib
from collections import defaultdict
from pathlib import Path

import torch
from tqdm import tqdm

from ..errors import PruneError, some, warn
from .data import Data, Split
from .images import ImageFiles, read_peaks
from .listing import class_name, entries, files_in, is_picture
from .splits import find_splits
from .workers import Workers


def load(
    root: Path, size: int, splits: str | None = None, level: int | None = None, white: float | None = None
) -> Data:
    """Listed, and then read once."""
    check(data := find(root, size, splits, level, white), Workers())
    return data


def find(
    root: Path, size: int, splits: str | None = None, level: int | None = None, white: float | None = None
) -> Data:
    """Either root/CLASS/..., or a folder of that kind for each split. No image is opened."""
    training, held = find_splits(root, splits, level)
    counts = _fill(files := ImageFiles(training, size, white), level)
    if len(counts) < 2:
        raise PruneError(f"{training} needs at least two class folders with images, as in {training}/cats/1.jpg.")
    classes = list(counts)
    everything = _split(files, counts, classes)
    if held is None:
        return Data(*everything.hold_out(0.2), classes, False, f"a fifth of {training}", _digest(files))
    held_counts = _fill(held_files := ImageFiles(held, size, white), level)
    if not held_counts:
        raise PruneError(f"{held} has no class folders with images, as in {held}/{classes[0]}/1.jpg. Choose another.")
    if unknown := held_counts.keys() - counts.keys():
        raise PruneError(
            f"{held} has classes that {training} lacks: {some(sorted(unknown))}. Rename or remove them. "
            f"If it has no labels, pass --splits {training.relative_to(root) if not splits else 'TRAIN'} alone."
        )
    flaws = []  # these go into the report, beside the accuracy
    if absent := counts.keys() - held_counts.keys():
        flaws.append(f"has no images of {some(sorted(absent))}")
    if copy := _copied_image(held_files, training):
        flaws.append(f"repeats training images such as {copy}")
    for flaw in flaws:
        warn(f"{held} {flaw}, so the accuracy on it may flatter the model.")
    source = f"{held}, which {' and '.join(flaws)}" if flaws else str(held)
    return Data(
        everything, _split(held_files, held_counts, classes), classes, False, source, _digest(files, held_files)
    )


def check(data: Data, workers: Workers) -> tuple[int, float]:
    """Read each file now, so that a corrupt one stops the run before any training.

    Returns how many files have more than 8 bits, and the brightest pixel among those as a share of white.
    """
    count, brightest = 0, 0.0
    for split in (data.train, data.held_out):
        if isinstance(files := split.images, ImageFiles):
            parts = split.indices.split(64)
            results = workers.results(files.task(read_peaks, indices) for indices in parts)
            for peaks in tqdm(results, "reading images", len(parts), leave=False, delay=1, unit="batch"):
                count, brightest = count + len(peaks), max([brightest, *peaks])
    return count, brightest


def _fill(files: ImageFiles, level: int | None) -> dict[str, int]:
    """Add the images below its root, class by class. Returns how many each class has."""
    root, folders, loose = files.root, [Path()], list[str]()
    for _ in range(level or 1):
        listed = {folder: entries(root / folder) for folder in folders}
        loose += [(folder / name).as_posix() for folder, (names, _) in listed.items() for name in names]
        folders = [folder / name for folder, (_, names) in listed.items() for name in names]
    classes, counts, others = defaultdict(list), {}, list[str]()
    for folder in folders:
        classes[class_name(folder.name)].append(folder)
    for label in sorted(classes):
        before, visited = len(files), set[Path]()
        for folder in classes[label]:
            for name in files_in(root / folder, visited):
                (files if is_picture(name) else others).append(f"{folder.as_posix()}/{name}")
        counts[label] = len(files) - before
    if others:
        warn(f"Leaving out files of {root} that are not images: {some(others, 3)}.")
    if unlabelled := list(filter(is_picture, loose)):
        warn(f"Leaving out images of {root} that are in no class folder: {some(unlabelled, 3)}.")
    if empty := [label for label, count in counts.items() if not count]:
        warn(f"Leaving out folders of {root} that hold no images: {some(empty)}.")
    return {label: count for label, count in counts.items() if count}


def _copied_image(held: ImageFiles, training: Path) -> Path | None:
    """From a sample, and only where a copy has kept its name."""
    for path in map(held.path, range(0, len(held), -(-len(held) // 100))):
        if (twin := training / path.relative_to(held.root)).is_file() and filecmp.cmp(path, twin, shallow=False):
            return twin
    return None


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
