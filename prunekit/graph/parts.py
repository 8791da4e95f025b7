"""The records that a `Graph` is made of: its groups, residual blocks, mixtures of experts, and the layers to score."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..layers.rules import At, Layer, LayerAxis, Span

# The two reasons for which a group is locked as an output. Other parts compare `ChannelGroup.locked` with them.
RETURNED = "it is an output of the model"
UNREAD = "no layer reads it, so it is taken for an output of the model"


class BlockEnd(NamedTuple):
    """A module whose result reaches the residual sum."""

    module: str
    position: int  # the index of that result, if the module returns a tuple
    example_dim: int | None  # its batch dimension, if that is known
    dims: int


class Block(NamedTuple):
    """A residual branch: the `f` of `x + f(x)`."""

    module: str  # the innermost module that holds all its weights
    skips: Mapping[str, str]  # the modules that removal switches off, each with its marker from layers/removed.py
    tensors: Mapping[str, tuple[tuple[int, ...], tuple[int, ...]]]  # by key: the traced shape and memory order
    ends: Sequence[BlockEnd]  # there are several if the branch is a sum of parallel parts
    hosts: Sequence[str] = ()  # a module that stays, though the matrix products in its own code go with the branch


class Mixture(NamedTuple):
    """A module that routes each token to some of its experts."""

    module: str
    routers: Sequence[tuple[str, int]]  # the key of each weight that gives the experts' logits, and its dimension
    weights: Sequence[Sequence[str]]  # the keys of each expert's matrices; stacked experts all have the same ones
    members: Sequence[Block]  # the experts if they are modules, and empty if they are stacked
    is_sparse: bool  # false if every expert computes every token, so that fewer experts need fewer MACs


@dataclass(frozen=True)
class ChannelGroup:
    """A group, at the width that it had when it was traced."""

    name: str
    start: int  # the number of its first unit
    width: int
    channels_per_unit: int
    exact: bool
    locked: str | None  # why it cannot shrink, if so
    axes: Sequence[LayerAxis]
    suspects: Sequence[str]  # the source lines that rearrange its channels, to name if the proof fails
    least: int = 1  # the narrowest width that is known to work
    least_because: str = "it could not be proven with a single unit"
    block: Block | None = None
    fixed_by: str | None = None  # the line that is most likely to fail at another width, with advice
    multiple: int = 1  # a kernel fails unless the number of channels is a multiple of this
    is_colour: bool = False  # its channels go through a fixed colour transform

    @property
    def is_block(self) -> bool:
        """A block that was removed before tracing has no `block`, so this goes by the name."""
        return self.name.rsplit("#", 1)[0].endswith("(block)")

    @property
    def units(self) -> slice:
        return slice(self.start, self.start + self.width)


@dataclass(frozen=True)
class ConsumerInput:
    """An argument whose channels a layer mixes."""

    axis: LayerAxis
    port: At
    example_dim: int | None  # the batch dimension, if that is known
    dims: int


@dataclass(frozen=True)
class Consumer:
    """A layer that mixes channels, and so is where they are scored: at its arguments, or else at its weights."""

    layer: Layer
    readings: tuple[ConsumerInput, ...]
    weights: tuple[tuple[LayerAxis, Span], ...]
    hooked: bool  # false if the model calls its `.forward()` directly, so that no hook fires
    repeated: bool  # whether it may run more than once in a pass

    @property
    def axes(self) -> list[LayerAxis]:
        return list(dict.fromkeys([reading.axis for reading in self.readings] + [axis for axis, _ in self.weights]))
