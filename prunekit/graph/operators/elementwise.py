"""Rules for operators that pair up the elements of their broadcast arguments, such as `add` and `relu`."""

from typing import Any

import numpy as np

from ..labels import FREE, channel_dims, constant, is_channel, is_fixed
from ..tracing.trace import operator_name
from .rule import POINTWISE, Operand, Operation, operators, rule_for

_COPIES = "_to_copy copy clone lift_fresh_copy fill zero *_like complex polar tril triu"
_ACTIVATIONS = "celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid_forward mish softplus"
_ACTIVATIONS += " softshrink threshold _prelu_kernel rrelu_with_noise floor_divide"
_QUANTISERS = "fake_quantize_* _fake_quantize_*"
_RANDOM = "native_dropout bernoulli normal uniform exponential poisson"


def joined(operation: Operation, operands: list[Operand], dims: int) -> np.ndarray:
    """Couple the channels of operands that are broadcast together, and return the labels of the result.

    Each operand must have `dims` dimensions. One of them leads: the others are coupled to it, and the result has its
    labels.
    """
    if len(operands) <= 1:
        return operands[0].labels if operands else constant(FREE, dims)
    carriers = [(operand, found) for operand in operands if (found := channel_dims(operand.labels))]
    if carriers:
        lead, lead_dims = min(carriers, key=lambda carrier: carrier[0].labels.size)
        if crossing := [operand for operand, found in carriers if not lead_dims & found]:
            # An element of an outer product has room for one label, so only the wider side can shrink.
            narrower = min(lead, crossing[0], key=lambda operand: operation.couplings.count_unlocked(operand.labels))
            operation.lock("crosses its channels with those of a wider axis", [narrower])
            return joined(operation, [operand for operand in operands if operand is not narrower], dims)
    else:
        lead = max(operands, key=lambda operand: (bool(is_fixed(operand.labels).any()), operand.labels.size))
        lead_dims = {dim for dim in range(dims) if lead.labels.shape[dim] > 1}
    result = lead.labels
    for operand in operands:
        # An operand that is broadcast across the channels is not tied to them.
        spanned = {dim for dim in lead_dims if operand.shape[dim] > 1}
        is_table = operation.in_attention and spanned == {dims - 1} and not is_channel(operand.labels).any()
        if carriers and set() < spanned < lead_dims and (is_table or is_fixed(operand.labels).all()):
            operation.couplings.merge(lead.labels, spanned)  # as a rotary table fixes the size of a head
        elif operand is not lead and spanned and not (carriers and is_repeated(operand, spanned)):
            operation.couplings.join(lead.labels, operand.labels)
            if (result == FREE).any():
                result = np.where(result == FREE, operand.labels, result)
    return result


def is_repeated(operand: Operand, dims: set[int]) -> bool:
    """Return whether an operand holds no channels and is the same all along `dims`, so that it fits any width."""
    return bool((operand.labels <= FREE).all()) and all(operand.labels.shape[dim] == 1 for dim in dims)


def resized(operation: Operation, operand: Operand, shape: tuple[int, ...]) -> Operand:
    """Fit an operand to the result's shape. Its elements count as mixed along each dimension whose length changes."""
    labels, own = operand
    extra = max(len(own) - len(shape), 0)
    labels = operation.mixed(labels, range(extra))
    labels, own = Operand(labels.reshape(labels.shape[extra:]), own[extra:]).aligned(len(shape))
    return Operand(operation.mixed(labels, [dim for dim, size in enumerate(own) if size != shape[dim]]), own)


@operators(f"{POINTWISE} {_COPIES} {_ACTIVATIONS} {_RANDOM} {_QUANTISERS}")
@operators("mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy*")
@operators("index_put _index_put_impl _unsafe_index_put masked_scatter embedding _pack_padded_sequence")
def elementwise(operation: Operation) -> list[np.ndarray]:
    """Couple all the operands. This also covers losses, which may reduce, and operators that move whole rows."""
    shape = operation.step.shapes[0]
    return [joined(operation, [resized(operation, x, shape) for x in broadcast_operands(operation)], len(shape))]


def broadcast_operands(operation: Operation) -> list[Operand]:
    """Return the operands. A quantiser that works by channel takes its scales as vectors, and names their `axis`."""
    if (axis := operation.argument("axis")) is None:
        return operation.operands
    ones = (1,) * (len(operation.step.shapes[0]) - axis - 1)
    return [
        Operand(x.labels.reshape(-1, *ones), (*x.shape, *ones)) if len(x.shape) == 1 else x for x in operation.operands
    ]


def is_elementwise(operator: Any) -> bool:
    return rule_for(operator) is elementwise and operator_name(operator) != "embedding"


@operators("glu")
def gated(operation: Operation) -> list[np.ndarray]:
    """`glu` multiplies one half of a dimension by the other, so the halves are coupled."""
    labels = operation.operands[0].labels
    if labels.shape[dim := operation.dims(labels.ndim)[0]] > 1:
        labels, gates = np.split(labels, 2, dim)
        operation.couplings.join(labels, gates)
    return [labels]


@operators("native_batch_norm _native_batch_norm_legit* _batch_norm_*_update cudnn_batch_norm miopen_batch_norm")
def batch_norm(operation: Operation) -> list[np.ndarray]:
    """`F.batch_norm` is elementwise, with its weights and statistics along the second dimension."""
    dims = len(operation.step.shapes[0])
    ones = (1,) * (dims - 2)
    operands = [
        Operand(x.labels.reshape(1, -1, *ones), (1, *x.shape, *ones)) if len(x.shape) == 1 else x
        for x in operation.operands
    ]
    return [joined(operation, operands, dims)]
