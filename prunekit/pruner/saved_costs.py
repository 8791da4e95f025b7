"""The estimated costs in a pruner's state dict.

The overhead of `pk.Macs` and the bytes of `pk.TrainingMemory` are fitted at the widths that the model has when the
pruner is made. A fit to the resized model would plan otherwise, so a resumed run takes the saved terms.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..graph.example import Example
from ..graph.terms import Extent, Term
from ..planning.submodel import SubModel
from ..planning.targets.cost import TARGETS, Cost, MeasuredCost
from ..runtime import tensors_in


def save_costs(submodel: SubModel, example: Example | None) -> dict[str, Any]:
    """A measured cost is left out: it belongs to the device, and is fitted again."""
    saved: dict[str, Any] = {"shapes": _shapes(example), **_fitted(submodel, submodel.settings.measure)}
    if further := [keep.measure for keep in submodel.settings.further]:
        saved["further"] = {measure: _fitted(submodel, measure) for measure in further}
    return saved


def _fitted(submodel: SubModel, measure: str) -> dict[str, Any]:
    cost = submodel.costs[measure]
    saved = {"overhead": _plain(cost.overhead, submodel)} if cost.overhead else {}
    if TARGETS[measure].per_batch and not isinstance(cost, MeasuredCost):
        saved["target"] = _plain(cost, submodel)
    return saved


def load_costs(state: Mapping[str, Any], submodel: SubModel, example: Example | None) -> SubModel:
    """The new fit stays if the state is from before costs were saved, or from an example of another shape."""
    saved = state.get("costs", {})
    if saved.keys() <= {"shapes"} or saved["shapes"] != _shapes(example):
        return submodel
    numbers = {name: number for name, number in submodel.graph.numbers.items() if name not in submodel.unsaved}

    def extent(constant: int, slopes: list[Any]) -> Extent:
        """A saved group that this graph lacks keeps its width."""
        widths = ((slope, state["groups"][name]["original_indices"]) for name, slope in slopes if name not in numbers)
        constant += sum(slope * len(units) for slope, units in widths)
        return Extent(constant, tuple((numbers[name], slope) for name, slope in slopes if name in numbers))

    def restored(terms: list[Any]) -> Cost:
        return Cost(Term(scale, tuple(extent(*each) for each in extents)) for scale, extents in terms)

    costs = dict(submodel.costs)
    for measure, own in {**saved.get("further", {}), submodel.settings.measure: saved}.items():
        if own.keys() & {"target", "overhead"}:
            costs[measure] = restored(own["target"]) if "target" in own else Cost(costs[measure].terms)
            costs[measure].overhead = restored(own["overhead"]) if "overhead" in own else None
    return replace(submodel, costs=costs)


def _plain(cost: Cost, submodel: SubModel) -> list[Any]:
    """The terms as nested lists, with the groups by name. A group that is not saved counts as a constant."""
    widths, unsaved = submodel.widths(), {submodel.graph.numbers[name] for name in submodel.unsaved}

    def plain(extent: Extent) -> list[Any]:
        constant = extent.constant + sum(slope * widths[n] for n, slope in extent.slopes if n in unsaved)
        return [constant, [[submodel.name(n), slope] for n, slope in extent.slopes if n not in unsaved]]

    return [[float(term.scale), list(map(plain, term.extents))] for term in cost.terms]


def _shapes(example: Example | None) -> list[list[int]]:
    return [list(tensor.shape) for tensor in tensors_in(example.value)] if example else []
