"""Keeps groups above the widths at which torch itself computes wrongly. It is the last step of `analyse`."""

import math

import torch
from torch import Tensor, nn

from ...graph.example import Example
from ...graph.graph import Graph
from ...runtime import get_attribute, tensors_in

# With fewer inputs than one vector holds, oneDNN's kernel for the weight gradient of a strided 1x1 conv in
# channels_last writes past its workspace (uxlfoundation/oneDNN#6035). The gradient is wrong, or the process hangs.
_SAFE_INPUTS = {"AVX2": 8, "AVX512": 16}


def raise_floors(model: nn.Module, example: Example, graph: Graph) -> Graph:
    """Give a minimum width to each group that feeds a conv on which this fault could occur."""
    tensors = (*model.parameters(), *tensors_in(example.value))
    safe = _SAFE_INPUTS.get(torch.backends.cpu.get_cpu_capability())
    if not safe or not any(map(_is_channels_last, tensors)):
        return graph
    for axis, units in graph.units.items():
        if axis.spec.columns and _is_strided_pointwise(get_attribute(model, axis.layer)):
            constant, slopes = graph.extent(units)
            if not slopes:
                continue
            number, slope = max(slopes, key=lambda pair: pair[1] * graph.groups[pair[0]].width)
            least = min(math.ceil((safe - constant) / slope), graph.groups[number].width)
            if least > graph.groups[number].least:
                because = (
                    f"on this processor torch trains `{axis.layer}`, a strided 1x1 conv, wrongly with fewer than "
                    f"{safe} inputs in channels_last; the default memory format has no such floor"
                )
                graph = graph.with_groups({number: {"least": least, "least_because": because}})
    return graph


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.dim() in (4, 5) and tensor.stride(1) == 1 < tensor.stride(-1)


def _is_strided_pointwise(layer: nn.Module) -> bool:
    if not isinstance(layer, nn.Conv2d | nn.Conv3d) or max(layer.kernel_size) > 1 or max(layer.stride) == 1:
        return False
    return next(layer.parameters()).device.type == "cpu"
