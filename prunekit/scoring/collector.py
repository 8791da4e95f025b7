"""A buffer between the hooks and the running statistics.

Adding each layer's values separately would launch many small kernels, so they wait here and are added together, to
`GradientStatistics` for the scores and to `InputStatistics` for repair.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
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

MAX_WAITING = 1 << 22  # floats in the buffer, which bounds the memory that scoring adds
AxisUnits = Mapping[LayerAxis, np.ndarray]  # the unit of each channel, with a second row if two groups cross


class _Entry(NamedTuple):
    units: Tensor
    values: Tensor  # [examples, channels], or [channels] where the examples cannot be told apart
    call: int  # which forward pass it is from, where several share a backward pass
    rows: Rows | None  # some of the layer's inputs, for repair


def end_pass(gradients: GradientStatistics | None, inputs: InputStatistics | None, recent: RecentInputs | None) -> None:
    """A backward pass that is not finite adds no scores, and its inputs do not count either."""
    is_finite = gradients.end_pass() if gradients else None
    if inputs:
        inputs.end_pass(is_finite)
    if recent:
        recent.end_pass(is_finite)


class Collector:
    """It lives for one window. Autograd graphs hold it weakly, so a graph that outlives the window adds nothing."""

    def __init__(
        self,
        gradients: GradientStatistics,
        inputs: InputStatistics | None,
        recent: RecentInputs | None,
        units: AxisUnits,
    ) -> None:
        self.gradients, self.inputs, self.recent = gradients, inputs, recent
        self.any_mode = False  # whether eval-mode passes count as training
        self.reads_frozen = False  # whether to ask for gradients even where no weight needs any
        self.backward_pass = -1
        together = from_host(np.concatenate([*map(np.ravel, units.values()), np.zeros(0, int)]), gradients.device)
        parts = together.split([own.size for own in units.values()])
        self.units = {axis: part.view(own.shape) for (axis, own), part in zip(units.items(), parts, strict=True)}
        self._flat = dict(zip(units, parts, strict=True))
        self._later: list[tuple[LayerAxis, Callable[[], Tensor], bool]] = []
        self._waiting: dict[LayerAxis, _Entry] = {}
        self._floats, self._is_training, self._has_pass = 0, False, False

    def add(self, axis: LayerAxis, repeat: int, values: Tensor, call: int, training: bool, *tensors: Tensor) -> None:
        """Take one layer's sums of input x gradient. `tensors` are those two, unless weights were read instead."""
        is_training = self._begin(training)
        if is_training != self._is_training or axis in self._waiting or self._floats > MAX_WAITING:
            self._add_waiting()
        self._is_training, (copies, count) = is_training, self.units[axis].shape
        if values.shape[-1] != count:  # the layer has several entries for each channel
            values = values.unflatten(-1, (repeat, count, -1)).sum((-3, -1))
        values = values.tile(copies) if copies > 1 else values
        source = Source.TRAINING if is_training else Source.OTHER_BACKWARD
        rows = self.inputs.sample(axis.layer, source, *tensors) if self.inputs and tensors else None
        self._waiting[axis] = _Entry(self._flat[axis], values, call, rows)
        self._floats += values.numel() + (rows.features.numel() if rows else 0)

    def add_later(self, axis: LayerAxis, values: Callable[[], Tensor], training: bool) -> None:
        """Take sums over the whole batch that are complete only once this backward pass has ended."""
        self._later.append((axis, values, self._begin(training)))

    def _begin(self, training: bool) -> bool:
        """Note that a backward pass is under way, and return whether it counts as training."""
        if not self._waiting:
            self._has_pass = True
            self.gradients.begin_pass()
            if self.recent:
                self.recent.begin_backward()
        self.backward_pass = backward_pass_id()
        # autograd.grad, as in a gradient penalty or a saliency map, need not be the loss's gradient.
        return (training or self.any_mode) and accumulates_gradients()

    def flush(self) -> None:
        self._add_waiting()
        later, self._later = self._later, []
        with torch.inference_mode(False), torch.no_grad():
            for axis, values, is_training in later:
                self.gradients.add(self._flat[axis], values(), 0, is_training)

    def _add_waiting(self) -> None:
        waiting, self._waiting, self._floats = self._waiting, {}, 0
        alike: dict[Any, list[_Entry]] = defaultdict(list)
        for entry in waiting.values():
            _, values, call, rows = entry
            alike[call, values.shape[:-1], values.dtype, values.device, rows and rows.kind].append(entry)
        for entries in alike.values():
            self._add_together(entries)

    def end_pass(self) -> None:
        if self._has_pass:  # every layer's forward hook comes here
            self.flush()
            end_pass(self.gradients, self.inputs, self.recent)
            self._has_pass = False

    @torch.inference_mode(False)
    @torch.no_grad()
    def _add_together(self, entries: Sequence[_Entry]) -> None:
        values = torch.cat([entry.values for entry in entries], -1)
        if self.inputs and (rows := [entry.rows for entry in entries if entry.rows]):
            weights = self.inputs.add(rows)  # below 1 for an example whose inputs are outliers
            if values.shape[:-1] == weights.shape[1:]:
                pairs = zip(weights[..., None], entries, strict=True)
                values.mul_(torch.cat([own.expand_as(entry.values) for own, entry in pairs], 1))
        self.gradients.add(torch.cat([entry.units for entry in entries]), values, entries[0].call, self._is_training)
