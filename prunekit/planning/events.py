"""Describes a plan as the `PruneEvent` that `Pruner.prune` and `Pruner.plan` return."""

from ..records import PruneEvent
from ..surgery.plan import Plan
from .ranking import Ranking
from .submodel import SubModel


def describe(before: SubModel, plan: Plan, after: SubModel, ranking: Ranking, step: int) -> PruneEvent:
    widths, keep, removal = after.widths(), after.settings.keep, before.removal_of(plan)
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
        **(keep._event_fields(after.size) if keep else {}),
    )
