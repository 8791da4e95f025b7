"""The pruner's state dict: its settings, widths, schedule and gathered scores, as plain data.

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

from ..errors import PruneError, brief, some
from ..graph.channels.grouping import block_name, group_name, unique_names
from ..graph.graph import ChannelGroup, Graph, Term
from ..planning.settings import Settings
from ..planning.submodel import SubModel
from ..planning.targets.cost import Cost
from ..records import PruneEvent
from ..recovery.distiller import Distiller
from ..scoring.calibrator import Calibrator
from ..scoring.recent_inputs import RecentInputs
from .engine import Engine
from .schedule import Phase, Schedule

FORMAT, VERSION = "prunekit.Pruner", 1
TRACER = 2  # it rises whenever groups that were locked may be traced differently
_TIMING = {"step": "alignment", "latency": "measured", "least_latency": "least_measured"}
_OTHER_MODEL = "This state is from another model"
_REMEDY = "Load it into a pruner for the model that it was saved with, dense or as it was then."


def save_state(engine: Engine, schedule: Schedule, with_scores: bool = True) -> dict[str, Any]:
    submodel, calibrator = engine.submodel, engine.calibrator
    if with_scores:
        calibrator.flush()
    recent = calibrator.recent if with_scores else None
    progress: dict[str, Any] = {
        "seed": engine.seed,
        "step": schedule.step,
        "period": schedule.period,
        "overdue": schedule.waited,
    }
    progress |= {"rounds": engine.rounds, "provisional": schedule.phase is Phase.EARLY}
    progress |= {"skipped": sorted(engine.skipped), "history": [asdict(event) for event in engine.history]}
    return {
        "format": FORMAT,
        "version": VERSION,
        "tracer": TRACER,
        "settings": copy.deepcopy(submodel.settings.plain()),
        "groups": _saved_groups(submodel),
        "dense": dict(submodel.dense),
        "timing": {key: getattr(submodel, name) for key, name in _TIMING.items()},
        "params": submodel.costs["params"].at(submodel.widths()),
        "progress": progress,
        "gathered": _saved_scores(submodel, calibrator) if with_scores else None,
        "open": schedule.phase.is_open,
        **submodel.constraint.state(submodel.graph, submodel.widths()),
        **({"recent": recent.plain()} if recent else {}),
        **({"distillation": engine.distiller.state()} if engine.distiller else {}),
    }


def _saved_groups(submodel: SubModel) -> dict[str, Any]:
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
    return {name: group for name, group in groups.items() if name not in submodel.unsaved} | dict(
        submodel.carried or {}
    )


def _saved_scores(submodel: SubModel, calibrator: Calibrator) -> dict[str, Any] | None:
    if not (gradients := calibrator.gradients):
        return None
    sums = gradients.sums.cpu().numpy()
    return {
        "sums": {submodel.name(number): sums[:, submodel.units(number)].tolist() for number in submodel.limits},
        "counts": sums[:, -1].tolist(),
        "passes": gradients.passes,
        "blind": {submodel.name(number): why for number, why in gradients.unscored.items() if number >= 0},
        "moments": calibrator.inputs and calibrator.inputs.plain(),
    }


def load_state(engine: Engine, state: Any) -> Schedule:
    """Put the engine where the saved one was, and return the saved schedule. After an error nothing has changed."""
    present, calibrator = engine.submodel, engine.calibrator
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
        progress = copy.deepcopy(state["progress"])
        history = tuple(PruneEvent(**event) for event in progress["history"])
        counters = progress["seed"], progress["rounds"], frozenset(progress["skipped"]), history
        phase = Phase.EARLY if state["open"] and progress["provisional"] else Phase.CREATED
        schedule = Schedule(
            saved.window, phase, progress["step"], progress["period"], progress["overdue"], bool(history)
        )
        schedule = schedule.opened(submodel.done) if state["open"] else schedule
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
    submodel.constraint.load_state(engine.transaction, submodel.graph, list(submodel.limits), state)
    if engine.distiller and distiller:
        engine.distiller.detach()
    elif engine.distiller:  # the saved run had no teacher
        engine.distiller.adopt(submodel.mask, submodel.dense["params"])
    engine.stop_scoring()
    engine.submodel, engine.calibrator, engine.distiller = submodel, calibrator, distiller or engine.distiller
    engine.seed, engine.rounds, engine.skipped, engine.history = counters
    engine.last_ranking = None
    return schedule


def _submodel(state: Mapping[str, Any], settings: Settings, present: SubModel, model: nn.Module) -> SubModel:
    graph, groups, reference = present.graph, state["groups"], present.reference
    if state.get("tracer", 1) < TRACER and not settings.blocks:
        from .migration import regrouped

        groups = regrouped(graph, groups)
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
        from .migration import without_stale_tensors

        present = without_stale_tensors(replace(present, graph=graph), mask, model)
        graph = present.graph
    params = present.costs["params"].at(present.widths(mask))
    if any(traced.locked and not mask[traced.units].all() for traced in graph.groups):
        # The saved pruner cut an unreached parameter with its group, and that parameter now locks the group instead.
        cost = Cost([*present.costs["params"].terms, Term(state["params"] - params, ())])
        present = replace(present, costs={**present.costs, "params": cost})
    elif params != state["params"]:
        raise PruneError(f"{_OTHER_MODEL}, with {state['params']:,} parameters where this has {params:,}. {_REMEDY}")
    numbers = [number for number, group in enumerate(groups.values()) if group["open"]]
    costs = {measure: cost.for_groups(numbers) for measure, cost in present.costs.items()}
    widths, dense = [group["dense_width"] for group in groups.values()], {**present.dense, **state["dense"]}
    timing = {name: state["timing"][key] for key, name in _TIMING.items()}
    timing |= {"reference": reference, "multiples": [group.get("multiple", 1) for group in groups.values()]}
    units = sum(len(group["original_indices"]) for group in carried.values() if group["open"])
    costs["channels"] = Cost([*costs["channels"].terms, Term(units, ())]) if units else costs["channels"]
    submodel = SubModel(graph, settings, numbers, costs, mask, origins, widths, dense, **timing)
    return replace(submodel, carried=carried, unsaved=unsaved, constraint=present.constraint)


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
    return {name: whole_group(widths[name]) if name in unsaved else saved[name] for name in widths}, carried, unsaved


def whole_group(width: int) -> dict[str, Any]:
    return {"dense_width": width, "original_indices": range(width), "open": False}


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
