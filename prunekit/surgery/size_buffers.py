"""Records in the state dict the size attributes that no weight shows, such as a head count.

`apply` gives the attribute's module an empty buffer whose first dimension is the new value, and loading reads it back.
A prune that changes no such attribute leaves an `UNCHANGED` buffer instead, so that loading can tell a whole state dict
from one that has lost its records.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..layers.head_sizes import is_freed_length
from ..layers.rules import SIZE_PREFIX
from ..runtime import find_attribute, join, stored_tensors
from .journal import Journal
from .plan import Cut
from .size_guesses import sizes_in_doubt

UNCHANGED = f"{SIZE_PREFIX}unchanged"
# torch keeps each module's `_version` in a state dict's metadata. This is added to it when the module gains a record.
HAS_RECORDS = 1000


def record_sizes(journal: Journal, model: nn.Module, sizes: Mapping[str, int]) -> None:
    for path, size in sizes.items():
        owner, _, name = path.rpartition(".")
        add_record(journal, model, owner, SIZE_PREFIX + name, (size, 0))


def is_recorded(model: nn.Module, path: str) -> bool:
    owner, _, name = path.rpartition(".")
    return SIZE_PREFIX + name in getattr(find_attribute(model, owner), "_buffers", ())


def record_unchanged(journal: Journal, model: nn.Module, cuts: Sequence[Cut]) -> None:
    """If a prune left no record, mark the modules whose sizes loading would otherwise doubt."""
    if any(SIZE_PREFIX in key for key in stored_tensors(model)):
        return
    shrunk = defaultdict(list)
    for cut in map(Cut._make, cuts):
        if cut.keep:
            shrunk[cut.key].append(cut.length)
    for owner in dict(sizes_in_doubt(model, shrunk)):
        add_record(journal, model, owner, UNCHANGED)


def add_record(journal: Journal, model: nn.Module, owner: str, name: str, shape: tuple[int, ...] = (0,)) -> None:
    module = model.get_submodule(owner)
    journal.remember(module._buffers, name)
    module.register_buffer(name, torch.empty(shape, device=next(model.parameters()).device))
    if "_version" not in vars(module):
        journal.remember(vars(module), "_version")
        module._version = _as_integer(module._version) + HAS_RECORDS


def _as_integer(version: Any) -> int:
    return version if isinstance(version, int) else 0  # Phi-3 has a string there


def sizes_in(state: Mapping[str, Any]) -> dict[str, int]:
    """The sizes that a state dict records, by the attribute's path."""
    found = {}
    for key, value in state.items():
        owner, _, name = key.rpartition(".")
        if name.startswith(SIZE_PREFIX) and isinstance(value, Tensor) and value.dim() and name != UNCHANGED:
            found[join(owner, name.removeprefix(SIZE_PREFIX))] = len(value)
    return found


def has_all_records(state: Mapping[str, Any]) -> bool:
    """Whether a state dict holds a record, or comes straight from `state_dict()` of a model that had none."""
    if any(SIZE_PREFIX in key for key in state):
        return True
    metadata = getattr(state, "_metadata", None) or {}
    return bool(metadata) and all(_as_integer(entry.get("version")) < HAS_RECORDS for entry in metadata.values())


def forget_sizes(model: nn.Module) -> None:
    """Delete the records. There is no undo, so use this only on a copy of the model."""
    for owner, _, record in (key.rpartition(".") for key in stored_tensors(model) if SIZE_PREFIX in key):
        module, name = model.get_submodule(owner), record.removeprefix(SIZE_PREFIX)
        del module._buffers[record]
        if is_freed_length(module, name):
            delattr(module, name)
