"""Protect the methods that call a model's layers but that the example does not run, such as `sample` or `early_exit`.

Such a method may wire the layers in another way, or make their input from a stored size. It has no trace, so the names
in its code are the only evidence. `grouping` locks the groups that it could depend on.
"""

import dis
import inspect
import sys
from collections.abc import Collection, Iterator, Mapping
from types import FunctionType

from torch import nn

from ...layers.rules import LayerAxis
from ...runtime import is_torchs, join, own_methods
from ...runtime.reading import names_around, names_used
from ..tracing.recording import Usage


def held_by_other_methods(model: nn.Module, groups_of: Mapping[LayerAxis, set[int]], usage: Usage) -> dict[int, str]:
    """Return, for each group to lock, a method that could depend on it. `groups_of` has the groups along each axis."""
    known_sizes = {path for axis in groups_of for path in axis.attributes}  # these follow a cut
    held: dict[int, str] = {}
    order = {layer: position for position, layer in enumerate(usage.calls)}
    for path, module, name in _other_methods(model, usage.methods):
        children = tuple(f"{join(path, child)}." for child in _called_children(module, name))
        axes = [axis for axis in groups_of if axis.layer in order and f"{axis.layer}.".startswith(children)]
        inputs, outputs = [x for x in axes if x.spec.inputs], [x for x in axes if x.spec.filters]
        read, made = ({group for axis in side for group in groups_of[axis]} for side in (inputs, outputs))
        names = (names_used(module, name) - names_used(module)) & vars(module).keys()
        sizes = [vars(module)[each] for each in names if join(path, each) not in known_sizes]
        # Where the forward pass has a layer that this method does not call, the input must come from elsewhere.
        for axis in (axis for axis in inputs if groups_of[axis].isdisjoint(made)):
            earlier = (x for x in outputs if order[x.layer] < order[axis.layer] and x.spec.size == axis.spec.size)
            sources = {group for x in earlier for group in groups_of[x] - read}
            if sources or any(type(size) is int and size == axis.spec.size for size in sizes):
                held |= dict.fromkeys(groups_of[axis] | sources, join(path, name))
    return held


def _other_methods(model: nn.Module, traced: Collection[str]) -> Iterator[tuple[str, nn.Module, str]]:
    for path, module in model.named_modules():
        methods = () if is_torchs(module) else own_methods(type(module))
        names = [name for name in methods if name not in ("forward", "__init__") and _called_children(module, name)]
        if names:
            reached = names_around(model, path).union(*(names_used(model, method) for method in traced))
            reached |= {method.rpartition(".")[2] for method in traced}
            yield from ((path, module, name) for name in names if name not in reached)


def _called_children(module: nn.Module, method: str) -> set[str]:
    """Return the submodules that a method calls, itself or through the module's other methods."""
    methods, called, waiting = own_methods(type(module)), set[str](), {method}
    while waiting:
        names = _called_names(inspect.unwrap(methods[waiting.pop()]))
        waiting |= (names - called) & methods.keys()
        called |= names
    return called & module._modules.keys()


def _called_names(function: FunctionType) -> set[str]:
    """Return the `name` of each `x.name(...)` in a function. From Python 3.12, a flag on LOAD_ATTR marks a call."""
    steps = dis.get_instructions(function) if isinstance(function, FunctionType) else ()
    flag = int(sys.version_info >= (3, 12))
    return {x.argval for x in steps if x.opname == "LOAD_METHOD" or (x.opname == "LOAD_ATTR" and (x.arg or 0) & flag)}
