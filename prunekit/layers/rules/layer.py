"""Applies the rules to a model. `layers_of` gives a `Layer` for each module that has a rule.

A rule's `Axis` names tensors by their paths from the layer. A `LayerAxis` is the same axis, checked against the
tensors that the model really stores and resolved to their keys. The analysis goes on to join such axes into groups.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, cast

import numpy as np
from torch import Tensor, nn

from ...errors import Misfit, PruneError, brief
from ...runtime import find_attribute, get_attribute, is_stock, join, map_floats, stored_tensors
from ..own_sizes import AT, find_size
from ..removed import marker_of, running_modules
from .rule import At, Axis, is_built_in, rule_for
from .storage import Storage, renormalised_weights, storage_of

Role = Literal["filter", "column", "other"]  # whether a tensor is among an `Axis`'s filters, columns or tensors
SIZE_PREFIX = "_size_v1_"  # starts the name of the empty buffer that records a size attribute in a state dict


@dataclass(frozen=True)
class Span:
    """A dimension of a stored tensor. It holds `repeat` copies of an axis, with `inner` entries for each index."""

    key: str
    dim: int
    repeat: int = 1
    inner: int = 1
    role: Role = "other"
    owner: str = ""  # the module whose weight this is


def spread(values: np.ndarray, repeat: int, inner: int) -> np.ndarray:
    """Expand one value for each index of an axis to one for each entry of a `Span`."""
    return values if repeat == inner == 1 else np.tile(np.repeat(values, inner), repeat)


@dataclass(frozen=True, eq=False)
class LayerAxis:
    """An axis of one layer. `spec` is what the rule declared, and `attributes` holds the size attributes by path."""

    layer: str
    spec: Axis
    spans: tuple[Span, ...]
    attributes: dict[str, Any]

    @classmethod
    def of_size(cls, path: str, size: int) -> "LayerAxis":
        return cls(path, Axis(size), (), {path: size})

    @classmethod
    def of_tensor(cls, key: str, dim: int, size: int, role: Role = "other") -> "LayerAxis":
        place = [At(key, dim)]
        spec = Axis(size, filters=place if role == "filter" else [], columns=place if role == "column" else [])
        return cls(key, spec, (Span(key, dim, role=role, owner=key.rpartition(".")[0]),), {})

    @property
    def is_size_attribute(self) -> bool:
        """Whether `of_size` made this axis, for a size attribute that tracing found and no rule names."""
        return self.layer in self.attributes

    @property
    def is_tensor(self) -> bool:
        """Whether `of_tensor` made this axis, for a tensor's dimension that tracing found and no rule names."""
        return any(span.key == self.layer for span in self.spans)

    @property
    def recorded(self) -> list[str]:
        """The attributes that cannot be inferred from a weight's shape, and that a state dict must therefore record."""
        return [path for path in self.attributes if path == self.layer or AT in path]

    def attributes_at(self, size: int) -> dict[str, Any]:
        """Return the values that the size attributes take once the axis has this length."""
        return {path: _scaled(value, size, self.spec.size) for path, value in self.attributes.items()}

    def spans_of(self, role: Role) -> list[Span]:
        return [span for span in self.spans if span.role == role]


def _scaled(value: Any, new: int, old: int) -> Any:
    """Scale an integer, or the last entry of a shape such as `normalized_shape`."""
    return value * new // old if isinstance(value, int) else type(value)([*value[:-1], value[-1] * new // old])


Visit = Callable[[Tensor, LayerAxis | None, At | None], Any]


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    axes: tuple[LayerAxis, ...]
    arguments: tuple[str, ...]  # the parameter names of its `forward`

    @property
    def opaque(self) -> bool:
        """Whether the rule describes the whole call, so that analysis need not look inside."""
        return any(axis.spec.outputs for axis in self.axes)

    def map_inputs(self, visit: Visit, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        """Replace each floating-point argument with `visit(tensor, axis, at)`. Both are None if it carries no axis."""
        ports = {port.where: (axis, port) for axis in self.axes for port in axis.spec.inputs}
        positions = {name: position for position, name in enumerate(self.arguments)}
        return (
            tuple(_map_port(visit, value, ports.get(position)) for position, value in enumerate(args)),
            {name: _map_port(visit, value, ports.get(positions.get(name, -1))) for name, value in kwargs.items()},
        )

    def map_outputs(self, visit: Visit, result: Any) -> Any:
        ports = {port.where: (axis, port) for axis in self.axes for port in axis.spec.outputs}
        if type(result) not in (tuple, list):  # a named tuple, such as a PackedSequence, is one result
            return _map_port(visit, result, ports.get(0))
        return type(result)(_map_port(visit, value, ports.get(position)) for position, value in enumerate(result))


def _map_port(visit: Visit, value: Any, port: tuple[LayerAxis, At] | None) -> Any:
    return map_floats(lambda tensor: visit(tensor, *(port or (None, None))), value)


def layers_of(model: nn.Module) -> dict[str, Layer]:
    """Return a `Layer`, by name, for each module that has a rule and is not part of a removed block."""
    layers = {}
    for module, name in running_modules(model).items():
        kind: Any = type(module)
        rule = rule_for(kind)
        if rule is None:
            continue
        try:
            axes = tuple(_bind(name, module, axis) for axis in rule(module))
        except Exception as error:
            if isinstance(error, Misfit) and (is_built_in(rule) or any(map(marker_of, module.modules()))):
                continue  # a variant of a stock layer is traced like any unknown block
            raise PruneError(
                f"The rule {rule.__name__} does not fit `{name or type(module).__name__}`: {brief(error)}. "
                f"Correct it, or register another for {type(module).__name__} with @pk.register."
            ) from error
        if axes:
            layers[name] = Layer(name, axes, _argument_names(kind))
    return layers


def is_custom_mixer(module: nn.Module) -> bool:
    """Whether the module is a subclass of a conv or a Linear with a `forward` of its own."""
    return isinstance(module, nn.Linear | nn.modules.conv._ConvNd) and not is_stock(module)


def has_further_tensors(module: nn.Module, layer: Layer) -> bool:
    """Whether a custom or parametrized layer has tensors that its rule does not know, such as a quantiser's scales."""
    is_computed = "parametrizations" in module._modules and not any(renormalised_weights(module))
    if not (is_custom_mixer(module) or is_computed) or not layer.opaque:
        return False
    known = {span.key for axis in layer.axes for span in axis.spans}
    return any(x.numel() > 1 and join(layer.name, key) not in known for key, x in stored_tensors(module).items())


@cache
def _argument_names(layer_type: type[nn.Module]) -> tuple[str, ...]:
    return tuple(inspect.signature(layer_type.forward).parameters)[1:]


def _bind(name: str, module: nn.Module, axis: Axis) -> LayerAxis:
    """Resolve a declared axis to the module's stored tensors and attributes. Raises `Misfit` if they do not match."""
    if not axis.size:
        raise Misfit("it has an axis of size zero")
    spans: list[Span] = []
    roles: dict[Role, Sequence[At]] = {"filter": axis.filters, "column": axis.columns, "other": axis.tensors}
    for role, places in roles.items():
        for place in places:
            owner_path, _, tensor_name = cast(str, place.where).rpartition(".")
            owner = find_attribute(module, owner_path)
            if isinstance(owner, nn.Module) and (storage := storage_of(owner, tensor_name)):
                found = list(_spans(join(name, owner_path), owner, storage, place, axis.size, role))
                spans += found
                if found and storage.renormalised:
                    axis = replace(axis, exact=False)
            elif not hasattr(owner, tensor_name):
                raise Misfit(f"it has no tensor `{place.where}`")
            elif getattr(owner, tensor_name) is not None:
                label = join(name, owner_path, tensor_name)
                remedy = "store it as a plain parameter, as torch.nn.utils.parametrize.remove_parametrizations does"
                axis = replace(axis, locked=f"`{label}` is computed from other tensors; {remedy}")
    attributes = {join(name, path): find_size(module, path) for path in axis.attributes}
    for path, value in attributes.items():
        if not isinstance(value, int | tuple | list):
            raise Misfit(f"`{path}` is {value!r}, not a size")
    return LayerAxis(name, axis, tuple(spans), attributes)


def _spans(owner_path: str, owner: nn.Module, storage: Storage, place: At, size: int, role: Role) -> Iterator[Span]:
    """Yield a span for each stored tensor behind one declared weight: none if that is None or empty."""
    main = get_attribute(owner, storage.main)
    if main is not None and not main.numel() and role == "filter":
        raise Misfit(f"`{place.where}` went with a removed block")
    if main is None or not main.numel():
        return
    if not -main.dim() <= place.dim < main.dim():
        raise Misfit(f"`{place.where}` has no dimension {place.dim}")
    for path, dim in storage.cut_together(owner, place.dim % main.dim()):
        length = get_attribute(owner, path).shape[dim]
        inner, rest = divmod(length, place.repeat * size)
        if rest:
            raise Misfit(f"`{place.where}` has {length} entries, not a multiple of {place.repeat} x {size}")
        part_role = role if path == storage.main else "other"
        yield Span(join(owner_path, path), dim, place.repeat, inner, part_role, owner_path)
