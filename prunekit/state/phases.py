"""The phases of a pruner, and every transition between them.

    CREATED -open-> STARTING -step-> EARLY or TRAINING -step-> SCORING -step-> DUE -prune-> TRAINING ... DONE

Any open phase goes to CLOSED when the scope ends, and a closed pruner may be opened again.
"""

from dataclasses import dataclass, replace
from enum import Enum

from ..records import PruneEvent


class Phase(Enum):
    CREATED = "the scope has not opened yet"
    STARTING = "prune_every has not said its n yet, so every step is scored"
    EARLY = "before the first window, holding the first step's scores until that opens"
    TRAINING = "between windows, with no hooks"
    SCORING = "within the window before a prune"
    DUE = "a prune is due, and waits for finite scores"
    DONE = "the scope is open, but the target is met"
    CLOSED = "the scope has ended"

    @property
    def is_open(self) -> bool:
        return self.name not in ("CREATED", "CLOSED")  # a pruner's __del__ asks at exit, when globals may be gone

    @property
    def scores(self) -> bool:
        return self in (Phase.STARTING, Phase.SCORING, Phase.DUE)


@dataclass(frozen=True)
class Progress:
    """How far a pruner has come. Each transition returns a new one."""

    seed: int
    window: int
    phase: Phase = Phase.CREATED
    step: int = 0
    period: int | None = None  # the n of prune_every, once known
    waited: int = 0  # steps since a prune fell due, counting that one
    rounds: int = 0
    skipped: frozenset[str] = frozenset()  # groups that the user was warned of
    history: tuple[PruneEvent, ...] = ()

    def opened(self, done: bool) -> "Progress":
        """The phase that an open scope is in at this step."""
        if done or self.period is None or self.waited:
            phase = Phase.DONE if done else Phase.DUE if self.waited else Phase.STARTING
        elif self.period - self.step % self.period <= self.window:
            phase = Phase.SCORING
        else:
            phase = Phase.EARLY if self.phase in (Phase.STARTING, Phase.EARLY) and not self.history else Phase.TRAINING
        return replace(self, phase=phase)

    def stepped(self, period: int) -> "Progress":
        waited = self.waited + 1 if self.waited or (self.step + 1) % period == 0 else 0
        return replace(self, step=self.step + 1, period=period, waited=waited).opened(done=False)

    def scored_by_hand(self) -> "Progress":
        """What `scoring()` gathers is kept for the next prune."""
        return replace(self, phase=Phase.TRAINING) if self.phase is Phase.EARLY else self

    def pruned(self, event: PruneEvent, is_round: bool, done: bool) -> "Progress":
        waited = 0 if is_round else self.waited
        after = replace(self, waited=waited, rounds=self.rounds + is_round, history=(*self.history, event))
        return after.opened(done) if self.phase.is_open else after

    def postponed(self) -> "Progress":
        """The prune that is due is left to the next period."""
        return replace(self, waited=0).opened(done=False)

    def copied(self) -> "Progress":
        """A copy has no hooks, so its scope is not open."""
        return replace(self, phase=Phase.CREATED) if self.phase.is_open else self

    def closed(self) -> "Progress":
        return replace(self, phase=Phase.CLOSED)
