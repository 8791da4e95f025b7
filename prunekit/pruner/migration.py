"""Opens the pickles and state dicts that earlier releases wrote. It is imported only when such a file is read.

Those releases pickled a pruner as its private objects: format 1 is that of release 1 (commit 1d4b293), and format 2
that of release 2 (0fa76c2). `find_spec` stands in for the modules that such a pickle names, and `from_old_pickle`
builds today's engine from what it held. A private class whose module still exists unpickles as itself, and so must keep
its name and fields.
"""

from collections.abc import Mapping
from dataclasses import fields, replace
from functools import cache, partial
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

import numpy as np
from torch import nn

from ..graph.graph import Graph
from ..graph.terms import Term
from ..planning.submodel import SubModel
from ..planning.targets.cost import Cost
from ..planning.targets.counts import ChannelCost
from ..planning.targets.latency import LatencyCost
from ..recovery.teacher_weight import TeacherWeight
from ..runtime import stored_tensors
from ..runtime.ranks import Ranks
from .engine import Engine
from .saved_groups import whole_group
from .schedule import Phase, Schedule
from .setup import new_calibrator

# For each module that a pickle may name and that is gone: the module that now has some of its names, and those names.
_MOVED = {
    "costs.cost": ("planning.targets.cost", "Cost"),
    "costs.counts": ("planning.targets.counts", "ChannelCost Channels Macs Params"),
    "costs.latency": ("planning.targets.latency", "Latency LatencyCost"),
    "costs.onnx_stopwatch": ("planning.targets.onnx_stopwatch", "OnnxStopwatch"),
    "costs.stopwatch": ("planning.targets.stopwatch", "Stopwatch"),
    "costs.training_memory": ("planning.targets.training_memory", "TrainingMemory"),
    "describing.space": ("integrations.huggingface.config_shapes.space", "ConfigAxis ConfigSpace Stack"),
    "graph.profiling": ("graph.tracing.profiling", "Count"),
    "graph.survey": ("graph.tracing.profiling", "Count"),
    "integrations.ranks": ("runtime.ranks", "Ranks"),
    "layers.freed": ("layers.head_sizes", "_new"),
    "layers.layer": ("layers.rules.layer", "Span"),
    "layers.rule": ("_public", "At Axis"),
    "memory.counting": ("reporting.memory", "Census Holding"),
    "memory.gauges": ("reporting.memory", "Peak"),
    "planning.costs": ("graph.terms", "Extent Term"),
    "pretrained.saving": ("integrations.huggingface.saving", "save_with_base"),
    "ranker": ("pruner.ranker", "LastRanking"),
    "rules.layer": ("layers.rules.layer", "Layer LayerAxis Span"),
    "rules.rule": ("_public", "At Axis"),
    "state.records": ("records", "Group History PruneEvent"),
    "state.settings": ("planning.settings", "Settings"),
    "state.summary": ("pruner.summary", "Summary"),
    "verification.recheck": ("surgery.proof.recheck", "Recheck"),
    "views.summary": ("pruner.summary", "Summary"),
}
# Classes of format 1 that live on with other names for some fields.
_RENAMED = {
    "graph.structure:Consumer": "graph.parts:Consumer",
    "graph.structure:Coupled": "graph.parts:ChannelGroup",
    "graph.structure:Reading": "graph.parts:ConsumerInput",
    "integrations.stack:Stack": "runtime.wrappers:Wrappers",
    "layers.layer:Layer": "layers.rules.layer:Layer",
    "layers.layer:Track": "layers.rules.layer:LayerAxis",
    "timing.stopwatch:Stopwatch": "planning.targets.stopwatch:Stopwatch",
}
_FIELDS = {"track": "axis", "tracks": "axes", "axis": "spec", "alive": "mask", "structure": "graph", "core": "model"}
# Any other class, in these modules or those above, unpickles as a plain object whose fields are read below.
_GONE = "calibration.calibrator calibration.gradients config_fit scoring.window state.inventory state.phases "
_GONE += "state.progress timing.timer"


def find_spec(name: str) -> ModuleSpec | None:
    modules = [*_MOVED, *(path.partition(":")[0] for path in _RENAMED), *_GONE.split()]
    is_known = any(f"prunekit.{module}.".startswith(f"{name}.") for module in modules)
    return ModuleSpec(name, _OldModule(), is_package=True) if is_known else None


class _OldModule(Loader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_old_class, module.__name__.removeprefix("prunekit."))


@cache
def _old_class(module: str, name: str) -> Any:
    new_module, names = _MOVED.get(module, ("", ""))
    if name in names.split():
        return resolve_name(f"prunekit.{new_module}:{name}")
    if not name[0].isupper():
        raise AttributeError(name)

    def construct(kind: type, *arguments: Any) -> Any:
        new: Any = object.__new__(kind)
        if arguments:  # those of an enum or a named tuple
            new.arguments = arguments
        return new

    def restore(self: Any, state: dict[str, Any]) -> None:
        vars(self).update({_FIELDS.get(field, field): value for field, value in state.items()})
        if successor := _RENAMED.get(f"{module}:{name}"):
            self.__class__ = resolve_name(f"prunekit.{successor}")

    return type(name, (), {"__new__": construct, "__setstate__": restore})


def from_old_pickle(old: dict[str, Any]) -> tuple[Engine, Schedule]:
    """`old` holds the pruner's attributes. The model may still be half built, so nothing here reads it."""
    return _from_format_2(old) if "_version" in old else _from_format_1(old)


def _from_format_1(old: dict[str, Any]) -> tuple[Engine, Schedule]:
    then, settings, timer, progress = old["_inventory"], old["_settings"], old["_timer"], old["_progress"]
    parts, numbers = vars(then.graph), list(then.limits)
    parts |= {"macs": parts["terms"]["macs"], "own_macs": list(parts["own_macs"].values())}
    graph = Graph(**{field.name: parts[field.name] for field in fields(Graph) if field.name in parts})
    costs = {name: Cost(terms) for name, terms in parts["terms"].items()}
    costs["channels"] = ChannelCost(()).for_groups(numbers)
    if timer:
        del timer._stopwatch._structure
        timer._stopwatch._graph = graph
        costs["latency"] = LatencyCost(parts["terms"]["latency"], timer._stopwatch)
    sizes = then.dense_widths, then.dense, then.step, then.latency, then.least_latency
    submodel = SubModel(graph, settings, numbers, costs, then.mask, then.origins, *sizes)
    engine = _engine(old, old["_stack"], dict(list(old["_models"].items())[1:]), submodel, old["_window"].scaler)
    phase = Phase.CLOSED if old["_closed"] else Phase.CREATED
    return engine, Schedule(
        settings.window, phase, progress.step, progress.period, progress.overdue, bool(engine.history)
    )


def _from_format_2(old: dict[str, Any]) -> tuple[Engine, Schedule]:
    then, progress, config = vars(old["_submodel"]), old["_progress"], old.get("_config")
    vars(then["graph"]).update(attentions={}, crossing={}, query_heads={}, mixtures={})
    submodel = SubModel(**{field.name: then[field.name] for field in fields(SubModel) if field.name in then})
    engine = _engine(old, old["_wrappers"], old["_followers"], submodel, old["_calibrator"].scaler)
    engine.distiller, engine.members = old.get("_distiller"), old.get("_members")
    if engine.distiller:
        engine.distiller.weight = TeacherWeight()
    engine.last_ranking, engine.refinement_steps = old.get("_last_ranking"), old.get("_refinement_steps", 0)
    if recheck := old.get("_recheck"):
        recheck.example = vars(recheck).pop("_example")
        engine.recheck, engine.example = recheck, engine.example or recheck.example
    if space := then.get("space"):
        parts = [engine.model, *engine.followers.values()], engine.optimizers, config and config._example, space
        constraint = resolve_name("prunekit.integrations.huggingface.constraints:ConfigWidths")(*parts)
        constraint.has_deleted_layers = config is None
        engine.submodel, engine.example = replace(submodel, constraint=constraint), engine.example or constraint.example
    phase = Phase.CLOSED if progress.phase.arguments == ("the scope has ended",) else Phase.CREATED
    return engine, Schedule(
        progress.window, phase, progress.step, progress.period, progress.waited, bool(engine.history)
    )


def _engine(old: dict[str, Any], wrappers: Any, followers: Any, submodel: SubModel, scaler: Any) -> Engine:
    model, settings, progress = wrappers.model, submodel.settings, old["_progress"]
    constraint = resolve_name("prunekit.integrations.huggingface.constraints:AnyWidths")([model, *followers.values()])
    calibrator = new_calibrator(model, submodel.graph, settings, scaler, Ranks())
    example = submodel.cost._stopwatch._example if isinstance(submodel.cost, LatencyCost) else None
    parts = wrappers, old["_optimizers"], followers, replace(submodel, constraint=constraint), calibrator
    engine = Engine(*parts, None, example, progress.seed)
    engine.history, engine.rounds, engine.skipped = (
        tuple(progress.history),
        progress.rounds,
        frozenset(progress.skipped),
    )
    return engine


def regrouped(graph: Graph, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Release 1 locked more, in other groups. What it left alone stays whole, in whatever groups it falls now."""
    pruned = {name: g for name, g in saved.items() if g["open"] or len(g["original_indices"]) < g["dense_width"]}
    return {group.name: whole_group(group.width) for group in graph.groups} | pruned


def with_saved_parameters(present: SubModel, mask: np.ndarray, model: nn.Module, count: int) -> SubModel | None:
    """Earlier releases treated unreached parameters in other ways. Returns None if that does not explain `count`."""
    present = _without_stale_tensors(present, mask, model)
    missing = count - present.costs["params"].at(present.widths(mask))
    # Release 2 cut some parameters with their group, where they now lock it.
    if missing and not any(group.locked and not mask[group.units].all() for group in present.graph.groups):
        return None
    return replace(
        present, costs={**present.costs, "params": Cost([*present.costs["params"].terms, Term(missing, ())])}
    )


def _without_stale_tensors(present: SubModel, mask: np.ndarray, model: nn.Module) -> SubModel:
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
