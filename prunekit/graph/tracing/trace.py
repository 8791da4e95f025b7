"""A recorded run: ATen operators with their arguments, and marks where known layers, inputs and outputs come in."""

import linecache
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...layers.rules import At, Layer, LayerAxis

Port = tuple[LayerAxis | None, At | None]
_LIBRARIES = ("torch", "einops")  # of operators: the line to name is the one that calls them


class Ref(NamedTuple):
    """Stands for a tensor. Views of one another share a storage."""

    storage: int | None  # None for a constant, which no weight or floating-point input went into
    shape: tuple[int, ...]
    strides: tuple[int, ...] = ()
    offset: int = 0
    item_size: int = 0
    nonzeros: int | None = None  # of a sparse tensor


@dataclass(frozen=True)
class Fixed:
    """A tensor whose width is not ours to change."""

    reason: str


@dataclass(frozen=True)
class Output:
    """What the model returns."""


@dataclass(frozen=True)
class Stored:
    """A parameter or buffer."""

    key: str


@dataclass(frozen=True)
class Call:
    layer: Layer
    inputs: Sequence[Port]
    outputs: Sequence[Port]


@dataclass(frozen=True)
class Watched:
    """The result of a module that the user named."""

    name: str


class Factor(NamedTuple):
    """An integer attribute, or a tensor's length. A length that pk.adapt lets an attribute replace is both."""

    value: int
    path: str | None = None
    length: tuple[Ref, int] | None = None
    has_rule: bool = False


class Summand(NamedTuple):
    """A constant times some factors, over others."""

    value: int
    factors: tuple[Factor, ...] = ()
    divisors: tuple[Factor, ...] = ()


@dataclass(frozen=True)
class Sized:
    """The model's code gave this sum for the length of a dimension, or of a part of it.

    With no summands, the code used that length as a number, such as a scale.
    """

    summands: tuple[Summand, ...]
    dim: int
    part: tuple[int | None, int | None]
    place: "Place"


@dataclass(frozen=True)
class Follower:
    """A constant whose size along these dimensions came from attributes."""

    dims: tuple[int, ...]


@dataclass(frozen=True)
class Boundary:
    """The arguments or results of a module that has no rule."""

    module: str
    is_result: bool


Mark = Fixed | Output | Stored | Call | Watched | Sized | Follower | Boundary


class Role(Enum):
    MAIN = auto()
    INSIDE = (
        auto()
    )  # of a known layer that has further tensors: it couples them, but the layer's rule has the last word
    ASIDE = auto()  # another version of a module's `forward`: it only shows what attributes mean


class Place(NamedTuple):
    """The user's line, or else the torch layer, that called an operator."""

    file: str
    line: int
    layer: str | None
    function: tuple[str, str, int]  # its module and name, and the line within it: the same on another machine

    def __str__(self) -> str:
        return self.layer or quoted(self.file, self.line)


def quoted(file: str, line: int) -> str:
    return f"`{linecache.getline(file, line).strip()[:100]}` ({os.path.basename(file)}:{line})"


@dataclass(eq=False)
class Step:
    action: Any  # a mark or an operator
    inputs: list[Ref]  # each tensor among the arguments
    outputs: list[Ref]  # the floating-point results
    is_end: bool = False  # whether it matters even if nothing reads its results
    is_view: bool = False
    writes: bool = False  # in place
    args: Sequence[Any] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    is_counted: bool = True  # whether it belongs to the pass whose MACs count: the first call, in eval mode
    place: Place | None = None
    role: Role = Role.MAIN
    modules: tuple[str, ...] = ()  # those that are running, outermost first
    has_attribute_bounds: bool = False  # whether it is a slice at positions that attributes give

    @property
    def module(self) -> str:
        """The innermost that is running."""
        return self.modules[-1] if self.modules else ""

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [ref.shape for ref in self.outputs]


def can_carry(tensor: Tensor) -> bool:
    """Indices and masks are taken to fit whatever they meet, and the proof checks that."""
    return (
        (tensor.is_floating_point() or tensor.is_complex()) and tensor.layout == torch.strided and not tensor.is_nested
    )


def live_steps(steps: Sequence[Step]) -> list[Step]:
    """Without those that reach no layer, output or stored tensor, such as a norm that is only logged."""
    refs, storages, live = set[Ref](), set[int | None](), []
    for step in reversed(steps):
        if isinstance(step.action, Sized | Boundary):  # a note keeps nothing alive
            live.append(step)
        elif step.is_end or any(ref in refs if step.is_view else ref.storage in storages for ref in step.outputs):
            refs.update(step.inputs)
            storages.update(ref.storage for ref in step.inputs)
            live.append(step)
    return live[::-1]


@cache
def operator_name(operator: Any) -> str:
    """Such as `add` for every overload of `add` and `add_`, or `torchvision::roi_align`."""
    return operator.name().partition(".")[0].removeprefix("aten::").removesuffix("_")


def argument(operator: Any, args: Sequence[Any], kwargs: dict[str, Any], name: str) -> Any:
    """By its name in the schema. None if the operator has no such argument."""
    for position, parameter in enumerate(operator._schema.arguments):
        if parameter.name == name:
            return args[position] if position < len(args) else kwargs.get(name, parameter.default_value)
    return None


def package_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def is_users(frame: FrameType) -> bool:
    return package_of(frame) not in ("torch", "prunekit")


def caller(depth: int = 2) -> FrameType:
    """From inside a mode: the nearest frame that is outside torch, or is the `forward` of one of its layers."""
    frame = sys._getframe(depth)
    while frame.f_back and (package_of(frame) in _LIBRARIES or frame.f_code.co_name.startswith("__torch_")):
        if frame.f_code.co_name == "forward" and isinstance(frame.f_locals.get("self"), nn.Module):
            break
        frame = frame.f_back
    return frame


def place_of(frame: FrameType, names: dict[nn.Module, str]) -> Place:
    code, layer = frame.f_code, None
    if package_of(frame) in _LIBRARIES:
        module = frame.f_locals.get("self")
        layer = f"`{names.get(module, '')}` ({type(module).__name__})"  # type: ignore[arg-type]
    function = frame.f_globals.get("__name__", ""), code.co_name, frame.f_lineno - code.co_firstlineno
    return Place(code.co_filename, frame.f_lineno, layer, function)
