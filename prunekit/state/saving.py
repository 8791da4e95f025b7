"""The pruner's state as plain data.

Groups are stored by name and units by original index, so a state fits the dense model and the pruned one alike.
The keys are those of format version 1, whatever the fields are called now.
"""

import copy
from collections.abc import Mapping
from dataclasses import asdict, replace
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch
from torch import nn

from ..calibration.calibrator import Calibrator
from ..calibration.recent import RecentInputs
from ..costs.cost import Cost
from ..errors import PruneError, brief, some, warn
from ..graph.graph import ChannelGroup, Graph, Term
from ..graph.grouping import block_name, group_name, unique_names
from ..planning.settings import Settings
from ..planning.submodel import SubModel
from ..records import PruneEvent
from ..recovery.distiller import Distiller
from ..utils import stored_tensors
from .phases import Phase, Progress

FORMAT, VERSION = "prunekit.Pruner", 1
TRACER = 2  # it rises whenever groups that were locked may be traced differently
_TIMING = {"step": "alignment", "latency": "measured", "least_latency": "least_measured"}
_COUNTERS = {"seed": "seed", "step": "step", "period": "period", "overdue": "waited", "rounds": "rounds"}
_OTHER_MODEL = "This state is from another model"
_REMEDY = "Load it into a pruner for the model that it was saved with, dense or as it was then."


def save(submodel: SubModel, progress: Progress, calibrator: Calibrator, distiller: Distiller | None) -> dict[str, Any]:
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
    if submodel.settings.blocks:
        for number, name in _names_if_traced_now(submodel).items():
            groups[submodel.name(number)]["traced_as"] = name
    groups = {name: group for name, group in groups.items() if name not in submodel.unsaved} | dict(
        submodel.carried or {}
    )
    gathered = None
    if gradients := calibrator.gradients:
        sums = gradients.sums.cpu().numpy()
        gathered = {
            "sums": {submodel.name(number): sums[:, submodel.units(number)].tolist() for number in submodel.limits},
            "counts": sums[:, -1].tolist(),
            "passes": gradients.passes,
            "blind": {submodel.name(number): why for number, why in gradients.unscored.items() if number >= 0},
            "moments": calibrator.inputs and calibrator.inputs.plain(),
        }
    position = {key: getattr(progress, name) for key, name in _COUNTERS.items()}
    position |= {"provisional": progress.phase is Phase.EARLY, "skipped": sorted(progress.skipped)}
    return {
        "format": FORMAT,
        "version": VERSION,
        "tracer": TRACER,
        "settings": copy.deepcopy(submodel.settings.plain()),
        "groups": groups,
        "dense": dict(submodel.dense),
        "timing": {key: getattr(submodel, name) for key, name in _TIMING.items()},
        "params": submodel.costs["params"].at(submodel.widths()),
        "progress": position | {"history": [asdict(event) for event in progress.history]},
        "gathered": gathered,
        "open": progress.phase.is_open,
        **({"config": space.fields_at(submodel.graph, submodel.widths())} if (space := submodel.space) else {}),
        **({"recent": calibrator.recent.plain()} if calibrator.recent else {}),
        **({"distillation": distiller.state()} if distiller else {}),
    }


def load(state: Any, present: SubModel, calibrator: Calibrator) -> tuple[SubModel, Progress, Calibrator, Any]:
    """New parts for a pruner. The present ones are left as they are."""
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise PruneError("This is not a pruner's state. Pass what pruner.state_dict() returned.")
    if state.get("version") != VERSION:
        raise PruneError(
            f"The pruner's state has format version {state.get('version')!r}, and this prunekit reads up to {VERSION}. "
            "Upgrade prunekit."
        )
    try:
        saved = present.settings.adopt(state["settings"])
        if saved.measure not in present.costs:
            raise PruneError(
                f"The saved pruner had keep={saved.keep}, which is measured at construction. Pass it again."
            )
        submodel = _submodel(state, saved, present, calibrator.model)
        position = copy.deepcopy(state["progress"])
        position["history"] = [PruneEvent(**event) for event in position["history"]]
        progress = read_progress(position, state["open"], submodel)
        calibrator = calibrator.emptied(statistic=saved.statistic, repair=saved.repair, in_rounds=bool(saved.rounds))
        if state["gathered"]:
            _fill(calibrator, submodel, state["gathered"])
        calibrator.keeps_inputs = saved.keeps_inputs
        if "recent" in state:
            calibrator.recent = RecentInputs(calibrator.model)
            calibrator.recent.adopt(state["recent"])
        taught = state.get("distillation")
        distiller = taught and Distiller.restored(calibrator.model, present.graph, taught)
    except (KeyError, TypeError, ValueError, IndexError, AttributeError, RuntimeError, UnpicklingError) as error:
        raise PruneError(f"The pruner's state is damaged ({brief(error)}). Load an earlier checkpoint.") from error
    changed = [name for name, value in vars(present.settings).items() if value != getattr(saved, name)]
    if present.settings.keep and changed:
        warn(f"Going on with the saved settings: {some((f'{name}={getattr(saved, name)!r}' for name in changed), 8)}.")
    return submodel, progress, calibrator, distiller


def read_progress(position: Mapping[str, Any], is_open: bool, submodel: SubModel) -> Progress:
    fields = {name: position[key] for key, name in _COUNTERS.items()}
    fields |= {"skipped": frozenset(position["skipped"]), "history": tuple(position["history"])}
    phase = Phase.EARLY if is_open and position["provisional"] else Phase.CREATED
    progress = Progress(window=submodel.settings.window, phase=phase, **fields)
    return progress.opened(submodel.done) if is_open else progress


def _submodel(state: Mapping[str, Any], settings: Settings, present: SubModel, model: nn.Module) -> SubModel:
    graph, groups, reference = present.graph, state["groups"], present.reference
    if state.get("tracer", 1) < TRACER and not settings.blocks:
        groups = _regrouped(graph, groups)
    if settings.blocks and groups.keys() != graph.numbers.keys():
        graph = _with_saved_names(graph, groups)
        reference = graph.traced_widths, state["timing"]["latency"]
    is_resized = present.costs["params"].at(graph.traced_widths) == state["params"]
    groups, carried, unsaved = _beside_single_units(graph, groups) if is_resized else (groups, {}, set())
    if names := sorted(groups.keys() ^ graph.numbers.keys()):
        raise PruneError(f"{_OTHER_MODEL}: the groups differ in {some(names)}. {_REMEDY}")
    groups = {name: groups[name] for name in graph.numbers}  # JSON may have sorted them
    mask, origins = graph.whole(), present.origins.copy()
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
    if present.costs["params"].at(present.widths(mask)) != state["params"]:
        present = _leaving_unreached(replace(present, graph=graph), mask, model)
        graph = present.graph
    params = present.costs["params"].at(present.widths(mask))
    if params != state["params"]:
        raise PruneError(f"{_OTHER_MODEL}, with {state['params']:,} parameters where this has {params:,}. {_REMEDY}")
    numbers = [number for number, group in enumerate(groups.values()) if group["open"]]
    costs = {measure: cost.for_groups(numbers) for measure, cost in present.costs.items()}
    widths, dense = [group["dense_width"] for group in groups.values()], {**present.dense, **state["dense"]}
    timing = {name: state["timing"][key] for key, name in _TIMING.items()}
    timing |= {"reference": reference, "multiples": [group.get("multiple", 1) for group in groups.values()]}
    units = sum(len(group["original_indices"]) for group in carried.values() if group["open"])
    costs["channels"] = Cost([*costs["channels"].terms, Term(units, ())]) if units else costs["channels"]
    submodel = SubModel(graph, settings, numbers, costs, mask, origins, widths, dense, **timing)
    return replace(submodel, carried=carried, unsaved=unsaved, space=present.space)


def _beside_single_units(graph: Graph, saved: Mapping[str, Any]) -> tuple[Mapping[str, Any], dict[str, Any], set[str]]:
    """A model that is traced with one head left has other groups there. They stay whole, and the saved one is carried.

    Returns the groups to load, the saved ones that the graph lacks, and the names of those that stand in their place.
    """
    widths = {group.name: group.width for group in graph.groups}
    sizes = {name: (len(group["original_indices"]), group["dense_width"]) for name, group in saved.items()}
    carried = {name: saved[name] for name in saved if widths.get(name) != sizes[name][0]}
    single = [name for name in carried if sizes[name][0] == 1 < sizes[name][1]]
    if not single or any(sizes[name][0] > 1 and group["open"] for name, group in carried.items()):
        return saved, {}, set()
    unsaved = widths.keys() - (saved.keys() - carried.keys())
    return {name: _whole(widths[name]) if name in unsaved else saved[name] for name in widths}, carried, unsaved


def _whole(width: int) -> dict[str, Any]:
    return {"dense_width": width, "original_indices": range(width), "open": False}


def _regrouped(graph: Graph, saved: Mapping[str, Any]) -> dict[str, Any]:
    """What the saved pruner left alone stays whole, in whatever groups it falls now."""
    pruned = {name: g for name, g in saved.items() if g["open"] or len(g["original_indices"]) < g["dense_width"]}
    return {group.name: _whole(group.width) for group in graph.groups} | pruned


def _leaving_unreached(present: SubModel, mask: np.ndarray, model: nn.Module) -> SubModel:
    """Release 1 did not cut the tensors that its example left unused. Those that fell behind stay as they are."""
    old, tensors = present.graph, stored_tensors(model)
    stale = {axis for axis in old.unreached if axis.spans and not mask[old.units[axis]].all()}
    groups = [replace(group, axes=[axis for axis in group.axes if axis not in stale]) for group in old.groups]
    new = replace(old, groups=groups, units={axis: x for axis, x in old.units.items() if axis not in stale})
    keys = {span.key for axis in stale for span in axis.spans if isinstance(tensors[span.key], nn.Parameter)}
    terms = [
        graph.tensor_term(sign * tensors[key].numel(), key) for key in keys for graph, sign in ((new, 1), (old, -1))
    ]
    return replace(
        present, graph=new, costs={**present.costs, "params": Cost([*present.costs["params"].terms, *terms])}
    )


def _names_if_traced_now(submodel: SubModel) -> dict[int, str]:
    """A group is named after its first layer, which may have gone with a block."""
    groups = {n: group for n, group in enumerate(submodel.present.groups) if submodel.mask[group.units].any()}
    groups, layers = {n: group for n, group in groups.items() if group.block or group.axes}, submodel.graph.layers
    names = [block_name(g.block) if g.block else group_name(g.axes[0].layer, layers) or g.name for g in groups.values()]
    return dict(zip(groups, unique_names(names), strict=True))


def _with_saved_names(graph: Graph, saved: Mapping[str, Any]) -> Graph:
    """For a model that was traced after it lost blocks. What it lost comes back as groups of no width."""
    names = {group["traced_as"]: name for name, group in saved.items() if "traced_as" in group}
    has_single = any(len(group["original_indices"]) == 1 < group["dense_width"] for group in saved.values())
    if names.keys() != graph.numbers.keys() and not has_single:
        return graph
    end = len(graph.group_of) - 1
    gone = [ChannelGroup(name, end, 0, 1, True, None, (), ()) for name in saved if name not in names.values()]
    return replace(
        graph, groups=(*(replace(group, name=names.get(group.name, group.name)) for group in graph.groups), *gone)
    )


def _fill(calibrator: Calibrator, submodel: SubModel, gathered: Mapping[str, Any]) -> None:
    gradients, numbers = calibrator.begin_gradients(), submodel.graph.numbers
    sums = np.zeros(gradients.sums.shape)
    for name in gathered["sums"].keys() - (submodel.carried or {}).keys():
        sums[:, submodel.units(numbers[name])] = gathered["sums"][name]
    sums[:, -1] = gathered["counts"]
    gradients.sums, gradients.passes = torch.from_numpy(sums).to(gradients.sums), gathered["passes"]
    gradients.unscored = {numbers[name]: why for name, why in gathered["blind"].items() if name in numbers}
    if saved := gathered["moments"]:
        detailed = saved.get("detailed", bool(calibrator.repair))
        if inputs := calibrator.begin_inputs(submodel.mask, set(submodel.limits), detailed):
            inputs.adopt(saved)
