"""Operators that work along given dimensions, and leave the others alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..labels import spans_channels
from ..tracing.trace import Place, argument, operator_name
from .elementwise import joined, resized
from .rule import Operand, Operation, operators

STATISTICS = "mean sum var std var_mean std_mean max min amax amin aminmax norm linalg_vector_norm".split()
UNMOVED_BY_ZEROS = ("sum", "norm", "linalg_vector_norm")  # the same without some entries as with those zeroed


@operators("_softmax _safe_softmax _log_softmax logsumexp prod nansum median nanmedian mode kthvalue sort topk renorm")
@operators("cumsum cumprod cummax cummin logcumsumexp _fft_* linalg_cross")
@operators("gather scatter scatter_add scatter_reduce index_select index_add index_copy index_fill index_reduce")
def along_dims(operation: Operation) -> list[np.ndarray]:
    shape, operands = operation.step.shapes[0], []
    for labels, own in operation.operands:
        dims = operation.dims(len(own))
        labels = operation.mixed(labels, dims)
        if len(own) - len(dims) == len(shape):
            labels, own = labels.squeeze(tuple(dims)), tuple(size for dim, size in enumerate(own) if dim not in dims)
        operands.append(resized(operation, Operand(labels, own), shape))
    return [joined(operation, operands, len(shape))] * len(operation.step.shapes)


@operators(" ".join(STATISTICS))
def statistic(operation: Operation) -> list[np.ndarray]:
    """One that is taken across the channels changes when some go, so their group is inexact."""
    step, labels = operation.step, operation.operands[0].labels
    if not spans_channels(labels, operation.dims(labels.ndim)):
        return along_dims(operation)
    assert step.place
    operation.couplings.note_statistic(labels, statistic_site(step.action, step.args, step.kwargs, step.place))
    reason = f"it is tied to the result of {step.place}, which does not shrink"
    return [operation.couplings.fixed(reason, len(shape), [labels], locks=False) for shape in step.shapes]


def statistic_site(operator: Any, args: Sequence[Any], kwargs: dict[str, Any], place: Place) -> tuple:
    """What the proof knows it by."""
    return *place.function, operator_name(operator), str(argument(operator, args, kwargs, "dim"))


@operators("index _unsafe_index")
def index(operation: Operation) -> list[np.ndarray]:
    """The indexed dimensions give way to those of the indices: in place if they are adjacent, and otherwise first."""
    labels, dims, position = operation.operands[0].labels, list[int](), 0
    for ref in operation.step.args[1]:
        count = len(ref.shape) if ref and ref.item_size == torch.bool.itemsize else 1
        dims += range(position, position + count) if ref else ()
        position += count
    labels = operation.mixed(labels, dims)
    rest = [size for dim, size in enumerate(labels.shape) if dim not in dims]
    start = dims[0] if dims and dims[-1] - dims[0] < len(dims) else 0
    return [labels.reshape([*rest[:start], *[1] * (len(operation.step.shapes[0]) - len(rest)), *rest[start:]])]
