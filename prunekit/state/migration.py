"""A pruner that an earlier release pickled, as part of a model or by itself.

Version 1 is that of commit 1d4b293. `moved.py` unpickles its private classes as plain objects or as their successors.
The model may still be half built, so nothing here reads it.
"""

import dataclasses
from typing import Any

from ..calibration.calibrator import Calibrator
from ..costs.cost import Cost
from ..costs.counts import ChannelCost
from ..costs.latency import LatencyCost
from ..errors import PruneError
from ..graph.graph import Graph
from ..planning.submodel import SubModel
from ..runtime.gauges import LeakDetector
from ..runtime.ranks import Ranks
from .saving import read_progress

PICKLE_VERSION = 2


def migrate(old: dict[str, Any]) -> dict[str, Any]:
    """Today's attributes for a pruner, from those that it had."""
    if (version := old.pop("_version", 1)) > PICKLE_VERSION:
        raise PruneError(f"This pruner was pickled in format version {version}, which is too new. Upgrade prunekit.")
    if version == PICKLE_VERSION:
        return old
    then, window, settings, timer = old["_inventory"], old["_window"], old["_settings"], old["_timer"]
    parts, numbers = vars(then.graph), list(then.limits)
    parts |= {"macs": parts["terms"]["macs"], "own_macs": list(parts["own_macs"].values())}
    graph = Graph(**{field.name: parts[field.name] for field in dataclasses.fields(Graph) if field.name in parts})
    costs = {name: Cost(terms) for name, terms in parts["terms"].items()}
    costs["channels"] = ChannelCost(()).for_groups(numbers)
    if timer:
        del timer._stopwatch._structure
        timer._stopwatch._graph = graph
        costs["latency"] = LatencyCost(parts["terms"]["latency"], timer._stopwatch)
    sizes = then.dense_widths, then.dense, then.step, then.latency, then.least_latency
    submodel = SubModel(graph, settings, numbers, costs, then.mask, then.origins, *sizes)
    progress = read_progress(vars(old["_progress"]), False, submodel)
    return {name: old[name] for name in ("_optimizers", "_forward", "_scoring_blocks")} | {
        "_wrappers": old["_stack"],
        "_followers": dict(list(old["_models"].items())[1:]),
        "_submodel": submodel,
        "_progress": progress.closed() if old["_closed"] else progress,
        "_calibrator": Calibrator(
            window.model, graph, settings.statistic, settings.repair, bool(settings.rounds), window.scaler, Ranks()
        ),
        "_leaks": LeakDetector(),
    }
