"""Rules for views, and for copies that only move elements, such as `reshape`, `chunk` and `cat`.

Where each label goes is easy to follow. The work is in adding the couplings under which the same line of code still
does the same with fewer channels: the two halves of `x.chunk(2, 1)`, for instance, must stay equally wide.
"""

from typing import Any

import numpy as np
import torch

from ..labels import FREE, channel_dims, compact, is_channel
from ..tracing.trace import Ref
from .rule import Operation, operators

_HARMLESS = {"alias", "detach", "expand", "permute", "transpose", "t", "squeeze", "unsqueeze", "cat"}
_RESHAPES = {"view", "_unsafe_view", "_reshape_alias"}
_SPLITS = {"slice", "split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes"}


@operators("cat stack roll flip constant_pad_nd pixel_shuffle pixel_unshuffle *channel_shuffle im2col")
def move(operation: Operation) -> list[np.ndarray]:
    """Run the operator itself on the labels, to see where each one goes."""
    operands, step = iter(operation.inputs), operation.step

    def filled(value: Any) -> Any:
        if not isinstance(value, Ref):
            return list(map(filled, value)) if isinstance(value, list) else value
        labels = operand.labels if (operand := next(operands)) else np.array(FREE)
        return torch.from_numpy(labels.astype(np.float64)).expand(value.shape)

    args = filled(step.args[:2] if operation.name == "constant_pad_nd" else step.args)  # padding is free
    result = getattr(torch.ops.aten, operation.name)(*args, **step.kwargs)
    return constrain_view(operation, [compact(result.numpy().astype(np.int64))])


@operators("repeat")
def repeat(operation: Operation) -> list[np.ndarray]:
    result = operation.step.shapes[0]
    labels, shape = operation.operands[0].aligned(len(result))
    sizes = zip(result, shape, labels.shape, strict=True)
    return [np.tile(labels, [after // before if held > 1 else 1 for after, before, held in sizes])]


def constrain_view(operation: Operation, results: list[np.ndarray]) -> list[np.ndarray]:
    """Given the labels of a view's results, add the couplings that it needs at other widths. Return those labels."""
    source = operation.inputs[0]
    # A slice that holds no channels yet is about to be written.
    if source and operation.name not in _HARMLESS and any(is_channel(labels).any() for labels in results):
        _constrain(operation, source.labels, results)
    reason = "{} picks it by position; give that channel a layer of its own"
    return [
        operation.couplings.fixed(reason.format(operation.step.place), labels.ndim, [labels])
        if labels.size == 1 and is_channel(labels).any()
        else labels
        for labels in results
    ]


def _constrain(operation: Operation, before: np.ndarray, results: list[np.ndarray]) -> None:
    if not (dims := channel_dims(before)):
        return
    if operation.name in _RESHAPES:
        if len(channel_dims(results[0])) > len(dims):
            operation.couplings.require_grid(results[0])
    elif operation.name == "view_as_complex":
        operation.couplings.merge(before, [-1])
    elif operation.name.endswith("channel_shuffle"):
        _join_parts(operation, before, 1, operation.argument("groups"))
    elif operation.name in _SPLITS:
        dim = operation.dims(before.ndim)[0]
        sizes = {shape[dim] for shape in operation.step.shapes}
        if dim not in dims or sizes == {before.shape[dim]}:
            return
        are_equal_parts = len(sizes) == 1 and min(sizes) and before.shape[dim] % min(sizes) == 0
        if are_equal_parts and not operation.step.has_attribute_bounds:
            interleaved = (operation.argument("step") or 1) > 1
            _join_parts(operation, before, dim, before.shape[dim] // min(sizes), interleaved)
    elif len(results) == 1 and np.array_equal(before, results[0]):
        return
    operation.couplings.rearrangements.append((before[is_channel(before)], str(operation.step.place)))


def _join_parts(operation: Operation, labels: np.ndarray, dim: int, parts: int, interleaved: bool = False) -> None:
    """Couple the same offsets in the equal parts of a dimension, so that the parts stay equal."""
    if labels.shape[dim] > 1:
        rows = np.moveaxis(labels, dim, -1)
        grid = rows.reshape(*rows.shape[:-1], *((-1, parts) if interleaved else (parts, -1)))
        operation.couplings.merge(grid, [-1 if interleaved else -2])
