"""What the example did not use, but other code will: attributes and parameters that must shrink all the same."""

import re
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence

import numpy as np
from torch import nn

from ..rules import LayerAxis
from ..utils import is_torchs, join, own_methods
from .flow import Flow
from .operators import Operand
from .stated import Classes, Members, StatedSizes

Boundaries = Mapping[tuple[str, bool], Operand]

# A value alone is no evidence, since a stride or a window may equal a width by chance.
_WIDTH = re.compile(
    r"_?((?P<input>in|input)|(?P<result>out|output)|num|n|embed|hidden)?_?(channels?|chs?|chans|planes|features|dim)"
    r"|hidden_size|d_model|(?P<groups>groups)"
)
_NOT_READERS = ("__init__", "extra_repr", "__repr__")


def unreached_axes(
    model: nn.Module, flow: Flow, used_sizes: Container[str] | None, classes: Classes, members: Members
) -> tuple[Members, dict[str, list[np.ndarray]]]:
    """Those that follow the groups without shaping them; and the parameters that could follow one of several."""
    known = {path for axis in members for path in axis.attributes}
    sizes = {} if used_sizes is None else dict(_named_widths(model, flow.boundaries, classes, used_sizes))
    sizes |= StatedSizes([use for use in flow.sizes if use.is_aside], classes).follows
    axes = {LayerAxis.of_size(path, len(roots)): roots for path, roots in sizes.items() if path not in known}
    taken = flow.touched | {flow.canonical.get(span.key, span.key) for axis in members for span in axis.spans}
    unsure = {}
    for key, dim, found, is_clear in _untouched_parameters(model, flow.boundaries, classes, members, taken):
        if is_clear:
            axes[LayerAxis.of_tensor(key, dim, len(found[0]))] = found[0]
        else:
            unsure[key] = found
    widths = np.bincount(classes.group_of[classes.group_of >= 0])
    return {axis: roots for axis, roots in axes.items() if _is_even(roots, classes.group_of, widths)}, unsure


def _is_even(roots: np.ndarray, group_of: np.ndarray, widths: np.ndarray) -> bool:
    """Whether it holds all the units of each of its groups, and equally often."""
    distinct, counts = np.unique(roots[group_of[roots] >= 0], return_counts=True)
    alike = Counter(zip(group_of[distinct], counts, strict=True))
    return all(units == widths[group] for (group, _), units in alike.items())


def _named_widths(
    model: nn.Module, boundaries: Boundaries, classes: Classes, taken: Container[str]
) -> Iterator[tuple[str, np.ndarray]]:
    """Attributes that only other methods read, and that are named and valued as a module's input or output width."""
    for path, module in model.named_modules():
        if (path, False) not in boundaries and (path, True) not in boundaries:
            continue
        methods = (x for name, x in own_methods(type(module)).items() if name not in _NOT_READERS)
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


def _untouched_parameters(
    model: nn.Module,
    boundaries: Boundaries,
    classes: Classes,
    axes: Mapping[LayerAxis, np.ndarray],
    taken: Container[str],
) -> Iterator[tuple[str, int, list[np.ndarray], bool]]:
    """Each with a dimension, the nearest channels of that length, and whether it is clear that it holds them."""
    ran = {path for path, _ in boundaries}
    for key, parameter in model.named_parameters():
        path, dims = key.rpartition(".")[0], [dim for dim, size in enumerate(parameter.shape) if size > 1]
        if key in taken or not dims or path not in ran:
            continue
        inside = {axis: x for axis, x in axes.items() if axis.layer.startswith(path and f"{path}.")}
        beside = [x for axis, x in inside.items() if axis.is_tensor and axis.layer.rpartition(".")[0] == path]
        for dim in reversed(dims):
            length = parameter.shape[dim]
            near = _widths([boundaries.get((path, side)) for side in (False, True)], classes, length)
            near = near or [x for x in beside if len(x) == length]
            if found := near or [x for x in inside.values() if len(x) == length and (classes.group_of[x] >= 0).any()]:
                yield key, dim, found, _agree(found) and dim == dims[-1] and bool(near or len(dims) == 1)
                break


def _widths(operands: Sequence[Operand | None], classes: Classes, length: int) -> list[np.ndarray]:
    found = (classes.along(np.moveaxis(x.labels, d, 0)) for x in operands if x for d in range(x.labels.ndim))
    return [roots for roots in found if len(roots) == length]


def _agree(found: Sequence[np.ndarray]) -> bool:
    return bool(found) and all(np.array_equal(roots, found[0]) for roots in found)
