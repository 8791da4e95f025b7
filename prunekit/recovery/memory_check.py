"""Refuses, before any work, a reconstruction whose widest layer would not fit in memory."""

import numpy as np
from torch import nn

from ..errors import PruneError
from ..planning.submodel import SubModel
from ..runtime import stored_tensors
from ..runtime.offloading import Fetcher, free_bytes
from ..runtime.ranks import Ranks
from .reconstruction import ONLY_CUT

MATRICES = 4  # square in a layer's inputs, held at once: two sums, a correlation and its factor
GIB = 1 << 30


def require_room(model: nn.Module, submodel: SubModel, fetch: Fetcher, ranks: Ranks) -> None:
    graph, tensors, shortages = submodel.present, stored_tensors(model), []
    for axis in (reading.axis for consumer in graph.consumers for reading in consumer.readings):
        if np.isin(graph.group_of[graph.units[axis]], list(submodel.limits)).any():
            for span in (span for span in axis.spans_of("column") if tensors[span.key].dim() > 1):
                weight = tensors[span.key]
                features = weight.shape[span.dim] * weight.shape[2:].numel() if span.dim < 2 else 0
                need = MATRICES * max(weight.element_size(), 4) * features**2
                if need > (free := free_bytes(device := fetch.device_of(weight))):
                    shortages.append((need, f"`{axis.layer}`, with its {features:,} inputs", free, device))
    if shortages and (worst := max(shortages, key=lambda shortage: shortage[0])):
        need, layer, free, device = worst
        problem = f"Refitting {layer}, needs {need / GIB:,.1f} GiB, and {device} has {free / GIB:,.1f} GiB free."
    if ranks.total(bool(shortages))[0]:
        problem = problem if shortages else "Another rank has too little memory to refit the widest layer."
        raise PruneError(
            f"{problem} Free some memory, pass another `device`, or put that layer in `ignore`. {ONLY_CUT}."
        )
