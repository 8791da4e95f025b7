"""The interface of a target. A `Target` is what the user passes as `keep`, and it builds a `Cost` for the model.

A `Cost` is a polynomial in the groups' widths, so planning can price any widths without running the model. To add a
target, subclass `Target`, set `measure` and `noun`, and define `_cost`. `Params` in `counts.py` is the shortest one.
"""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, ClassVar, NamedTuple

from torch import nn
from torch.optim import Optimizer

from ...errors import PruneError
from ...graph.example import Example
from ...graph.graph import Graph
from ...graph.terms import Extent, Term
from ...runtime.ranks import Ranks


class CostContext(NamedTuple):
    """What a target may build its cost from, when a pruner is made."""

    model: nn.Module
    example: Example
    graph: Graph
    optimizers: Sequence[Optimizer]
    ranks: Ranks


class Cost:
    """A sum of terms. Each is a number times a product of tensor lengths, and each length is linear in the widths."""

    alignment: int | None = None  # the multiple of channels that the hardware favours, if that is known
    overhead: "Cost | None" = None  # what also takes time: it guides the choice of units, but is not in the budget

    def __init__(self, terms: Iterable[Term]) -> None:
        scales: dict[tuple[Extent, ...], float] = defaultdict(float)
        for scale, extents in terms:
            scales[extents] += scale
        self.terms = [Term(scale, extents) for extents, scale in scales.items()]
        # For each group: the terms that it is in, and its slope in each of their extents.
        self.uses: dict[int, list[tuple[int, list[float]]]] = defaultdict(list)
        for number, term in enumerate(self.terms):
            slopes = [dict(extent.slopes) for extent in term.extents]
            for group in set().union(*slopes):
                self.uses[group].append((number, [slope.get(group, 0) for slope in slopes]))

    def at(self, widths: Sequence[int]) -> int:
        return round(RunningCost(self, widths).total)

    def for_groups(self, numbers: Iterable[int]) -> "Cost":
        """Adapt the cost to the groups that may shrink. Only `pk.Channels` depends on them."""
        return self


class MeasuredCost(Cost, ABC):
    """A cost whose terms are only a fit that guides the planner. A measurement decides whether the target is met."""

    @abstractmethod
    def total(self, widths: Sequence[int]) -> int:
        """Measure the cost itself. This is called once, for the dense model."""

    @abstractmethod
    def share(self, widths: Sequence[int], reference: Sequence[int], careful: bool) -> float:
        """Measure the cost as a share of that at the reference widths; with `careful`, take longer over it.

        The same arguments must give the same result, so that `Pruner.plan` agrees with `Pruner.prune`.
        """

    def confirm(self, widths: Sequence[int], reference: Sequence[int]) -> tuple[float, str | None]:
        """Measure the share of the finished model afresh, and say why it cannot be trusted if that is so."""
        return self.share(widths, reference, careful=True), None


class RunningCost:
    """A cost at some widths, kept current as groups shrink."""

    def __init__(self, cost: Cost, widths: Sequence[int]) -> None:
        self._cost = cost
        self._lengths = [[extent.at(widths) for extent in term.extents] for term in cost.terms]
        self.total = math.fsum(t.scale * math.prod(sizes) for t, sizes in zip(cost.terms, self._lengths, strict=True))

    def saving(self, group: int, units: int) -> float:
        saved = 0.0
        for number, slopes in self._cost.uses.get(group, ()):
            lengths = self._lengths[number]
            smaller = math.prod(length - slope * units for length, slope in zip(lengths, slopes, strict=True))
            saved += self._cost.terms[number].scale * (math.prod(lengths) - smaller)
        return saved

    def shrink(self, group: int, units: int) -> None:
        self.total -= self.saving(group, units)
        for number, slopes in self._cost.uses.get(group, ()):
            for position, slope in enumerate(slopes):
                self._lengths[number][position] -= slope * units


def natural_multiple(channels: int, step: int | None) -> int:
    """Give a power of two that leaves a group several widths to take. `step` is the device's, if it was measured."""
    most = min(step, max(channels // 4, 16), channels // 2) if step else min(channels // 16, 16)
    return 2 ** (max(most, 1).bit_length() - 1)


TARGETS: dict[str, type["Target"]] = {}  # by `measure`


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
        """Give the most that the pruned model may cost.

        Args:
            dense: What the dense model costs.

        Returns:
            The budget. In the target's own unit, rounded down.

        Examples:
            >>> pk.Macs(0.5).budget(1000)
            500
        """
        # 0.29 * 100 is a hair under 29.
        return math.floor(self.count if self.count else dense * (self.share or 1) * (1 + 1e-14))

    @staticmethod
    def _cost(context: CostContext) -> Cost:
        """Build the cost that this kind of target limits."""
        raise NotImplementedError

    def _amount(self, size: int) -> str:
        """Format a cost for a message, where `noun` follows it."""
        return f"{size:,}"

    def _event_fields(self, size: int) -> dict[str, Any]:
        """Give the fields of a PruneEvent that report this cost, beyond the counts that every event has."""
        return {}
