"""The `Step`s that make up a trace, and helpers that name an operator and the source line that called it.

A step holds `Ref`s in place of tensors, so a trace keeps no activation alive.
"""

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

_LIBRARIES = ("torch", "einops")  # messages name the line that calls these, and no line inside them


class Ref(NamedTuple):
    """A tensor's place in memory, without its values. Views of one another share a storage number."""

    storage: int | None  # None for a constant, which no weight or floating-point input went into
    shape: tuple[int, ...]
    strides: tuple[int, ...] = ()
    offset: int = 0
    item_size: int = 0
    nonzeros: int | None = None  # how many entries a sparse tensor stores


class StepKind(Enum):
    MAIN = auto()
    INSIDE_LAYER = auto()  # within a layer that has tensors beyond its rule's: it couples labels, but locks none
    OTHER_FORWARD = auto()  # within a method like `forward_split`: it only shows which attributes are sizes


class Place(NamedTuple):
    """The line of the user's code, or else the torch layer, that called an operator."""

    file: str
    line: int
    layer: str | None
    function: tuple[str, str, int]  # module, function and line within it, which are the same on another machine

    def __str__(self) -> str:
        return self.layer or quoted(self.file, self.line)


def quoted(file: str, line: int) -> str:
    return f"`{linecache.getline(file, line).strip()[:100]}` ({os.path.basename(file)}:{line})"


@dataclass(eq=False)
class Step:
    """One ATen operator with its arguments, or one of the `marks`."""

    action: Any  # the operator or the mark
    inputs: list[Ref]  # each tensor among the arguments
    outputs: list[Ref]  # the floating-point results
    is_sink: bool = False  # whether it stays in the trace even if nothing reads its results
    is_view: bool = False
    writes: bool = False  # whether it works in place
    args: Sequence[Any] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    is_counted: bool = True  # whether its MACs count: only the main steps of the first call in eval mode do
    place: Place | None = None  # None for a mark
    kind: StepKind = StepKind.MAIN
    modules: tuple[str, ...] = ()  # the running modules that are not torch's own, outermost first
    has_attribute_bounds: bool = False  # whether it is a slice at positions that attributes give

    @property
    def module(self) -> str:
        return self.modules[-1] if self.modules else ""

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [ref.shape for ref in self.outputs]


def can_hold_channels(tensor: Tensor) -> bool:
    """Only dense floats get labels. Indices and masks are assumed to fit any width, and the proof checks that."""
    is_float = tensor.is_floating_point() or tensor.is_complex()
    return is_float and tensor.layout == torch.strided and not tensor.is_nested


def is_integer_vector(tensor: Tensor) -> bool:
    """Whether a stored tensor could hold one integer for each channel, as a quantiser's zero points do."""
    is_dense = tensor.layout == torch.strided and not tensor.is_nested and not can_hold_channels(tensor)
    return is_dense and sum(size > 1 for size in tensor.shape) == 1


@cache
def reads_integers_as_values(operator: Any) -> bool:
    """Other operators take them for positions."""
    name = operator_name(operator)
    return torch.Tag.pointwise in operator.tags or name == "_to_copy" or "fake_quantize" in name


@cache
def operator_name(operator: Any) -> str:
    """Return a name such as `add`, for every overload of `add` and `add_`, or `torchvision::roi_align`."""
    return operator.name().partition(".")[0].removeprefix("aten::").removesuffix("_")


def argument(operator: Any, args: Sequence[Any], kwargs: dict[str, Any], name: str) -> Any:
    """Return an operator's argument by its name in the schema, or None if the schema has no such name."""
    for position, parameter in enumerate(operator._schema.arguments):
        if parameter.name == name:
            return args[position] if position < len(args) else kwargs.get(name, parameter.default_value)
    return None


def package_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def is_users(frame: FrameType) -> bool:
    return package_of(frame) not in ("torch", "prunekit")


def caller(depth: int = 2) -> FrameType:
    """From inside a torch mode, find the nearest frame that is outside torch or is a torch layer's `forward`."""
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
