"""Experts in a list, of which the example's tokens reach only some."""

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
