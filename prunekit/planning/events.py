"""Describes a plan as the `PruneEvent` that `Pruner.prune` and `Pruner.plan` return."""

from collections.abc import Callable
from typing import Any

from ..records import PruneEvent
from ..surgery.plan import Plan
from .ranking import Ranking
from .settings import Settings
from .submodel import SubModel


def describe(before: SubModel, plan: Plan, after: SubModel, ranking: Ranking, step: int) -> PruneEvent:
    widths, removal = after.widths(), before.removal_of(plan)
    # The directions of a rotated head are no units of the dense model, so their indices would mislead.
    removal = {number: units for number, units in removal.items() if number not in before.graph.attentions}
    return PruneEvent(
        step=step,
        removed={before.name(n): before.origins[before.units(n)[removal[n]]].tolist() for n in removal},
        scores={before.name(n): ranking.scores[n][removal[n]].tolist() for n in removal if n in ranking.scores},
        widths=dict(zip(after.graph.numbers, widths, strict=True)),
        macs=after.costs["macs"].at(widths),
        params=after.costs["params"].at(widths),
        bytes=after.costs["bytes"].at(widths),
        seconds=0.0,  # the engine fills this in after the cut
        skipped=ranking.skipped,
        **target_fields(after.settings, after.size_in),
    )


def target_fields(settings: Settings, size_in: Callable[[str], int]) -> dict[str, Any]:
    """Give the fields of an event that only some targets fill."""
    fields = (keep._event_fields(size_in(keep.measure)) for keep in settings.targets)
    return {name: value for own in fields for name, value in own.items()}
