"""What the example did not use, but other code will: attributes, tensors and experts that must shrink all the same."""

import inspect
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any

import numpy as np
from torch import nn

from ..rules import Layer, LayerAxis
from ..utils import is_torchs, join
from .operators import Operand
from .stated import Classes

Boundaries = Mapping[tuple[str, bool], Operand]

# A value alone is no evidence, since a stride or a window may equal a width by chance.
_WIDTH = re.compile(
    r"_?((?P<input>in|input)|(?P<result>out|output)|num|n|embed|hidden)?_?(channels?|chs?|chans|planes|features|dim)"
    r"|hidden_size|d_model|(?P<groups>groups)"
)


def _methods(module: nn.Module) -> dict[str, FunctionType]:
    bases = [base for base in reversed(type(module).__mro__) if not base.__module__.startswith("torch.")]
    return {name: x for base in bases for name, x in vars(base).items() if isinstance(x, FunctionType)}


def other_forwards(module: nn.Module) -> list[Callable[..., Any]]:
    """Methods such as `forward_split` that can take the place of `forward`, and read an integer attribute."""
    methods, sizes = (
        _methods(module),
        {name for name, value in vars(module).items() if type(value) is int and value > 1},
    )
    main = methods.pop("forward", None)
    return [
        getattr(module, name)
        for name, method in (methods.items() if main else ())
        if "forward" in name and main and name not in main.__code__.co_names and sizes & set(method.__code__.co_names)
        if len(inspect.signature(method).parameters) == len(inspect.signature(main).parameters)
    ]


def named_widths(
    model: nn.Module, boundaries: Boundaries, classes: Classes, taken: Container[str]
) -> Iterator[tuple[str, np.ndarray]]:
    """Attributes that only other methods read, and that are named and valued as a module's input or output width."""
    for path, module in model.named_modules():
        if (path, False) not in boundaries and (path, True) not in boundaries:
            continue
        methods = (x for name, x in _methods(module).items() if name not in ("__init__", "extra_repr", "__repr__"))
        for name in sorted({name for method in methods for name in method.__code__.co_names} & vars(module).keys()):
            value, word = vars(module)[name], _WIDTH.fullmatch(name)
            if word and type(value) is int and join(path, name) not in taken:
                sides = [False] if word["input"] else [True] if word["result"] else [False, True]
                found = _widths([boundaries.get((path, side)) for side in sides], classes, value)
                if _agree(found) and (not word["groups"] or _is_depthwise(module, value)):
                    yield join(path, name), found[0]


def _is_depthwise(module: nn.Module, groups: int) -> bool:
    return any(
        getattr(x, "groups", 0) == groups == getattr(x, "in_channels", 0) for x in module.modules() if is_torchs(x)
    )


def untouched_parameters(
    model: nn.Module,
    boundaries: Boundaries,
    classes: Classes,
    axes: Mapping[LayerAxis, np.ndarray],
    taken: Container[str],
) -> Iterator[tuple[str, int, list[np.ndarray]]]:
    """Each with its dimension that has the length of some channels, and the roots of the nearest such channels."""
    ran = {path for path, _ in boundaries}
    for key, parameter in model.named_parameters():
        path, dims = key.rpartition(".")[0], [dim for dim, size in enumerate(parameter.shape) if size > 1]
        if key in taken or not dims or path not in ran:
            continue
        length = parameter.shape[dim := dims[-1]]
        inside = {
            axis: x for axis, x in axes.items() if len(x) == length and axis.layer.startswith(path and f"{path}.")
        }
        beside = [x for axis, x in inside.items() if axis.is_tensor and axis.layer.rpartition(".")[0] == path]
        at_ends = _widths([boundaries.get((path, side)) for side in (False, True)], classes, length)
        if found := at_ends or [x for x in beside or inside.values() if x.any()]:
            is_clear = _agree(found) and (at_ends or beside or len(dims) == 1)
            yield key, dim, found[:1] if is_clear else [*found, found[0]]


def _widths(operands: Sequence[Operand | None], classes: Classes, length: int) -> list[np.ndarray]:
    found = (classes.along(np.moveaxis(x.labels, d, 0)) for x in operands if x for d in range(x.labels.ndim))
    return [roots for roots in found if len(roots) == length]


def _agree(found: Sequence[np.ndarray]) -> bool:
    return bool(found) and all(np.array_equal(roots, found[0]) for roots in found)


def idle_experts(
    model: nn.Module,
    layers: Mapping[str, Layer],
    ran: Container[str],
    routers: Container[str],
    roots: Mapping[LayerAxis, np.ndarray],
) -> Iterator[tuple[LayerAxis, LayerAxis]]:
    """The outer axes of experts that no token was routed to, each with its twin in an expert that ran."""
    for path, experts in model.named_modules():
        if not isinstance(experts, nn.ModuleList | nn.ModuleDict) or path.rpartition(".")[0] not in routers:
            continue
        members = {
            name: [layer for key, layer in layers.items() if f"{key}.".startswith(f"{join(path, name)}.")]
            for name in experts._modules
        }
        busy = [own for own in members.values() if any(layer.name in ran for layer in own)]
        for own in (own for own in members.values() if own not in busy):
            ours = [axis for layer in own for axis in layer.axes]
            twins = ([axis for layer in other for axis in layer.axes] for other in busy)
            if theirs := next((axes for axes in twins if len(axes) == len(ours)), None):
                outside = np.concatenate([x for axis, x in roots.items() if axis not in theirs] or [np.zeros(0)])
                pairs = zip(ours, theirs, strict=True)
                yield from ((a, b) for a, b in pairs if a.spec.size == b.spec.size and np.isin(roots[b], outside).any())
