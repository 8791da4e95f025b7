"""Image files, which are decoded when a batch asks for them."""

import os
import re
from array import array
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import PruneError, brief
from ..utils import require

MOST_PIXELS = 80_000_000
LEAST_BRIGHTNESS = 64  # of 255 in a 16-bit file. Data of 14 bits or fewer stay below it.


class ImageFiles:
    """Indexed by a tensor, it gives [images, 3, size, size] as bytes.

    The names lie in one buffer, since a Python object for each would take more memory, in every worker.
    """

    def __init__(self, root: Path, size: int) -> None:
        self.root, self.size = root, size
        self._names, self._ends = bytearray(), array("q", [0])

    def append(self, name: str) -> None:
        self._names += os.fsencode(name)
        self._ends.append(len(self._names))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def name(self, index: int) -> bytes:
        return bytes(self._names[self._ends[index] : self._ends[index + 1]])

    def path(self, index: int) -> Path:
        return self.root / os.fsdecode(self.name(index))

    def __getitem__(self, indices: Tensor) -> Tensor:
        pictures = [np.asarray(self._read(index, self.size)) for index in indices.tolist()]
        return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2)

    def typical_side(self) -> int:
        """The median of the shorter sides, over a sample."""
        sample = range(0, len(self), -(-len(self) // 9))
        return int(np.median([min(self._read(index, None).size) for index in sample]))

    def _read(self, index: int, size: int | None) -> Any:
        path = self.path(index)
        pillow, operations = require("PIL.Image"), require("PIL.ImageOps")
        try:
            with pillow.open(path) as file:
                if file.width * file.height > MOST_PIXELS:  # the header says so, before anything is decoded
                    raise ValueError(f"it has {file.width} x {file.height} pixels, and the limit is {MOST_PIXELS:,}")
                if size:
                    file.draft(None, (2 * size, 2 * size))  # a large JPEG is decoded at a fraction of its size
                is_deep = file.mode[0] in "IF" or re.search(";16[BLN]", str(file.tile))
                image = operations.exif_transpose(file)
            image = (_eight_bits(image, path) if is_deep else image).convert("RGBA")
            image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image).convert("RGB")
            return operations.fit(image, (size, size)) if size else image
        except PruneError:
            raise
        except Exception as error:
            raise PruneError(f"Cannot read the image {path} ({brief(error)}). Repair, shrink or remove it.") from error


def _eight_bits(image: Any, path: Path) -> Any:
    """Only a file that fills 16 bits shows which value is white. Pillow has already reduced one with colours."""
    if image.mode != "F":
        grey = image.mode[0] == "I"
        values = np.asarray(image) >> 8 if grey else np.asarray(image.convert("RGB"))
        if values.min() >= 0 and LEAST_BRIGHTNESS <= values.max() <= 255:
            return require("PIL.Image").fromarray(values.astype(np.uint8)) if grey else image
    raise PruneError(
        f"The image {path} has more than 8 bits a channel, and does not show which value is white, so it would turn "
        "black or be clipped. Convert it, and any like it, to 8 bits on the scale that the model was trained with."
    )
