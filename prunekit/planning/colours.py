"""Marks the groups that hold an image's colours on either side of a fixed transform, such as EDSR's MeanShift.

Such a channel has a low score for its cost, but the model needs every colour, so `limits.py` keeps planning off them.
"""

import torch
from torch import Tensor, nn

from ..graph.graph import Graph
from ..layers.rules import Span
from ..runtime import get_attribute

COLOURS, MAX_COLOURS = 3, 4  # RGB and RGBA


def mark_colours(model: nn.Module, graph: Graph) -> Graph:
    changes = {}
    for number, group in enumerate(graph.groups):
        spans = (span for axis in group.axes for span in axis.spans if span.role != "other")
        if not group.locked and any(_is_fixed_transform(model, span, group.width) for span in spans):
            changes[number] = {"is_colour": True}
    return graph.with_groups(changes) if changes else graph


def _is_fixed_transform(model: nn.Module, span: Span, width: int) -> bool:
    weight = get_attribute(model, span.key)
    if width < 2 or weight.shape[:2] != (width, width) or weight.numel() != width**2:
        return False
    if weight.dim() == 2:
        return width == COLOURS and not weight.requires_grad
    if width > MAX_COLOURS:
        return not weight.requires_grad and _is_diagonal(weight)
    # Being diagonal is enough here, since old code sets `requires_grad` on the module, to no effect.
    return not weight.requires_grad or _is_diagonal(weight)


def _is_diagonal(weight: Tensor) -> bool:
    if type(weight.data) is not Tensor or weight.is_meta:  # reading a shard needs every rank
        return False
    return torch.equal(weight.flatten(1) != 0, torch.eye(len(weight), dtype=torch.bool, device=weight.device))
