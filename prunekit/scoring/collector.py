"""What the hooks read waits here, so that the work on many layers takes few operators."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..layers.rules import LayerAxis
from ..runtime.autograd import accumulates_gradients, backward_pass_id
from ..runtime.devices import from_host
from .gradients import GradientStatistics
from .input_statistics import InputStatistics, Rows, Source
from .recent_inputs import RecentInputs

MAX_WAITING = 1 << 21  # floats
AxisUnits = Mapping[LayerAxis, np.ndarray]


class _Entry(NamedTuple):
    units: Tensor
    values: Tensor  # [examples, channels], or [channels] where the examples cannot be told apart
    turn: int
    rows: Rows | None


def end_pass(gradients: GradientStatistics | None, inputs: InputStatistics | None, recent: RecentInputs | None) -> None:
    """A backward pass that is not finite adds no scores, and its inputs do not count either."""
    is_finite = gradients.end_pass() if gradients else None
    if inputs:
        inputs.end_pass(is_finite)
    if recent:
        recent.end_pass(is_finite)


class Collector:
    """One scoring window. Graphs hold it weakly, so that one which outlives the window feeds nothing."""

    def __init__(
        self,
        gradients: GradientStatistics,
        inputs: InputStatistics | None,
        recent: RecentInputs | None,
        units: AxisUnits,
    ) -> None:
        self.gradients, self.inputs, self.recent = gradients, inputs, recent
        self.any_mode = False  # whether eval-mode passes count as training
        self.backward_pass = -1
        together = from_host(np.concatenate([*units.values(), np.zeros(0, int)]), gradients.device)
        parts = together.split(list(map(len, units.values())))
        self.units = dict(zip(units, parts, strict=True))
        self._waiting: dict[LayerAxis, _Entry] = {}
        self._floats, self._counts = 0, False

    def add(self, axis: LayerAxis, repeat: int, values: Tensor, turn: int, training: bool, *seen: Tensor) -> None:
        """`seen` is the layer's input and its gradient, if it has one."""
        # autograd.grad, as in a gradient penalty or a saliency map, need not be the loss's gradient.
        counts = (training or self.any_mode) and accumulates_gradients()
        if counts != self._counts or axis in self._waiting or self._floats > MAX_WAITING:
            self.flush()
        if not self._waiting:
            self.gradients.begin_pass()
            if self.recent:
                self.recent.begin_backward()
        self.backward_pass, self._counts, units = backward_pass_id(), counts, self.units[axis]
        if values.shape[-1] != len(units):
            values = values.unflatten(-1, (repeat, len(units), -1)).sum((-3, -1))
        source = Source.TRAINING if counts else Source.OTHER_BACKWARD
        rows = self.inputs.sample(axis.layer, source, *seen) if self.inputs and seen else None
        self._waiting[axis] = _Entry(units, values, turn, rows)
        self._floats += values.numel() + (rows.features.numel() if rows else 0)

    def flush(self) -> None:
        waiting, self._waiting, self._floats = self._waiting, {}, 0
        alike: dict[Any, list[_Entry]] = defaultdict(list)
        for entry in waiting.values():
            _, values, turn, rows = entry
            alike[turn, values.shape[:-1], values.dtype, values.device, rows and rows.kind].append(entry)
        for entries in alike.values():
            self._add_together(entries)

    def end_pass(self) -> None:
        self.flush()
        end_pass(self.gradients, self.inputs, self.recent)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _add_together(self, entries: Sequence[_Entry]) -> None:
        values = torch.cat([entry.values for entry in entries], -1)
        if self.inputs and (rows := [entry.rows for entry in entries if entry.rows]):
            weights = self.inputs.add(rows)
            if values.shape[:-1] == weights.shape[1:]:
                pairs = zip(weights[..., None], entries, strict=True)
                values.mul_(torch.cat([own.expand_as(entry.values) for own, entry in pairs], 1))
        self.gradients.add(torch.cat([entry.units for entry in entries]), values, entries[0].turn, self._counts)
