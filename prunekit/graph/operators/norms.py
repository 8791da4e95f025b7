"""The rule for layer, RMS and group norms that are called as functions. As modules, they have layer rules."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ..labels import spans_channels
from ..tracing.trace import argument, operator_name
from .elementwise import joined
from .rule import Operand, Operation, operators

NORMS = ("native_layer_norm", "_fused_rms_norm", "native_group_norm")


@operators(" ".join(NORMS))
def normalise(operation: Operation) -> list[np.ndarray]:
    """Channels pass through, coupled to the weight and bias. A norm across them makes their group inexact."""
    x, shape = operation.inputs[0], operation.step.shapes[0]
    affine = [own for own in operation.inputs[1:] if own]
    if operation.name == "native_group_norm":
        groups, ones = operation.argument("group"), (1,) * (len(shape) - 2)
        affine = [Operand(own.labels.reshape(-1, *ones), (*own.shape, *ones)) for own in affine]
        across = {1} if groups < shape[1] else set()
        if x and across and x.labels.shape[1] > 1:  # each group loses the same offsets
            operation.couplings.merge(x.labels.reshape(len(x.labels), groups, -1, *x.labels.shape[2:]), [1])
    else:
        across = set(range(len(shape))[-len(operation.argument("normalized_shape")) :])
    if x and spans_channels(x.labels, across):
        operation.note_statistic(x.labels)
    elif x and across and len(across) < len(shape):
        x = Operand(operation.mixed(x.labels, across), shape)
    return [joined(operation, [own.aligned(len(shape)) for own in (x, *affine) if own], len(shape))]


def without_statistics(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """Compute a norm as if it found a mean of 0 and a variance of 1. The proof runs this in its place."""
    x, (weight, bias) = args[0], (argument(operator, args, kwargs, name) for name in ("weight", "bias"))
    ones = (1,) * (x.dim() - 2) * (operator_name(operator) == "native_group_norm")
    x = x if weight is None else x * weight.view(*weight.shape, *ones)
    return x if bias is None else x + bias.view(*bias.shape, *ones)
