"""Finds the new values of the size attributes that no weight shows, such as a head count, for `resizing`.

They come from the checkpoint's records (see `size_buffers`). If it has lost those, they come from a trace of the model.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import nn

from ...errors import PruneError, some
from ...graph.analysis import trace_model
from ...graph.example import Example
from ...layers.head_sizes import PERMIT, can_be_freed, is_freed_length
from ...layers.own_sizes import AT, find_size, is_scale
from ...layers.rules import SIZE_PREFIX
from ...runtime import join
from ..journal import Journal
from ..size_buffers import sizes_in
from ..size_guesses import Shrunk, sizes_in_doubt
from .checkpoints import SAME_MODEL


def saved_sizes(
    journal: Journal, model: nn.Module, paths: Mapping[str, str], state: Mapping[str, Any]
) -> dict[str, int]:
    """The recorded sizes, by their paths in this model. One that it lacks is later reported as an unknown key."""
    sizes = {}
    for plain, size in sizes_in(state).items():
        owner, _, name = plain.rpartition(".")
        if owner not in paths:
            continue
        module, path = model.get_submodule(paths[owner]), join(paths[owner], name)
        now = find_size(model, path)
        if now is None and is_freed_length(module, name):
            now = size
            if not getattr(module, PERMIT, False):
                for block in filter(can_be_freed, model.modules()):
                    journal.assign(block, PERMIT, True)
        if is_scale(now) and now > 0:
            now = round(max(now, 1 / now) ** 2)
        if isinstance(now, int):
            if not 0 < size <= now:
                raise PruneError(f"`{path}` is {size} in the state dict and {now} in the model. {SAME_MODEL}")
            sizes[path] = size
    return sizes


def inferred_sizes(
    model: nn.Module, example: Example | None, shrunk: Shrunk, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, int]:
    """Work the sizes out from a checkpoint's shapes and a trace of the dense model. Raises if one stays in doubt."""
    doubts = some((_describe(path) for _, path in sizes_in_doubt(model, shrunk)), 3)
    unknown = (
        f"This checkpoint has no `{SIZE_PREFIX}` keys, so it does not say whether {doubts} changed with the weights."
    )
    if example is None:
        if doubts:
            raise PruneError(f"{unknown} Pass `example` to have that worked out, or save the whole model.state_dict().")
        return {}
    try:
        graph = trace_model(model, example)[0]
    except PruneError as error:
        if doubts:
            raise PruneError(f"{unknown} Save the whole model.state_dict(), since tracing failed: {error}") from error
        return {}
    # A dimension that depends on a single group tells that group's width.
    found: dict[int, set[float]] = defaultdict(set)
    for key in graph.layouts.keys() & shapes.keys():
        for dim, units in graph.layouts[key].items():
            constant, slopes = graph.extent(units)
            if len(slopes) == 1:
                ((number, slope),) = slopes
                found[number].add((shapes[key][dim] - constant) / slope)
    widths = [min(found[number], default=width) for number, width in enumerate(graph.traced_widths)]
    sizes: dict[str, int] = {}
    for axis, units in graph.units.items():
        if axis.recorded and (length := round(graph.extent(units).at(widths))) < len(units):  # type: ignore[arg-type]
            sizes |= {path: axis.attributes_at(length)[path] for path in axis.recorded}
    return sizes


def _describe(path: str) -> str:
    holder, _, field = path.partition(AT)
    return f"the field `{field}` of `{holder}`" if field.isidentifier() else f"`{holder}`"
