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
from ..graph.snapshots import guarded
from ..runtime.devices import raise_if_out_of_memory
from ..utils import map_tensors
from .probe import Probe, precise_probe

Fault = tuple[int, str]  # a group, and what goes wrong at its new width


class _Unchecked(Exception):
    pass


class Recheck:
    """It keeps a copy of the small batch that the model was proven on."""

    each_cut = True  # otherwise it serves only once the model's layers have changed

    def __init__(self, model: nn.Module, example: Example, modes: Sequence[bool], each_cut: bool) -> None:
        self._model, self._modes, self._device, self.each_cut = model, modes, _device(model), each_cut
        self._example: Example | None = replace(example, value=example.copied())

    def __getstate__(self) -> dict[str, Any]:
        """A `forward` function may not pickle, and the user's data is stored only where every cut needs it."""
        is_kept = self.each_cut and self._example and not self._example.forward
        return vars(self) | ({} if is_kept else {"_example": None})

    def fault(self, graph: Graph, before: np.ndarray, after: np.ndarray) -> Fault | None:
        """`before` and `after` are masks of the units. What goes with a block is left out."""
        try:
            return self._fault(graph, before, after)
        except _Unchecked as error:
            warn(
                f"The model's code reads a width, and this cut could not be proven at its new widths: {error}. "
                "Make sure that no branch depends on a width, or make a new Pruner for the model as it is now."
            )
        return None

    def any_fault(self, graph: Graph, before: np.ndarray, after: np.ndarray) -> str | None:
        """For a model that has changed, where a proof that cannot run is a fault too."""
        try:
            fault = self._fault(graph, before, after)
        except _Unchecked as error:
            return str(error)
        return fault and f"with fewer channels in `{graph.groups[fault[0]].name}`, {fault[1]}"

    def _fault(self, graph: Graph, before: np.ndarray, after: np.ndarray) -> Fault | None:
        going = before & ~after & np.append(graph.widths(after), 0)[graph.group_of].astype(bool)
        if not going.any():
            return None
        graph = graph.at(before)
        graph = replace(graph, units={axis: graph.present(axis, before) for axis in graph.units})
        probes = (precise_probe(self._model, self._moved(), graph, training) for training in self._modes)
        try:
            return guarded(self._model, lambda: next(filter(None, (_first_fault(x, going) for x in probes)), None))
        except _Unchecked:
            raise
        except Exception as error:
            raise_if_out_of_memory(error)
            raise _Unchecked(f"it fails on the example with {brief(error)}") from error

    def _moved(self) -> Example:
        if self._example is None:
            raise _Unchecked("a copied pruner has lost its `forward` or its example")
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
