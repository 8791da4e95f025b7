"""Turns conv filters and feature maps into the small pictures that plots draw and reports store."""

import base64
import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def filter_image(weights: Tensor) -> Tensor:
    """A filter's strongest input channel, or all of a pointwise filter's weights in a square."""
    if weights[0].numel() > 1:
        return as_images(weights)[weights.flatten(1).norm(dim=1).argmax()]
    side = min(math.ceil(math.sqrt(len(weights))), 12)
    return F.pad(weights.flatten(), (0, side * side - len(weights))).view(side, side)


def as_images(maps: Tensor) -> Tensor:
    """Reshape to [count, height, width]: a sequence is one row, and a volume shows its middle slice."""
    return maps[:, None] if maps.dim() == 2 else maps[:, maps.shape[1] // 2] if maps.dim() == 4 else maps


def encode_tiles(tiles: Tensor, ranks: list[int]) -> dict[str, Any]:
    """All tiles share a scale, so that a faint unit looks faint. They become bytes, so that a report stays small."""
    tiles = tiles.nan_to_num(0, 0, 0)
    top = float(np.quantile(tiles.abs().numpy(), 0.99)) or float(tiles.abs().max()) or 1  # outliers would pale the rest
    levels = (127 * tiles / top).clamp(-127, 127).round().to(torch.int8)
    return {"ranks": ranks, "shape": list(tiles.shape), "int8": base64.b64encode(levels.numpy().tobytes()).decode()}
