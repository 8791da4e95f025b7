"""Decodes image files with Pillow when a batch asks for them, so that a folder of any size fits in memory."""

import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import PruneError, brief
from ...runtime import require
from .workers import Workers

MAX_PIXELS = 80_000_000  # a documented limit, which keeps one file from filling the memory
WHITE_OF_16_BITS = 65535


class ImageFiles:
    """Image files that are indexed like a tensor of shape [images, 3, size, size], with values from 0 to 255."""

    def __init__(self, root: Path, names: Iterable[str], size: int, white: float | None) -> None:
        self.root, self.size, self.white = root, size, white
        self.names = np.array([os.fsencode(name) for name in names])  # smaller than a Python object for each

    def paths(self, indices: Iterable[int]) -> list[Path]:
        return [self.root / os.fsdecode(self.names[int(index)]) for index in indices]

    def sample(self, count: int) -> list[Path]:
        """Return up to `count` evenly spaced files."""
        return self.paths(range(0, len(self.names), math.ceil(len(self.names) / count)))

    def __getitem__(self, indices: Tensor) -> Tensor:
        return torch.from_numpy(read_batch(self.paths(indices), self.size, self.white))

    def map(self, read: Callable[..., Any], batches: Iterable[Tensor], workers: Workers) -> Iterator[Any]:
        """Call `read_batch` or `read_peaks` in the workers, on each batch of indices."""
        return workers.map(partial(read, size=self.size, white=self.white), map(self.paths, batches))

    def typical_side(self) -> int:
        return int(np.median([min(_read(path, None, self.white).shape[:2]) for path in self.sample(9)]))


def read_batch(paths: list[Path], size: int, white: float | None) -> np.ndarray:
    return np.stack([_read(path, size, white) for path in paths]).transpose(0, 3, 1, 2)


def read_peaks(paths: list[Path], size: int, white: float | None) -> list[float]:
    """Return the brightest pixel of each file that has more than 8 bits a channel, as a share of white."""
    images = (_read(path, size, white) for path in paths)
    return [float(image.max()) / 255 for image in images if image.dtype != np.uint8]


def _read(path: Path, size: int | None, white: float | None) -> np.ndarray:
    """Return [height, width, 3], upright, laid on white and cropped to a square. Over 8 bits give floats."""
    pillow, operations = require("PIL.Image"), require("PIL.ImageOps")

    def cropped(image: Any) -> np.ndarray:
        return np.asarray(operations.fit(image, (size, size)) if size else image)

    try:
        with pillow.open(path) as file:
            if file.width * file.height > MAX_PIXELS:  # the header says so, before anything is decoded
                raise ValueError(f"it has {file.width} x {file.height} pixels, and the limit is {MAX_PIXELS:,}")
            if size:
                file.draft(None, (2 * size, 2 * size))  # a large JPEG is decoded at a fraction of its size
            low_tiles = _tiles_of_low_bytes(file)
            image = operations.exif_transpose(file)
        if image.mode[0] not in "IF" and not low_tiles:  # 8 bits a channel
            image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return cropped(image.convert("RGB"))
        values = np.atleast_3d(np.asarray(image, np.float32))
        if low_tiles:
            with pillow.open(path) as file:
                file.tile = low_tiles
                values = 256 * values + np.asarray(operations.exif_transpose(file))
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise PruneError(f"Cannot read the image {path} ({brief(error)}). Convert, repair or remove it.") from error
    colours = _scale_to_white(values[..., :3], white, path)
    if values.shape[2] == 4:  # an alpha channel
        colours = 1 - (1 - colours) * values[..., 3:] / WHITE_OF_16_BITS
    planes = [cropped(pillow.fromarray(255 * plane)).clip(0, 255) for plane in colours.transpose(2, 0, 1)]
    return np.stack(planes * (3 // len(planes)), 2)


def _tiles_of_low_bytes(file: Any) -> list[Any]:
    """Pillow keeps only the high bytes of 16-bit colour. Told the opposite byte order, it decodes the low ones."""
    opposite = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    tiles = []
    for tile in file.tile:
        layout, *others = tile[3] if isinstance(tile[3], tuple) and tile[3] else [tile[3]]
        if match := re.fullmatch("(RGB[AX]?;16)([BLN])", str(layout)):
            layout = match[1] + opposite[match[2]]
            arguments = (layout, *others) if others else layout
            tiles.append(tuple.__new__(type(tile), (*tile[:3], arguments)))  # a named tuple only from Pillow 11
    return tiles


def _scale_to_white(values: np.ndarray, white: float | None, path: Path) -> np.ndarray:
    white = white or WHITE_OF_16_BITS
    if not 0 <= values.min() <= values.max() <= white:
        raise PruneError(
            f"The image {path} has values from {values.min():g} to {values.max():g}, where 0 is black and {white:g} is "
            "white. Pass the value that is white as --white, and convert an image with negative or missing values."
        )
    return values / np.float32(white)
