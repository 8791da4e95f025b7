"""How much of the model to keep."""

import math
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, ClassVar

from ..errors import PruneError
from .cost import Cost, CostContext

TARGETS: dict[str, type["Target"]] = {}


@dataclass(frozen=True)
class Target:
    """A share of the model as it was when the pruner was made, or an absolute `count`. Subclasses register."""

    share: float | None = None
    count: float | None = field(default=None, kw_only=True)
    measure: ClassVar[str]  # its name in a saved state and after --keep
    noun: ClassVar[str]  # for messages
    per_batch: ClassVar[bool] = False  # whether it depends on the example's batch size

    def __init_subclass__(cls) -> None:
        if "measure" in vars(cls):
            TARGETS[cls.measure] = cls

    def __post_init__(self) -> None:
        name = f"pk.{type(self).__name__}"
        if (self.share is None) == (self.count is None):
            raise PruneError(f"{name} takes either a share to keep, {name}(0.5), or a budget, {name}(count=2e6).")
        value = self.count if self.share is None else self.share
        if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
            raise PruneError(f"{name} needs a positive number, not {value!r}. Write {name}(0.5) to keep half.")
        if self.share is not None and self.share > 1:
            raise PruneError(
                f"{name}({self.share:g}) would keep more than everything. A share is at most 1, as in {name}(0.5); "
                f"for an absolute budget write {name}(count={self.share:g})."
            )
        object.__setattr__(self, "count" if self.share is None else "share", float(value))  # so that it can be saved

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.share if self.count is None else f'count={self.count:.12g}'})"

    def budget(self, dense: int) -> int:
        """The most that the model may cost, given what the dense one does."""
        # 0.29 * 100 is a hair under 29.
        return math.floor(self.count if self.count else dense * (self.share or 1) * (1 + 1e-14))

    @staticmethod
    def _cost(context: CostContext) -> Cost:
        """Each kind of target says what it measures."""
        raise NotImplementedError

    def _event_fields(self, size: int) -> dict[str, Any]:
        """What a PruneEvent says of this cost, beyond the counts that every event has."""
        return {}


def __getattr__(name: str) -> type[Target]:
    """Earlier releases kept every target in this one module."""
    for target in (target for target in TARGETS.values() if target.__name__ == name):
        return target
    raise AttributeError(name)
