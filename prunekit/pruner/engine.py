"""The engine knows how to score, plan, cut and recover a model. It does not know when.

One prune is `start_scoring`, some backward passes, `calibrator.end_step`, `plan` and `cut`. `Pruner` makes those
calls as the user's loop advances, and `prune_once` makes them in a row. Plots and trainers use `Pruner.engine`.
"""

import logging
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..errors import PruneError, warn
from ..graph.example import Example
from ..planning.events import describe
from ..planning.floors import warn_of_thin_groups
from ..planning.ignoring import protected_keys
from ..planning.proven import proven_round, require_proven
from ..planning.ranking import Ranking, rank, with_borrowed_scores
from ..planning.reach import require_reachable
from ..planning.rounds import plan_round
from ..planning.settings import Settings
from ..planning.submodel import SubModel
from ..planning.targets.cost import MeasuredCost
from ..planning.targets.latency import speed_warning
from ..records import Group, PruneEvent
from ..recovery.dense_weights import DenseWeights
from ..recovery.distiller import Distiller
from ..recovery.features import kept_after
from ..recovery.in_loop import LoopReconstruction
from ..recovery.refit import refitting
from ..runtime import frozen_parameters, full_precision, leave_inference_mode
from ..runtime.gauges import LeakDetector
from ..runtime.ranks import Ranks
from ..runtime.wrappers import Wrappers
from ..scoring.calibrator import Calibrator
from ..scoring.criteria.criterion import ScoreInputs
from ..surgery.apply import apply, locate
from ..surgery.journal import Journal, transaction
from ..surgery.listeners import announce
from ..surgery.optimizers import state_cuts, weight_copies_following
from ..surgery.plan import Located, Plan
from ..surgery.proof.changes import Members, changed_paths, members_of, require_same_groups
from ..surgery.proof.mixtures import require_fit_for_flags
from ..surgery.proof.recheck import Recheck
from ..surgery.size_buffers import record_unchanged
from ..surgery.stepping import SteppingOptimizers
from .ranker import NOTHING_TO_FIT, Discount, LastRanking, Ranker

_log = logging.getLogger("prunekit")

_THIS_RANK = Ranks()  # for work that the other ranks need not join


class Prune(NamedTuple):
    """A prune that is planned and proven, and waits for `Engine.cut`."""

    plan: Plan
    ranking: Ranking  # empty for units that were chosen by hand
    is_round: bool  # whether it counts towards `rounds`
    started: float  # the clock when its planning began


@dataclass(eq=False)
class Engine:
    wrappers: Wrappers
    optimizers: Sequence[Optimizer]
    followers: dict[str, nn.Module]  # copies of the model that shrink with it, by what to call them in a message
    submodel: SubModel  # the graph, and the units that are left
    calibrator: Calibrator  # the hooks, and what they have gathered since the last prune
    recheck: Recheck | None  # proves a cut again where that is needed
    example: Example | None  # enough of it to analyse the model again
    seed: int  # for random scores
    ignored: Collection[str] = ()  # the paths of the modules in `ignore`
    distiller: Distiller | None = None
    members: Members | None = None  # the modules and parameters that were proven
    history: tuple[PruneEvent, ...] = ()
    rounds: int = 0
    skipped: frozenset[str] = frozenset()  # the groups without scores that the user was warned of
    last_ranking: LastRanking | None = None
    dense_weights: DenseWeights | None = None  # with `refine`, from the first prune to the last
    refinement_steps: int = 0  # that the whole model took
    journal: Journal | None = None  # if set, it collects every change, so that several prunes can be undone together
    stepping: SteppingOptimizers = field(init=False)
    _leaks: LeakDetector = field(default_factory=LeakDetector)
    _scoring: tuple[bool, bool] | None = None  # the arguments of `start_scoring`, while hooks are on

    def __post_init__(self) -> None:
        self.stepping = SteppingOptimizers(self.model, self.optimizers)

    @property
    def model(self) -> nn.Module:
        """The model without its compile and DDP wrappers."""
        return self.wrappers.model

    @property
    def settings(self) -> Settings:
        return self.submodel.settings

    @property
    def groups(self) -> list[Group]:
        return [self.submodel.view(number) for number in self.submodel.graph.numbers.values()]

    @property
    def ranker(self) -> Ranker:
        return Ranker(self.model, self.submodel, self.calibrator, (self.seed, len(self.history)))

    def with_forward(self, value: Any) -> Example:
        """Wrap another batch, so that it runs through the same `forward` as the example."""
        return Example(value, self.example.forward if self.example else None)

    def tensors(self, plan: Plan | None = None) -> Located:
        """The tensors that a plan cuts, or that any plan may cut. A model that was resized elsewhere is refused."""
        self.wrappers.reshard()
        return locate(plan or self.submodel.touchable, {"the model": self.model, **self.followers})

    def transaction(self) -> AbstractContextManager[Journal]:
        return transaction(self.wrappers, self.journal)

    def begin(self) -> None:
        """Refuse now whatever would otherwise fail after hours of training."""
        submodel, settings = self.submodel, self.settings
        require_reachable(submodel)
        self.check_optimizers()
        if settings.criterion.needs_layers and not settings.repair:
            plan_round(submodel, self._ranking(_THIS_RANK), self.rounds + 1, None)
        if self.history:
            submodel.constraint.refresh(self.transaction, submodel.graph, submodel.widths())

    def warn_if_already_met(self) -> None:
        if self.submodel.done and not self.history:
            warn(f"The model already meets keep={self.settings.shown_keep}, so nothing will be pruned.")

    def finish(self) -> None:
        """Call it once no more cuts will follow."""
        self.submodel.constraint.finish(self.transaction, self.submodel.graph, self.submodel.widths())

    def check_optimizers(self) -> None:
        """Refuse an optimizer whose state cannot shrink."""
        list(state_cuts(self.optimizers, self.tensors()))

    def check_model(self) -> None:
        """Refuse a model that was resized elsewhere, and prove the groups again if its layers have changed."""
        self.tensors()
        self.calibrator.was_stopped = False
        model, submodel = self.model, self.submodel
        if self.members and self.recheck and (paths := changed_paths(self.members, now := members_of(model))):
            narrower = submodel.without({n: [0] for n in submodel.shrinkable_by_one()})
            params = submodel.costs["params"].at(submodel.widths())
            require_same_groups(model, paths, submodel.graph, submodel.mask, narrower, self.recheck, params)
            self.members = now
            self.calibrator.follow_layers()
            if self._scoring:
                self.start_scoring(*self._scoring)

    def start_scoring(self, by_step: bool, any_mode: bool) -> None:
        """Put the hooks on.

        With `by_step`, passes count only if an optimizer steps after them. With `any_mode`, eval-mode passes count too.
        """
        self._scoring = by_step, any_mode
        self.calibrator.attach(self.submodel.mask, set(self.submodel.limits), by_step, any_mode)

    def stop_scoring(self) -> None:
        """Take the hooks off, and keep what they gathered."""
        self._scoring = None
        self.calibrator.detach()

    def scores(self) -> dict[str, Tensor]:
        """Each unit's score by group name, before cost weighting and repair's discount."""
        self.tensors()
        ranking = self._warn_of_skipped(rank(self.submodel, self.ranker.required_inputs()))
        dtype = torch.promote_types(next(self.model.parameters()).dtype, torch.float32)
        return {self.submodel.name(n): torch.tensor(x, dtype=dtype, device="cpu") for n, x in ranking.scores.items()}

    def plan(self, inputs: ScoreInputs | None = None, discount: Discount | None = None) -> Prune:
        """Plan and prove the next round. Every rank must call this. Pass `inputs` if they have been read already.

        `discount` takes off the scores what recovery will restore. By default that is found from the hooks' statistics.
        """
        started = time.perf_counter()
        self.calibrator.share_inputs()
        return Prune(*self._next_round(self.wrappers.ranks, inputs, discount), True, started)

    def preview(self, step: int) -> PruneEvent:
        """The event that the next round would give. One rank may call this alone."""
        plan, ranking = self._next_round(_THIS_RANK)
        return describe(self.submodel, plan, self.submodel.after(plan, _THIS_RANK), ranking, step)

    def next_ranking(self) -> tuple[LastRanking, Plan]:
        """The ranking that the next round would use, and its plan. One rank may call this alone."""
        plan, ranking = self._next_round(_THIS_RANK)
        return LastRanking.of(self.submodel, ranking, plan, len(self.history) + 1, self.rounds + 1), plan

    def plan_removal(self, name: str, indices: Any) -> Prune:
        """Check and prove the removal of units that the user chose."""
        started, ranks = time.perf_counter(), self.wrappers.ranks
        plan = self.submodel.plan(self.submodel.chosen(name, indices))
        if not ranks.agree(plan.removed):
            raise PruneError("The ranks ask to remove different units. Call remove with the same arguments on each.")
        if self.settings.repair and not self.calibrator.has_inputs():
            raise PruneError(NOTHING_TO_FIT)
        self.tensors(plan)
        self.check_model()
        if self.settings.repair:
            self.calibrator.share_inputs()
        require_proven(self.submodel, plan, ranks, self.recheck)
        return Prune(plan, Ranking({}, {}, {}), False, started)

    def cut(self, prune: Prune, step: int, also: Callable[[Journal], None] = lambda journal: None) -> PruneEvent:
        """Shrink and repair the model, all or nothing. `also` makes the caller's own changes a part of that."""
        before, after = self.submodel, self.submodel.after(prune.plan, self.wrappers.ranks)
        event = describe(before, prune.plan, after, prune.ranking, step)
        self.stop_scoring()
        self._apply(prune, after, event, also)
        if self.distiller:
            self.distiller.forget_pass()  # one of the prune's own
        event = replace(event, seconds=time.perf_counter() - prune.started)
        self.history = (*self.history[:-1], event)
        # The removed slices are freed by now, unless a journal holds them.
        event.memory.update(self._leaks.read(self.model, warns=not self.journal))
        units = sum(map(len, event.removed.values()))
        message = "step %d: removed %d units, leaving %d MACs and %d parameters"
        _log.info(message, event.step, units, event.macs, event.params, extra={"metrics": event.metrics()})
        if after.done and prune.is_round and prune.plan.removed and after.settings.keep:
            warn_of_thin_groups(after)
            if isinstance(after.cost, MeasuredCost):
                self._confirm_target()
        return self.history[-1]

    def amend_event(self, **fields: Any) -> None:
        self.history = (*self.history[:-1], replace(self.history[-1], **fields))

    def _confirm_target(self) -> None:
        submodel, keep = self.submodel, self.settings.keep
        (size, doubt), dense = submodel.measure_again(self.wrappers.ranks), submodel.dense[keep.measure]
        self.amend_event(**keep._event_fields(size))
        shares = size / dense, self.history[-1].macs / (submodel.dense["macs"] or 1), keep.budget(dense) / dense
        if self.history[-1].latency_ms and (advice := speed_warning(*shares, self.settings.blocks, doubt)):
            warn(advice)

    def _apply(self, prune: Prune, after: SubModel, event: PruneEvent, also: Callable[[Journal], None]) -> None:
        model, plan, distiller = self.model, prune.plan, self.distiller
        models, tensors = [model, *self.followers.values()], self.tensors(plan)
        optimizers = self.stepping.to_shrink(tensors)
        last_ranking = LastRanking.of(self.submodel, prune.ranking, plan, len(self.history) + 1, self.rounds + 1)
        for each in models:
            leave_inference_mode(each)
        if distiller:
            distiller.copy_teacher()
        repairs = prune.is_round or bool(after.settings.repair)
        statistics, dense = self.calibrator.inputs if repairs else None, self.dense_weights
        if after.done or after.settings.refine is None:
            dense = None
        elif plan.cuts:
            dense = (dense or DenseWeights.of(model, after.graph)).after(plan)
        with ExitStack() as stack:
            outer, recent = self.journal, self.calibrator.recent
            if reconstruction := self._reconstruction(plan, after, repairs):
                if distiller:
                    distiller.detach()
                stack.enter_context(weight_copies_following(optimizers))
                outer = stack.enter_context(reconstruction.around(plan, recent.samples() if recent else []))
            with transaction(self.wrappers, outer) as journal, full_precision(model):
                with refitting(journal, models, statistics, plan):
                    apply(plan, model, journal, optimizers, self.followers)
                for each in models if plan.cuts else ():
                    record_unchanged(journal, each, plan.cuts)
                after.constraint.after_cut(journal, plan, after.graph, after.widths())
                journal.assign(self, "members", members_of(model))
                journal.assign(self, "submodel", after)
                journal.assign(self, "dense_weights", dense)
                journal.assign(self, "history", (*self.history, event))
                journal.assign(self, "rounds", self.rounds + prune.is_round)
                if distiller:
                    journal.assign(distiller, "kept", kept_after(plan, distiller.features, distiller.kept))
                if prune.ranking.scores:
                    journal.assign(self, "last_ranking", last_ranking)
                also(journal)
                self.calibrator.clear()
                announce(tensors)
        if reconstruction:
            self.refinement_steps = reconstruction.steps

    def _reconstruction(self, plan: Plan, after: SubModel, repairs: bool) -> LoopReconstruction | None:
        """Say how this cut is to be followed by a reconstruction from the loop's inputs, if it is."""
        settings, parts = after.settings, (self.wrappers, self.followers, self.submodel.present, self.example)
        if self.journal or not plan.cuts:  # prune_once has its own samples
            return None
        if settings.refine is not None and after.done and not self.submodel.done:
            frozen = protected_keys(self.model, self.ignored)
            return LoopReconstruction(*parts, frozen, settings.refine, self.dense_weights)
        if plan.skips and repairs and self.calibrator.recent:
            return LoopReconstruction(*parts, () if settings.repair else frozen_parameters(self.model), None, None)
        return None

    def _next_round(
        self, ranks: Ranks, inputs: ScoreInputs | None = None, discount: Discount | None = None
    ) -> tuple[Plan, Ranking]:
        if inputs is None:
            require_reachable(self.submodel)
        if self.submodel.done:
            # A coarse unit may meet the target before the last round. The rounds that are left are empty.
            if self.rounds < (self.settings.rounds or 0):
                return self.submodel.plan({}), Ranking({}, {}, {})
            raise PruneError("The pruner is done. Check `pruner.done` first, or make a new one with a smaller `keep`.")
        ranking = self._ranking(ranks, inputs, discount)
        if self.calibrator.flags and self.example and not self.history:  # the proof needs the traced shapes
            graph, example = self.submodel.graph, self.example.beside(self.model)
            mixtures = [number for number in graph.mixtures if number in ranking.scores]
            require_fit_for_flags(self.model, example, graph, mixtures, self.calibrator.flags)
        return proven_round(self.submodel, ranking, self.rounds + 1, ranks, self.recheck), ranking

    def _ranking(self, ranks: Ranks, inputs: ScoreInputs | None = None, discount: Discount | None = None) -> Ranking:
        self.check_model()
        inputs = inputs or self.ranker.required_inputs()
        ranking = with_borrowed_scores(self.submodel, self.ranker.for_planning(inputs, discount), inputs)
        return self._warn_of_skipped(ranking.shared(ranks))

    def _warn_of_skipped(self, ranking: Ranking) -> Ranking:
        if ranking.skipped.keys() - self.skipped:
            warn(f"Skipping groups that have no scores. {ranking.describe_skipped()}.")
            self.skipped = self.skipped.union(ranking.skipped)
        return ranking
