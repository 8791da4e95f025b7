"""Guesses, from the names that a model's code uses, which size attributes a cut may have changed.

A checkpoint of parameters alone does not show a size such as a head count, so a model could load it, run, and compute
something else. Without an example there is no trace to tell, so loading refuses it if these guesses find anything.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from ..layers.own_sizes import AT, is_config, is_einops_layer
from ..layers.removed import running_modules
from ..layers.rules import layers_of
from ..runtime import enclosing_paths, is_torchs, join
from ..runtime.reading import names_around

Shrunk = Mapping[str, Collection[int]]  # by a tensor's key: the lengths, before the cut, of the dimensions that shrank

# The usual names of what counts positions, layers or classes, which are no channels.
_NO_WIDTH = re.compile(
    r"\w*(stride|padding|dilation|resolution|layers?|depth|classes|labels|tokens|patches|seq_len|window|_id|_idx"
    r"|(kernel|patch|window|shift|image|img|grid|vocab)_(size|area)|position_embeddings|n_positions)"
)


def sizes_in_doubt(model: nn.Module, shrunk: Shrunk) -> Iterator[tuple[str, str]]:
    """Yield the paths of a module and of a size in it that may shrink with these tensors, unseen in any weight."""
    lengths = {length for each in shrunk.values() for length in each}
    axes = [axis for layer in layers_of(model).values() for axis in layer.axes]
    known = {path for axis in axes for path in axis.attributes}
    # The code of these layers is not read, since their rules name every size that changes.
    described = tuple({f"{axis.layer}." for axis in axes if axis.spec.sealed or axis.spec.outputs})
    holders = {path for key in shrunk for path in enclosing_paths(key)[:-1]}
    yield from ((axis.layer, path) for axis in axes if axis.spec.size in lengths for path in axis.recorded)
    for module, path in running_modules(model).items():
        if is_torchs(module) or f"{path}.".startswith(described):
            continue
        if is_einops_layer(module):  # it is copied without its buffers, so the module around it has the records
            owner = path.rpartition(".")[0]
            if owner in holders and _holds_size(list(vars(module)["axes_lengths"].values())):
                yield owner, path
        elif path in holders or (shrunk and next(module.parameters(), None) is None):
            sizes = (join(path, name) for name in _used_sizes(module, names_around(model, path), lengths))
            yield from ((path, size) for size in sizes if size.partition(AT)[0] not in known)


def _used_sizes(module: nn.Module, names: set[str], lengths: Collection[int]) -> Iterator[str]:
    """Yield those of `names` that are integers of the module or of its config, or tensors that it does not save."""
    names = {name for name in names if not _NO_WIDTH.fullmatch(name)}
    unsaved = {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
    for name, value in {**vars(module), **unsaved}.items():
        if name not in names:
            continue
        if isinstance(value, Tensor):
            if value.is_floating_point() and not set(value.shape).isdisjoint(lengths):
                yield name
        elif is_config(value):
            fields = {field: x for field, x in getattr(value, "__dict__", {}).items() if field in names}
            if _holds_size(list(fields.values())):
                yield from (f"{name}{AT}{field}" for field, x in fields.items() if type(x) is int and x > 1)
        elif _holds_size(value):
            yield name


def _holds_size(value: Any) -> bool:
    numbers = [item for item in (value if isinstance(value, list | tuple) else [value]) if type(item) is int]
    is_permutation = sorted(numbers) == list(range(len(numbers)))  # of dimensions
    return not is_permutation and max(numbers) > 1
