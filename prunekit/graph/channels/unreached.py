"""Protect the layers and tensors that the example did not reach, but that other code may combine with its channels.

No trace says how they are wired, so only their lengths hint at the groups that they belong to. A parameter that the
forward code names and that fits one group alone, such as a mask token, is cut with that group. Otherwise `grouping`
locks every group that could fit.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...layers.removed import running_modules
from ...layers.rules import Layer, LayerAxis
from ...runtime import enclosing_paths, is_torchs, join, own_methods
from ...runtime.reading import names_around
from ..sizes.size_attributes import AxisRoots, RootMap
from ..tracing.plain_tensors import held_tensors
from ..tracing.recording import Usage
from .flow import Flow
from .partition import Partition

Fits = Callable[[int, int], bool]  # whether an unreached length could hold channels of some width


class Unreached(NamedTuple):
    followers: AxisRoots  # the dimensions of parameters that are cut with a group
    holders: dict[int, str]  # by group: the unreached module or tensor that keeps it locked


class _Channels(NamedTuple):
    """A run of channels that the trace met."""

    path: str  # the layer or module where it met them
    width: int
    roots: np.ndarray
    is_passed: bool  # whether they are an argument or result there, which the code around can see


def find_unreached(model: nn.Module, flow: Flow, usage: Usage, partition: Partition) -> Unreached:
    root_map = partition.root_map
    reached = {flow.canonical.get(key, key) for key in usage.reached}
    used = {*usage.calls, *(key for key, first in flow.canonical.items() if first in reached), *reached}
    ran = {"", *(path for name in (*used, *usage.modules) for path in enclosing_paths(name))}
    active = {axis: x for axis, x in partition.axis_roots.items() if axis.layer in ran and not axis.is_size_attribute}
    scopes = _Scopes(model, ran, [*_at_layers(active), *_at_modules(flow, root_map)])
    found = Unreached({}, {})

    def hold(name: str, channels: Iterable[_Channels]) -> None:
        for each in channels:
            for number in root_map.groups(each.roots):
                found.holders.setdefault(number, name)

    parts: dict[str, list[Layer]] = {}  # the layers of each outermost module in which nothing ran
    for name, layer in flow.layers.items():
        if name not in ran and not _is_within(layer, active):
            parts.setdefault(next(path for path in enclosing_paths(name) if path not in ran), []).append(layer)
    for path, own in parts.items():
        # An idle expert is already coupled like the experts that ran.
        if not any(axis in partition.idle_experts for layer in own for axis in layer.axes):
            hold(path, _near_layers(model.get_submodule(path), own, *scopes.of(path)))

    described = {span.key for axis in partition.axis_roots for span in axis.spans}
    for key, tensor in _tensors_and_arrays(model):
        # Lightning's `example_input_array` is no state of the model.
        if key in used or key in described or key == "example_input_array" or not tensor.numel():
            continue
        visible, inside = scopes.of(key)
        near = {dim: _fitting(size, visible + inside, operator.eq) for dim, size in enumerate(tensor.shape) if size > 1}
        near = {dim: channels for dim, channels in near.items() if channels}
        owner, _, name = key.rpartition(".")
        roots = _only_owner(tensor, near, visible, root_map) if owner in ran else None
        if roots is not None and name in names_around(model, owner):
            found.followers[LayerAxis.of_tensor(flow.canonical[key], max(near), len(roots))] = roots
        else:
            hold(key, (each for channels in near.values() for each in channels))
    return found


def _tensors_and_arrays(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield every tensor that the model holds, with its key. A meta tensor stands in for each NumPy array."""
    yield from ((key, tensor) for key, tensors in held_tensors(model).items() for tensor in tensors)
    for path, module in model.named_modules():
        arrays = {name: x for name, x in vars(module).items() if isinstance(x, np.ndarray) and x.dtype.kind in "fb"}
        yield from ((join(path, name), torch.empty(x.shape, device="meta")) for name, x in arrays.items())


def _is_within(layer: Layer, active: AxisRoots) -> bool:
    """Return whether the rule of a layer that ran describes this one's tensors too, as for an inactive adapter."""
    outer = set(enclosing_paths(layer.name))
    keys = {span.key for axis in active if axis.layer in outer for span in axis.spans}
    return any(span.key in keys for axis in layer.axes for span in axis.spans)


def _at_layers(active: AxisRoots) -> Iterator[_Channels]:
    for axis, roots in active.items():
        ports = [*axis.spec.inputs, *axis.spec.outputs]
        widths = {len(roots) * port.repeat for port in ports} or {len(roots)}
        yield from (_Channels(axis.layer, width, roots, bool(ports) or axis.is_tensor) for width in widths)


def _at_modules(flow: Flow, root_map: RootMap) -> Iterator[_Channels]:
    for boundary, operands in flow.boundaries:
        for operand in filter(None, operands):
            yield from (_Channels(boundary.module, len(x), x, True) for x in root_map.along_each_dim(operand.labels))


class _Scopes:
    """Finds the channels that are within reach of the code that could call an unreached part."""

    def __init__(self, model: nn.Module, ran: set[str], channels: list[_Channels]) -> None:
        paths = {path: module for module, path in running_modules(model).items() if path in ran}
        # Torch's containers have no code of their own, so their members belong to the module around them.
        self._owners = {path: module for path, module in paths.items() if not path or not is_torchs(module)}
        self._channels = [(each, self._owner(each.path)) for each in channels]

    def of(self, path: str) -> tuple[list[_Channels], list[_Channels]]:
        """Return the channels that this code sees itself, and all the channels inside the modules that it calls."""
        owners = [owner for owner in enclosing_paths(path)[:-1] if owner in self._owners]
        owners = [owner for owner in owners[:-1] if _mentions(self._owners[owner], path[len(owner) :])] + owners[-1:]
        start = f"{owners[0]}.".lstrip(".")
        visible = [each for each, owner in self._channels if each.is_passed and {owner, each.path} & set(owners)]
        return visible, [each for each, _ in self._channels if each.path.startswith(start)]

    def _owner(self, path: str) -> str:
        return next((owner for owner in reversed(enclosing_paths(path)[:-1]) if owner in self._owners), "")


def _mentions(module: nn.Module, path: str) -> bool:
    """Return whether one of the module's methods spells out the path, as in `self.encoder.mask_token`."""
    steps = {step for step in path.split(".") if step.isidentifier()}
    methods = (method for name, method in own_methods(type(module)).items() if name != "__init__")
    return any(steps <= set(method.__code__.co_names) for method in methods)


def _fitting(length: int, channels: list[_Channels], fits: Fits) -> list[_Channels]:
    return [each for each in channels if fits(length, each.width)]


def _near_layers(
    part: nn.Module, layers: list[Layer], visible: list[_Channels], inside: list[_Channels]
) -> Iterator[_Channels]:
    """Yield the channels that the layers of an unreached module could read or write."""
    reads, writes = ([_lengths(layer, side) for layer in layers] for side in ("inputs", "outputs"))
    for position in range(len(layers)):
        sides: list[tuple[set[int], set[int], Fits]] = [
            (reads[position], set().union(*writes[:position]), operator.ge),  # they may be flattened or concatenated
            (writes[position], set().union(*reads[position + 1 :]), _is_multiple),  # as a scale and a shift are
        ]
        for lengths, passed_on, fits in sides:
            for length in lengths - passed_on:
                yield from _fitting(length, visible, fits) + _fitting(length, inside, operator.eq)
            # What one of its layers hands to another may still meet a skip connection, unless it is a plain chain.
            if type(part) is not nn.Sequential:
                for length in lengths & passed_on:
                    yield from _fitting(length, visible, operator.eq)


def _lengths(layer: Layer, side: str) -> set[int]:
    return {axis.spec.size * port.repeat for axis in layer.axes for port in getattr(axis.spec, side)}


def _is_multiple(length: int, width: int) -> bool:
    return length % width == 0


def _only_owner(
    tensor: Tensor, near: Mapping[int, list[_Channels]], visible: list[_Channels], root_map: RootMap
) -> np.ndarray | None:
    """Return the roots that fit a parameter's last dimension, or None if other channels fit it too.

    A buffer has no owner: a table of constants, such as a noise schedule, may have a group's length by chance.
    """
    last = max((dim for dim, size in enumerate(tensor.shape) if size > 1), default=-1)
    if not isinstance(tensor, nn.Parameter) or list(near) != [last]:
        return None
    first, *others = _fitting(tensor.shape[last], visible, operator.eq) or near[last]
    is_alone = len(first.roots) == first.width and all(np.array_equal(each.roots, first.roots) for each in others)
    return first.roots if is_alone and root_map.is_even(first.roots) else None
