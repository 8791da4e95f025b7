"""Size attributes that the example did not read, but other methods will. They must shrink all the same."""

import re
from collections.abc import Container, Iterator, Mapping, Sequence

import numpy as np
from torch import nn

from ...layers.rules import LayerAxis
from ...runtime import is_torchs, join, own_methods
from ..operators import Operand
from ..sizes.size_attributes import Classes, Members, SizeAttributes
from .flow import Flow

Boundaries = Mapping[tuple[str, bool], Operand]

# A value alone is no evidence, since a stride or a window may equal a width by chance.
_WIDTH = re.compile(
    r"_?((?P<input>in|input)|(?P<result>out|output)|num|n|embed|hidden)?_?(channels?|chs?|chans|planes|features|dim)"
    r"|hidden_size|d_model|(?P<groups>groups)"
)
_NOT_READERS = ("__init__", "extra_repr", "__repr__")


def unreached_sizes(
    model: nn.Module, flow: Flow, used_sizes: Container[str] | None, classes: Classes, members: Members
) -> Members:
    """They follow the groups without shaping them."""
    known = {path for axis in members for path in axis.attributes}
    sizes = {} if used_sizes is None else dict(_named_widths(model, flow.boundaries, classes, used_sizes))
    sizes |= SizeAttributes([use for use in flow.sizes if use.is_aside], classes).follows
    sizes = {path: roots for path, roots in sizes.items() if path not in known and classes.is_even(roots)}
    return {LayerAxis.of_size(path, len(roots)): roots for path, roots in sizes.items()}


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


def _widths(operands: Sequence[Operand | None], classes: Classes, length: int) -> list[np.ndarray]:
    found = (classes.along(np.moveaxis(x.labels, d, 0)) for x in operands if x for d in range(x.labels.ndim))
    return [roots for roots in found if len(roots) == length]


def _agree(found: Sequence[np.ndarray]) -> bool:
    return bool(found) and all(np.array_equal(roots, found[0]) for roots in found)
