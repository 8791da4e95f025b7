"""Rules for operators that work along given dimensions and leave the others alone, such as `softmax` and `mean`."""

import numpy as np
import torch

from ..labels import spans_channels
from .elementwise import joined, resized
from .rule import Operand, Operation, operators

STATISTICS = "mean sum var std var_mean std_mean max min amax amin aminmax norm linalg_vector_norm".split()
SUM_LIKE = ("sum", "norm", "linalg_vector_norm")  # removing an entry changes these exactly as zeroing it does


@operators("_softmax _safe_softmax _log_softmax logsumexp prod nansum median nanmedian mode kthvalue sort topk renorm")
@operators("cumsum cumprod cummax cummin logcumsumexp _fft_* linalg_cross")
@operators("gather scatter scatter_add scatter_reduce index_select index_add index_copy index_fill index_reduce")
def along_dims(operation: Operation) -> list[np.ndarray]:
    """Mix the labels along the operator's `dim`, which locks channels that lie there. Others pass through."""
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
    """A statistic across the channels locks nothing. It changes when some are removed, so their group is inexact."""
    step, labels = operation.step, operation.operands[0].labels
    if not spans_channels(labels, operation.dims(labels.ndim)):
        return along_dims(operation)
    operation.note_statistic(labels)
    reason = f"it is tied to the result of {step.place}, which does not shrink"
    return [operation.couplings.fixed(reason, len(shape), [labels], locks=False) for shape in step.shapes]


@operators("index _unsafe_index")
def index(operation: Operation) -> list[np.ndarray]:
    """In `x[i, j]`, the indices' dimensions replace the indexed ones: in place if those are adjacent, or else first."""
    labels, dims, position = operation.operands[0].labels, list[int](), 0
    for ref in operation.step.args[1]:
        count = len(ref.shape) if ref and ref.item_size == torch.bool.itemsize else 1
        dims += range(position, position + count) if ref else ()
        position += count
    labels = operation.mixed(labels, dims)
    rest = [size for dim, size in enumerate(labels.shape) if dim not in dims]
    start = dims[0] if dims and dims[-1] - dims[0] < len(dims) else 0
    return [labels.reshape([*rest[:start], *[1] * (len(operation.step.shapes[0]) - len(rest)), *rest[start:]])]
