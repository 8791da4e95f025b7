"""The default floor, which keeps a global ranking from squeezing a group to almost nothing.

`rounds.py` applies it to the groups that `min_channels` does not cover. benchmarks/collapse.py measures what it buys.
"""

import math
from collections.abc import Collection

from ..errors import some, warn
from .selection import Limits
from .submodel import SubModel

FLOORS = (8, 4, 2)  # in channels; the first that leaves the target in reach is used
MAX_FLOOR_SHARE = 1 / 4  # of a group's dense width
MAX_COST_AT_FLOORS = 0.8  # as a share of the target; any more, and the ranking would have nothing left to choose
THIN_CHANNELS, THIN_SHARE = 4, 1 / 8  # a group that ends at or below both gets a warning


def with_default_floors(submodel: SubModel, scored: Collection[int], target: float) -> dict[int, Limits]:
    """Give the limits with their floors raised. `target` is the cost to reach in the last round, or 0 for none."""
    graph, limits, dense = submodel.graph, submodel.limits, submodel.dense_widths
    if not target:
        return limits
    for channels in FLOORS:
        raised = dict(limits)
        for n in limits.keys() - submodel.rules.user_floors.keys() - graph.blocks.keys() - graph.mixtures.keys():
            floor = math.floor(min(channels / graph.groups[n].channels_per_unit, MAX_FLOOR_SHARE * dense[n]))
            raised[n] = limits[n]._replace(floor=max(limits[n].floor, floor))
        shrinkable = {n: own for n, own in raised.items() if n in scored}
        least = submodel.constraint.least_widths(graph, submodel.widths(), shrinkable)
        if submodel.cost.at(least) <= MAX_COST_AT_FLOORS * target:
            return raised
    return limits


def warn_of_thin_groups(submodel: SubModel) -> None:
    thin = []
    for number, (group, width) in enumerate(zip(submodel.graph.groups, submodel.widths(), strict=True)):
        now, dense = (units * group.channels_per_unit for units in (width, submodel.dense_widths[number]))
        if 0 < now <= min(THIN_CHANNELS, THIN_SHARE * dense) and number not in submodel.graph.mixtures:
            thin.append(f"`{group.name}` ({now} of {dense} channels)")
    if thin:
        warn(
            f"These groups end very thin, which can cost much accuracy: {some(thin)}. "
            "Keep more, or give them a floor such as min_channels=0.25."
        )
