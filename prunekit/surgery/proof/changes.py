"""Notices layers that were added, removed or replaced since the analysis, and checks that it still holds."""

import numpy as np
from torch import nn

from ...errors import PruneError, some
from ...graph.graph import Graph
from ...layers.rules import layers_of
from .recheck import Recheck

Members = dict[str, object]  # each module by its path, and the key of each parameter


def members_of(model: nn.Module) -> Members:
    return {**dict(model.named_modules()), **{key: True for key, _ in model.named_parameters()}}


def changed_paths(before: Members, now: Members) -> list[str]:
    return [path for path in {**before, **now} if before.get(path) is not now.get(path)]


def require_same_groups(
    model: nn.Module, paths: list[str], graph: Graph, mask: np.ndarray, after: np.ndarray, recheck: Recheck, params: int
) -> None:
    """Raise unless the cut from `mask` to `after` passes the proof again, and the model has `params` parameters."""
    fault = _other_tensors(model, graph.at(mask), paths)
    if not fault and (found := recheck.fault(graph, mask, after)):
        cut = "" if found.group is None else f"with fewer channels in `{graph.groups[found.group].name}`, "
        fault = cut + found.what
    if not fault and params != (now := sum(parameter.numel() for parameter in model.parameters())):
        fault = f"it has {now:,} parameters, where the pruner counts {params:,}"
    if fault:
        raise PruneError(
            f"The model has changed at {some((f'`{path}`' for path in paths), 3)} since this pruner was made, and its "
            f"analysis no longer holds: {fault}. Make a new Pruner."
        )


def _other_tensors(model: nn.Module, graph: Graph, paths: list[str]) -> str | None:
    """Find a layer that now keeps its weight in other tensors. The proof would miss it, as it cuts the old ones."""
    layers = layers_of(model)
    for name, old in graph.layers.items():
        if any(f"{path}.".startswith(f"{name}.") for path in paths) and any(axis in graph.units for axis in old.axes):
            own = layers[name].axes if name in layers else ()
            if {span.key for axis in own for span in axis.spans} != {s.key for axis in old.axes for s in axis.spans}:
                return f"`{name}` holds other tensors"
    return None
