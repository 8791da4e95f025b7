"""Random scores, as a baseline."""

import zlib

import numpy as np

from .criterion import ScoreInputs, criterion


@criterion("random")
def _random(inputs: ScoreInputs, number: int) -> np.ndarray:
    group = inputs.graph.groups[number]
    generator = np.random.default_rng([*inputs.seed, zlib.crc32(group.name.encode())])
    return generator.random(inputs.mask[group.units].sum())
