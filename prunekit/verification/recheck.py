"""Prove a real cut at its own widths.

The proof at construction tries a few widths. Code that reads one, as in `y + x if y.shape == x.shape else y`, may take
another path at any of the rest.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from ..errors import brief, warn
from ..graph.example import Example
from ..graph.graph import Graph
from ..utils import map_tensors
from .probe import Probe, precise_probe

Fault = tuple[int, str]  # a group, and what goes wrong at its new width


class _Unchecked(Exception):
    pass


class Recheck:
    """It keeps a copy of the small batch that the model was proven on."""

    def __init__(self, model: nn.Module, example: Example, modes: Sequence[bool]) -> None:
        self._model, self._modes, self._device = model, modes, _device(model)
        self._example: Example | None = replace(example, value=example.copied())

    def __getstate__(self) -> dict[str, Any]:
        """A `forward` function may not pickle."""
        return vars(self) | ({"_example": None} if self._example and self._example.forward else {})

    def fault(self, graph: Graph, before: np.ndarray, after: np.ndarray) -> Fault | None:
        """`before` and `after` are masks of the units. What goes with a block is left out."""
        going = before & ~after & np.append(graph.widths(after), 0)[graph.group_of].astype(bool)
        if not going.any():
            return None
        graph = graph.at(before)
        graph = replace(graph, units={axis: graph.present(axis, before) for axis in graph.units})
        try:
            probes = (precise_probe(self._model, self._moved(), graph, training) for training in self._modes)
            return next(filter(None, (_first_fault(probe, going) for probe in probes)), None)
        except Exception as error:
            why = str(error) if isinstance(error, _Unchecked) else f"it fails on the example with {brief(error)}"
        warn(
            f"The model's code reads a width, and this cut could not be proven at its new widths: {why}. "
            "Make sure that no branch depends on a width, or make a new Pruner for the model as it is now."
        )
        return None

    def _moved(self) -> Example:
        if self._example is None:
            raise _Unchecked("a copied pruner has lost its `forward`")
        if (device := _device(self._model)) == self._device:
            return self._example
        return replace(self._example, value=map_tensors(lambda x: x.to(device), self._example.value))


def _first_fault(probe: Probe, going: np.ndarray) -> Fault | None:
    """Blames a group whose cut fails where the cuts of those before it pass."""
    numbers = np.unique(probe.graph.group_of[going]).tolist()

    def fault(count: int) -> str | None:
        return probe.fault(~(going & np.isin(probe.graph.group_of, numbers[:count])), thorough=False)

    if fault(len(numbers)) is None:
        return None
    if not (count := bisect_left(range(len(numbers)), True, key=lambda count: fault(count) is not None)):
        raise _Unchecked("its forward pass is not repeatable")
    return numbers[count - 1], str(fault(count))


def _device(model: nn.Module) -> Any:
    return next((parameter.device for parameter in model.parameters()), None)
