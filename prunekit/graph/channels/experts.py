"""Find the experts in a `ModuleList` or `ModuleDict` that got none of the example's tokens.

They must shrink like the experts that ran, so `partition` couples their input and output axes to those.
"""

from collections.abc import Container, Iterator, Mapping

import numpy as np
from torch import nn

from ...layers.rules import Layer, LayerAxis
from ...runtime import join


def idle_experts(
    model: nn.Module,
    layers: Mapping[str, Layer],
    ran: Container[str],
    routers: Container[str],
    roots: Mapping[LayerAxis, np.ndarray],
) -> Iterator[tuple[LayerAxis, LayerAxis]]:
    """Yield each axis by which an idle expert meets the model, with the same axis of an expert that ran."""
    for path, experts in model.named_modules():
        if not isinstance(experts, nn.ModuleList | nn.ModuleDict) or path.rpartition(".")[0] not in routers:
            continue
        busy, idle = list[list[LayerAxis]](), list[list[LayerAxis]]()  # the axes of each expert
        for name in experts._modules:
            axes = [x for key in layers if f"{key}.".startswith(f"{join(path, name)}.") for x in layers[key].axes]
            (busy if any(axis.layer in ran for axis in axes) else idle).append(axes)
        for ours in idle:
            if theirs := next((axes for axes in busy if len(axes) == len(ours)), None):
                outside = np.concatenate([x for axis, x in roots.items() if axis not in theirs] or [np.zeros(0)])
                pairs = zip(ours, theirs, strict=True)
                yield from ((a, b) for a, b in pairs if a.spec.size == b.spec.size and np.isin(roots[b], outside).any())
