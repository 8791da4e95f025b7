"""Drives an engine through all its rounds in a row, for `prune_once`, `sweep` and the command line.

A round scores some batches, orders the units by what a refit leaves of their loss, cuts, and reconstructs the dense
model. The first round's scores and order do not depend on the target, so several targets can be tried from them, each
as a `trial` that is undone. One journal spans the whole call, so that an error leaves the model dense.
"""

import logging
import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import PruneError, as_number, some, warn
from ..graph.graph import Graph
from ..graph.tracing.sandbox import kept_random_state
from ..graph.tracing.snapshots import guarded
from ..planning.ignoring import protected_keys
from ..planning.ranking import Ranking
from ..planning.targets.cost import Target
from ..recovery.block_refinement import Sketches
from ..recovery.calibration import Calibration
from ..recovery.closeness import Closeness, Excerpt, describe_closeness, excerpts, has_collapsed
from ..recovery.dense_results import DenseResults
from ..recovery.followers import moving_along
from ..recovery.head_rotation import rotate_heads
from ..recovery.imitation import DenseCopy
from ..recovery.memory_check import require_room
from ..recovery.ordering import after_refit, sketched_layers
from ..recovery.output_loss import OutputLoss
from ..recovery.reconstruction import MAX_JUDGED, ONLY_CUT, Reconstruction, evaluating, fetcher_for, trainable
from ..recovery.sensitivity import Sensitivity
from ..recovery.stateless import state_paths, stateless
from ..recovery.streams import Recorder
from ..runtime import full_precision, stored_tensors
from ..runtime.devices import explaining, unless_it_fails
from ..runtime.gauges import trim_heap
from ..runtime.offloading import Offloaded
from ..runtime.progress import Progress
from ..scoring.head_scores import HeadScores
from ..scoring.samples import Sample
from ..surgery.apply import set_values
from ..surgery.journal import Journal, transaction, undo_all
from ..surgery.plan import Plan, plan_between
from .engine import Engine, Prune
from .ranker import Discount

_log = logging.getLogger("prunekit")

# For the progress bar: each stage's time, in forward passes over all the samples.
_WORK = {"scoring": 2.0, "ordering": 1.5, "fitting": 3.0}
_BLOCK_REFINEMENT = 4.0
ROTATION_PART = 0.25  # of the batches that a ranking needs; the moments of a head are small


def drive(
    engine: Engine,
    calibration: Calibration,
    refine: int | None,
    device: torch.device | None,
    work: Callable[["Run"], object],
    keeps: bool = True,
) -> None:
    """Score the dense model, and let `work` prune it. Without `keeps`, the model is dense again afterwards."""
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

    def whole_call() -> None:
        Run(engine, calibration, refine, device, protected_keys(model, engine.ignored)).around(work)
        if keeps:
            engine.finish()
            _log_closeness(engine)
        else:
            undo()

    guarded(model, whole_call, undo)
    journal.forget()
    calibrator.clear()
    engine.journal = None
    vars(calibrator).update(usual)


def _log_closeness(engine: Engine) -> None:
    if engine.history and (closeness := engine.history[-1].closeness):
        _log.log(logging.WARNING if has_collapsed(closeness) else logging.INFO, "%s", describe_closeness(closeness))


class _Scores(NamedTuple):
    """What one round of scoring leaves for planning and reconstruction."""

    gathered: dict[str, Any]  # the calibrator's statistics, which a cut clears
    sketches: Mapping[str, Tensor]
    discount: Discount | None


@dataclass
class Run:
    engine: Engine
    calibration: Calibration
    refine: int | None
    device: torch.device | None
    protected: set[str]
    prunes: list[Prune] = field(default_factory=list)  # those that led to the present model
    reconstruction: Reconstruction | None = None
    heads: HeadScores | None = None
    trained: set[Tensor] = field(default_factory=set)  # the parameters that the user had not frozen
    state: list[str] = field(default_factory=list)  # the paths of what a forward pass updates
    progress: Progress = field(init=False)
    _first: _Scores | None = None  # of the dense model
    _sketches: Mapping[str, Tensor] = field(default_factory=dict)  # of the round that was planned last
    _references: list[tuple[Sample, dict[str, Excerpt]]] = field(default_factory=list)  # some of its outputs

    @property
    def reconstructs(self) -> bool:
        return bool(self.engine.settings.repair) and not self.engine.wrappers.sharded

    def around(self, work: Callable[["Run"], object]) -> None:
        engine, calibrator, is_sharded = self.engine, self.engine.calibrator, self.engine.wrappers.sharded
        if is_sharded and engine.settings.repair:
            warn("A sharded model is not reconstructed, so each layer is repaired by itself. Prune before fully_shard.")
        if self.device and not self.reconstructs and engine.settings.repair is not False:
            raise PruneError("device needs the full repair of a model that is not sharded. Leave it out.")
        calibrator.protected, calibrator.reads_frozen = self.protected, True
        self.calibration.scores_all |= is_sharded
        self.calibration.levels_gradients &= bool(engine.settings.repair)
        if self.reconstructs:  # the samples take the place of what the hooks would gather for repair
            calibrator.repair, calibrator.input_limit = False, None
        stages = dict(_WORK) if self.reconstructs else {"scoring": 1.0}
        stages["fitting"] = stages.get("fitting", 0) + _BLOCK_REFINEMENT * (self.reconstructs and self.refine != 0)
        read = _weights_read(engine.model, engine.submodel.graph)
        engine.begin()
        self.trained = {parameter for parameter in engine.model.parameters() if parameter.requires_grad}
        with ExitStack() as stack:
            stack.enter_context(evaluating(self.calibration.wrapped, lambda weight: is_sharded or weight in read))
            self.progress = stack.enter_context(closing(Progress(stages)))
            self.state = state_paths(engine.model, engine.example) if engine.example else []
            work(self)

    def prune(self) -> None:
        """Take the model to the engine's target."""
        self.engine.warn_if_already_met()
        while not self.engine.submodel.done:
            self.carry_out(self.plan())

    def plan(self) -> Prune:
        """Plan the next round. The dense model is scored only once."""
        engine = self.engine
        scores = self._scores() if engine.history else self._dense_scores()
        vars(engine.calibrator).update(scores.gathered)
        self._sketches = scores.sketches
        return engine.plan(discount=scores.discount)

    def cut(self, prune: Prune) -> None:
        with trainable(self.engine.model, self.trained.__contains__):  # a cut rebuilds DDP, for the weights that train
            self.engine.cut(prune, step=len(self.engine.history) + 1)
        self.prunes.append(prune)

    def carry_out(self, prune: Prune) -> None:
        """Cut, reconstruct, and measure how near that comes to the dense model."""
        engine, graph, reconstruction = self.engine, self.engine.submodel.graph, self.reconstruction
        self.cut(prune)
        done, plan = engine.submodel.done, plan_between(graph, graph.whole(), engine.submodel.mask)
        if reconstruction and prune.plan.removed:
            trim_heap()
            sketches, share = Sketches(self._sketches, prune.plan.by_key()), 1 / (engine.settings.rounds or 1)
            with self._isolated(), moving_along(engine.model, engine.followers, engine.journal):
                reconstruction.run(plan, self.refine if done else 0, self.progress, share, sketches, warns=done)
        if reconstruction and done:
            _warn_of_plain_cuts(graph, plan, self.protected)
            with self._isolated():
                reconstruction.align_norms(engine.followers.values())
            engine.refinement_steps = reconstruction.steps
            engine.wrappers.ranks.broadcast(stored_tensors(engine.model).values())
        engine.amend_event(closeness=self._closeness())

    @contextmanager
    def trial(self, targets: Sequence[Target]) -> Iterator[None]:
        """Inside, the engine aims at these targets. Afterwards the model is dense again, with exactly its values."""
        engine = self.engine
        if engine.wrappers.sharded:
            raise PruneError("Several sizes cannot be tried on a sharded model. Prune before fully_shard.")
        is_first = not self._first
        self._dense_scores()
        if self.reconstruction and is_first:
            self.reconstruction.dense_results = DenseResults()
        elif self.reconstruction:
            self.progress.again("fitting")
        models = [engine.model, *engine.followers.values()]
        dense = stored_tensors(self.reconstruction.dense.model) if self.reconstruction else None
        values = [dense if dense and each is engine.model else Offloaded(stored_tensors(each)) for each in models]
        assert engine.journal
        mark, trains = engine.journal.mark(), {x: x.requires_grad for x in engine.model.parameters()}
        engine.journal.assign(engine, "submodel", engine.submodel.aiming_at(targets))
        # Each trial's later rounds draw the same random numbers.
        if isinstance(loss := self.calibration.loss, OutputLoss):
            engine.journal.on_undo(partial(loss.generator.set_state, loss.generator.get_state()))
        with kept_random_state(engine.model):
            yield
        with transaction(engine.wrappers), trainable(engine.model, self.trained.__contains__):
            engine.journal.undo(mark)
        for model, own in zip(models, values, strict=True):
            set_values(model, own)
        for parameter, flag in trains.items():
            parameter.requires_grad_(flag)
        self.prunes = []

    def measure(self, metric: Callable[[nn.Module], Any]) -> float:
        """Call the user's metric as a finished model would be used. Every call starts from the same random state."""
        model = self.engine.model
        with ExitStack() as stack:
            for context in (evaluating(model), stateless(model, self.state), kept_random_state(model), torch.no_grad()):
                stack.enter_context(context)
            with fetcher_for(model, self.device):
                return self.engine.wrappers.ranks.first(as_number(metric(model)))

    def _dense_scores(self) -> _Scores:
        self._first = self._first or self._scores()
        return self._first

    def _scores(self) -> _Scores:
        engine, model, submodel = self.engine, self.engine.model, self.engine.submodel
        share = 1 / (engine.settings.rounds or 1)
        engine.check_model()
        sensitivity = Sensitivity(model, sketched_layers(model, submodel) if self.reconstructs else ())
        with stateless(model, self.state), engine.wrappers.unsynchronised():
            if self.reconstructs and not self.reconstruction:
                self._begin_reconstruction()
            # Heads are narrowed once, in the last round.
            heads = self.heads if engine.rounds + 1 >= (engine.settings.rounds or 1) else None
            with heads.watching(submodel.mask) if heads else nullcontext():
                self._score(sensitivity, share)
            if not engine.history:
                self._note_dense_outputs()
                self._warn_of_left_out()
        found: list[Ranking] = []

        def discount(ranking: Ranking) -> Ranking:
            found[:] = found or [self._discount(sensitivity, heads, share, ranking)]
            return found[0]

        gathered = {name: getattr(engine.calibrator, name) for name in ("gradients", "inputs", "recent")}
        return _Scores(gathered, sensitivity.sketches, discount if self.reconstruction else None)

    def _note_dense_outputs(self) -> None:
        samples = self.calibration.scored
        if self.reconstruction:
            with explaining("Running the dense copy that reconstruction learns from", ONLY_CUT):
                self.reconstruction.use(self.calibration.samples())
            samples = self.reconstruction.validation or self.reconstruction.train
        samples = samples[:: math.ceil(len(samples) / MAX_JUDGED) or 1]
        self._references = list(zip(samples, self._outputs(samples), strict=False))

    def _outputs(self, samples: Sequence[Sample]) -> list[dict[str, Excerpt]]:
        model = self.engine.model
        # A loss may have given the model something that works only once, such as a cache.
        with unless_it_fails(), torch.no_grad(), kept_random_state(model), fetcher_for(model, self.device):
            return [excerpts(model, sample.run, sample.masks) for sample in samples]
        return []

    def _closeness(self) -> dict[str, Any]:
        closeness = Closeness()
        with stateless(self.engine.model, self.state):
            outputs = self._outputs([sample for sample, _ in self._references])
        self.engine.wrappers.reshard()
        for (_, dense), pruned in zip(self._references, outputs, strict=False):
            closeness.add(dense, pruned)
        held_out = bool(self.reconstruction and self.reconstruction.validation)
        return self.engine.wrappers.ranks.first(closeness.plain() | {"held_out": held_out})

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        with stateless(self.engine.model, self.state), full_precision(self.engine.model, self.device):
            yield

    def _begin_reconstruction(self) -> None:
        engine = self.engine
        require_room(engine.model, engine.submodel, fetcher_for(engine.model, self.device), engine.wrappers.ranks)
        graph, ranks = engine.submodel.graph, engine.wrappers.ranks
        assert engine.journal

        def run() -> None:
            self.progress.add(ROTATION_PART * _WORK["scoring"])
            self._score(Sensitivity(engine.model, ()), ROTATION_PART, ROTATION_PART)
            engine.calibrator.clear()

        parts = engine.journal, self.protected, ranks, engine.followers.values()
        self.heads = rotate_heads(engine.model, graph, engine.submodel.limits, run, *parts)
        with explaining("Making the dense copy that reconstruction learns from", ONLY_CUT):
            dense = DenseCopy(engine.model, self.device)
        self.reconstruction = Reconstruction(engine.model, dense, graph, ranks, self.protected, self.device)
        # This undo comes after those of the cuts, and takes their rounding errors out.
        engine.journal.on_undo(partial(self.reconstruction.dense.restore, engine.model))

    def _score(self, sensitivity: Sensitivity, share: float, part: float = 1) -> None:
        engine = self.engine
        engine.start_scoring(by_step=False, any_mode=True)
        self.calibration.score(fetcher_for(engine.model, self.device), sensitivity, self.progress, share, part)
        engine.calibrator.end_step()
        engine.stop_scoring()
        if engine.wrappers.ranks.total(not self.calibration.scored)[0]:
            raise PruneError("Every batch gives NaN or infinity, so there are no scores. Check the data and the loss.")

    def _warn_of_left_out(self) -> None:
        if count := self.calibration.left_out:
            total = len(self.calibration.batches)
            warn(f"{count} of {total} batches give NaN or infinity, and were left out. Check the data.")

    def _discount(self, sensitivity: Sensitivity, heads: HeadScores | None, share: float, ranking: Ranking) -> Ranking:
        engine, reconstruction, scored = self.engine, self.reconstruction, self.calibration.scored
        assert reconstruction
        model, submodel, fetch = engine.model, engine.submodel, fetcher_for(engine.model, self.device)
        recorder = Recorder(model, fetch) if engine.history else reconstruction.dense_recorder
        samples = sorted(self.calibration.samples(), key=lambda sample: not sample.importance)
        with self._isolated(), explaining("Ordering the units", ONLY_CUT):
            parts = sensitivity.sketches, reconstruction.unfitted, engine.wrappers.ranks, self.progress, share
            ranking = after_refit(ranking, submodel, recorder, samples, *parts)
            with fetch:
                ranking = engine.ranker.with_measured_blocks(ranking, scored)
        if heads and (gradients := engine.calibrator.gradients):
            scores = heads.means(float(gradients.sums[:, -1].sum()), engine.wrappers.ranks)
            ranking = ranking._replace(scores=ranking.scores | scores, discounted=ranking.discounted | scores)
        return ranking


def _weights_read(model: nn.Module, graph: Graph) -> set[Tensor]:
    """The weights whose gradients give the scores, in layers whose inputs cannot be hooked."""
    tensors = stored_tensors(model)
    keys = {span.key for consumer in graph.consumers for _, span in consumer.weights}
    keys |= {own[-1] for n, mixture in graph.mixtures.items() if not graph.groups[n].locked for own in mixture.weights}
    return {tensors[key] for key in keys if key in tensors}


def _warn_of_plain_cuts(graph: Graph, plan: Plan, protected: Container[str]) -> None:
    cuts = {(cut.key, cut.dim) for cut in plan.cuts if cut.keep and cut.key in protected}
    columns = (span for consumer in graph.consumers for axis in consumer.axes for span in axis.spans_of("column"))
    if names := dict.fromkeys(f"`{span.owner}`" for span in columns if (span.key, span.dim) in cuts):
        warn(
            f"These layers lose inputs, but are frozen or ignored, so they are not refitted: {some(names)}. For better "
            "accuracy, unfreeze them or take them out of `ignore`. The model's outputs keep their widths anyway."
        )
