"""From a model and an example to a graph whose open groups are proven, and that every rank shares."""

from collections.abc import Collection
from dataclasses import replace

from torch import nn

from ..errors import PruneError, some, warn
from ..graph.analysis import trace_model
from ..graph.example import Example
from ..graph.graph import Graph
from ..graph.recording import Usage
from ..graph.terms import terms_from_lists
from ..runtime.ranks import Ranks
from .hazards import raise_floors
from .proof import prove


def analyse(model: nn.Module, example: Example, watched: Collection[str], ranks: Ranks) -> Graph:
    graph, small, usage = trace_model(model, example, watched)
    graph = prove(model, small, graph, [False] if usage.training_error else [False, True])
    graph = raise_floors(model, example, graph)
    _warn_of_idle_layers(graph, usage)
    if not ranks.agree([(group.name, group.width, bool(group.locked), group.least) for group in graph.groups]):
        raise PruneError("The ranks found different groups. Give each the same model, and an example that runs alike.")
    # Ranks may hold examples of different sizes, and so count different MACs.
    macs, *own_macs = map(terms_from_lists, ranks.first([graph.macs, *graph.own_macs]))
    return replace(graph, macs=macs, own_macs=own_macs)


def _warn_of_idle_layers(graph: Graph, usage: Usage) -> None:
    """A layer that never ran is never resized, so it would fail if another input led pruned channels to it."""
    ran = tuple(f"{name}." if name else "" for name in usage.calls if graph.layers[name].opaque)
    idle = [
        name
        for name, layer in graph.layers.items()
        if name not in usage.calls and not name.startswith(ran) and any(axis.spec.inputs for axis in layer.axes)
    ]
    if idle and not all(group.locked for group in graph.groups):
        mode = usage.training_error and f"Train mode fails ({usage.training_error}), so only eval mode was analysed. "
        warn(
            f"{mode or ''}These layers did not run on the example, and will keep their sizes: {some(idle)}. "
            "If other inputs reach them, pass an example or a `forward` that does."
        )
