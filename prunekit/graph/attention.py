"""An `Attention` says where the directions of some attention heads lie in a model's weights.

A head of size 64 has 64 *directions*. Direction i is entry i of its queries, keys and values, and the input of the
output projection that value i arrives at. `head_sizes.py` finds these records. The `Graph` gives each a group whose
units are directions, so that removing one unit makes every head of that attention narrower by one.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np


class Projection(NamedTuple):
    """The channels of a linear layer that are the queries, the keys or the values, or that read the heads' results."""

    layer: str
    weight: str  # its key
    dim: int  # the weight's dimension that holds these channels
    bias: str | None  # its key, if the bias has an entry for each of these channels
    channels: np.ndarray  # [key-value heads, heads that share one, head size]

    @property
    def places(self) -> list[tuple[str, int]]:
        """The key and the dimension of each tensor that holds the channels."""
        return [(self.weight, self.dim), *([(self.bias, 0)] if self.bias else [])]


class Attention(NamedTuple):
    module: str  # the innermost module that holds the four projections
    query: Projection
    key: Projection
    value: Projection
    output: Projection
    free: np.ndarray  # the directions that may be mixed and removed; those that rotary positions turn are not
    macs: float  # of its two products, for one example
    sizes: Mapping[str, int]  # the size attributes that are proportional to the head size, by path
    recorded: Sequence[str]  # the size attributes that a state dict must record once the heads are narrower
    scales: Sequence[str] = ()  # the attributes that hold the root of the head size, or its inverse
    power: float = 0  # the model divides its logits by this power of the head size, once `scales` are updated

    @property
    def projections(self) -> tuple[Projection, ...]:
        return self.query, self.key, self.value, self.output

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for projection in self.projections for key, _ in projection.places))

    @property
    def size(self) -> int:
        return self.query.channels.shape[-1]

    def gain(self, old: int, new: int) -> float:
        """The factor on the queries that keeps the softmax's scale when the head size goes from `old` to `new`."""
        return (new / old) ** self.power
