"""Tell a whole state dict from one that has lost its records of sizes, as one of parameters alone has.

No weight shows a size such as a head count, so a model could load such a checkpoint, run, and compute something else.
Without an example there is no trace, so the sizes that a cut may have changed are guessed from the model's code.
A prune that changes none of them says so with an empty buffer, and so a whole state dict is never in doubt.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from ...layers.own_sizes import AT, is_config, is_einops_layer
from ...layers.removed import running_modules
from ...layers.rules import SIZE_PREFIX, layers_of
from ...runtime import is_torchs, join
from ...runtime.reading import names_around

UNCHANGED = f"{SIZE_PREFIX}unchanged"
# torch keeps each module's `_version` in a state dict's metadata. This is added to it when the module gains a record.
HAS_RECORDS = 1000

Shrunk = Mapping[str, Collection[int]]  # by a tensor's key: the lengths, before the cut, of the dimensions that shrank

# The usual names of what counts positions, layers or classes, which are no channels.
_NO_WIDTH = re.compile(
    r"\w*(stride|padding|dilation|resolution|layers?|depth|classes|labels|tokens|patches|seq_len|window|_id|_idx"
    r"|(kernel|patch|window|shift|image|img|grid|vocab)_(size|area)|position_embeddings|n_positions)"
)


def is_whole(state: Mapping[str, Any], metadata: Mapping[str, Any] | None) -> bool:
    """Whether it holds a record, or comes straight from `state_dict()` of a model that had none."""
    if any(SIZE_PREFIX in key for key in state):
        return True
    return bool(metadata) and all(entry.get("version", 0) < HAS_RECORDS for entry in (metadata or {}).values())


def sizes_in_doubt(model: nn.Module, shrunk: Shrunk) -> Iterator[tuple[str, str]]:
    """What may have to shrink with these tensors, though no rule or saved tensor gives it. Each as (module, name)."""
    layers, lengths = layers_of(model), {length for each in shrunk.values() for length in each}
    axes = [axis for layer in layers.values() for axis in layer.axes]
    known = {path for axis in axes for path in axis.attributes}
    # The code of these is not traced, since their rules name every size that changes.
    described = tuple({f"{axis.layer}." for axis in axes if axis.spec.sealed or axis.spec.outputs})
    holders = {key[:end] for key in shrunk for end in (0, *(n for n, letter in enumerate(key) if letter == "."))}
    for axis in (axis for axis in axes if axis.spec.size in lengths):
        yield from ((axis.layer, path.removeprefix(f"{axis.layer}.").partition(AT)[0]) for path in axis.recorded)
    for module, path in running_modules(model).items():
        if is_torchs(module) or f"{path}.".startswith(described):
            continue
        if is_einops_layer(module):  # it is copied without its buffers, so the module around it has the records
            owner, _, name = path.rpartition(".")
            yield from [(owner, name)] * (owner in holders and _holds_size([*vars(module)["axes_lengths"].values()]))
        elif path in holders or (shrunk and next(module.parameters(), None) is None):
            sizes = _used_sizes(module, names_around(model, path), lengths)
            yield from ((path, name) for name in sizes if join(path, name) not in known)


def _used_sizes(module: nn.Module, names: set[str], lengths: Collection[int]) -> Iterator[str]:
    """Those of its integers and unsaved tensors that have one of these names."""
    names = {name for name in names if not _NO_WIDTH.fullmatch(name)}
    unsaved = {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
    for name, value in {**vars(module), **unsaved}.items():
        if name not in names:
            continue
        if isinstance(value, Tensor):
            yield from [name] * (value.is_floating_point() and not set(value.shape).isdisjoint(lengths))
        else:
            fields = [getattr(value, "__dict__", {}).get(field) for field in names] if is_config(value) else value
            yield from [name] * _holds_size(fields)


def _holds_size(value: Any) -> bool:
    numbers = [item for item in (value if isinstance(value, list | tuple) else [value]) if type(item) is int]
    is_permutation = sorted(numbers) == list(range(len(numbers)))  # of dimensions
    return not is_permutation and max(numbers) > 1
