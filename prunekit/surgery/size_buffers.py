"""Size attributes that no rule knows. No weight tells their values, so an empty buffer's shape records each."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import PruneError, some
from ..graph.analysis import trace_model
from ..graph.example import Example
from ..layers.head_sizes import PERMIT, can_be_freed, is_freed_length
from ..layers.own_sizes import find_size
from ..layers.rules import SIZE_PREFIX
from ..runtime import join, stored_tensors
from .journal import Journal
from .loading.checkpoints import SAME_MODEL
from .loading.unrecorded import HAS_RECORDS, UNCHANGED, Shrunk, sizes_in_doubt
from .plan import Cut


def record_sizes(journal: Journal, model: nn.Module, sizes: Mapping[str, int]) -> None:
    for path, size in sizes.items():
        owner, _, name = path.rpartition(".")
        add_record(journal, model, owner, SIZE_PREFIX + name, (size, 0))


def record_unchanged(journal: Journal, model: nn.Module, cuts: Sequence[Cut]) -> None:
    """After a prune that left no record, so that loading does not take the records for lost."""
    if any(SIZE_PREFIX in key for key in stored_tensors(model)):
        return
    shrunk = defaultdict(list)
    for cut in (cut for cut in map(Cut._make, cuts) if cut.keep):
        shrunk[cut.key].append(cut.length)
    for owner in dict(sizes_in_doubt(model, shrunk)):
        add_record(journal, model, owner, UNCHANGED)


def add_record(journal: Journal, model: nn.Module, owner: str, name: str, shape: tuple[int, ...] = (0,)) -> None:
    module = model.get_submodule(owner)
    journal.on_undo(partial(_put_back, module, name, module._buffers.get(name)))
    module.register_buffer(name, torch.empty(shape, device=next(model.parameters()).device))
    if "_version" not in vars(module):
        journal.on_undo(partial(vars(module).pop, "_version", None))
        module._version += HAS_RECORDS


def sizes_in(state: Mapping[str, Any]) -> dict[str, int]:
    """Those that a state dict records, by the attribute's path."""
    found = {}
    for key, value in state.items():
        owner, _, name = key.rpartition(".")
        if name.startswith(SIZE_PREFIX) and isinstance(value, Tensor) and value.dim() and name != UNCHANGED:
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
    model: nn.Module, example: Example | None, shrunk: Shrunk, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, int]:
    """For a checkpoint with no records. Only a trace of the dense model can tell them from its shapes."""
    doubts = some((f"`{join(*each)}`" for each in sizes_in_doubt(model, shrunk)), 3)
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


def forget_sizes(model: nn.Module) -> None:
    """With no undo: for a copy of the model."""
    for owner, _, record in (key.rpartition(".") for key in stored_tensors(model) if SIZE_PREFIX in key):
        del (module := model.get_submodule(owner))._buffers[record]
        if is_freed_length(module, name := record.removeprefix(SIZE_PREFIX)):
            delattr(module, name)


def _put_back(module: nn.Module, marker: str, old: Tensor | None) -> None:
    if old is None:
        module._buffers.pop(marker, None)
    else:
        module._buffers[marker] = old
