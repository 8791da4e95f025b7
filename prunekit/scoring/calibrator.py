"""The `Calibrator` owns the scoring hooks, and the statistics that they have gathered since the last prune.

The engine calls `attach` when a window opens, `end_step` after each training step, `means` to read the result, and
`clear` once it has cut the model.
"""

import math
import weakref
from collections.abc import Collection, Container
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from ..graph.graph import Graph
from ..runtime import enclosing_paths, frozen_parameters, stored_tensors
from ..runtime.ranks import Ranks
from ..surgery.listeners import listeners
from .attachment import Attachment
from .collector import Collector, end_pass
from .expert_hooks import ExpertHooks
from .gradients import GradientStatistics, Statistic
from .hooks import BlockHooks, ConsumerHooks, pooled_units
from .input_layout import layouts_of
from .input_statistics import InputStatistics, Source
from .recent_inputs import InputLimit, RecentInputs

MAX_DETAILED = 1 << 23  # by default, the input statistics are detailed only if they fit into this many floats


@dataclass(eq=False)
class Calibrator:
    """Nothing in the model refers to this or to the pruner, so that dropping the pruner can end it."""

    model: nn.Module
    graph: Graph
    statistic: Statistic | None  # without one, the consumers get no hooks
    repair: bool | None
    in_rounds: bool  # whether there are a few large prunes, and not many small ones
    scaler: Any
    ranks: Ranks
    input_limit: InputLimit | None = None  # without one, `recent` is not kept
    refines: bool = False  # whether the last prune reconstructs, which makes a careful plan worth more positions
    protected: Collection[str] = ()  # the keys of the tensors that even a full repair leaves alone
    reads_frozen: bool = False  # whether a frozen model is scored too, which spares its weights' gradients
    saw_backward: bool = False
    was_stopped: bool = False  # true once something else has resized the model
    gradients: GradientStatistics | None = field(default=None, init=False)  # for the scores
    inputs: InputStatistics | None = field(default=None, init=False)  # for repair
    recent: RecentInputs | None = field(default=None, init=False)  # for reconstruction
    flags: set[str] = field(default_factory=set, init=False)  # the keywords that a model with experts got as True
    _flag_hook: Attachment | None = field(default=None, init=False)
    _hooks: dict[ConsumerHooks, Attachment] = field(default_factory=dict, init=False)
    _collector: Collector | None = field(default=None, init=False)  # it exists while the hooks are on
    _mask: np.ndarray | None = field(default=None, init=False)  # the units that the hooks expect
    _stepped: set[int] = field(default_factory=set, init=False)  # the optimizers that stepped since the last `end_step`
    _step_hook: RemovableHandle | None = field(default=None, init=False)

    def attach(self, mask: np.ndarray, groups: set[int], by_step: bool, any_mode: bool) -> None:
        """Hook the consumers of these groups. `Engine.start_scoring` explains the two flags."""
        if self.input_limit:
            self.recent = self.recent or RecentInputs(self.model, self.input_limit)
            self.recent.attach()
        if not self._flag_hook and not groups.isdisjoint(self.graph.mixtures):
            self._flag_hook = Attachment(self.model, partial(_note_flags, self.flags), None, hooked=True)
            self._flag_hook.attach()
        if self.statistic is None:
            return
        gradients = self.begin_gradients()
        if not self._hooks:
            hooks = [ConsumerHooks(self.graph, consumer) for consumer in self.graph.consumers]
            hooks += [BlockHooks(self.graph, n, end) for n, block in self.graph.blocks.items() for end in block.ends]
            hooks += [ExpertHooks(self.graph, number) for number in self.graph.mixtures]
            self._hooks = {each: each.attachment(self.model) for each in hooks}
        if self._collector is None:
            absent, experts = set(self.graph.absent_blocks(mask)), {x.module for x in self.graph.absent_experts(mask)}
            hooks = [each for each in self._hooks if each.groups & groups]
            hooks = [each for each in hooks if absent.isdisjoint(self.graph.blocks_of(each.consumer.layer.name))]
            hooks = [each for each in hooks if experts.isdisjoint(enclosing_paths(each.consumer.layer.name))]
            units = {axis: x for each in hooks for axis, x in each.units(self.graph, mask).items()}
            self._collector = Collector(gradients, self.begin_inputs(mask, groups), self.recent, units)
            self._mask, self._collector.reads_frozen = mask, self.reads_frozen
            listeners.add(self)
            note = self._stepped.add
            self._step_hook = register_optimizer_step_post_hook(lambda optimizer, *_: note(id(optimizer)))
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

    def begin_inputs(self, mask: np.ndarray, groups: set[int], detailed: bool | None = None) -> InputStatistics | None:
        """Start the input statistics. By default they are detailed only for a small model that is pruned in rounds."""
        full = bool(self.repair)
        if self.inputs is None and self.repair is not False:
            frozen = self.protected if full else frozen_parameters(self.model)
            layouts = partial(layouts_of, self.model, self.graph.at(mask), mask, groups, frozen, full or self.refines)
            if detailed is None:
                sizes = (math.prod(layout.shape) for layout in layouts(detailed=True))
                detailed = full or (self.in_rounds and sum(sizes) <= MAX_DETAILED)
            self.inputs = InputStatistics(self.model, layouts(detailed), self.ranks.count, full, detailed)
        return self.inputs

    def detach(self) -> None:
        """Remove the hooks, and keep the statistics."""
        if self._collector:
            self._collector.flush()
            for each, attachment in self._hooks.items():
                attachment.detach()
                each.collector = lambda: None
        if self.recent:
            self.recent.detach()
        if self._step_hook:
            self._step_hook.remove()
        if self._flag_hook:
            self._flag_hook.detach()
        self._collector = self._step_hook = self._flag_hook = None
        listeners.discard(self)

    def resized(self, tensors: Container[Tensor]) -> None:
        """Stop if another pruner or a load has resized the model, since the hooks must not meet unknown shapes."""
        own, mask = stored_tensors(self.model), self._mask
        if mask is None or not any(tensor in tensors for tensor in own.values()):
            return
        dims = ((key, dim) for key, dims in self.graph.at(mask).dims.items() for dim in dims if key in own)
        if any(own[key].shape[dim] != self.graph.entries(key, dim, mask).sum() for key, dim in dims):
            self.clear()
            self.was_stopped = True

    def follow_layers(self) -> None:
        """Forget the hooks, so that the next `attach` hooks the modules that the model holds by then."""
        self.detach()
        self._hooks = {}

    def clear(self) -> None:
        self.detach()
        self.recent = self.gradients = self.inputs = None

    def end_step(self, of_optimizer: bool = False) -> None:
        """End a step. Every rank calls this, even one that saw no backward pass.

        With `of_optimizer`, the step counts as skipped unless an optimizer has stepped since the last call.
        """
        self.flush(bool(self._collector) and self.ranks.count > 1, stepped=bool(self._stepped) or not of_optimizer)
        self._stepped.clear()

    def flush(self, force: bool = False, stepped: bool = True) -> None:
        """Add the passes that have not been counted yet. With `force`, sum over the ranks even if there are none."""
        if self._collector:
            self._collector.flush()
        end_pass(self.gradients, self.inputs, self.recent)
        stepped = stepped or not (self.gradients and self.gradients.by_step)
        if self.recent:
            self.recent.end_step(stepped)
        if self.gradients and (force or self.gradients.pending_step):
            had_backward = self.gradients.pending_step
            self.saw_backward |= had_backward
            counts = self.gradients.end_step(self.ranks.sum, stepped)
            if self.inputs:
                self.inputs.steps += had_backward
                self.inputs.commit(counts, stepped)
        elif self.inputs:
            self.inputs.commit()

    def share_inputs(self) -> None:
        """Average the input statistics over the ranks. Every rank calls this, once before a prune."""
        if self.inputs:
            self.inputs.share(self.ranks.sum)

    def share_for_saving(self) -> None:
        """Let one rank save what all have gathered. Every rank calls this."""
        self.share_inputs()
        if self.recent:
            self.recent.gather(self.ranks)

    def means(self) -> np.ndarray | None:
        """Give each unit's mean statistic, or None if no backward pass counted. This is the one host sync."""
        self.flush()
        rows = self.gradients.sums.cpu().double().numpy() if self.gradients else ()
        return next((sums[:-1] / sums[-1] for sums in rows if sums[-1]), None)

    def has_inputs(self) -> bool:
        """Tell whether repair has something to fit from: a finite backward pass, or forward passes alone."""
        if self.means() is not None:
            return True
        return bool(self.inputs and self.inputs.source is Source.FORWARD and self.inputs.correlations())


def _note_flags(flags: set[str], module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
    flags.update([name for name, value in kwargs.items() if value is True])
