"""Rules for matrix products, attention and convolutions between activations, or with constants.

A product with one of the model's weights goes to `channels.functional` first.
"""

import math

import numpy as np

from ..labels import FREE, SharedKeys, along, channel_dims, is_channel, spans_channels
from ..tracing.mac_formulas import attention_macs, product_macs
from .elementwise import joined
from .rule import Operand, Operation, operators


@operators("mm bmm addmm baddbmm _sparse_addmm")
def multiply(operation: Operation) -> list[np.ndarray]:
    """Channels of one factor that are not summed pass through. Otherwise they may be heads."""
    (*_, left, right), (*_, first, second) = operation.inputs, operation.step.inputs
    shape, carriers = operation.step.shapes[0], _carriers(operation)
    macs = product_macs(first.shape, second.shape, first.nonzeros, second.nonzeros)
    for operand, summed, other in ((left, -1, second), (right, -2, first)):
        if not operand or not any(operand is carrier for carrier in carriers):
            continue
        others = [carrier for carrier in carriers if carrier is not operand]
        shared = len(shape) == 2 or other.strides[:1] == (0,)
        if not shared and len(operand.labels) > 1:
            continue
        if operand.labels.shape[summed] == 1 and all(
            spans_channels(x.labels, [len(shape) - 3 - summed]) for x in others
        ):
            operation.lock("mixes its channels in a matrix product", others)
            return _counted(operation, macs, operand.labels)
        if not others and len(channel_dims(operand.labels)) > 1:  # the other factor serves all heads
            return _counted(operation, macs, operation.couplings.merge(operand.labels, [summed]))
    return _by_head(operation, operation.operands, macs)


@operators("_scaled_dot_product_*")
def attend(operation: Operation) -> list[np.ndarray]:
    """Attention loses whole heads. A key-value head is coupled to all the query heads that share it."""
    query, key, value = (ref.shape for ref in operation.step.inputs[:3])
    queries, _, values = operation.inputs[:3]
    has_heads = queries and channel_dims(queries.labels) - {len(query) - 1}
    if values and not has_heads and channel_dims(values.labels) == {len(value) - 1}:  # the values pass through
        operation.lock("mixes its channels in a matrix product", [x for x in operation.inputs[:2] if x])
        return _counted(operation, math.prod(query[:-1]) * key[-2] * value[-1], values.labels)
    operands = []
    for labels, shape in (operand.aligned(len(query)) for operand in operation.operands):
        if 1 < shape[-3] < query[-3]:
            labels = labels.repeat(query[-3] // shape[-3], -3) if labels.shape[-3] > 1 else labels
            shape = (*shape[:-3], query[-3], *shape[-2:])
        operands.append(Operand(labels, shape))
    return _by_head(operation, operands, attention_macs(query, key, value))


@operators("convolution")
def convolve(operation: Operation) -> list[np.ndarray]:
    """Channels pass through a convolution that filters each by itself. Any other locks them."""
    x, (source, kernel, *_), shape = operation.inputs[0], operation.step.inputs, operation.step.shapes[0]
    found = channel_dims(x.labels) if x else set()
    if x and (found == {0} or (found <= {0, 1} and operation.argument("groups") == source.shape[1])):
        labels = operation.mixed(x.labels, range(2, len(shape)))
        labels = labels.repeat(shape[1] // source.shape[1], 1) if labels.shape[1] > 1 else labels
        operands = [Operand(labels, shape)]
        ones = (1,) * (len(shape) - 2)
        for own in operation.inputs[1:]:  # a kernel or bias with a row for each channel
            if own and own.shape[0] == shape[1] and 1 in found:
                rows = operation.couplings.merge(own.labels, range(1, own.labels.ndim)).reshape(1, -1, *ones)
                operands.append(Operand(rows, (1, shape[1], *ones)))
        counted = source.shape if operation.argument("transposed") else shape
        macs = math.prod(counted) * math.prod(kernel.shape[1:])
        return _counted(operation, macs, joined(operation, operands, len(shape)))
    return operation.lock("mixes its channels by a kernel that is no parameter")


@operators("_trilinear")
def bilinear(operation: Operation) -> list[np.ndarray]:
    return operation.lock("mixes its channels outside any known layer")


def _by_head(operation: Operation, operands: list[Operand], macs: int) -> list[np.ndarray]:
    """Treat channels that are spread over a batch of matrices as heads, and couple all that one matrix holds."""
    dims, carriers = len(operation.step.shapes[0]), _carriers(operation)
    found = [channel_dims(carrier.aligned(dims).labels) for carrier in carriers]
    if not (head_dims := tuple({dim for own in found for dim in own if dim < dims - 2})):
        locked = operation.lock("mixes its channels in a matrix product", carriers)
        if dims != 3 or found != [{2}, {1}]:
            return locked
        # Both sides' channels are summed away. The batch may hold a copy for each head, and shrinks if it meets them.
        return _counted(operation, macs, -along(operation.couplings.new(operation.step.shapes[0][0]), 0, dims))
    heads = list[Operand]()
    for labels, shape in (operand.aligned(dims) for operand in operands):
        # What all heads share, such as the one key of multi-query attention, stays whichever of them go.
        is_shared = is_channel(labels) & (labels.min(head_dims, keepdims=True) == labels.max(head_dims, keepdims=True))
        operation.couplings.lock(labels[is_shared], f"all the heads at {operation.step.place} share it")
        if operation.keeps_keys and is_shared.all() and len(heads) == 1 and is_channel(heads[0].labels).all():
            only = SharedKeys(operation.step.module, np.unique(heads[0].labels)[None], labels.ravel()[:1])
            operation.couplings.shared_keys.append(only)
        labels = np.where(is_shared, FREE, labels)
        heads.append(Operand(operation.couplings.merge(labels, [-2, -1]), (*shape[:-2], 1, 1)))
    if sharing := _shared_keys(operation.step.module, heads):
        operation.couplings.shared_keys.append(sharing)
        if operation.keeps_keys:
            operation.couplings.merge(sharing.queries, [0])
            heads = [x for x in heads if len(np.unique(x.labels)) != len(sharing.keys)]
    return _counted(operation, macs, joined(operation, heads, dims))


def _shared_keys(module: str, heads: list[Operand]) -> SharedKeys | None:
    """Find out whether the heads of one operand fall into equal sets, each of which meets one head of the next."""
    found = [x.labels for x in heads if is_channel(x.labels).all()][:2]
    if len(found) < 2:
        return None
    pairs = np.unique(np.stack([labels.ravel() for labels in np.broadcast_arrays(*found[::-1])]), axis=1)
    keys, counts = np.unique(pairs[0], return_counts=True)
    if counts.min() < 2 or counts.min() < counts.max() or len(np.unique(pairs[1])) < len(pairs[1]):
        return None
    return SharedKeys(module, pairs[1].reshape(len(keys), -1), keys)


def _carriers(operation: Operation) -> list[Operand]:
    return [operand for operand in operation.operands if is_channel(operand.labels).any()]


def _counted(operation: Operation, macs: int, labels: np.ndarray) -> list[np.ndarray]:
    operation.note_macs(macs, labels)
    return [labels]
