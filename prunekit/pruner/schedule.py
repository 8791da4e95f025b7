"""Where a `Pruner` stands in the training loop: its step count, and the phase that says whether hooks are on.

    CREATED -open-> STARTING -step-> EARLY or TRAINING -step-> SCORING -step-> DUE -prune-> TRAINING ... DONE

Any open phase goes to CLOSED when the scope ends, and a closed pruner may be opened again.
"""

from dataclasses import dataclass, replace
from enum import Enum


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
class Schedule:
    """Each transition returns a new one."""

    window: int  # how many steps before each prune are scored
    phase: Phase = Phase.CREATED
    step: int = 0
    period: int | None = None  # the n of prune_every, once known
    waited: int = 0  # steps since a prune fell due, counting that one
    has_pruned: bool = False

    def opened(self, done: bool) -> "Schedule":
        """With the phase that an open scope is in at this step."""
        if done or self.period is None or self.waited:
            phase = Phase.DONE if done else Phase.DUE if self.waited else Phase.STARTING
        elif self.period - self.step % self.period <= self.window:
            phase = Phase.SCORING
        else:
            is_early = self.phase in (Phase.STARTING, Phase.EARLY) and not self.has_pruned
            phase = Phase.EARLY if is_early else Phase.TRAINING
        return replace(self, phase=phase)

    def stepped(self, period: int) -> "Schedule":
        """One optimizer step later. A prune falls due at each multiple of `period`, and stays due until it is done."""
        waited = self.waited + 1 if self.waited or (self.step + 1) % period == 0 else 0
        return replace(self, step=self.step + 1, period=period, waited=waited).opened(done=False)

    def scored_by_hand(self) -> "Schedule":
        """What `scoring()` gathers is kept for the next prune."""
        return replace(self, phase=Phase.TRAINING) if self.phase is Phase.EARLY else self

    def pruned(self, is_round: bool, done: bool) -> "Schedule":
        after = replace(self, waited=0 if is_round else self.waited, has_pruned=True)
        return after.opened(done) if self.phase.is_open else after

    def postponed(self) -> "Schedule":
        """The prune that is due is left to the next period."""
        return replace(self, waited=0).opened(done=False)

    def closed(self) -> "Schedule":
        return replace(self, phase=Phase.CLOSED)
