"""Refuses a target that cannot be reached, and names the groups in the way. The engine asks before training starts."""

from ..errors import PruneError, some, warn
from ..graph.graph import Graph
from ..graph.parts import RETURNED, UNREAD
from ..graph.tracing.mac_formulas import unknown_work
from .submodel import SubModel
from .targets.cost import MeasuredCost, RunningCost
from .targets.counts import Macs


def require_reachable(submodel: SubModel) -> None:
    submodel.constraint.require_usable()
    _require_budget(submodel)
    for keep in submodel.settings.further:
        _require_budget(submodel.aiming_at([keep]))


def least_size(submodel: SubModel) -> int:
    cost = submodel.cost
    return submodel.least_measured if isinstance(cost, MeasuredCost) else cost.at(submodel.least_widths())


def _require_budget(submodel: SubModel) -> None:
    keep, cost, widths = submodel.settings.keep, submodel.cost, submodel.least_widths()
    if isinstance(keep, Macs) and submodel.graph.uncounted:
        cause = unknown_work(submodel.graph.uncounted)
        raise PruneError(f"keep={keep} cannot be measured: {cause}. Or pass pk.Params or pk.Latency as `keep`.")
    dense = submodel.dense[submodel.settings.measure]
    least = submodel.least_measured if isinstance(cost, MeasuredCost) else cost.at(widths)
    is_reachable = (dense > 0 and least <= keep.budget(dense)) if keep else widths != submodel.dense_widths
    if is_reachable:
        return
    problem = "Nothing can be pruned"
    if keep and submodel.limits:
        problem = (
            f"keep={keep} asks for {keep._amount(keep.budget(dense))} {keep.noun}, but the least that can be reached "
            f"is {keep._amount(least)} ({least / max(dense, 1):.1%} of {keep._amount(dense)})"
        )
    if not widths:
        raise PruneError(f"{problem}: the model has no layer that prunekit knows. Describe yours with pk.register.")
    # The groups that cost most come first. Outputs go last, since nobody wants them narrower.
    running = RunningCost(cost, widths)
    outputs = [group.locked in (RETURNED, UNREAD) for group in submodel.graph.groups]
    order = sorted(range(len(widths)), key=lambda n: (outputs[n], -running.saving(n, widths[n] - 1)))
    holders = some((f"`{submodel.name(n)}`: {submodel.rules.explain(n)}" for n in order if widths[n]), 4, "; ")
    raise PruneError(
        f"{problem}. What holds it up: {holders}. "
        "Keep more, lower min_channels or round_to, ignore less, or mend a lock; summary() lists them all."
    )


def warn_if_no_blocks(graph: Graph) -> None:
    groups = [graph.groups[number] for number in graph.blocks]
    if not groups:
        warn("blocks=True found no residual branch, such as the f in x + f(x), so only channels will go.")
    elif all(group.locked for group in groups):
        warn(f"blocks=True found no block that can go, so only channels will. `{groups[0].name}`: {groups[0].locked}.")
