"""Marks: the steps of a trace that are not ATen operators.

They say where tensors enter and leave the trace, where a layer with a rule ran, and which sizes the model's code used.
`Recorder` writes them, and `Flow` has a case for each.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ...layers.rules import At, Layer, LayerAxis
from .trace import Place, Ref

AxisPort = tuple[LayerAxis | None, At | None]  # both are None for a tensor that the layer's rule leaves out


class Fixed(NamedTuple):
    """A tensor whose width cannot change, such as the model's input."""

    reason: str


class Stored(NamedTuple):
    """A parameter, a buffer, or a plain tensor attribute that can be cut like one."""

    key: str


class SizedConstant(NamedTuple):
    """A constant whose size along these dimensions came from attributes, as in `torch.zeros(self.width)`."""

    dims: tuple[int, ...]


class LayerCall(NamedTuple):
    """A call of a layer with a rule. It has a port for each of the step's inputs and outputs."""

    layer: Layer
    inputs: Sequence[AxisPort]
    outputs: Sequence[AxisPort]


class Boundary(NamedTuple):
    """The arguments or results of a module that has no rule."""

    module: str
    is_result: bool


class Watched(NamedTuple):
    """The result of a module that the user named. With no name, it only keeps the steps before it in the trace."""

    name: str


class Output:
    """What the model returns."""


class Factor(NamedTuple):
    """An integer attribute, or a tensor's length. A length that pk.adapt lets an attribute replace is both."""

    value: int
    path: str | None = None  # the attribute's path from the model
    length: tuple[Ref, int] | None = None  # the tensor and its dimension
    has_rule: bool = False  # whether a layer's rule already keeps the attribute up to date


class Summand(NamedTuple):
    """One term of a size, such as `3 * self.width // self.heads`: its value, and the factors that went into it."""

    value: int
    factors: tuple[Factor, ...] = ()
    divisors: tuple[Factor, ...] = ()


class SizeArgument(NamedTuple):
    """The model's code passed this sum as the length of a dimension, or of the slice `part` of it.

    With no summands, the code used that length as a plain number, such as a scale.
    """

    summands: tuple[Summand, ...]
    dim: int
    part: tuple[int | None, int | None]
    place: Place
