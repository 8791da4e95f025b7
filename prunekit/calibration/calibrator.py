"""When the hooks are on, and what they have gathered since the last prune."""

import weakref
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import nn

from ..graph.graph import Graph
from ..runtime.ranks import Ranks
from .attachment import Attachment
from .gradients import GradientStatistics, Statistic
from .hooks import Collector, ConsumerHooks, pooled_units
from .inputs import InputStatistics, Source
from .layout import layouts_of


@dataclass(eq=False)
class Calibrator:
    """Nothing in the model refers to this or to the pruner, so that dropping the pruner can end it."""

    model: nn.Module
    graph: Graph
    statistic: Statistic | None
    repair: bool | None
    scaler: Any
    ranks: Ranks
    gradients: GradientStatistics | None = None
    inputs: InputStatistics | None = None
    _collector: Collector | None = None
    _hooks: dict[ConsumerHooks, Attachment] = field(default_factory=dict)

    def emptied(self, **changes: Any) -> "Calibrator":
        return replace(self, gradients=None, inputs=None, _collector=None, _hooks={}, **changes)

    def attach(self, mask: np.ndarray, groups: set[int], by_step: bool, any_mode: bool) -> None:
        if self.statistic is None:
            return
        gradients = self.begin_gradients()
        if not self._hooks:
            hooks = [ConsumerHooks(self.graph, consumer) for consumer in self.graph.consumers]
            self._hooks = {each: each.attachment(self.model) for each in hooks}
        if self._collector is None:
            hooks = [each for each in self._hooks if each.groups & groups]
            units = {axis: self.graph.present(axis, mask) % len(mask) for each in hooks for axis in each.consumer.axes}
            self._collector = Collector(gradients, self.begin_inputs(mask, groups), units)
            for each in hooks:
                each.collector = weakref.ref(self._collector)
                self._hooks[each].attach()
        gradients.by_step, self._collector.any_mode = by_step, any_mode

    def begin_gradients(self) -> GradientStatistics:
        assert self.statistic
        if self.gradients is None:
            device, pooled = next(self.model.parameters()).device, pooled_units(self.graph)
            self.gradients = GradientStatistics(pooled, self.statistic, device, self.scaler, self.ranks.count)
        return self.gradients

    def begin_inputs(self, mask: np.ndarray, groups: set[int]) -> InputStatistics | None:
        if self.inputs is None and self.repair is not False:
            layouts = layouts_of(self.model, self.graph, mask, groups, full=bool(self.repair))
            self.inputs = InputStatistics(self.model, layouts, self.ranks.count, forward=bool(self.repair))
        return self.inputs

    def detach(self) -> None:
        """Remove the hooks, and keep the statistics."""
        for each, attachment in self._hooks.items() if self._collector else ():
            attachment.detach()
            each.collector = lambda: None
        self._collector = None

    def clear(self) -> None:
        self.detach()
        self.gradients = self.inputs = None

    def end_step(self) -> None:
        """Every rank calls this, even one that saw no backward pass."""
        self.flush(force=bool(self._collector) and self.ranks.count > 1)

    def flush(self, force: bool = False) -> None:
        """Add the backward passes that have not been counted yet, if there are any."""
        if self.gradients and (force or self.gradients.pending_step):
            if self.inputs:
                self.inputs.steps += self.gradients.pending_step
                self.inputs.share(self.ranks.sum)
            self.gradients.end_step(self.ranks.sum)

    def means(self) -> np.ndarray | None:
        """The mean for each unit, or None if no backward pass counted. This is the one host sync."""
        self.flush()
        rows = self.gradients.sums.cpu().double().numpy() if self.gradients else ()
        return next((sums[:-1] / sums[-1] for sums in rows if sums[-1]), None)

    def has_inputs(self) -> bool:
        """Whether a repair has something to fit from: a finite backward pass, or forward passes alone."""
        forward = self.inputs and self.inputs.source is Source.FORWARD and self.inputs.correlations()
        return bool(forward) or self.means() is not None
