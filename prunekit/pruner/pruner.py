"""`Pruner`, which drives the engine from the user's training loop.

It counts steps, puts the scoring hooks on for the window before each prune, and prunes when one is due. The work itself
is in `engine.py`, and the phases are in `schedule.py`.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..errors import PruneError, positive_integer, some, warn
from ..graph.example import Example, Forward
from ..planning.rounds import NoScoredGroups
from ..planning.settings import Settings
from ..planning.targets.cost import Target
from ..records import Group, History, PruneEvent
from ..surgery.journal import Journal
from . import pickling
from .engine import Engine, Prune
from .ranker import NO_SCORES
from .schedule import Phase, Schedule
from .setup import build_engine
from .state import load_state, save_state
from .summary import Summary, summarise

_PATIENCE = 25  # steps; a GradScaler may skip a dozen or so while it finds its scale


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
        keep: How much to keep, such as `pk.Macs(0.5)` or "macs=0.5". Every budget in a list, or in a text such as
            "macs=0.5,params=2M", is met. Without it, pruning goes on until no unit is left to remove.
        rounds: How many prunes reach `keep`. The default is 2, or 1 with `refine`. Each keeps the same share, and one
            may remove nothing if a large unit has already met its goal.
        units: How many units each prune removes, instead of `rounds`. With neither this nor `keep`, it is 1.
        score: "taylor", "molchanov2017", "molchanov2019", "l1", "l2", "bn_scale", "random", one of torch-pruning's
            importance objects, or a function from a `Group` to one score for each of its units. Low scores go first.
        allocation: "global" ranks all units together, by their score divided by the cost that they save. "uniform"
            keeps the same share of each group.
        round_to: Groups that shrink land on a multiple of this many channels. The default depends on their width, and
            is 1 with `units`.
        min_channels: The fewest channels that a group keeps, as a number or as a share such as 0.25, or a mapping from
            group names or glob patterns to either. It replaces the default floor of up to 8 channels.
        ignore: Group names, modules, classes of modules, or glob patterns such as "layer1.*" to leave whole. A module
            protects what it returns and every group that starts inside it, so `[nn.Linear]` leaves a VGG only its conv
            filters to lose. The model's outputs are always protected.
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
        refine: If given, the last prune reconstructs the dense model from the inputs of its window, as `prune_once`
            does, with this many steps of refinement. 0 is the fit alone.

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

    engine: Engine
    schedule: Schedule
    _pickled: dict[str, Any] | None = None  # stands in for both, until an unpickled pruner is first used
    _scoring_blocks = 0  # how many `with pruner.scoring():` statements are open; not residual blocks
    _in_with_block = False
    _has_checked_optimizers = False

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer] | None,
        example: Any,
        *,
        keep: Target | Sequence[Target | str] | str | None = None,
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
        refine: int | None = None,
    ) -> None:
        settings = Settings(
            keep, rounds, units, score, allocation, round_to, min_channels, window, repair, blocks, fit_config, refine
        )
        example = Example(example, forward)
        self.engine = build_engine(model, optimizer, example, settings, ignore, followers, scaler, distill)
        self.schedule = Schedule(settings.window)
        self._move_to(self.schedule)

    @property
    def groups(self) -> list[Group]:
        """Every group as it is now, the locked ones too."""
        return self.engine.groups

    @property
    def history(self) -> History:
        """A list of the events so far. Its `to_frame()` gives their metrics as a pandas frame."""
        if self._pickled:
            return History(PruneEvent(**event) for event in self._pickled["state"]["progress"]["history"])
        return History(self.engine.history)

    @property
    def done(self) -> bool:
        """Whether `keep` is met or, without it, no unit is left to remove."""
        return self.engine.submodel.done

    def summary(self) -> Summary:
        """Describe each group's width, share of the MACs, members and lock, and the smallest reachable model.

        After `pk.prune_once`, it also says how close the result is to the dense model.

        Returns:
            A table as a string, which shows as HTML in a notebook.

        Examples:
            >>> "smallest reachable" in pruner.summary()
            True
        """
        history = self.engine.history
        return summarise(self.engine.submodel, history[-1] if history else None)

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
        n, engine = positive_integer("n", n), self.engine
        if self.schedule.phase is Phase.CLOSED and not self.done:
            raise PruneError("This pruner is closed. Call prune_every inside its `with` block, or enter that again.")
        if self.schedule.phase is Phase.CREATED:
            self._open()
        if engine.distiller:
            engine.distiller.end_step(engine.wrappers.ranks)
        if self.done:
            self.schedule = replace(self.schedule, step=self.schedule.step + 1)  # for the report
            return None
        try:
            # An optimizer has no state before its first step, so only then can it be refused.
            if not self._has_checked_optimizers and all(optimizer.state for optimizer in engine.optimizers):
                engine.check_optimizers()
                self._has_checked_optimizers = True
            if engine.calibrator.was_stopped or self.schedule.step % n == max(n - self.schedule.window - 1, 0):
                engine.check_model()  # before the window opens
            engine.calibrator.end_step(of_optimizer=bool(engine.optimizers))
            self._move_to(self.schedule.stepped(n))
            return self._prune_if_scored() if self.schedule.phase is Phase.DUE else None
        except BaseException:
            engine.stop_scoring()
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
        self.engine.calibrator.end_step()
        return self._cut(self.engine.plan())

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
        return self.engine.preview(self.schedule.step)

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
        return self._cut(self.engine.plan_removal(name, indices))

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
        if not self.engine.distiller:
            raise PruneError("This pruner has no teacher. Construct it with distill=True.")
        return self.engine.distiller.loss(None if x is None else self.engine.with_forward(x))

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
        return self.engine.scores()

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
        calibrator = self.engine.calibrator
        calibrator.flush()
        if calibrator.was_stopped or not self.done:
            self.engine.check_model()
        self._scoring_blocks += 1
        try:
            self._move_to(self.schedule.scored_by_hand())
            yield self
            self.engine.calibrator.end_step()
        finally:
            self._scoring_blocks -= 1
            self._move_to(self.schedule.scored_by_hand())

    def state_dict(self) -> dict[str, Any]:
        """Save the settings, the position in the schedule and the scores gathered so far.

        Returns:
            Plain numbers and strings and the dense model's tensors where `distill` or `refine` needs them. Save the
            model and the optimizer beside it.

        Examples:
            >>> checkpoint = [model.state_dict(), optimizer.state_dict(), pruner.state_dict()]
        """
        return copy.deepcopy(self._pickled["state"]) if self._pickled else save_state(self.engine, self.schedule)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state, with its settings. The model may be resized before or after.

        Args:
            state: What `state_dict()` returned.

        Raises:
            PruneError: If the state is damaged, from another model or from a newer prunekit. Nothing then changes.

        Examples:
            >>> pk.Pruner(model, optimizer, x).load_state_dict(pruner.state_dict())
        """
        given, was_open = self.engine.settings, self.schedule.phase.is_open
        self.schedule = load_state(self.engine, state)
        self._move_to(self.schedule.opened(self.done) if was_open else self.schedule)
        saved = vars(self.engine.settings)
        changed = [f"{name}={saved[name]!r}" for name, value in vars(given).items() if value != saved[name]]
        if given.keep and changed:
            warn(f"Going on with the saved settings: {some(changed, 8)}.")

    def close(self) -> None:
        """End the scope and remove the hooks. It warns if `keep` was not reached.

        Examples:
            >>> pruner.close()
        """
        engine, was_open = self.engine, self.schedule.phase.is_open
        self._move_to(self.schedule.closed())
        self._in_with_block = False
        engine.finish()
        if was_open and engine.distiller:
            engine.distiller.warn_if_unused()
        for keep in engine.submodel.unmet[:1] if was_open else ():
            share = engine.submodel.size_in(keep.measure) / engine.submodel.dense[keep.measure]
            warn(
                f"The pruner closed before it reached its target, keep={keep}: {share:.1%} of the {keep.noun} remain "
                f"after {engine.rounds} prunes. Train for more steps, prune more often, or use fewer rounds."
            )

    def __repr__(self) -> str:
        if self._pickled:
            return f"<Pruner from a pickle, after {len(self.history)} prunes>"
        groups, keep = len(self.engine.submodel.limits), self.engine.settings.shown_keep
        return f"<Pruner of {groups} open groups, keep={keep}, after {len(self.history)} prunes>"

    def _repr_html_(self) -> str:
        return self.summary().html + (self.history._repr_html_() if self.history else "")

    def __enter__(self) -> "Pruner":
        self._open()
        self._in_with_block = True
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type:
            self._move_to(self.schedule.closed())
        else:
            self.close()

    def __del__(self) -> None:
        if "schedule" in vars(self) and self.schedule.phase.is_open:
            self.close()

    def __getstate__(self) -> dict[str, Any]:
        return self._pickled or pickling.to_pickled(self.engine, self.schedule)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.get("_version", 1)) > pickling.VERSION:
            raise PruneError(
                f"This pruner was pickled in format version {version}, which is too new. Upgrade prunekit."
            )
        if version == pickling.VERSION:
            self._pickled = state
        else:
            from .migration import from_old_pickle

            self.engine, self.schedule = from_old_pickle(state)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Pruner":
        """A model may hold its pruner, and be copied with it. Unlike a pickle, a copy can keep any `forward`."""
        twin = memo[id(self)] = object.__new__(type(self))
        twin._pickled = copy.deepcopy(self._pickled or pickling.to_pickled(self.engine, self.schedule, True), memo)
        return twin

    if not TYPE_CHECKING:  # or any misspelt attribute would pass the type checker

        def __getattr__(self, name: str) -> Any:
            if self._pickled and name in ("engine", "schedule"):
                self.engine, self.schedule = pickling.from_pickled(self._pickled)
                self._pickled = None
                self._move_to(self.schedule)
            return object.__getattribute__(self, name)

    def _open(self) -> None:
        self.engine.begin()
        if self.schedule.phase is Phase.CREATED:
            self.engine.warn_if_already_met()
        self._move_to(self.schedule.opened(self.done))

    def _move_to(self, schedule: Schedule) -> None:
        """Enter a phase. Hooks are on in the phases that score, and inside `scoring()`."""
        engine, by_hand, phase = self.engine, self._scoring_blocks > 0, schedule.phase
        if self.schedule.phase is Phase.EARLY and phase is Phase.SCORING and not by_hand:
            engine.calibrator.clear()  # the first step's scores were only held in case no window would follow
        self.schedule = schedule
        if engine.distiller:
            engine.distiller.follow(phase.is_open, phase is Phase.CLOSED, started=bool(schedule.step or engine.history))
        engine.stepping.watch(by_hand or phase is not Phase.CLOSED)
        may_cut = by_hand or (phase.is_open and phase is not Phase.DONE)
        engine.wrappers.expect_changes(engine.tensors if may_cut else None)
        if by_hand or phase.scores:
            engine.start_scoring(by_step=schedule.period is not None and not by_hand, any_mode=by_hand)
        else:
            engine.stop_scoring()

    def _prune_if_scored(self) -> PruneEvent | None:
        engine, waited = self.engine, self.schedule.waited
        if (inputs := engine.ranker.inputs()) is None:
            if waited >= _PATIENCE and not engine.calibrator.saw_backward:
                raise PruneError(NO_SCORES)
            if waited == _PATIENCE:
                warn(f"A prune has waited {waited} steps for finite gradients. Check the loss and the learning rate.")
            return None  # the scope has only just opened, or every step overflowed or was skipped
        try:
            prune = engine.plan(inputs)
        except NoScoredGroups as error:  # no reason to end the user's training; the next window may reach those groups
            warn(str(error))
            engine.calibrator.clear()
            self._move_to(self.schedule.postponed())
            return None
        return self._cut(prune)

    def _cut(self, prune: Prune) -> PruneEvent:
        def advance(journal: Journal) -> None:
            journal.assign(self, "schedule", self.schedule.pruned(prune.is_round, self.done))

        event = self.engine.cut(prune, self.schedule.step, advance)
        self._move_to(self.schedule)
        if self.done and not self._in_with_block and not self.engine.distiller:  # no later call marks the end
            self.engine.finish()
        return event


def closed_pruner(engine: Engine) -> Pruner:
    """Wrap an engine that was driven without a loop, as `prune_once` returns it."""
    pruner = object.__new__(Pruner)
    pruner.engine, pruner.schedule = engine, Schedule(engine.settings.window, Phase.CLOSED)
    return pruner
