"""Keep a global ranking from squeezing a group to almost nothing."""

import math
from collections.abc import Collection

from ..errors import some, warn
from .selection import Limits
from .submodel import SubModel

FLOORS = (8, 4, 2)  # in channels: the first that leaves the target in reach
MAX_SHARE = 1 / 4  # of a group's dense width
ROOM = 0.8  # of the target, or the floors would leave the ranking nothing to choose
THIN_CHANNELS, THIN_SHARE = 4, 1 / 8


def protected(submodel: SubModel, scored: Collection[int], target: float) -> dict[int, Limits]:
    """The limits, with a floor for each group that the user gave none. `target` is the cost to reach in the end."""
    graph, limits, dense = submodel.graph, submodel.limits, submodel.dense_widths
    numbers = [n for n in limits if n not in submodel.chosen_floors and n not in graph.blocks]
    for channels in FLOORS if target else ():
        units = {n: min(channels / graph.groups[n].channels_per_unit, MAX_SHARE * dense[n]) for n in numbers}
        floors = {n: max(limits[n].floor, math.floor(units[n])) for n in numbers}
        raised = limits | {n: limits[n]._replace(floor=floor) for n, floor in floors.items()}
        least = submodel.least_within({n: own for n, own in raised.items() if n in scored})
        if submodel.cost.at(least) <= ROOM * target:
            return raised
    return limits


def warn_of_thin_groups(submodel: SubModel) -> None:
    thin = []
    for number, (group, width) in enumerate(zip(submodel.graph.groups, submodel.widths(), strict=True)):
        now, dense = (units * group.channels_per_unit for units in (width, submodel.dense_widths[number]))
        if 0 < now <= min(THIN_CHANNELS, THIN_SHARE * dense):
            thin.append(f"`{group.name}` ({now} of {dense} channels)")
    if thin:
        warn(
            f"These groups end very thin, which can cost much accuracy: {some(thin)}. "
            "Keep more, or give them a floor such as min_channels=0.25."
        )
