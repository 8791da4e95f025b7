"""Plans for a model whose code reads a width. Each is proven at its own widths before it is applied."""

from dataclasses import replace

from ..errors import PruneError, warn
from ..runtime.ranks import Ranks
from ..surgery.plan import Plan
from ..verification.recheck import Fault, Recheck
from .rounds import Ranking, plan_round
from .submodel import SubModel

_REMEDY = "Its code seems to branch on a width: decide that in `__init__`, or keep the group wider with min_channels."


def proven_round(submodel: SubModel, ranking: Ranking, number: int, ranks: Ranks, recheck: Recheck | None) -> Plan:
    """A group whose new width fails stays wider in this round, and the others make up for it."""
    plan, held = plan_round(submodel, ranking, number, ranks), dict[int, str]()
    while fault := _fault(submodel, plan, ranks, recheck):
        group, why = fault
        planned, present = submodel.widths(submodel.mask_after(plan))[group], submodel.widths()[group]
        floor = (planned + present + 1) // 2 if group in held else planned + 1
        held[group] = why
        submodel = replace(submodel, graph=submodel.graph.with_groups({group: {"least": floor}}))
        if submodel.least_widths() == submodel.widths():
            raise PruneError(f"Nothing more can be pruned: {why}. {_REMEDY}")
        plan = plan_round(submodel, ranking, number, ranks)
    for group, why in held.items():
        warn(f"`{submodel.name(group)}` stays wider than was planned: {why}. {_REMEDY}")
    return plan


def require_proven(submodel: SubModel, plan: Plan, ranks: Ranks, recheck: Recheck | None) -> None:
    if fault := _fault(submodel, plan, ranks, recheck):
        raise PruneError(f"This cut would change what the model computes: {fault[1]}. {_REMEDY}")


def _fault(submodel: SubModel, plan: Plan, ranks: Ranks, recheck: Recheck | None) -> Fault | None:
    if recheck is None or not recheck.each_cut:
        return None
    after = submodel.mask_after(plan)
    if not (fault := ranks.first(recheck.fault(submodel.graph, submodel.mask, after))):
        return None
    group, what = fault
    return group, f"with {submodel.widths(after)[group]} units in `{submodel.name(group)}`, {what}"
