"""Size attributes that no rule knows. No weight tells their values, so an empty buffer's shape records each."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import PruneError, some, warn
from ..graph.analysis import trace_model
from ..graph.example import Example
from ..layers.freed import PERMIT, can_be_freed, is_freed_length
from ..layers.own_sizes import find_size
from ..rules import SIZE_PREFIX, layers_of
from ..utils import is_torchs, join, stored_tensors
from .checkpoints import SAME_MODEL
from .journal import Journal


def record_sizes(journal: Journal, model: nn.Module, sizes: Mapping[str, int]) -> None:
    for path, size in sizes.items():
        owner, _, name = path.rpartition(".")
        module, marker = model.get_submodule(owner), SIZE_PREFIX + name
        journal.on_undo(partial(_put_back, module, marker, module._buffers.get(marker)))
        module.register_buffer(marker, torch.empty(size, 0, device=next(model.parameters()).device))


def sizes_in(state: Mapping[str, Any]) -> dict[str, int]:
    """Those that a state dict records, by the attribute's path."""
    found = {}
    for key, value in state.items():
        owner, _, name = key.rpartition(".")
        if name.startswith(SIZE_PREFIX) and isinstance(value, Tensor) and value.dim():
            found[join(owner, name.removeprefix(SIZE_PREFIX))] = len(value)
    return found


def saved_sizes(
    journal: Journal, model: nn.Module, modules: Mapping[str, str], state: Mapping[str, Any]
) -> dict[str, int]:
    """By their paths in this model. One that it has no attribute for is left to be reported as an unknown key."""
    sizes = {}
    for plain, size in sizes_in(state).items():
        owner, _, name = plain.rpartition(".")
        if owner not in modules:
            continue
        now = find_size(model, path := join(modules[owner], name))
        if now is None and is_freed_length(module := model.get_submodule(modules[owner]), name):
            for block in () if getattr(module, PERMIT, False) else filter(can_be_freed, model.modules()):
                journal.assign(block, PERMIT, True)
            now = size
        if isinstance(now, int):
            if not 0 < size <= now:
                raise PruneError(f"`{path}` is {size} in the state dict and {now} in the model. {SAME_MODEL}")
            sizes[path] = size
    return sizes


def inferred_sizes(
    model: nn.Module, example: Example | None, values: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, int]:
    """For a checkpoint that records none. Only a trace of the dense model can tell them from its shapes."""
    if example is None:
        _warn_of_parameters_alone(model, values)
        return {}
    try:
        graph = trace_model(model, example)[0]
    except PruneError:
        return {}
    found: dict[int, set[float]] = defaultdict(set)
    for key, dim, units in ((k, d, x) for k, layout in graph.layouts.items() for d, x in layout.items() if k in shapes):
        constant, slopes = graph.extent(units)
        for number, slope in slopes if len(slopes) == 1 else ():
            found[number].add((shapes[key][dim] - constant) / slope)
    widths = [min(found[number], default=width) for number, width in enumerate(graph.traced_widths)]
    sizes: dict[str, int] = {}
    for axis, units in graph.units.items():
        if axis.recorded and (length := round(graph.extent(units).at(widths))) < len(units):  # type: ignore[arg-type]
            sizes |= {path: axis.attributes_at(length)[path] for path in axis.recorded}
    return sizes


def _warn_of_parameters_alone(model: nn.Module, values: Mapping[str, Any]) -> None:
    if not all(isinstance(value, nn.Parameter) for value in values.values()):
        return
    known = {path for layer in layers_of(model).values() for axis in layer.axes for path in axis.attributes}
    counts = (
        join(path, name)
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if type(value) is int and value > 1 and not is_torchs(module)
    )
    if unknown := [path for path in counts if path not in known]:
        warn(
            f"This checkpoint holds parameters alone, so it cannot say whether sizes such as {some(unknown)} changed "
            "with them. Pass `example` to have them worked out, or save model.state_dict()."
        )


def forget_sizes(model: nn.Module) -> None:
    """With no undo: for a copy of the model."""
    for owner, _, name in (path.rpartition(".") for path in sizes_in(stored_tensors(model))):
        del (module := model.get_submodule(owner))._buffers[SIZE_PREFIX + name]
        if is_freed_length(module, name):
            delattr(module, name)


def _put_back(module: nn.Module, marker: str, old: Tensor | None) -> None:
    if old is None:
        module._buffers.pop(marker, None)
    else:
        module._buffers[marker] = old
