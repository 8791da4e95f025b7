"""Drives an engine through all its rounds in a row, for `prune_once` and for the command line.

A round scores some batches, orders the units by what a refit leaves of their loss, cuts, and reconstructs the dense
model. One journal spans the whole call, so that an error leaves the model dense.
"""

from collections.abc import Container, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from ..errors import PruneError, some, warn
from ..graph.graph import Graph
from ..graph.tracing.snapshots import guarded
from ..planning.ignoring import protected_keys
from ..planning.ranking import Ranking, rescale_blocks
from ..recovery.ablation import ablation_errors
from ..recovery.block_refinement import Sketches
from ..recovery.calibration import Calibration
from ..recovery.followers import moving_along
from ..recovery.head_rotation import rotate_heads
from ..recovery.imitation import DenseCopy
from ..recovery.memory_check import require_room
from ..recovery.ordering import after_refit, sketched_layers
from ..recovery.reconstruction import ONLY_CUT, Reconstruction, evaluating, fetcher_for, trainable
from ..recovery.sensitivity import Sensitivity
from ..recovery.stateless import state_paths, stateless
from ..recovery.streams import Recorder
from ..runtime import full_precision, stored_tensors
from ..runtime.devices import explaining
from ..runtime.gauges import trim_heap
from ..runtime.progress import Progress
from ..scoring.head_scores import HeadScores
from ..surgery.journal import Journal, undo_all
from ..surgery.plan import Plan, plan_between
from .engine import Engine

# For the progress bar: each stage's time, in forward passes over all the samples.
_WORK = {"scoring": 2.0, "ordering": 1.5, "fitting": 3.0}
_BLOCK_REFINEMENT = 4.0
ROTATION_PART = 0.25  # of the batches that a ranking needs; the moments of a head are small


def prune_at_once(
    engine: Engine, calibration: Calibration, refine: int | None, device: torch.device | None = None
) -> None:
    model, calibrator = engine.model, engine.calibrator  # not a DDP wrapper, whose new reducer must outlive the undo
    journal = engine.journal = Journal(engine.wrappers)
    flags = {parameter: (parameter.requires_grad, parameter.grad) for parameter in model.parameters()}
    usual = {name: getattr(calibrator, name) for name in ("repair", "input_limit", "reads_frozen", "protected")}

    def undo() -> None:
        """Make the model dense again, so that repeating the call after Ctrl-C does not prune it twice."""
        engine.stop_scoring()
        undo_all(engine.wrappers, journal)
        engine.journal = None
        for parameter, (trains, gradient) in flags.items():
            parameter.requires_grad, parameter.grad = trains, gradient

    guarded(model, _Run(engine, calibration, refine, device, protected_keys(engine.model, engine.ignored)).run, undo)
    journal.forget()
    engine.journal = None
    vars(calibrator).update(usual)


@dataclass
class _Run:
    engine: Engine
    calibration: Calibration
    refine: int | None
    device: torch.device | None
    protected: set[str]
    reconstruction: Reconstruction | None = None
    heads: HeadScores | None = None
    trained: set[Tensor] = field(default_factory=set)  # the parameters that the user had not frozen
    state: list[str] = field(default_factory=list)  # the paths of what a forward pass updates

    def run(self) -> None:
        engine, calibrator, is_sharded = self.engine, self.engine.calibrator, self.engine.wrappers.sharded
        reconstructs = bool(engine.settings.repair) and not is_sharded
        if is_sharded and engine.settings.repair:
            warn("A sharded model is not reconstructed, so each layer is repaired by itself. Prune before fully_shard.")
        if self.device and not reconstructs and engine.settings.repair is not False:
            raise PruneError("device needs the full repair of a model that is not sharded. Leave it out.")
        calibrator.protected, calibrator.reads_frozen = self.protected, True
        self.calibration.scores_all |= is_sharded
        self.calibration.levels_gradients &= bool(engine.settings.repair)
        if reconstructs:  # the samples take the place of what the hooks would gather for repair
            calibrator.repair, calibrator.input_limit = False, None
        work = dict(_WORK) if reconstructs else {"scoring": 1.0}
        work["fitting"] = work.get("fitting", 0) + _BLOCK_REFINEMENT * (reconstructs and self.refine != 0)
        read = _weights_read(engine.model, engine.submodel.graph)
        engine.begin()
        engine.warn_if_already_met()
        self.trained = {parameter for parameter in engine.model.parameters() if parameter.requires_grad}
        with ExitStack() as stack:
            stack.enter_context(evaluating(self.calibration.wrapped, lambda weight: is_sharded or weight in read))
            progress = stack.enter_context(closing(Progress(work)))
            self.state = state_paths(engine.model, engine.example) if engine.example else []
            while not engine.submodel.done:
                self._round(reconstructs, progress, 1 / (engine.settings.rounds or 1))
            if self.reconstruction:
                self._finish(self.reconstruction)
        engine.finish()

    def _round(self, reconstructs: bool, progress: Progress, share: float) -> None:
        engine, model, before = self.engine, self.engine.model, self.engine.submodel
        engine.check_model()
        sensitivity = Sensitivity(model, sketched_layers(model, before) if reconstructs else ())
        with stateless(model, self.state), engine.wrappers.unsynchronised():
            if reconstructs and not self.reconstruction:
                self._begin_reconstruction(progress)
            # Heads are narrowed once, in the last round.
            heads = self.heads if engine.rounds + 1 >= (engine.settings.rounds or 1) else None
            with heads.watching(before.mask) if heads else nullcontext():
                self._score(sensitivity, progress, share)
            if self.reconstruction and not engine.history:
                with explaining("Running the dense copy that reconstruction learns from", ONLY_CUT):
                    self.reconstruction.use(self.calibration.samples())
            if not engine.history:
                self._warn_of_left_out()
        discount = partial(self._discount, sensitivity, heads, progress, share) if self.reconstruction else None
        prune = engine.plan(discount=discount)
        with trainable(model, self.trained.__contains__):  # a cut rebuilds DDP, for the weights that train
            engine.cut(prune, step=0)
        if not self.reconstruction or not prune.plan.removed:
            return
        trim_heap()
        after = engine.submodel
        plan = plan_between(before.graph, before.graph.whole(), after.mask)
        sketches, steps = Sketches(sensitivity.sketches, prune.plan.by_key()), self.refine if after.done else 0
        with self._isolated(), moving_along(model, engine.followers, engine.journal):
            self.reconstruction.run(plan, steps, progress, share, sketches, warns=after.done)

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        with stateless(self.engine.model, self.state), full_precision(self.engine.model, self.device):
            yield

    def _begin_reconstruction(self, progress: Progress) -> None:
        engine = self.engine
        require_room(engine.model, engine.submodel, fetcher_for(engine.model, self.device), engine.wrappers.ranks)
        graph, ranks = engine.submodel.graph, engine.wrappers.ranks
        assert engine.journal

        def run() -> None:
            progress.add(ROTATION_PART * _WORK["scoring"])
            self._score(Sensitivity(engine.model, ()), progress, ROTATION_PART, ROTATION_PART)
            engine.calibrator.clear()

        parts = engine.journal, self.protected, ranks, engine.followers.values()
        self.heads = rotate_heads(engine.model, graph, engine.submodel.limits, run, *parts)
        with explaining("Making the dense copy that reconstruction learns from", ONLY_CUT):
            dense = DenseCopy(engine.model, self.device)
        self.reconstruction = Reconstruction(engine.model, dense, graph, ranks, self.protected, self.device)
        # This undo comes after those of the cuts, and takes their rounding errors out.
        engine.journal.on_undo(partial(self.reconstruction.dense.restore, engine.model))

    def _score(self, sensitivity: Sensitivity, progress: Progress, share: float, part: float = 1) -> None:
        engine = self.engine
        engine.start_scoring(by_step=False, any_mode=True)
        self.calibration.score(fetcher_for(engine.model, self.device), sensitivity, progress, share, part)
        engine.calibrator.end_step()
        engine.stop_scoring()
        if engine.wrappers.ranks.total(not self.calibration.scored)[0]:
            raise PruneError("Every batch gives NaN or infinity, so there are no scores. Check the data and the loss.")

    def _warn_of_left_out(self) -> None:
        if count := self.calibration.left_out:
            total = len(self.calibration.batches)
            warn(f"{count} of {total} batches give NaN or infinity, and were left out. Check the data.")

    def _discount(
        self, sensitivity: Sensitivity, heads: HeadScores | None, progress: Progress, share: float, ranking: Ranking
    ) -> Ranking:
        engine, reconstruction, scored = self.engine, self.reconstruction, self.calibration.scored
        assert reconstruction
        model, submodel, fetch = engine.model, engine.submodel, fetcher_for(engine.model, self.device)
        recorder = Recorder(model, fetch) if engine.history else reconstruction.dense_recorder
        samples = sorted(self.calibration.samples(), key=lambda sample: not sample.importance)
        with self._isolated(), explaining("Ordering the units", ONLY_CUT):
            parts = sensitivity.sketches, reconstruction.unfitted, engine.wrappers.ranks, progress, share
            ranking = after_refit(ranking, submodel, recorder, samples, *parts)
            if len(blocks := sorted(ranking.scores.keys() & submodel.graph.blocks)) > 1:
                with fetch:
                    ranking = rescale_blocks(
                        submodel, ranking, ablation_errors(model, submodel.present, scored, blocks)
                    )
        if heads and (gradients := engine.calibrator.gradients):
            scores = heads.means(float(gradients.sums[:, -1].sum()), engine.wrappers.ranks)
            ranking = ranking._replace(scores=ranking.scores | scores, discounted=ranking.discounted | scores)
        return ranking

    def _finish(self, reconstruction: Reconstruction) -> None:
        engine, graph = self.engine, self.engine.submodel.graph
        _warn_of_plain_cuts(graph, plan_between(graph, graph.whole(), engine.submodel.mask), self.protected)
        with self._isolated():
            reconstruction.align_norms(engine.followers.values())
        engine.refinement_steps = reconstruction.steps
        engine.wrappers.ranks.broadcast(stored_tensors(engine.model).values())


def _weights_read(model: nn.Module, graph: Graph) -> set[Tensor]:
    """The weights whose gradients give the scores, in layers whose inputs cannot be hooked."""
    tensors = stored_tensors(model)
    return {tensors[span.key] for consumer in graph.consumers for _, span in consumer.weights if span.key in tensors}


def _warn_of_plain_cuts(graph: Graph, plan: Plan, protected: Container[str]) -> None:
    cuts = {(cut.key, cut.dim) for cut in plan.cuts if cut.keep and cut.key in protected}
    columns = (span for consumer in graph.consumers for axis in consumer.axes for span in axis.spans_of("column"))
    if names := dict.fromkeys(f"`{span.owner}`" for span in columns if (span.key, span.dim) in cuts):
        warn(
            f"These layers lose inputs, but are frozen or ignored, so they are not refitted: {some(names)}. For better "
            "accuracy, unfreeze them or take them out of `ignore`. The model's outputs keep their widths anyway."
        )
