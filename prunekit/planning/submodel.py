"""`SubModel` is the state that planning works on: which units of the traced model are left, and what they cost.

The engine holds one. A round chooses a `Removal`, `plan` turns that into the `Plan` that surgery applies, and `after`
gives the next `SubModel`. It is immutable, so undoing a prune is one assignment.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ..graph.graph import Graph
from ..records import Group
from ..runtime.ranks import Ranks
from ..surgery.plan import Cut, Plan, emptying, plan_between
from .by_hand import checked_indices
from .constraint import Constraint
from .limits import WidthRules, kernel_multiples
from .selection import Limits
from .settings import Settings
from .targets.cost import Cost, CostContext, MeasuredCost, Target
from .targets.counts import Channels, Macs, Params, stored_bytes, tensor_terms

Removal = Mapping[int, Any]  # by group number: the indices to remove, counted among the group's present units


@dataclass(frozen=True, eq=False)
class SubModel:
    graph: Graph
    settings: Settings
    open_groups: Sequence[int]  # the groups that are neither locked nor ignored
    costs: Mapping[str, Cost]  # by measure: "macs", "params", "bytes", "channels" and the target's own
    mask: np.ndarray  # true for the units that are present
    origins: np.ndarray  # each unit's index in its group of the dense model
    dense_widths: Sequence[int]
    dense: Mapping[str, int]  # each cost of the dense model
    alignment: int | None  # the multiple of channels that the device favours, if it was measured
    measured: int = 0  # for a `MeasuredCost`: its value now
    least_measured: int = 0  # and at the narrowest widths
    multiples: Sequence[int] = ()  # by group: the result of `kernel_multiples`
    # The next three are for a run that resumed on a pruned model, whose graph differs from the saved one.
    reference: tuple[Sequence[int], int] | None = None  # widths and their cost, if the graph lacks some dense blocks
    carried: Mapping[str, Any] | None = None  # saved groups of one unit that the graph lacks, to be saved again
    unsaved: Collection[str] = ()  # the groups that the graph has in their place
    constraint: Constraint = field(default_factory=Constraint)

    @classmethod
    def whole(
        cls,
        context: CostContext,
        settings: Settings,
        open_groups: Sequence[int],
        constraint: Constraint,
        device: torch.device | None,
    ) -> "SubModel":
        """Describe the model before any prune. Its default widths suit `device`, or else the one that it is on."""
        graph, widths = context.graph, context.graph.traced_widths
        targets = {each.measure: each for each in (Macs(1), Params(1), Channels(1), *settings.targets)}
        costs = {measure: target._cost(context).for_groups(open_groups) for measure, target in targets.items()}
        costs["bytes"] = Cost(tensor_terms(context, stored_bytes))
        dense, cost = {measure: cost.at(widths) for measure, cost in costs.items()}, costs[settings.measure]
        origins = np.concatenate([np.arange(width) for width in (0, *widths)])
        new = cls(graph, settings, open_groups, costs, graph.whole(), origins, widths, dense, cost.alignment)
        weight = max(context.model.parameters(), key=torch.numel, default=torch.zeros(()))
        multiples = kernel_multiples(graph, costs["macs"], device or weight.device, weight.dtype)
        new = replace(new, multiples=multiples, constraint=constraint)
        if not isinstance(cost, MeasuredCost):
            return new
        measured = dense[settings.measure] = context.ranks.first(cost.total(widths))
        return replace(new, measured=measured, least_measured=new.measure(new.least_widths(), context.ranks))

    def name(self, number: int) -> str:
        return self.graph.groups[number].name

    def widths(self, mask: np.ndarray | None = None) -> list[int]:
        return self.graph.widths(self.mask if mask is None else mask).tolist()

    def units(self, number: int) -> np.ndarray:
        """Give the positions in `mask` of a group's present units."""
        group = self.graph.groups[number]
        return group.start + np.flatnonzero(self.mask[group.units])

    def view(self, number: int) -> Group:
        """Give a group as the user sees it."""
        group, origins = self.graph.groups[number], self.origins[self.units(number)].tolist()
        locked = None if number in self.limits else group.locked
        return Group(group.name, len(origins), group.channels_per_unit, origins, group.exact, locked, group.is_block)

    @cached_property
    def present(self) -> Graph:
        """The graph without the layers of removed blocks."""
        return self.graph.at(self.mask)

    @cached_property
    def rules(self) -> WidthRules:
        return WidthRules(
            self.graph, self.settings, self.open_groups, self.mask, self.dense_widths, self.alignment, self.multiples
        )

    @property
    def limits(self) -> dict[int, Limits]:
        """The widths that planning may give each open group that is still present."""
        return self.rules.limits

    @property
    def colours(self) -> list[int]:
        return self.rules.colours

    def held_by(self, number: int) -> str:
        return self.rules.explain(number)

    def least_widths(self) -> list[int]:
        """Give the narrowest widths that planning can reach. The groups inside a block that can go count as 0."""
        limits = {number: own for number, own in self.limits.items() if number not in self.rules.held_queries}
        least = self.constraint.least_widths(self.graph, self.widths(), limits)
        return [width * all(least[block] for block in self.graph.around.get(n, ())) for n, width in enumerate(least)]

    def in_experts(self) -> dict[int, list[list[int]]]:
        """For each group of experts that are modules: the groups that go with each present unit."""
        graph = self.graph
        return {n: [own[unit - graph.groups[n].start] for unit in self.units(n)] for n, own in graph.in_experts.items()}

    def shrinkable_by_one(self) -> list[int]:
        """List the groups of channels that were proven at the next smaller width."""
        groups, widths = self.graph.groups, self.widths()
        return [number for number in self.limits if not groups[number].block and widths[number] > groups[number].least]

    @property
    def cost(self) -> Cost:
        """The cost that the target is measured in."""
        return self.costs[self.settings.measure]

    @property
    def size(self) -> int:
        """The present value of `cost`."""
        return self.size_in(self.settings.measure)

    def size_in(self, measure: str) -> int:
        cost = self.costs[measure]
        return self.measured if isinstance(cost, MeasuredCost) else cost.at(self.widths())

    @cached_property
    def unmet(self) -> list[Target]:
        return [x for x in self.settings.targets if self.size_in(x.measure) > x.budget(self.dense[x.measure])]

    @cached_property
    def done(self) -> bool:
        return not self.unmet if self.settings.keep else self.widths() == self.least_widths()

    def aiming_at(self, targets: Sequence[Target]) -> "SubModel":
        """Give the same model under other budgets, whose costs it must have been made with."""
        return replace(self, settings=replace(self.settings, keep=targets, further=()))

    def measure(self, widths: Sequence[int], ranks: Ranks, careful: bool = False) -> int:
        """Measure a `MeasuredCost` at some widths. Every rank gets the first one's figure."""
        assert isinstance(self.cost, MeasuredCost)
        reference, cost = self.reference or (self.dense_widths, self.dense[self.settings.measure])
        return round(ranks.first(self.cost.share(widths, reference, careful)) * cost)

    def measure_again(self, ranks: Ranks) -> tuple[int, str | None]:
        """Measure the present widths afresh, since planning favours a lucky figure. Also say why it may be wrong."""
        assert isinstance(self.cost, MeasuredCost)
        reference, cost = self.reference or (self.dense_widths, self.dense[self.settings.measure])
        share, doubt = ranks.first(self.cost.confirm(self.widths(), reference))
        return round(share * cost), doubt

    def chosen(self, name: str, indices: Any) -> Removal:
        """Check the arguments of `Pruner.remove`."""
        number = self.graph.number(name, "remove")
        self.constraint.require_usable(by_hand=True)
        return {number: checked_indices(self.rules, number, indices)}

    def without(self, removal: Removal) -> np.ndarray:
        """Give the mask after a removal. A block takes the units inside it along."""
        mask = self.mask.copy()
        for number, indices in removal.items():
            mask[self.units(number)[indices]] = False
        return self.graph.closed(mask)

    def plan(self, removal: Removal) -> Plan:
        return plan_between(self.graph, self.mask, self.without(removal))

    def removal_of(self, plan: Plan) -> Removal:
        return {self.graph.numbers[name]: indices for name, indices in plan.removed.items()}

    def after(self, plan: Plan, ranks: Ranks) -> "SubModel":
        mask = self.without(self.removal_of(plan))
        if not isinstance(self.cost, MeasuredCost):
            return replace(self, mask=mask)
        widths = self.widths(mask)
        # Once a block has gone, a resumed run will take this figure as its reference, so it must be a good one.
        after = replace(self, mask=mask, measured=self.measure(widths, ranks, careful=not all(widths)))
        if after.done:  # measure again, or one lucky measurement would end the pruning early
            after = replace(after, measured=self.measure(widths, ranks, careful=True))
        return after

    @cached_property
    def touchable(self) -> Plan:
        """A plan that lists every tensor and dimension that pruning may touch, at its present length."""
        blocks = [self.graph.blocks[number] for number in self.limits if number in self.graph.blocks]
        blocks += [x for n, mixture in self.graph.mixtures.items() if n in self.limits for x in mixture.members]
        is_open = self.mask & np.isin(self.graph.group_of, list(self.limits))
        graph = self.present
        dims = ((key, dim) for key, own in graph.dims.items() for dim in own)
        dims = (place for place in dims if any(is_open[units].any() for units in graph.units_along(*place)))
        cuts = [Cut(key, dim, int(graph.entries(key, dim, self.mask).sum()), []) for key, dim in dims]
        return Plan({}, [*cuts, *emptying(self.graph, self.mask, blocks)], {})
