"""The rules for operators that are given a functional weight, which `weights` defines.

`flow` calls `next_weight` while an operator only transforms a weight, and `apply_with_weights` once one is used. A
product with a weight acts as a layer does: its columns consume the input's channels, and its filters produce new ones.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ...layers.rules.layer import Role
from ..labels import FREE, along, channel_dims, constant, is_fixed
from ..operators import STATISTICS, SUM_LIKE, Operand, Operation, Product, apply_rule, broadcast_operands, joined
from ..operators.products import convolve
from ..tracing.trace import StepKind
from .weights import CONVOLUTIONS, GROUPED, PICKS, PRODUCTS, Weight, WeightDim, weight_side

Weights = Sequence[Weight | None]  # one for each of an operator's tensors


@dataclass
class WeightUses:
    """How the model's own code used its weights."""

    # By key, dimension and role: the modules that were running when that dimension was first used in that role.
    roles: dict[tuple[str, int, Role], tuple[str, ...]] = field(default_factory=dict)
    aligned: list[np.ndarray] = field(default_factory=list)  # the labels that a grouped product reads and writes
    products: list[Product] = field(default_factory=list)  # the products of two weights, done once for a whole batch


def next_weight(operation: Operation, weights: Weights, uses: WeightUses) -> Weight:
    """Label the result of an operator that turns weights into a weight, as `self.weight * scale` does."""
    name, result = operation.name, operation.step.outputs[0]
    given = [weight for weight in weights if weight]
    if not given:
        return Weight(result, (WeightDim(),) * len(result.shape))
    if name in PRODUCTS and len(given) == 2:
        left, right = given
        operation.couplings.join(left.dims[-1].labels, right.dims[-2].labels)
        if operation.step.is_counted:
            sides = tuple(dim.labels for dim in (*left.dims[-2:], right.dims[-1]))
            uses.products.append(Product(math.prod(result.shape) * left.ref.shape[-1], sides, operation.step.module))
        return Weight(result, (*left.dims[:-1], right.dims[-1]))
    if "batch_norm" in name and weights[0]:
        for gain in [*(x.labels for x in operation.operands), *(x.dims[0].labels for x in given[1:])]:
            operation.couplings.join(gain, given[0].dims[1].labels)
        return Weight(result, given[0].dims)
    dims = []
    for dim in range(-len(result.shape), 0):
        found = [x for x in given if -dim <= len(x.dims) and len(x.dims[dim].labels) == result.shape[dim] > 1]
        found.sort(key=lambda weight: -math.prod(weight.ref.shape))
        if not found or (name in PICKS and dim == -len(result.shape)):
            dims.append(WeightDim())
            continue
        labels = found[0].dims[dim].labels
        for weight in found[1:]:
            operation.couplings.join(labels, weight.dims[dim].labels)
        for other in broadcast_operands(operation):
            spans = -dim <= len(other.shape) and other.shape[dim] > 1
            if spans and (other.labels.shape[dim] > 1 or is_fixed(other.labels).any()):
                operation.couplings.join(other.labels, along(labels, dim, len(other.shape)))
        sources = found[:1] if name in ("mul", "div") else found  # a smaller factor only scales the weight
        dims.append(WeightDim(labels, tuple(x for weight in sources for x in weight.dims[dim].origins)))
    return Weight(result, tuple(dims))


def apply_with_weights(operation: Operation, weights: Weights, uses: WeightUses) -> list[np.ndarray]:
    """Return the labels of the results of an operator that is given a weight and returns activations."""
    step, storages = operation.step, {weight.ref.storage for weight in weights if weight}
    if operation.name in PRODUCTS and (side := weight_side(step, storages)) is not None:
        weight, others = weights[side], _plain(operation, [None if n == side else x for n, x in enumerate(weights)])
        assert weight
        rule = _convolve if operation.name in CONVOLUTIONS else _multiply
        return rule(others, side, weight, uses)
    if operation.name in STATISTICS and weights[0]:
        return _reduce(operation, weights[0])
    return apply_rule(_plain(operation, weights))


def as_operand(weight: Weight, wanted: Sequence[int] = ()) -> Operand:
    """Keep the labels of one dimension of a weight: one of `wanted`, which count from the end, or else the last."""
    count = len(weight.dims)
    for dim in (*wanted, *range(-1, -count - 1, -1)):
        if -dim <= count and len(weight.dims[dim].labels) > 1:
            return Operand(along(weight.dims[dim].labels, dim, count), weight.ref.shape)
    return Operand(constant(FREE, count), weight.ref.shape)


def _plain(operation: Operation, weights: Weights) -> Operation:
    """Turn the weights into ordinary operands, labelled where the other operands have their channels."""
    wanted = [dim - x.labels.ndim for x in operation.operands for dim in channel_dims(x.labels)]
    inputs = [as_operand(weight, wanted) if weight else x for x, weight in zip(operation.inputs, weights, strict=True)]
    return operation._replace(inputs=inputs)


def _reduce(operation: Operation, weight: Weight) -> list[np.ndarray]:
    step, reduced = operation.step, operation.dims(len(weight.dims))
    if operation.name not in SUM_LIKE:
        for dim in reduced:
            operation.note_statistic(weight.dims[dim].labels)
    dims = [WeightDim() if d in reduced else x for d, x in enumerate(weight.dims)]
    if len(step.shapes[0]) < len(dims):
        dims = [x for d, x in enumerate(dims) if d not in reduced]
    return [as_operand(Weight(step.outputs[0], tuple(dims))).labels] * len(step.shapes)


def _multiply(operation: Operation, side: int, weight: Weight, uses: WeightUses) -> list[np.ndarray]:
    first, second = PRODUCTS[operation.name]
    position, summed, made = (first, -1, -1) if side == second else (second, -2, -2)
    x, shape = operation.inputs[position], operation.step.shapes[0]
    found = {dim - x.labels.ndim for dim in channel_dims(x.labels)} if x else set()
    if found - {summed}:  # the weight mixes positions, or what lies within a head
        inputs = list(operation.inputs)
        per_head = -3 in found and len(weight.dims) == 3
        inputs[side] = Operand(weight.dims[0].labels.reshape(-1, 1, 1), weight.ref.shape) if per_head else None
        return apply_rule(operation._replace(inputs=inputs))
    columns, filters = weight.dims[-3 - summed], weight.dims[made]
    macs = math.prod(shape) * weight.ref.shape[-3 - summed]
    if operation.name in GROUPED:
        uses.aligned += [columns.labels, filters.labels]
    bias = operation.inputs[0] if first else None
    return _mix(operation, _Layer(x, summed, columns, filters, made, bias and bias.aligned(len(shape)), macs), uses)


def _convolve(operation: Operation, side: int, weight: Weight, uses: WeightUses) -> list[np.ndarray]:
    if parts := operation.argument("offset_groups"):
        operation = _without_offsets(operation, parts)
    x, step, groups = operation.inputs[0], operation.step, operation.argument("groups")
    source, shape = step.inputs[0].shape, step.shapes[0]
    inputs = list(operation.inputs)
    if groups == source[1] or (x and channel_dims(x.labels) - {1}):
        inputs[1] = Operand(along(weight.dims[0].labels, 0, len(shape)), weight.ref.shape)
        if groups > 1 or (x and channel_dims(x.labels)):
            return convolve(operation._replace(inputs=inputs))
    rows, shared = weight.dims[:2]
    if len(rows.labels) > groups > 1:  # each group loses the same offsets
        operation.couplings.merge(rows.labels.reshape(groups, -1), [0])
    shared = shared._replace(labels=np.tile(shared.labels, groups if len(shared.labels) > 1 else 1))
    transposed = operation.argument("transposed")
    columns, filters = (rows, shared) if transposed else (shared, rows)
    bias = inputs[2] if len(inputs) > 2 else None
    bias = bias and Operand(along(bias.labels, 1, len(shape)), (1, *bias.shape, *[1] * (len(shape) - 2)))
    macs = math.prod(source if transposed else shape) * math.prod(weight.ref.shape[1:])
    return _mix(operation, _Layer(x, 1, columns, filters, 1, bias, macs), uses)


def _without_offsets(operation: Operation, parts: int) -> Operation:
    """Reduce a deformable conv to a plain one. Its inputs fall into equal parts, each with offsets of its own."""
    x, weight, offsets, mask, bias = operation.inputs
    operation.lock("reads its channels as coordinates", filter(None, [offsets, mask]))
    if x and x.labels.shape[1] > 1:
        operation.couplings.merge(np.stack(np.split(x.labels, parts, 1)), [0])
    return operation._replace(inputs=[x, weight, bias])


class _Layer(NamedTuple):
    """A product with a weight, seen as a layer."""

    x: Operand | None
    summed: int  # the dimension of `x` that the columns read
    columns: WeightDim
    filters: WeightDim
    made: int  # the dimension of the result that the filters give
    bias: Operand | None
    macs: int


def _mix(operation: Operation, layer: _Layer, uses: WeightUses) -> list[np.ndarray]:
    """Couple the input to the weight's columns, and return the labels of its filters."""
    step, shape = operation.step, operation.step.shapes[0]
    x, summed, columns, filters, made, bias, macs = layer
    if x and len(columns.labels) > 1:
        operation.couplings.join(x.labels, along(columns.labels, summed, x.labels.ndim))
    if step.kind is StepKind.MAIN:
        for key, dim in columns.origins:
            uses.roles.setdefault((key, dim, "column"), step.modules)
        for key, dim in filters.origins:
            uses.roles.setdefault((key, dim, "filter"), step.modules)
    path = next((key for key, _ in columns.origins + filters.origins), None)
    operation.note_macs(macs, columns.labels, filters.labels, path=path)
    if len(filters.labels) == 1:
        return [operation.couplings.fixed(f"it is tied to the result of {step.place}, which cannot shrink", len(shape))]
    result = Operand(along(filters.labels, made, len(shape)), shape)
    return [joined(operation, [result, bias], len(shape)) if bias else result.labels]
