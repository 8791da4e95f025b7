"""A folder of class folders, as people really keep them."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ..errors import PruneError, brief, some, warn
from ..utils import require
from .data import Data, Split

CACHED_BYTES, MOST_PIXELS, DEEPEST_FOLDER = 4 << 30, 80_000_000, 32
_HELD_OUT = ("val", "valid", "validation", "test", "testing")
_TRAINING = ("train", "training")
_PICTURES = set(".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm .avif".split())
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__"}


def load(root: Path, size: int) -> Data:
    """Either root/CLASS/..., or root/train/CLASS/... with an optional val or test beside it."""
    parts = {path.name.lower(): path for path in _visible(root) if path.is_dir()}
    training = next((parts[name] for name in _TRAINING if name in parts), None)
    # "train" may also be a class, among cars and boats. Then it holds pictures, not class folders.
    if not (training and _classes(training)):
        training, parts = root, {}
    pictures = _classes(training)
    if len(pictures) < 2:
        raise PruneError(f"{training} needs at least two class folders with images, as in {training}/cats/1.jpg.")
    classes = sorted(pictures)
    everything = _split(pictures, classes, size)
    for folder in (parts[name] for name in _HELD_OUT if name in parts):
        held = _classes(folder)
        if unknown := held.keys() - pictures.keys():
            raise PruneError(
                f"{folder} has classes that {training} lacks: {some(sorted(unknown))}. Rename or remove them."
            )
        if held:
            return Data(everything, _split(held, classes, size), classes, mirrors=True)
        warn(f"{folder} has no class folders with images, so it is not used.")
    return Data(*everything.hold_out(0.2), classes, mirrors=True)


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.name[0] != "." and path.name.lower() not in _CLUTTER)


def _classes(folder: Path) -> dict[str, list[Path]]:
    found, others = {}, []
    for place in filter(Path.is_dir, _visible(folder)):
        files = _files_in(place)
        others += [path for path in files if path.suffix.lower() not in _PICTURES]
        found[place.name] = [path for path in files if path.suffix.lower() in _PICTURES]
    if others:
        warn(f"Leaving out files that are not images: {some(others, 3)}.")
    if empty := [name for name, files in found.items() if not files]:
        warn(f"Leaving out folders of {folder} that hold no images: {some(empty)}.")
    return {name: files for name, files in found.items() if files}


def _files_in(folder: Path, depth: int = 0) -> list[Path]:
    """Its own, then those of its subfolders."""
    if depth > DEEPEST_FOLDER:
        raise PruneError(f"{folder} lies more than {DEEPEST_FOLDER} folders below its class. Move its images up.")
    paths = _visible(folder)
    below = [file for path in paths if path.is_dir() and not path.is_symlink() for file in _files_in(path, depth + 1)]
    return [path for path in paths if not path.is_dir()] + below


def _split(pictures: dict[str, list[Path]], classes: list[str], size: int) -> Split:
    files = _Files([path for paths in pictures.values() for path in paths], size)
    labels = torch.tensor([classes.index(name) for name, paths in pictures.items() for _ in paths])
    # Each file is read now, so that a corrupt one stops the run before any training.
    cache = len(labels) * 3 * size**2 <= CACHED_BYTES
    images = torch.empty(len(labels) if cache else 0, 3, size, size, dtype=torch.uint8)
    for indices in tqdm(torch.arange(len(labels)).split(256), "reading images", leave=False, delay=1):
        batch = files[indices]
        if cache:
            images[indices] = batch
    return Split.whole(images if cache else files, labels)


class _Files:
    def __init__(self, paths: list[Path], size: int) -> None:
        self.paths, self.size = paths, size

    def __getitem__(self, indices: Tensor) -> Tensor:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            pictures = list(pool.map(self._read, (self.paths[index] for index in indices.tolist())))
        return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2)

    def _read(self, path: Path) -> np.ndarray:
        pillow, operations = require("PIL.Image"), require("PIL.ImageOps")
        try:
            with pillow.open(path) as file:
                if file.width * file.height > MOST_PIXELS:  # the header says so, before anything is decoded
                    raise ValueError(f"it has {file.width} x {file.height} pixels, and the limit is {MOST_PIXELS:,}")
                image = operations.exif_transpose(file)
                if image.mode.startswith("I"):  # 16 bits, which convert() would clip to white
                    image = pillow.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
                image = image.convert("RGBA")
                image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image).convert("RGB")
                return np.asarray(operations.fit(image, (self.size, self.size)))
        except Exception as error:
            raise PruneError(f"Cannot read the image {path} ({brief(error)}). Repair, shrink or remove it.") from error
