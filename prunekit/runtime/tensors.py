"""Finds and maps the tensors in a model's arguments and results, and has a few helpers for single tensors.

It builds on torch's pytrees, but also opens what those treat as leaves: dataclasses, and subclasses of containers.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import partial
from operator import setitem
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import SUPPORTED_NODES, _get_node_type, tree_leaves

from .devices import from_host

_INTERMEDIATE_FIELDS = ("hidden_states", "attentions", "_last_hidden_state", "_model_output")


def tensors_in(value: Any, seen: set[int] | None = None, insides: bool = False) -> Iterator[Tensor]:
    """Yield every tensor in a value, in a fixed order, looking inside plain objects too.

    `insides` includes the hidden states and attention weights that a Hugging Face model returns beside its results.
    """
    seen = set() if seen is None else seen
    for leaf in tree_leaves(value, lambda part: _is_opaque(part) or _is_model_output(part)):
        if isinstance(leaf, Tensor):
            yield leaf
        elif _is_model_output(leaf):
            results = [part for key, part in leaf.items() if insides or not key.endswith(_INTERMEDIATE_FIELDS)]
            yield from tensors_in(results or [*leaf.values()], seen, insides)
        elif id(leaf) not in seen and not _is_opaque(leaf):
            seen.add(id(leaf))
            parts = _parts(leaf)
            yield from tensors_in(getattr(leaf, "__dict__", ()) if parts is None else parts, seen, insides)


def named_tensors(value: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor under its key, field or position, with dots between the levels."""
    if isinstance(value, Tensor):
        yield path, value
    elif not _is_opaque(value):
        value = value._asdict() if hasattr(value, "_asdict") else value
        value = dict(enumerate(value)) if isinstance(value, list | tuple) else value
        for key, part in (value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).items():
            yield from named_tensors(part, f"{path}.{key}" if path else str(key))


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Copy the containers in a value, with `function` applied to each tensor."""
    if isinstance(value, Tensor):  # a shortcut for the hooks, which come here at every call
        return function(value)
    if type(value) is tuple and all(type(item) is int for item in value):  # a shortcut for strides and paddings
        return value
    return map_leaves(partial(_map_leaf, function), value)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Like torch's `tree_map`, but without its reference cycle, which would keep the leaves alive."""
    if not (node := SUPPORTED_NODES.get(_get_node_type(value))) or _is_opaque(value):
        return function(value)
    parts, context = node.flatten_fn(value)
    return node.unflatten_fn([map_leaves(function, part) for part in parts], context)


def map_arguments(kind: Any, function: Callable[[Any], Any], value: Any) -> Any:
    """Apply the function to each `kind` among a torch call's arguments. It is far quicker than `map_leaves`."""
    if isinstance(value, kind):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)([map_arguments(kind, function, item) for item in value])
    if type(value) is dict:
        return {key: map_arguments(kind, function, item) for key, item in value.items()}
    return map_leaves(lambda x: function(x) if isinstance(x, kind) else x, value) if isinstance(value, tuple) else value


def map_floats(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Like `map_tensors`, for floating-point tensors alone: only those carry channels."""
    return map_tensors(lambda tensor: function(tensor) if tensor.is_floating_point() else tensor, value)


def floats_in(value: Any) -> list[Tensor]:
    """Return the tensors that `map_floats` visits, in its order."""
    found: list[Tensor] = []
    map_floats(lambda tensor: (found.append(tensor), tensor)[1], value)  # type: ignore[func-returns-value]
    return found


def _is_opaque(value: Any) -> bool:
    """Whether not to look inside a value. A key-value cache is the model's own state, and may shrink with its heads."""
    cache = any(base.__module__ == "transformers.cache_utils" for base in type(value).__mro__)
    return cache or isinstance(value, nn.Module | type | ModuleType | torch.Size)


def _is_model_output(value: Any) -> bool:
    bases = ((base.__module__, base.__name__) for base in type(value).__mro__)
    return ("transformers.utils.generic", "ModelOutput") in bases


def _parts(leaf: Any) -> Any:
    """Return the contents of a mapping, sequence or dataclass as a plain dict or list, and None for anything else."""
    if isinstance(leaf, Mapping | list | tuple):
        return dict(leaf) if isinstance(leaf, Mapping) else list(leaf)
    return {f.name: getattr(leaf, f.name) for f in dataclasses.fields(leaf)} if dataclasses.is_dataclass(leaf) else None


def _map_leaf(function: Callable[[Tensor], Any], leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return function(leaf)
    if _is_opaque(leaf) or not (parts := _parts(leaf)):
        return leaf
    parts = map_tensors(function, parts)
    if isinstance(leaf, list | tuple):
        make = getattr(leaf, "_make", type(leaf))  # torch 2.6 takes a subclass of a named tuple for a leaf
        return leaf if all(new is old for new, old in zip(parts, leaf, strict=True)) else make(parts)
    if isinstance(leaf, Mapping) and not isinstance(leaf, MutableMapping):
        return parts
    result = copy.copy(leaf)
    for key, part in parts.items():
        (setitem if isinstance(leaf, Mapping) else object.__setattr__)(result, key, part)
    return result


def widened(tensor: Tensor) -> Tensor:
    """Convert a tensor to float32, unless it is more precise already."""
    is_precise = tensor.is_complex() or (tensor.is_floating_point() and tensor.itemsize >= 4)
    return tensor if is_precise else tensor.float()


def as_scalar(value: Tensor | float) -> Tensor:
    """Wrap a plain number, such as an empty sum. `torch.as_tensor` would also move a tensor to the default device."""
    return value if isinstance(value, Tensor) else torch.tensor(float(value), device="cpu")


def take(tensor: Tensor, dim: int, indices: np.ndarray) -> Tensor:
    return tensor.index_select(dim, from_host(indices, tensor.device))
