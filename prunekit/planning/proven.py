"""The last step of planning: proving a plan at its own widths, before the engine cuts.

The groups were proven when the pruner was made, and for most models that is enough. `Recheck.is_due` asks for another
proof if the model's code reads a width, or if its forward pass has changed since.
"""

from dataclasses import replace

from ..errors import PruneError, warn
from ..runtime.ranks import Ranks
from ..surgery.plan import Plan
from ..surgery.proof.recheck import Recheck
from .ranking import Ranking
from .rounds import plan_round
from .submodel import SubModel

_NEW_PRUNER = "make a new Pruner for the model as it is now"
_REMEDY = (
    "Its code seems to branch on a width: decide that in `__init__`, or keep the group wider with min_channels. "
    f"If a flag or a hook has changed the forward pass instead, {_NEW_PRUNER}."
)


def proven_round(submodel: SubModel, ranking: Ranking, number: int, ranks: Ranks, recheck: Recheck | None) -> Plan:
    """Plan a round. A group that fails at its new width stays wider, and the others make up for it."""
    plan, held = plan_round(submodel, ranking, number, ranks), dict[int, str]()
    while fault := _width_fault(submodel, plan, ranks, recheck):
        group, why = fault
        present = submodel.widths()[group]
        planned = submodel.widths(submodel.without(submodel.removal_of(plan)))[group]
        floor = (planned + present + 1) // 2 if group in held else planned + 1  # bisect from the second failure
        held[group] = why
        submodel = replace(submodel, graph=submodel.graph.with_groups({group: {"least": floor}}))
        if submodel.least_widths() == submodel.widths():
            raise PruneError(f"Nothing more can be pruned: {why}. {_REMEDY}")
        plan = plan_round(submodel, ranking, number, ranks)
    for group, why in held.items():
        warn(f"`{submodel.name(group)}` stays wider than was planned: {why}. {_REMEDY}")
    return plan


def require_proven(submodel: SubModel, plan: Plan, ranks: Ranks, recheck: Recheck | None) -> None:
    if fault := _width_fault(submodel, plan, ranks, recheck):
        raise PruneError(f"This cut would change what the model computes: {fault[1]}. {_REMEDY}")


def _width_fault(submodel: SubModel, plan: Plan, ranks: Ranks, recheck: Recheck | None) -> tuple[int, str] | None:
    """Find a group that fails at its new width, and say how. A fault that no other width would mend is raised."""
    if recheck is None or not plan.removed or not ranks.first(recheck.is_due()):
        return None
    after = submodel.without(submodel.removal_of(plan))
    if not (fault := ranks.first(recheck.fault(submodel.graph, submodel.mask, after))):
        return None
    group, what = fault
    if group is None:
        raise PruneError(f"This cut cannot be proven, so nothing was cut: {what}. To go on, {_NEW_PRUNER}.")
    what = f"with {submodel.widths(after)[group]} units in `{submodel.name(group)}`, {what}"
    if not recheck.each_cut:
        raise PruneError(
            f"A flag or a hook has changed the forward pass since this pruner was made, and its groups no longer hold: "
            f"{what}. Undo that change, or {_NEW_PRUNER}."
        )
    return group, what
