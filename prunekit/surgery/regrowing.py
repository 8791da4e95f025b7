"""Saves a model's tensors and sizes, and grows a pruned copy of it back to them.

A resumed run has only the pruned model. This is how it gets the dense one again, to distill or to reconstruct.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ..graph.graph import Graph
from ..layers.own_sizes import find_size
from ..runtime import get_attribute, plain_slots, stored_tensors
from .apply import apply, set_values
from .blocks import restore_modules, skips_in
from .journal import Journal
from .plan import Cut, Plan
from .size_buffers import forget_sizes, sizes_in
from .unsaved import make_persistent


def tensors_and_sizes(model: nn.Module, graph: Graph) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return what `regrow` needs. The tensors are the model's own, and not copies."""
    keys = [*stored_tensors(model), *(key for key, *_ in plain_slots(model) if key in graph.layouts)]
    paths = (path for axis in (*graph.units, *graph.crossing) for path in axis.attributes)
    sizes = {path: size for path in paths if (size := find_size(model, path)) is not None}
    return {key: get_attribute(model, key).detach() for key in keys}, sizes


def regrow(model: nn.Module, tensors: Mapping[str, Tensor], sizes: Mapping[str, Any]) -> None:
    removed = skips_in(stored_tensors(model)).keys() - skips_in(tensors).keys()
    restore_modules(model, removed, {key: (x.shape, x.dim_order()) for key, x in tensors.items()})
    forget_sizes(model)
    make_persistent(Journal(), model, tensors)
    cuts = [  # repeating index 0 gives the saved length, and `set_values` then fills it
        Cut(key, dim, old, [0] * new)
        for key, tensor in stored_tensors(model).items()
        for dim, (old, new) in enumerate(zip(tensor.shape, tensors[key].shape, strict=True))
        if old != new
    ]
    apply(Plan({}, cuts, {**sizes, **sizes_in(tensors)}, {}, list(sizes_in(tensors))), model)
    set_values(model, tensors)
