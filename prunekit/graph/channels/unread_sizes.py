"""Find the size attributes that the example did not read, but that other methods will.

They must shrink all the same. `grouping` lets them follow the groups, but they have no say in how those are formed.
"""

import re
from collections.abc import Iterator

import numpy as np
from torch import nn

from ...layers.rules import LayerAxis
from ...runtime import is_torchs, join, own_methods
from ..sizes.size_attributes import AxisRoots, RootMap, SizeAttributes
from ..tracing.marks import Boundary
from ..tracing.recording import Usage
from .flow import Flow
from .partition import Partition

# A value alone is no evidence, since a stride or a window may equal a width by chance.
_WIDTH = re.compile(
    r"_?((?P<input>in|input)|(?P<result>out|output)|num|n|embed|hidden)?_?(channels?|chs?|chans|planes|features|dim)"
    r"|hidden_size|d_model|(?P<groups>groups)"
)
_NOT_READERS = ("__init__", "extra_repr", "__repr__")


def unread_sizes(model: nn.Module, flow: Flow, usage: Usage, partition: Partition) -> AxisRoots:
    """Return an axis for each such attribute. The evidence is its name, or its use in a method like `forward_split`."""
    root_map, known = partition.root_map, {path for axis in partition.axis_roots for path in axis.attributes}
    sizes = {} if usage.used_sizes is None else dict(_named_widths(model, flow, root_map, usage.used_sizes))
    sizes |= SizeAttributes([use for use in flow.sizes if use.in_other_forward], root_map).follows
    sizes = {path: roots for path, roots in sizes.items() if path not in known and root_map.is_even(roots)}
    return {LayerAxis.of_size(path, len(roots)): roots for path, roots in sizes.items()}


def _named_widths(model: nn.Module, flow: Flow, root_map: RootMap, used: set[str]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the unused attributes whose name and value say that they are a module's input or output width."""
    firsts = {boundary: operands[0].labels for boundary, operands in flow.boundaries if operands[0]}
    for path, module in model.named_modules():
        argument, result = (firsts.get(Boundary(path, is_result)) for is_result in (False, True))
        if argument is None and result is None:
            continue
        methods = (x for name, x in own_methods(type(module)).items() if name not in _NOT_READERS)
        for name in sorted({name for method in methods for name in method.__code__.co_names} & vars(module).keys()):
            value, word = vars(module)[name], _WIDTH.fullmatch(name)
            if word and type(value) is int and join(path, name) not in used:
                sides = [argument] if word["input"] else [result] if word["result"] else [argument, result]
                found = [
                    x for side in sides if side is not None for x in root_map.along_each_dim(side) if len(x) == value
                ]
                agree = bool(found) and all(np.array_equal(roots, found[0]) for roots in found)
                if agree and (not word["groups"] or _is_depthwise(module, value)):
                    yield join(path, name), found[0]


def _is_depthwise(module: nn.Module, groups: int) -> bool:
    return any(
        getattr(x, "groups", 0) == groups == getattr(x, "in_channels", 0) for x in module.modules() if is_torchs(x)
    )
