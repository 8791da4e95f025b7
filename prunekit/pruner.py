"""When each step of pruning runs."""

import logging
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .calibration.calibrator import Calibrator
from .calibration.layout import warn_of_unrepaired
from .config_fit import ConfigFit
from .costs.cost import CostContext, Target
from .costs.latency import disappointment
from .describing.analysis import describe_config, whole_space
from .errors import PruneError, positive_integer, warn
from .graph.example import Example, Forward
from .graph.snapshots import guarded
from .importance.criterion import ScoreInputs
from .planning.collapse import warn_of_thin_groups
from .planning.colours import mark_colours
from .planning.ignoring import open_groups, read_ignored
from .planning.proven import proven_round, require_proven
from .planning.reach import require_reachable, warn_if_no_blocks
from .planning.rounds import NoScoredGroups, Ranking, describe, plan_round, rank
from .planning.settings import Settings
from .planning.submodel import SubModel
from .ranker import NO_SCORES, NOTHING_TO_FIT, LastRanking, Ranker
from .records import Group, History, PruneEvent
from .recovery.distiller import Distiller
from .recovery.features import find_features, kept_after
from .recovery.in_loop import reconstructing
from .recovery.refit import refitting
from .runtime.compiling import require_scorable
from .runtime.devices import raise_if_out_of_memory
from .runtime.gauges import LeakDetector
from .runtime.ranks import Ranks
from .runtime.wrappers import Wrappers
from .state import saving
from .state.migration import PICKLE_VERSION, migrate
from .state.phases import Phase, Progress
from .state.summary import Summary, summarise
from .surgery.apply import Located, apply, locate
from .surgery.configs import note_pruned
from .surgery.followers import unwrap_followers
from .surgery.journal import Journal, transaction
from .surgery.listeners import announce
from .surgery.optimizers import gather_optimizers, state_cuts
from .surgery.plan import Plan
from .surgery.stepping import SteppingOptimizers
from .utils import full_precision, leave_inference_mode
from .verification.changes import Members, changed_paths, members_of, require_same_groups
from .verification.proof import analyse
from .verification.recheck import Recheck

_log = logging.getLogger("prunekit")

_PATIENCE = 25  # steps; a GradScaler may skip a dozen or so while it finds its scale
_ALONE = Ranks()  # for calls that the other ranks need not make


class Pruner:
    """Shrinks a model in place while it trains.

    Making a pruner finds the groups of channels that must shrink together, and proves each. It changes nothing.

    The model has hooks only inside the pruner's scope. That opens with `with pruner:` or the first `prune_every`, which
    is also when an unreachable target is refused. It ends with the `with` block, with `close()`, or when the pruner is
    dropped. Until `prune_every` gives its `n`, an open scope scores every step. A global hook notices optimizers from
    when the pruner is made until it is closed or dropped.

    Args:
        model: The module, with its `torch.compile` and `DistributedDataParallel` wrappers if it has any.
        optimizer: One optimizer, a list of them, or None. Their state shrinks with the parameters.
        example: A batch as the model takes it: a tensor, a tuple of arguments or a mapping of keywords. Pass
            `pk.Calls` if one call does not reach the whole model.
        keep: How much to keep, such as `pk.Macs(0.5)`. Without it, pruning goes on until no unit is left to remove.
        rounds: How many prunes reach `keep`. The default is 2. Each keeps the same share, and one may remove nothing
            if a large unit has already met its goal.
        units: How many units each prune removes, instead of `rounds`. With neither this nor `keep`, it is 1.
        score: "taylor", "molchanov2017", "molchanov2019", "l1", "l2", "bn_scale", "random", one of torch-pruning's
            importance objects, or a function from a `Group` to one score for each of its units. Low scores go first.
        allocation: "global" ranks all units together, by their score divided by the cost that they save. "uniform"
            keeps the same share of each group.
        round_to: Groups that shrink land on a multiple of this many channels. The default depends on their width, and
            is 1 with `units`.
        min_channels: The fewest channels that a group keeps, as a number or as a share such as 0.25, or a mapping from
            group names to either. It replaces the default floor of up to 8 channels.
        ignore: Group names, modules or classes of modules to leave whole. A module protects what it returns and every
            group that starts inside it, so `[nn.Linear]` leaves a VGG only its conv filters to lose. The model's
            outputs are always protected.
        window: How many steps before each prune are scored. The others run with no hooks.
        repair: Whether the layers that read a removed unit are refitted. None does what is cheap, in prunes that
            were scored from gradients. True refits fully, and after `remove` too. False only cuts.
        followers: Copies of the model, such as an EMA, that shrink with it.
        scaler: The loop's `GradScaler`, so that scores do not depend on its scale and skipped steps do not count.
        forward: A function `forward(model, example)`, for a model that a plain call does not run.
        distill: Whether to keep a copy of the dense model as the teacher for `distillation_loss`.
        blocks: Whether whole residual blocks may go too. Each then appears as a group of one unit.
        fit_config: Whether to keep to the shapes that a Hugging Face model's config can describe, and update that
            config, so that plain transformers loads the result.

    Raises:
        PruneError: If an option is invalid, or the model is unsupported or does not run on the example.

    Examples:
        >>> with pk.Pruner(model, optimizer, x, keep=pk.Macs(0.5)) as pruner:
        ...     for x, y in loader:
        ...         optimizer.zero_grad()
        ...         F.cross_entropy(model(x), y).backward()
        ...         _ = optimizer.step(), pruner.prune_every(2)
        >>> pruner.done
        True
    """

    _progress = Progress(seed=0, window=0)  # for __del__, if construction fails
    _distiller: Distiller | None = None
    _recheck: Recheck | None = None
    _config: ConfigFit | None = None
    _members: Members | None = None
    _ignored: Collection[str] = ()  # the paths of the modules in `ignore`
    _state_is_checked = False
    _in_with_block = False
    _outer_journal: Journal | None = None  # prune_once's, which can undo all its rounds
    _last_ranking: LastRanking | None = None
    _refinement_steps = 0  # that prune_once took

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer] | None,
        example: Any,
        *,
        keep: Target | None = None,
        rounds: int | None = None,
        units: int | None = None,
        score: str | Callable[[Group], Tensor] = "taylor",
        allocation: str = "global",
        round_to: int | None = None,
        min_channels: float | Mapping[str, float] = 1,
        ignore: Iterable[nn.Module | type[nn.Module] | str] = (),
        window: int = 8,
        repair: bool | None = None,
        followers: Sequence[Any] = (),
        scaler: torch.amp.GradScaler | None = None,
        forward: Forward | None = None,
        distill: bool = False,
        blocks: bool = False,
        fit_config: bool = False,
    ) -> None:
        if scaler is not None and not hasattr(scaler, "scale"):
            raise PruneError(f"scaler must be the loop's torch.amp.GradScaler, not {type(scaler).__name__}.")
        if not isinstance(distill, bool):
            kind = type(distill).__name__
            raise PruneError(f"distill must be True or False, not {kind}. The teacher is the dense model itself.")
        settings = Settings(
            keep, rounds, units, score, allocation, round_to, min_channels, window, repair, blocks, fit_config
        )
        self._wrappers = Wrappers(model)
        model, example = self._wrappers.model, Example(example, forward)
        if self._wrappers.compiled and settings.statistic:
            require_scorable()
        if distill and self._wrappers.sharded:
            raise PruneError("distill=True cannot copy a sharded model. Make a pk.distill.Teacher before fully_shard.")
        if blocks and self._wrappers.sharded:
            raise PruneError(
                "blocks=True cannot prove or remove the blocks of a sharded model. Prune before fully_shard."
            )
        if fit_config and self._wrappers.sharded:
            raise PruneError("fit_config=True cannot rebuild a sharded model. Prune before fully_shard.")
        if fit_config:
            whole_space(model)  # before the analysis, which takes longer
        self._followers, self._optimizers = unwrap_followers(model, followers), gather_optimizers(optimizer, model)
        for each in self._models:
            leave_inference_mode(each)
        try:
            guarded(model, partial(self._analyse, example, settings, ignore, scaler, distill))
        except Exception as error:
            raise_if_out_of_memory(error)
            raise

    def _analyse(self, example: Example, settings: Settings, ignore: Any, scaler: Any, distill: bool) -> None:
        model, ranks, repair, blocks = self._wrappers.model, self._wrappers.ranks, settings.repair, settings.blocks
        ignored = read_ignored(model, ignore)
        watched = {entry.module for entry in ignored if entry.module is not None}
        self._ignored = watched
        graph, self._recheck = analyse(model, example, watched, ranks, blocks)
        graph = mark_colours(model, graph)
        if blocks:
            warn_if_no_blocks(graph)
        space = None
        if settings.fit_config:
            graph, space = describe_config(model, example, graph, open_groups(graph, ignored, settings.min_channels))
            self._config = ConfigFit(self._models, self._optimizers, example)
        context = CostContext(model, example, graph, self._optimizers, ranks)
        self._submodel = SubModel.whole(context, settings, open_groups(graph, ignored, settings.min_channels), space)
        if repair:
            warn_of_unrepaired(model, graph, set(self._submodel.limits))
        self._progress = Progress(ranks.first(torch.initial_seed()), settings.window)
        self._calibrator = Calibrator(model, graph, settings.statistic, repair, bool(settings.rounds), scaler, ranks)
        self._calibrator.keeps_inputs = settings.keeps_inputs
        self._forward, self._leaks, self._scoring_blocks = example.forward, LeakDetector(), 0
        self._members = members_of(model)
        self._stepping.watch(True)
        if distill:
            self._distiller = Distiller(model, graph, find_features(model, graph, partial(example.run, training=False)))
            self._distiller.attach()

    @property
    def groups(self) -> list[Group]:
        """Every group as it is now, the locked ones too."""
        return [self._submodel.view(number) for number in self._submodel.graph.numbers.values()]

    @property
    def history(self) -> History:
        """A list of the events so far. Its `to_frame()` gives their metrics as a pandas frame."""
        return History(self._progress.history)

    @property
    def done(self) -> bool:
        """Whether `keep` is met or, without it, no unit is left to remove."""
        return self._submodel.done

    def summary(self) -> Summary:
        """Describe each group's width, share of the MACs, members and lock, and the smallest reachable model.

        Returns:
            A table as a string, which shows as HTML in a notebook.

        Examples:
            >>> "smallest reachable" in pruner.summary()
            True
        """
        history = self._progress.history
        return summarise(self._submodel, history[-1].skipped if history else {})

    def prune_every(self, n: int) -> PruneEvent | None:
        """Count one optimizer step, and prune on calls n, 2n and so on. Call it after each step.

        A prune that has no finite scores yet waits for the next step. Once the pruner is `done`, this only counts.

        Args:
            n: How many steps lie between two prunes.

        Returns:
            The event if this call pruned, otherwise None.

        Raises:
            PruneError: If the pruner is closed, the target cannot be reached, the optimizer's state cannot shrink,
                or no backward pass is ever seen.

        Examples:
            >>> F.cross_entropy(model(x), y).backward()
            >>> _ = optimizer.step()
            >>> if event := pruner.prune_every(30):
            ...     print(event.macs)
        """
        n = positive_integer("n", n)
        if self._progress.phase is Phase.CLOSED and not self.done:
            raise PruneError("This pruner is closed. Call prune_every inside its `with` block, or enter that again.")
        if self._progress.phase is Phase.CREATED:
            self._open()
        if self._distiller:
            self._distiller.end_step()
        if self.done:
            self._progress = replace(self._progress, step=self._progress.step + 1)  # for the report
            return None
        try:
            self._check_new_state()
            if self._calibrator.was_stopped or self._progress.step % n == max(n - self._progress.window - 1, 0):
                self._check_model()  # before the window opens
            self._calibrator.end_step(of_optimizer=bool(self._optimizers))
            self._move_to(self._progress.stepped(n))
            return self._prune_if_ready() if self._progress.phase is Phase.DUE else None
        except BaseException:
            self._calibrator.detach()
            raise

    def prune(self) -> PruneEvent:
        """Do the next round now, from the scores gathered since the last one.

        Returns:
            What was removed, and the model's size afterwards.

        Raises:
            PruneError: If there are no scores, the target cannot be reached, or it is met and no round is left.
                The model and its optimizers are then as they were.

        Examples:
            >>> with pruner.scoring():
            ...     F.cross_entropy(model(x), y).backward()
            >>> pruner.prune().macs == pk.count(model, x).macs
            True
        """
        start = time.perf_counter()
        self._calibrator.end_step()
        self._calibrator.share_inputs()
        return self._apply(*self._next_round(self._wrappers.ranks), start, is_round=True)

    def plan(self) -> PruneEvent:
        """Say what `prune()` would do, and change nothing.

        Returns:
            The event that `prune()` would return.

        Raises:
            PruneError: Where `prune()` would.

        Examples:
            >>> with pruner.scoring():
            ...     F.cross_entropy(model(x), y).backward()
            >>> pruner.plan() == pruner.prune()
            True
        """
        plan, ranking = self._next_round(_ALONE)
        return describe(self._submodel, plan, self._submodel.after(plan, _ALONE), ranking, self._progress.step)

    def remove(self, name: str, indices: Iterable[int]) -> PruneEvent:
        """Remove chosen units of one group. Locks, `ignore` and floors apply, but `round_to` does not.

        Args:
            name: The group's name, as in `groups`.
            indices: The units to remove, counted among those that the group has now.

        Returns:
            What was removed, and the model's size afterwards.

        Raises:
            PruneError: If the group is unknown, locked or ignored, the indices are invalid, or too few would stay.

        Examples:
            >>> pruner.remove("0", [1, 5]).removed
            {'0': [1, 5]}
        """
        start = time.perf_counter()
        plan = self._submodel.plan(self._submodel.chosen(name, indices))
        if not self._wrappers.ranks.agree(plan.removed):
            raise PruneError("The ranks ask to remove different units. Call remove with the same arguments on each.")
        if self._submodel.settings.repair and not self._calibrator.has_inputs():
            raise PruneError(NOTHING_TO_FIT)
        self._touchable(plan)
        self._check_model()
        if self._submodel.settings.repair:
            self._calibrator.share_inputs()
        require_proven(self._submodel, plan, self._wrappers.ranks, self._recheck)
        return self._apply(plan, Ranking({}, {}, {}), start, is_round=False)

    def distillation_loss(self, x: Any) -> Tensor:
        """Give a term to add to the loss, which draws the model's outputs and inner features to the dense model's.

        It needs `distill=True`, and goes on working once the pruner is `done`, until it is closed.

        Args:
            x: The batch that the model has just run on, in the same form as the example.

        Returns:
            A scalar, weighted for a loss such as cross-entropy.

        Raises:
            PruneError: Without `distill=True`, or if the model has not run on `x` since the last call.

        Examples:
            >>> with pk.Pruner(model, optimizer, x, distill=True) as pruner:
            ...     loss = F.cross_entropy(model(x), y) + pruner.distillation_loss(x)
        """
        if not self._distiller:
            raise PruneError("This pruner has no teacher. Construct it with distill=True.")
        return self._distiller.loss(None if x is None else Example(x, self._forward))

    def scores(self) -> dict[str, Tensor]:
        """Give each unit's score, before cost weighting and repair's discount.

        Returns:
            One tensor for each group that may shrink and has scores, by name.

        Raises:
            PruneError: If the criterion needs backward passes, and none was seen since the last prune.

        Examples:
            >>> with pruner.scoring():
            ...     F.cross_entropy(model(x), y).backward()
            >>> pruner.scores()["0"].shape
            torch.Size([32])
        """
        self._touchable()
        inputs = self._ranker.required_inputs()
        ranking = self._warn_of_skipped(rank(self._submodel, inputs))
        dtype = torch.promote_types(next(self._wrappers.model.parameters()).dtype, torch.float32)
        return {
            self._submodel.name(n): torch.tensor(scores, dtype=dtype, device="cpu")
            for n, scores in ranking.scores.items()
        }

    @contextmanager
    def scoring(self) -> Iterator["Pruner"]:
        """Score every backward pass inside a `with` block, in train mode or in eval mode.

        With `repair=True` and a score that needs no gradients, forward passes are enough.

        Returns:
            A context manager that gives this pruner.

        Examples:
            >>> with pruner.scoring():
            ...     F.cross_entropy(model(x), y).backward()
        """
        self._calibrator.flush()
        if self._calibrator.was_stopped or not self.done:
            self._check_model()
        self._scoring_blocks += 1
        try:
            self._move_to(self._progress.scored_by_hand())
            yield self
            self._calibrator.end_step()
        finally:
            self._scoring_blocks -= 1
            self._move_to(self._progress.scored_by_hand())

    def state_dict(self) -> dict[str, Any]:
        """Save the settings, the position in the schedule and the scores gathered so far.

        Returns:
            Plain numbers and strings and, with `distill=True`, the teacher's tensors. Save the model and the
            optimizer beside it.

        Examples:
            >>> checkpoint = [model.state_dict(), optimizer.state_dict(), pruner.state_dict()]
        """
        self._calibrator.flush()
        return saving.save(self._submodel, self._progress, self._calibrator, self._distiller)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state, with its settings. The model may be resized before or after.

        Args:
            state: What `state_dict()` returned.

        Raises:
            PruneError: If the state is damaged, from another model or from a newer prunekit. Nothing then changes.

        Examples:
            >>> pk.Pruner(model, optimizer, x).load_state_dict(pruner.state_dict())
        """
        submodel, progress, calibrator, distiller = saving.load(state, self._submodel, self._calibrator)
        if self._config and submodel.space and submodel.space.fault:
            with transaction(self._wrappers) as journal:
                submodel = self._config.resume(journal, submodel, state.get("config", {}))
        if self._distiller and distiller:
            self._distiller.detach()
        elif self._distiller:  # the saved run had no teacher
            self._distiller.adopt(submodel.mask, submodel.dense["params"])
        self._calibrator.detach()
        self._distiller = distiller or self._distiller
        was_open = self._progress.phase.is_open
        self._submodel, self._progress, self._calibrator, self._last_ranking = submodel, progress, calibrator, None
        self._move_to(progress.opened(self.done) if was_open else progress)

    def close(self) -> None:
        """End the scope and remove the hooks. It warns if `keep` was not reached.

        Examples:
            >>> pruner.close()
        """
        keep, was_open = self._submodel.settings.keep, self._progress.phase.is_open
        self._move_to(self._progress.closed())
        self._in_with_block = False
        self._delete_layers()
        if was_open and self._distiller:
            self._distiller.warn_if_unused()
        if was_open and keep and not self.done:
            share = self._submodel.size / self._submodel.dense[keep.measure]
            warn(
                f"The pruner closed before it reached its target, keep={keep}: {share:.1%} of the {keep.noun} remain "
                f"after {self._progress.rounds} prunes. Train for more steps, prune more often, or use fewer rounds."
            )

    def __repr__(self) -> str:
        groups, prunes = len(self._submodel.limits), len(self._progress.history)
        return f"<Pruner of {groups} open groups, keep={self._submodel.settings.keep}, after {prunes} prunes>"

    def _repr_html_(self) -> str:
        return self.summary().html + (self.history._repr_html_() if self.history else "")

    def __enter__(self) -> "Pruner":
        self._open()
        self._in_with_block = True
        return self

    def _open(self) -> None:
        """Refuse now whatever would otherwise fail after hours of training."""
        settings, progress = self._submodel.settings, self._progress
        require_reachable(self._submodel)
        list(state_cuts(self._optimizers, self._touchable()))
        if settings.criterion.needs_layers and not settings.repair:
            plan_round(self._submodel, self._ranking(_ALONE), progress.rounds + 1, None)
        if self.done and not progress.history and progress.phase is Phase.CREATED:
            warn(f"The model already meets keep={settings.keep}, so nothing will be pruned.")
        if self._config and progress.history:  # the model may have been resized after the state was loaded
            with transaction(self._wrappers) as journal:
                self._config.follow(journal, self._submodel)
        self._move_to(self._progress.opened(self.done))

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type:
            self._move_to(self._progress.closed())
        else:
            self.close()

    def __del__(self) -> None:
        if self._progress.phase.is_open:
            self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A model may hold its pruner, and be copied with it. The copy's scope is not open."""
        fresh = {"_progress": self._progress.copied(), "_calibrator": self._calibrator.emptied()}
        return vars(self) | fresh | {"_scoring_blocks": 0, "_forward": None, "_version": PICKLE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrate(state))

    @cached_property
    def _stepping(self) -> SteppingOptimizers:
        return SteppingOptimizers(self._wrappers.model, self._optimizers)

    def _move_to(self, progress: Progress) -> None:
        """Enter a phase. Hooks are on in the phases that score, and inside `scoring()`."""
        by_hand, phase = self._scoring_blocks > 0, progress.phase
        if self._progress.phase is Phase.EARLY and phase is Phase.SCORING and not by_hand:
            self._calibrator.clear()
        self._progress = progress
        if self._distiller:
            self._distiller.follow(
                phase.is_open, phase is Phase.CLOSED, started=bool(progress.step or progress.history)
            )
        self._stepping.watch(by_hand or phase is not Phase.CLOSED)
        active = by_hand or (phase.is_open and phase is not Phase.DONE)
        self._wrappers.expect_changes(self._touchable if active else None)
        if by_hand or phase.scores:
            by_step = progress.period is not None and not by_hand
            self._calibrator.attach(self._submodel.mask, set(self._submodel.limits), by_step, any_mode=by_hand)
        else:
            self._calibrator.detach()

    def _touchable(self, plan: Plan | None = None) -> Located:
        """The tensors that a plan cuts, or that any may. Refuses a model that was resized elsewhere."""
        self._wrappers.reshard()
        return locate(plan or self._submodel.touchable, {"the model": self._wrappers.model, **self._followers})

    @property
    def _models(self) -> list[nn.Module]:
        return [self._wrappers.model, *self._followers.values()]

    def _delete_layers(self) -> None:
        """Until the end, a removed layer keeps its place, so that checkpoints and the teacher fit the model."""
        space = self._submodel.space
        if self._config and space and not space.fault and space.gone_at(self._submodel.widths()):
            with transaction(self._wrappers, self._outer_journal) as journal:
                self._config.delete_layers(journal, self._submodel)
                journal.assign(self, "_config", None)

    def _check_model(self) -> None:
        """Refuse one that was resized elsewhere, and prove the groups again if its layers have changed."""
        self._touchable()
        self._calibrator.was_stopped = False
        model, submodel = self._wrappers.model, self._submodel
        if self._members and self._recheck and (paths := changed_paths(self._members, now := members_of(model))):
            narrower = submodel.without({n: [0] for n in submodel.shrinkable_by_one()})
            params = submodel.costs["params"].at(submodel.widths())
            require_same_groups(model, paths, submodel.graph, submodel.mask, narrower, self._recheck, params)
            self._members = now
            self._calibrator.follow_layers()
            self._move_to(self._progress)

    def _check_new_state(self) -> None:
        """An optimizer has no state before its first step, so only then can it be refused."""
        if not self._state_is_checked and all(optimizer.state for optimizer in self._optimizers):
            list(state_cuts(self._optimizers, self._touchable()))
            self._state_is_checked = True

    def _prune_if_ready(self) -> PruneEvent | None:
        start, waited, ranks = time.perf_counter(), self._progress.waited, self._wrappers.ranks
        if (inputs := self._ranker.inputs()) is None:
            if waited >= _PATIENCE and not self._calibrator.saw_backward:
                raise PruneError(NO_SCORES)
            if waited == _PATIENCE:
                warn(f"A prune has waited {waited} steps for finite gradients. Check the loss and the learning rate.")
            return None  # the scope has only just opened, or every step overflowed or was skipped
        self._calibrator.share_inputs()
        ranking = self._ranking(ranks, inputs)
        try:
            plan = proven_round(self._submodel, ranking, self._progress.rounds + 1, ranks, self._recheck)
        except NoScoredGroups as error:  # no reason to end the user's training; the next window may reach those groups
            warn(str(error))
            self._calibrator.clear()
            self._move_to(self._progress.postponed())
            return None
        return self._apply(plan, ranking, start, is_round=True)

    @property
    def _ranker(self) -> Ranker:
        return Ranker(self._wrappers.model, self._submodel, self._calibrator, self._progress)

    def _ranking(self, ranks: Ranks, inputs: ScoreInputs | None = None) -> Ranking:
        self._check_model()
        inputs = inputs or self._ranker.required_inputs()
        return self._warn_of_skipped(self._ranker.for_planning(inputs).shared(ranks))

    def _warn_of_skipped(self, ranking: Ranking) -> Ranking:
        if ranking.skipped.keys() - self._progress.skipped:
            warn(f"Skipping groups that have no scores. {ranking.describe_skipped()}.")
            self._progress = replace(self._progress, skipped=self._progress.skipped.union(ranking.skipped))
        return ranking

    def _next_round(self, ranks: Ranks) -> tuple[Plan, Ranking]:
        require_reachable(self._submodel)
        if self.done:
            # A coarse unit may meet the target before the last round. The rounds that are left are empty.
            if self._progress.rounds < (self._submodel.settings.rounds or 0):
                return self._submodel.plan({}), Ranking({}, {}, {})
            raise PruneError("The pruner is done. Check `pruner.done` first, or make a new one with a smaller `keep`.")
        ranking = self._ranking(ranks)
        return proven_round(self._submodel, ranking, self._progress.rounds + 1, ranks, self._recheck), ranking

    def _apply(self, plan: Plan, ranking: Ranking, start: float, is_round: bool) -> PruneEvent:
        model, after = self._wrappers.model, self._submodel.after(plan, self._wrappers.ranks)
        event = describe(self._submodel, plan, after, ranking, self._progress.step)
        last_ranking = LastRanking.of(self._submodel, ranking, len(self._progress.history) + 1)
        self._calibrator.detach()
        optimizers = self._stepping.to_shrink(tensors := self._touchable(plan))
        for each in self._models:
            leave_inference_mode(each)
        if self._distiller:
            self._distiller.copy_teacher()
        repairs = is_round or after.settings.repair
        statistics, recent = (self._calibrator.inputs, self._calibrator.recent) if repairs else (None, None)
        with ExitStack() as stack:
            outer = self._outer_journal
            if plan.skips and recent and not outer:  # prune_once reconstructs once, at the end
                if self._distiller:
                    self._distiller.detach()
                parts = self._wrappers, self._followers, self._submodel.present
                outer = stack.enter_context(reconstructing(*parts, recent.samples(), plan, bool(after.settings.repair)))
            with transaction(self._wrappers, outer) as journal, full_precision(model):
                with refitting(journal, self._models, statistics, plan):
                    apply(plan, model, journal, optimizers, self._followers)
                for each in self._models if plan.cuts else ():
                    note_pruned(journal, each, plan.cuts)
                if self._config:
                    self._config.prove(after)
                    self._config.follow(journal, after)
                journal.assign(self, "_members", members_of(model))
                if distiller := self._distiller:
                    journal.assign(distiller, "kept", kept_after(plan, distiller.features, distiller.kept))
                journal.assign(self, "_submodel", after)
                journal.assign(self, "_progress", self._progress.pruned(event, is_round, after.done))
                if ranking.scores:
                    journal.assign(self, "_last_ranking", last_ranking)
                self._calibrator.clear()
                announce(tensors)
        del statistics, recent
        event = replace(event, seconds=time.perf_counter() - start)
        self._progress = replace(self._progress, history=(*self._progress.history[:-1], event))
        event.memory.update(self._leaks.read(model))  # now that the removed slices are freed
        units = sum(map(len, event.removed.values()))
        message = "step %d: removed %d units, leaving %d MACs and %d parameters"
        _log.info(message, event.step, units, event.macs, event.params, extra={"metrics": event.metrics()})
        self._move_to(self._progress)
        if after.done and not self._in_with_block and not self._distiller:
            self._delete_layers()
        if after.done and is_round and plan.removed and after.settings.keep:
            warn_of_thin_groups(after)
        if after.done and event.latency_ms is not None:
            shares = after.size / after.dense["latency"], event.macs / (after.dense["macs"] or 1)
            if advice := disappointment(*shares, after.settings.blocks):
                warn(advice)
        return event
