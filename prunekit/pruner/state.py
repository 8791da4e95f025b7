"""The pruner's state dict: its settings, widths, schedule and gathered scores, as plain data.

A state fits the dense model and the pruned one alike, as `saved_groups.py` explains.
Its keys are those of format version 1, whatever the fields are called now.
"""

import copy
from collections.abc import Mapping
from dataclasses import asdict
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch

from ..errors import PruneError, brief, warn
from ..planning.submodel import SubModel
from ..records import PruneEvent
from ..recovery.dense_weights import DenseWeights
from ..recovery.distiller import Distiller
from ..scoring.calibrator import Calibrator
from ..scoring.recent_inputs import RecentInputs
from .engine import Engine
from .saved_costs import load_costs, save_costs
from .saved_groups import TIMING, TRACER, load_submodel, save_groups
from .schedule import Phase, Schedule
from .setup import new_calibrator

FORMAT, VERSION = "prunekit.Pruner", 1


def save_state(engine: Engine, schedule: Schedule, with_scores: bool = True) -> dict[str, Any]:
    """Without `with_scores`, what the hooks have gathered since the last prune is neither saved nor touched."""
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
        "groups": save_groups(submodel),
        "dense": dict(submodel.dense),
        "costs": save_costs(submodel, engine.example),
        "timing": {key: getattr(submodel, name) for key, name in TIMING.items()},
        "params": submodel.costs["params"].at(submodel.widths()),
        "progress": progress,
        "gathered": _saved_scores(submodel, calibrator) if with_scores else None,
        "open": schedule.phase.is_open,
        **({"followers": len(engine.followers)} if engine.followers else {}),
        **submodel.constraint.state(submodel.graph, submodel.widths()),
        **({"recent": recent.plain()} if recent else {}),
        **({"distillation": engine.distiller.state()} if engine.distiller else {}),
        **({"refinement": engine.dense_weights.state()} if engine.dense_weights else {}),
    }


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
    if state.get("followers") and not engine.followers:
        warn("The saved pruner had `followers`, and this one has none. Pass them again, or they will not shrink.")
    try:
        saved = present.settings.adopt(state["settings"])
        if any(keep.measure not in present.costs for keep in saved.targets):
            raise PruneError(
                f"The saved pruner had keep={saved.shown_keep}, which is measured at construction. Pass it again."
            )
        submodel = load_costs(state, load_submodel(state, saved, present, calibrator.model), engine.example)
        progress = copy.deepcopy(state["progress"])
        history = tuple(PruneEvent(**event) for event in progress["history"])
        counters = progress["seed"], progress["rounds"], frozenset(progress["skipped"]), history
        phase = Phase.EARLY if state["open"] and progress["provisional"] else Phase.CREATED
        position = progress["step"], progress["period"], progress["overdue"]
        schedule = Schedule(saved.window, phase, *position, has_pruned=bool(history))
        schedule = schedule.opened(submodel.done) if state["open"] else schedule
        calibrator = new_calibrator(calibrator.model, calibrator.graph, saved, calibrator.scaler, calibrator.ranks)
        if state["gathered"]:
            _load_scores(calibrator, submodel, state["gathered"])
        if "recent" in state and saved.input_limit:
            calibrator.recent = RecentInputs(calibrator.model, saved.input_limit)
            calibrator.recent.adopt(state["recent"], calibrator.ranks)
        dense = DenseWeights.restored(state["refinement"]) if "refinement" in state else None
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
    engine.last_ranking, engine.dense_weights = None, dense
    return schedule


def _load_scores(calibrator: Calibrator, submodel: SubModel, gathered: Mapping[str, Any]) -> None:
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
