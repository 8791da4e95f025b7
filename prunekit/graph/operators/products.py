"""Matrix products and attention, and other operators that mix channels by weights."""

import math

import numpy as np

from ..labels import channel_dims, is_channel
from .elementwise import joined
from .rule import Operand, Operation, Product, operators


@operators("mm bmm addmm baddbmm _sparse_addmm")
def multiply(operation: Operation) -> list[np.ndarray]:
    """One factor's channels pass through, unless they are summed or each meets a matrix of its own."""
    (*_, left, right), (*_, first, second) = operation.inputs, operation.step.inputs
    shape, carriers = operation.step.shapes[0], _carriers(operation)
    macs = 0 if operation.name == "_sparse_addmm" else math.prod(shape) * first.shape[-1]  # sparse work is not counted
    for operand, summed, other in ((left, -1, second), (right, -2, first)):
        alone = len(carriers) == 1 and carriers[0] is operand
        shared = len(shape) == 2 or other.strides[:1] == (0,)
        if operand and alone and operand.labels.shape[summed] == 1 and (shared or len(operand.labels) == 1):
            return _counted(operation, macs, operand.labels)
    return _by_head(operation, operation.operands, macs)


@operators("_scaled_dot_product_*")
def attend(operation: Operation) -> list[np.ndarray]:
    """A key-value head goes with all the query heads that share it."""
    query, key, value = (ref.shape for ref in operation.step.inputs[:3])
    operands = []
    for labels, shape in (operand.aligned(len(query)) for operand in operation.operands):
        if 1 < shape[-3] < query[-3]:
            labels = labels.repeat(query[-3] // shape[-3], -3) if labels.shape[-3] > 1 else labels
            shape = (*shape[:-3], query[-3], *shape[-2:])
        operands.append(Operand(labels, shape))
    return _by_head(operation, operands, math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1]))


@operators("*convolution native_layer_norm native_group_norm _fused_rms_norm _trilinear")
def weighted(operation: Operation) -> list[np.ndarray]:
    return operation.lock("mixes its channels outside any known layer")


def _by_head(operation: Operation, operands: list[Operand], macs: int) -> list[np.ndarray]:
    """Channels that are spread over the batch of matrices are heads. All that one matrix holds goes together."""
    dims, carriers = len(operation.step.shapes[0]), _carriers(operation)
    found = [channel_dims(carrier.aligned(dims).labels) for carrier in carriers]
    if not carriers or any(min(own, default=dims) >= dims - 2 for own in found):
        return operation.lock("mixes its channels in a matrix product", carriers)
    heads = [
        Operand(operation.couplings.merge(labels, [-2, -1]), (*shape[:-2], 1, 1))
        for labels, shape in (operand.aligned(dims) for operand in operands)
    ]
    return _counted(operation, macs, joined(operation, heads, dims))


def _carriers(operation: Operation) -> list[Operand]:
    return [operand for operand in operation.operands if is_channel(operand.labels).any()]


def _counted(operation: Operation, macs: int, labels: np.ndarray) -> list[np.ndarray]:
    if operation.step.in_eval and macs:
        operation.products.append(Product(macs, labels.ravel()))
    return [labels]
