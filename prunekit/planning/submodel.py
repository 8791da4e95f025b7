"""The part of the dense model that is left: its widths, their limits and their costs."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import PruneError
from ..graph.graph import Graph
from ..records import Group
from ..runtime.ranks import Ranks
from ..surgery.plan import Cut, Plan, emptying, plan_between
from .constraint import Constraint
from .selection import Limits
from .settings import Settings
from .targets.cost import Cost, CostContext, MeasuredCost, kernel_multiples, natural_multiple
from .targets.counts import Channels, Macs, Params, stored_bytes, tensor_terms

Removal = Mapping[int, Any]  # group -> present indices


@dataclass(frozen=True, eq=False)
class SubModel:
    """A prune makes a new one, so that undoing it is one assignment."""

    graph: Graph
    settings: Settings
    open_groups: Sequence[int]  # those that may shrink
    costs: Mapping[str, Cost]
    mask: np.ndarray  # the units that are present
    origins: np.ndarray  # each unit's index in its group of the dense model
    dense_widths: Sequence[int]
    dense: Mapping[str, int]  # each cost of the dense model
    alignment: int | None
    measured: int = 0  # a measured cost now, and at the least widths
    least_measured: int = 0
    multiples: Sequence[int] = ()  # by group: a multiple of channels that the default is at least
    reference: tuple[Sequence[int], int] | None = None  # widths and their cost, if the graph lacks some dense blocks
    carried: Mapping[str, Any] | None = None  # saved groups of one unit that the graph lacks, to be saved again
    unsaved: Collection[str] = ()  # the groups that it has in their place
    constraint: Constraint = field(default_factory=Constraint)

    @classmethod
    def whole(
        cls, context: CostContext, settings: Settings, open_groups: Sequence[int], constraint: Constraint
    ) -> "SubModel":
        graph, name, widths = context.graph, settings.measure, context.graph.traced_widths
        kinds = {kind.measure: kind for kind in (Macs(1), Params(1), Channels(1), settings.keep or Channels(1))}
        costs = {measure: kind._cost(context).for_groups(open_groups) for measure, kind in kinds.items()}
        costs["bytes"] = Cost(tensor_terms(context, stored_bytes))
        dense, cost = {measure: cost.at(widths) for measure, cost in costs.items()}, costs[name]
        origins = np.concatenate([np.arange(width) for width in (0, *widths)])
        new = cls(graph, settings, open_groups, costs, graph.whole(), origins, widths, dense, cost.alignment)
        new = replace(new, multiples=kernel_multiples(graph, costs["macs"]), constraint=constraint)
        least_widths = new.least_widths()
        if not isinstance(cost, MeasuredCost):
            return new
        dense[name] = context.ranks.first(cost.total(widths))
        return replace(new, measured=dense[name], least_measured=new.measure(least_widths, context.ranks))

    @cached_property
    def limits(self) -> dict[int, Limits]:
        """Of each open group, for planning. That leaves colours alone."""
        return self._limits | {n: self._limits[n]._replace(floor=self.dense_widths[n]) for n in self.colours}

    @cached_property
    def colours(self) -> list[int]:
        """The open groups that hold colours, but for those that `min_channels` names."""
        named = self.chosen_floors if isinstance(self.settings.min_channels, Mapping) else ()
        return [n for n in self._limits if self.graph.groups[n].is_colour and n not in named]

    @cached_property
    def _limits(self) -> dict[int, Limits]:
        round_to, limits = self.settings.round_to, {}
        for number in self.open_groups:
            group = self.graph.groups[number]
            if not self.mask[group.units].any():
                continue  # it went with a block
            if group.block:
                limits[number] = Limits(int(bool(group.locked) or number in self._last_path), 1)
                continue
            natural = natural_multiple(self.dense_widths[number] * group.channels_per_unit, self.alignment)
            multiple = round_to or max(natural, *self.multiples[number : number + 1], 1)
            channels = self.chosen_floors.get(number, 1)
            floor = group.width if group.locked else max(group.least, -(-channels // group.channels_per_unit))
            step = math.lcm(multiple // math.gcd(multiple, group.channels_per_unit), group.multiple)
            if group.multiple > 1 and not round_to:
                step = group.multiple
            limits[number] = Limits(floor, step, bool(round_to) or group.multiple > 1)
        return limits

    @cached_property
    def chosen_floors(self) -> dict[int, int]:
        """In channels, for the groups that `min_channels` speaks of."""
        given, groups = self.settings.min_channels, self.graph.groups
        if isinstance(given, Mapping):
            floors = {self.graph.number(name, "min_channels"): floor for name, floor in given.items()}
        else:
            floors = dict.fromkeys(self.open_groups if given != 1 else (), given)
        dense = {n: self.dense_widths[n] * groups[n].channels_per_unit for n in floors}
        return {n: math.ceil(round(floor * dense[n], 6) if floor < 1 else floor) for n, floor in floors.items()}

    @cached_property
    def _input_paths(self) -> list[int]:
        return [number for number in self.graph.input_paths if self.mask[self.graph.groups[number].start]]

    @cached_property
    def _last_path(self) -> list[int]:
        """The blocks that stay so that the outputs follow the input, unless an ignored one sees to that."""
        if not self._input_paths or not set(self._input_paths) <= set(self.open_groups):
            return []
        return [self._input_paths[-1], *self.graph.around.get(self._input_paths[-1], ())]

    @cached_property
    def present(self) -> Graph:
        """The graph without the layers of removed blocks."""
        return self.graph.at(self.mask)

    @property
    def cost(self) -> Cost:
        """The one that the target is in."""
        return self.costs[self.settings.measure]

    @property
    def size(self) -> int:
        return self.measured if isinstance(self.cost, MeasuredCost) else self.cost.at(self.widths())

    @cached_property
    def done(self) -> bool:
        keep = self.settings.keep
        return self.size <= keep.budget(self.dense[keep.measure]) if keep else self.widths() == self.least_widths()

    def measure(self, widths: Sequence[int], ranks: Ranks, careful: bool = False) -> int:
        """The target's cost at some widths. Where it is measured, the first rank's figure counts."""
        if not isinstance(self.cost, MeasuredCost):
            return self.cost.at(widths)
        reference, cost = self.reference or (self.dense_widths, self.dense[self.settings.measure])
        return round(ranks.first(self.cost.share(widths, reference, careful)) * cost)

    def plan(self, removal: Removal) -> Plan:
        return plan_between(self.graph, self.mask, self.without(removal))

    def mask_after(self, plan: Plan) -> np.ndarray:
        return self.without({self.graph.numbers[name]: indices for name, indices in plan.removed.items()})

    def after(self, plan: Plan, ranks: Ranks) -> "SubModel":
        mask = self.mask_after(plan)
        if not isinstance(self.cost, MeasuredCost):
            return replace(self, mask=mask)
        # A run that resumes without the removed blocks measures against this figure.
        careful = not all(self.widths(mask))
        after = replace(self, mask=mask, measured=self.measure(self.widths(mask), ranks, careful))
        if after.done:  # or a lucky measurement would end the pruning early
            after = replace(after, measured=self.measure(self.widths(mask), ranks, careful=True))
        return after

    @cached_property
    def touchable(self) -> Plan:
        """A plan that lists every tensor and dimension that pruning may touch, at its present length."""
        blocks = [self.graph.blocks[number] for number in self.limits if number in self.graph.blocks]
        is_open = self.mask & np.isin(self.graph.group_of, list(self.limits))
        dims = ((key, dim, units) for key, layout in self.present.layouts.items() for dim, units in layout.items())
        cuts = [Cut(key, dim, int(self.mask[units].sum()), []) for key, dim, units in dims if is_open[units].any()]
        return Plan({}, [*cuts, *emptying(self.graph, self.mask, blocks)], {})

    def name(self, number: int) -> str:
        return self.graph.groups[number].name

    def widths(self, mask: np.ndarray | None = None) -> list[int]:
        return self.graph.widths(self.mask if mask is None else mask).tolist()

    def least_widths(self) -> list[int]:
        least = self.least_within(self.limits)
        return [width * all(least[block] for block in self.graph.around.get(n, ())) for n, width in enumerate(least)]

    def least_within(self, limits: Mapping[int, Limits]) -> list[int]:
        return self.constraint.least_widths(self.graph, self.widths(), limits)

    def shrinkable_by_one(self) -> list[int]:
        """The groups of channels that were proven at the next smaller width."""
        groups, widths = self.graph.groups, self.widths()
        return [number for number in self.limits if not groups[number].block and widths[number] > groups[number].least]

    def units(self, number: int) -> np.ndarray:
        """A group's present units."""
        group = self.graph.groups[number]
        return group.start + np.flatnonzero(self.mask[group.units])

    def without(self, removal: Removal) -> np.ndarray:
        mask = self.mask.copy()
        for number, indices in removal.items():
            mask[self.units(number)[indices]] = False
        return self.graph.closed(mask)

    def view(self, number: int) -> Group:
        group, origins = self.graph.groups[number], self.origins[self.units(number)].tolist()
        locked = None if number in self.limits else group.locked
        return Group(group.name, len(origins), group.channels_per_unit, origins, group.exact, locked, group.is_block)

    def chosen(self, name: str, indices: Any) -> dict[int, np.ndarray]:
        """A removal by hand, checked."""
        number = self.graph.number(name, "remove")
        self.constraint.require_usable(by_hand=True)
        if number not in self.limits:
            raise PruneError(f"Cannot remove from `{name}`: {self.held_by(number)}.")
        width = len(self.units(number))
        listed = indices.tolist() if hasattr(indices, "tolist") else indices
        listed = list(listed) if isinstance(listed, Iterable) else [listed]
        if not listed or not all(isinstance(i, int | np.integer) and not isinstance(i, bool) for i in listed):
            raise PruneError(f"indices must be one or more whole numbers, not {indices!r}.")
        if not all(0 <= index < width for index in listed) or len(set(listed)) < len(listed):
            raise PruneError(
                f"`{name}` has {width} units now, so pass distinct indices from 0 to {width - 1}, not {listed}."
            )
        if number in self._last_path:
            if set(self._input_paths) <= {number, *self.graph.inner[number]}:
                raise PruneError(f"Cannot remove `{name}`: {self.held_by(number)}.")
        elif width - len(listed) < self._limits[number].floor:
            floor, group = self._limits[number].floor, self.graph.groups[number]
            remedy = f": {group.least_because}" if floor == group.least > 1 else ", or lower min_channels"
            raise PruneError(f"`{name}` has {width} units and must keep {floor}. Remove fewer{remedy}.")
        if (width - len(listed)) % (multiple := self.graph.groups[number].multiple):
            raise PruneError(
                f"`{name}` goes through a grouped matrix product, whose kernel needs a multiple of {multiple} units, "
                f"and {width - len(listed)} would be left. Remove another number of them."
            )
        return {number: np.sort(listed)}

    def held_by(self, number: int) -> str:
        """Why a group goes no narrower."""
        group = self.graph.groups[number]
        if not self.mask[group.units].any():
            return "it is already removed"
        if number in self._last_path:
            return "one block must carry the input to the output, which would otherwise be constant"
        if number in self.colours:
            return "a fixed transform takes its channels for colours. Name it in min_channels to prune it anyway"
        if number in self.limits and self.limits[number].floor == group.least > 1:
            return group.least_because
        if number in self.limits and self.limits[number].least(group.width) == 1:
            return "it keeps one unit"
        if number in self.limits:
            return "it is at the floor that min_channels and round_to set"
        if group.locked:
            return f"it is locked: {group.locked}"
        return "it is in `ignore` or `min_channels`" if group.is_block else "it is in `ignore`"
