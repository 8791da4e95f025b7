"""Explains a finished plan unit by unit, for the ranking plot.

The planner compares priorities, not scores: a score less what repair restores, divided by the cost that the unit saves.
Savings change as neighbouring groups shrink, so the plan is replayed one unit at a time. Without floors and rounding,
exactly the units below some priority would go.
"""

import heapq
import math
from typing import Any

import numpy as np

from .floors import with_default_floors
from .ranking import Ranking
from .rounds import request_for
from .selection import Descent, Request
from .submodel import Removal, SubModel

SHARES = (0.25, 0.5, 0.75)  # of a group's units, for which the loss is estimated


def explain(submodel: SubModel, ranking: Ranking, removal: Removal, round_number: int) -> dict[str, dict[str, Any]]:
    """Give plain data by group name: each unit's priority, and the units that something else decided."""
    settings, graph, widths = submodel.settings, submodel.graph, submodel.widths()
    request = request_for(submodel, ranking, round_number)
    target = request.target * submodel.cost.at(widths) / max(submodel.size, 1)  # in the unit of a fitted cost
    limits = with_default_floors(submodel, request.scores, target)
    priorities = _replay(request._replace(target=0), removal)
    left = submodel.widths(submodel.without(removal))
    gone, floor, with_block = {}, {}, {}
    for n, values in priorities.items():
        gone[n] = np.isin(np.arange(len(values)), removal.get(n, []))
        floor[n] = ~gone[n] & (left[n] <= limits[n].least(widths[n]))
        with_block[n] = not left[n] and n not in graph.blocks
    free = np.sort(np.concatenate([np.zeros(0), *(x[~floor[n]] for n, x in priorities.items() if not with_block[n])]))
    count = sum(int(gone[n].sum()) for n in gone if not with_block[n])
    cutoff = float(free[count - 1]) if count else -math.inf

    noun = "time" if settings.measure == "latency" else settings.keep.noun if settings.keep else "units"
    ties = {"the config": settings.fit_config, "another budget": settings.further, "a block's size": graph.blocks}
    what = "score after repair" if ranking.exact or ranking.estimated else "score"
    shared = {
        "cutoff": cutoff if count else None,
        "by": f"{what}, divided by the {noun} that the unit saves"
        if request.is_global and not settings.criterion.priority
        else "the planner's priority",
        "tied_by": next((name for name, applies in ties.items() if applies), None),
    }
    found, losses = {}, {n: np.abs(x) for n, x in ranking.discounted.items()}
    total = sum(x.sum() for n, x in losses.items() if n not in graph.blocks) or 1
    for n, values in priorities.items():
        crossed = np.where(gone[n], values > cutoff, values < cutoff) & (not with_block[n])
        found[submodel.name(n)] = shared | {
            "priorities": values.tolist(),
            "floor": np.flatnonzero(crossed & floor[n]).tolist(),
            "rounding": np.flatnonzero(crossed & ~floor[n]).tolist(),
            "with_block": bool(with_block[n]),
            "losses": [float(np.sort(losses[n])[: math.ceil(x * len(values))].sum() / total) for x in SHARES],
        }
    return found


def _replay(request: Request, removal: Removal) -> dict[int, np.ndarray]:
    """Give each removed unit the priority that it had when its turn came, and the others theirs at the end."""
    descent = Descent(request)
    found = {n: np.zeros(len(values)) for n, values in request.scores.items()}

    def price(group: int) -> float:
        move = descent.next_move(group, 1)
        return request.priority(move) if move else math.inf

    def price_the_rest(group: int) -> None:
        taken = descent.taken[group]
        for unit in descent.order[group][taken:]:
            found[group][unit] = price(group)
            descent.take(group, 1)
        descent.take(group, taken - descent.taken[group])

    for group in found:  # a group that goes with its block keeps these
        price_the_rest(group)
    queue = sorted((price(group), group) for group in found if len(removal.get(group, ())))
    while queue:
        queued, group = heapq.heappop(queue)
        if (now := price(group)) <= queued:
            found[group][descent.order[group][descent.taken[group]]] = now
            descent.take(group, 1)
        if descent.taken[group] < len(removal[group]):
            heapq.heappush(queue, (price(group), group))
    for group in found:
        if not any(descent.taken.get(block) for block in request.graph.around.get(group, ())):
            price_the_rest(group)
    # A unit that saves nothing is never taken, so it is drawn beside the last one that could be.
    highest = max((x[np.isfinite(x)].max(initial=-math.inf) for x in found.values()), default=0)
    return {n: np.minimum(x, highest if np.isfinite(highest) else 0) for n, x in found.items()}
