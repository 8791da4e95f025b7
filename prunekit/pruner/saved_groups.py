"""The groups in a pruner's state dict, and how they are matched to those of a newly traced model.

Groups are stored by name and units by their index in the dense model. The model that loads them may be dense or already
resized, and a resized one can trace differently: a group may be named after a layer that has gone with a block, and
attention with one head left falls into other groups.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from ..errors import PruneError, some
from ..graph.channels.grouping import block_name, group_name, unique_names
from ..graph.graph import Graph
from ..graph.parts import ChannelGroup
from ..graph.terms import Term
from ..planning.settings import Settings
from ..planning.submodel import SubModel
from ..planning.targets.cost import Cost

TRACER = 2  # it rises whenever groups that were locked may be traced differently
TIMING = {
    "step": "alignment",
    "latency": "measured",
    "least_latency": "least_measured",
}  # saved key -> SubModel's field
_OTHER_MODEL = "This state is from another model"
_REMEDY = "Load it into a pruner for the model that it was saved with, dense or as it was then."


def save_groups(submodel: SubModel) -> dict[str, Any]:
    groups = {
        name: {
            "dense_width": submodel.dense_widths[number],
            "original_indices": submodel.view(number).original_indices,
            "open": number in submodel.limits,
        }
        for name, number in submodel.graph.numbers.items()
    }
    for group, multiple in zip(groups.values(), submodel.multiples, strict=False):
        group["multiple"] = multiple
    for number in submodel.graph.attentions:
        groups[submodel.name(number)]["head_size"] = True
    for number in _optional(submodel.graph):
        groups[submodel.name(number)]["optional"] = True
    if submodel.settings.blocks:
        for number, name in _names_if_traced_now(submodel).items():
            groups[submodel.name(number)]["traced_as"] = name
    return {name: group for name, group in groups.items() if name not in submodel.unsaved} | dict(
        submodel.carried or {}
    )


def load_submodel(state: Mapping[str, Any], settings: Settings, present: SubModel, model: nn.Module) -> SubModel:
    """The saved widths and limits, on the graph of `present`."""
    graph, groups, reference = present.graph, state["groups"], present.reference
    # A saved group that this trace lacks is kept aside, to be saved again. Only `prune_once` has those of head sizes.
    names = {*graph.numbers, *(name for name, x in groups.items() if x.get("traced_as") in graph.numbers)}
    aside = {name: x for name, x in groups.items() if name not in names and (x.get("head_size") or x.get("optional"))}
    # Earlier releases gave a router a locked group of its own.
    routers = {group_name(key, ()) for mixture in graph.mixtures.values() for key, _ in mixture.routers} - names
    groups = {name: group for name, group in groups.items() if name not in aside and name not in routers}
    known = {*groups, *(group.get("traced_as") for group in groups.values())}
    for new in (graph.groups[number] for number in _optional(graph) if graph.groups[number].name not in known):
        groups[new.name] = whole_group(new.width) | {"traced_as": new.name}
    if state.get("tracer", 1) < TRACER and not settings.blocks:
        from .migration import regrouped

        groups = regrouped(graph, groups)
    if settings.blocks and groups.keys() != graph.numbers.keys():
        graph = _with_saved_names(graph, groups)
        reference = graph.traced_widths, state["timing"]["latency"]
    is_resized = present.costs["params"].at(graph.traced_widths) == state["params"]
    groups, carried, unsaved = _carry_single_heads(graph, groups) if is_resized else (groups, {}, set())
    if differing := sorted(groups.keys() ^ graph.numbers.keys()):
        raise PruneError(f"{_OTHER_MODEL}: the groups differ in {some(differing)}. {_REMEDY}")
    groups = {name: groups[name] for name in graph.numbers}  # JSON may have sorted them
    mask, origins = _saved_units(graph, groups, present.origins)
    present = replace(present, graph=graph)
    if (params := present.costs["params"].at(present.widths(mask))) != state["params"]:
        from .migration import with_saved_parameters

        if not (migrated := with_saved_parameters(present, mask, model, state["params"])):
            raise PruneError(
                f"{_OTHER_MODEL}, with {state['params']:,} parameters where this has {params:,}. {_REMEDY}"
            )
        present, graph = migrated, migrated.graph
    numbers = [number for number, group in enumerate(groups.values()) if group["open"]]
    costs = {measure: cost.for_groups(numbers) for measure, cost in present.costs.items()}
    widths, dense = [group["dense_width"] for group in groups.values()], {**present.dense, **state["dense"]}
    timing = {name: state["timing"][key] for key, name in TIMING.items()}
    timing |= {"reference": reference, "multiples": [group.get("multiple", 1) for group in groups.values()]}
    carried |= aside
    units = sum(len(x["original_indices"]) for x in carried.values() if x["open"] and not x.get("head_size"))
    costs["channels"] = Cost([*costs["channels"].terms, Term(units, ())]) if units else costs["channels"]
    submodel = SubModel(graph, settings, numbers, costs, mask, origins, widths, dense, **timing)
    return replace(submodel, carried=carried, unsaved=unsaved, constraint=present.constraint)


def _optional(graph: Graph) -> list[int]:
    """The groups that another trace may lack: those that cut across others, and those that depend on the routing."""
    return sorted(graph.crossing_groups.union(*(own for inner in graph.in_experts.values() for own in inner)))


def _saved_units(graph: Graph, groups: Mapping[str, Any], origins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mask of the units that are present, and each unit's index in the dense model."""
    mask, origins = graph.whole(), origins.copy()
    for traced, (name, group) in zip(graph.groups, groups.items(), strict=True):
        kept = group["original_indices"]
        if traced.width == len(kept):
            origins[traced.units] = kept
        elif traced.width == group["dense_width"]:
            origins[traced.units] = np.arange(traced.width)
            mask[traced.units] = np.isin(np.arange(traced.width), kept)
        else:
            raise PruneError(
                f"{_OTHER_MODEL}: there `{name}` went from {group['dense_width']} units to {len(kept)}, "
                f"and here it has {traced.width}. {_REMEDY}"
            )
    return mask, origins


def _carry_single_heads(graph: Graph, saved: Mapping[str, Any]) -> tuple[Mapping[str, Any], dict[str, Any], set[str]]:
    """Attention with one head left traces into other groups. Those stay whole, and the saved group is kept aside.

    Returns the groups to load, the saved ones that the graph lacks, and the names of those that stand in their place.
    """
    widths = {group.name: group.width for group in graph.groups}
    sizes = {name: (len(group["original_indices"]), group["dense_width"]) for name, group in saved.items()}
    carried = {name: saved[name] for name in saved if widths.get(name) != sizes[name][0]}
    single = [name for name in carried if sizes[name][0] == 1 < sizes[name][1]]
    if not single or any(sizes[name][0] > 1 and group["open"] for name, group in carried.items()):
        return saved, {}, set()
    unsaved = widths.keys() - (saved.keys() - carried.keys())
    return {name: whole_group(widths[name]) if name in unsaved else saved[name] for name in widths}, carried, unsaved


def whole_group(width: int) -> dict[str, Any]:
    """The saved form of a group that was never open."""
    return {"dense_width": width, "original_indices": range(width), "open": False}


def _names_if_traced_now(submodel: SubModel) -> dict[int, str]:
    """The names that a new trace would give. A group is named after its first layer, which may be removed."""
    groups = {n: group for n, group in enumerate(submodel.present.groups) if submodel.mask[group.units].any()}
    groups, layers = {n: group for n, group in groups.items() if group.block or group.axes}, submodel.graph.layers
    names = [block_name(g.block) if g.block else group_name(g.axes[0].layer, layers) or g.name for g in groups.values()]
    names = [groups[n].name if n in submodel.graph.crossing_groups else x for n, x in zip(groups, names, strict=True)]
    return dict(zip(groups, unique_names(names), strict=True))


def _with_saved_names(graph: Graph, saved: Mapping[str, Any]) -> Graph:
    """Rename the groups of a model that was traced after it lost blocks, and add the lost ones with no width."""
    names = {group["traced_as"]: name for name, group in saved.items() if "traced_as" in group}
    has_single = any(len(group["original_indices"]) == 1 < group["dense_width"] for group in saved.values())
    if names.keys() != graph.numbers.keys() and not has_single:
        return graph
    end = len(graph.group_of) - 1
    gone = [ChannelGroup(name, end, 0, 1, True, None, (), ()) for name in saved if name not in names.values()]
    return replace(
        graph, groups=(*(replace(group, name=names.get(group.name, group.name)) for group in graph.groups), *gone)
    )
