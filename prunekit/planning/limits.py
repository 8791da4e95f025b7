"""Works out the widths that each group may take, and explains why a group can get no narrower.

The limits follow from `min_channels`, `round_to` and what the proof found. `SubModel.rules` holds them. Planning reads
`limits`, a removal by hand is checked against `hard_limits`, and `floors.py` may raise the floors for one round.
"""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch

from ..graph.graph import Graph
from .ignoring import floors_by_group
from .selection import Limits
from .settings import Settings
from .targets.cost import Cost, RunningCost, natural_multiple

MULTIPLE = 8  # channels, which fill a vector unit
TENSOR_CORE_BYTES = 128  # they run best on rows that are a multiple of this long
MAX_STEP_MACS = 0.02  # the largest share of the dense MACs that one step of a kernel's multiple may remove


class WidthRules:
    """The arguments are the fields of `SubModel` that have the same names."""

    def __init__(
        self,
        graph: Graph,
        settings: Settings,
        open_groups: Sequence[int],
        mask: np.ndarray,
        dense_widths: Sequence[int],
        alignment: int | None,
        multiples: Sequence[int],
    ) -> None:
        self.graph, self.widths = graph, graph.widths(mask).tolist()
        self.user_floors = _user_floors(graph, settings.min_channels, open_groups, dense_widths)

        # One of these blocks must stay, or the output would be constant. Unless one is ignored, the last one does.
        self.input_paths = [number for number in graph.input_paths if self.widths[number]]
        self.kept_blocks = []
        if self.input_paths and set(self.input_paths) <= set(open_groups):
            self.kept_blocks = [self.input_paths[-1], *graph.around.get(self.input_paths[-1], ())]

        self.hard_limits: dict[int, Limits] = {}
        for number in open_groups:
            group = graph.groups[number]
            if not self.widths[number]:
                continue  # it went with a block
            if group.block:
                self.hard_limits[number] = Limits(int(bool(group.locked) or number in self.kept_blocks), 1)
            elif number in graph.mixtures:  # no kernel favours a number of experts
                floor = math.ceil(self.user_floors.get(number, 1) / group.channels_per_unit)
                self.hard_limits[number] = Limits(group.width if group.locked else max(floor, group.least), 1)
            else:
                natural = natural_multiple(dense_widths[number] * group.channels_per_unit, alignment)
                default = max(natural, multiples[number]) if multiples else natural
                self.hard_limits[number] = self._channel_limits(number, settings.round_to, default)

        # Planning leaves colour channels alone, unless `min_channels` names their group.
        named = settings.min_channels if isinstance(settings.min_channels, Mapping) else ()
        self.colours = [n for n in self.hard_limits if (group := graph.groups[n]).is_colour and group.name not in named]
        self.limits = self.hard_limits | {n: self.hard_limits[n]._replace(floor=dense_widths[n]) for n in self.colours}

        # With one key-value head left, a resumed run may trace other groups. So that it agrees, the queries then stay.
        self.held_queries = []
        for number in graph.query_heads.keys() & self.limits.keys():
            heads = [n for n in graph.crossed_by(number) if dense_widths[n] > 1]
            if any(self.widths[n] == 1 for n in heads):
                self.limits[number] = self.limits[number]._replace(floor=self.widths[number])
            if any(n in self.limits and self.limits[n].least(self.widths[n]) == 1 for n in heads):
                self.held_queries.append(number)  # or will be, so no target may count on them

    def _channel_limits(self, number: int, round_to: int | None, default_multiple: int) -> Limits:
        group = self.graph.groups[number]
        floor = math.ceil(self.user_floors.get(number, 1) / group.channels_per_unit)
        floor = group.width if group.locked else max(floor, group.least)
        if group.multiple > 1 and not round_to:
            return Limits(floor, group.multiple)
        channels = round_to or default_multiple
        units = channels // math.gcd(channels, group.channels_per_unit)
        return Limits(floor, math.lcm(units, group.multiple), strict=bool(round_to))

    def explain(self, number: int) -> str:
        """Say why a group gets no narrower."""
        group, limits = self.graph.groups[number], self.limits.get(number)
        if not self.widths[number]:
            return "it is already removed"
        if number in self.kept_blocks:
            return "one block must carry the input to the output, which would otherwise be constant"
        if number in self.colours:
            return "a fixed transform takes its channels for colours. Name it in min_channels to prune it anyway"
        if number in self.held_queries:
            return "its query heads stay once one key-value head is left; a new pruner can remove them"
        if limits and limits.floor == group.least > 1:
            return group.least_because
        if limits and limits.least(group.width) == 1:
            return "it keeps one unit"
        if limits:
            return "it is at the floor that min_channels and round_to set"
        if group.locked:
            return f"it is locked: {group.locked}"
        return "it is in `ignore` or `min_channels`" if group.is_block else "it is in `ignore`"


def _user_floors(
    graph: Graph, min_channels: float | Mapping[str, float], open_groups: Sequence[int], dense_widths: Sequence[int]
) -> dict[int, int]:
    """Convert `min_channels` to a number of channels for each group that it covers."""
    if isinstance(min_channels, Mapping):
        floors = floors_by_group(graph, min_channels)
    else:
        floors = {} if min_channels == 1 else dict.fromkeys(open_groups, min_channels)
    dense = {n: dense_widths[n] * graph.groups[n].channels_per_unit for n in floors}
    return {n: math.ceil(round(floor * dense[n], 6) if floor < 1 else floor) for n, floor in floors.items()}


def kernel_multiples(graph: Graph, macs: Cost, device: torch.device, dtype: torch.dtype) -> list[int]:
    """Give each group the multiple of channels that kernels favour, or a smaller one if that would be a large step.

    A plan made of a few large steps fits the scores badly, and loses more accuracy than it gains time.
    """
    running, multiples, is_cuda = RunningCost(macs, graph.traced_widths), [], device.type == "cuda"
    best = max(TENSOR_CORE_BYTES // dtype.itemsize, MULTIPLE) if is_cuda else MULTIPLE
    for number, group in enumerate(graph.groups):
        per_channel = running.saving(number, 1) / group.channels_per_unit
        channels = group.width * group.channels_per_unit
        steps = (step for step in (64, 32, 16, 8, 4, 2) if step <= min(best, channels / 2))
        multiple = next((step for step in steps if step * per_channel <= MAX_STEP_MACS * running.total), 1)
        # Tensor cores pad any other width, or refuse it.
        multiples.append(max(multiple, MULTIPLE) if is_cuda and channels >= 4 * MULTIPLE else multiple)
    return multiples


def lock_unsuited(graph: Graph, measures: Collection[str], fits_config_in_loop: bool) -> Graph:
    """Lock the query heads and experts whose removal does not suit these targets and options."""
    reasons, measured = {}, set(measures) - {"macs", "params", "channels"}
    for number, mixture in graph.mixtures.items():
        if mixture.is_sparse and set(measures) == {"macs"}:
            reasons[number] = "a token passes as many experts however many there are, so use pk.Params to remove some"
        elif mixture.members and fits_config_in_loop:
            reasons[number] = "a checkpoint of the loop would not fit its config, so use prune_once to remove some"
    for number in graph.crossing_groups if measured else ():
        reasons[number] = f"a target of {min(measured)} cannot price it, so prune it first with pk.Params"
    return graph.with_groups({n: {"locked": graph.groups[n].locked or reason} for n, reason in reasons.items()})
