"""What each tensor operation between layers does to channel labels.

These rules may be hopeful: the proof locks whatever they get wrong.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from .labels import FREE, Couplings, channel_dims, compact, constant, is_channel, is_fixed, is_live
from .recording import Step


class Operand(NamedTuple):
    labels: np.ndarray
    shape: tuple[int, ...]


class Product(NamedTuple):
    """A matrix product whose work is proportional to the channels that pass through it."""

    macs: int
    labels: np.ndarray


_RESHAPES = {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze"}
_SHUFFLES = {"ChannelShuffle", "NativeChannelShuffle"}
_MOVES = {
    *_RESHAPES,
    *_SHUFFLES,
    *("Permute", "Transpose", "T", "Select", "Stack", "Roll", "Flip", "ConstantPadNd", "CopySlices"),
    *("PixelShuffle", "PixelUnshuffle"),
}
_PRODUCTS = {"Mm", "Bmm", "Addmm", "Baddbmm", "SparseAddmm"}
_WEIGHTED = ("Convolution", "NativeLayerNorm", "NativeGroupNorm", "FusedRmsNorm", "ScaledDotProduct", "Trilinear")
_REMEDY = "use a torch.nn layer for it, or describe its block with pk.register"


class Operations:
    def __init__(self, couplings: Couplings) -> None:
        self.couplings = couplings
        self.products: list[Product] = []

    def apply(self, step: Step, inputs: list[Operand | None]) -> list[np.ndarray]:
        operands = [operand for operand in inputs if operand]
        if step.name == "Expand":  # a fixed mask that is expanded fits any width
            labels = (
                _aligned(operands[0], len(step.shapes[0])).labels if operands else constant(FREE, len(step.shapes[0]))
            )
            return [np.where(is_fixed(labels), FREE, labels)]
        # Zeros joined to the model's input, such as a start state, are still free to shrink.
        if not any(is_live(operand.labels).any() for operand in operands) and not (operands and step.name == "Cat"):
            label = max((int(operand.labels.max(initial=FREE)) for operand in operands), default=FREE)
            return [constant(label, len(shape)) for shape in step.shapes]
        if step.rearranges or step.name in _MOVES:
            return [self._unless_single(step, labels) for labels in self._move(step, inputs)]
        if step.name in _PRODUCTS:
            return self._multiply(step, inputs)
        if step.name.startswith(_WEIGHTED):
            return self._block(step, operands, "mixes its channels outside any known layer")
        if step.name.startswith(("GridSampler", "CudnnGridSampler")) and inputs[1]:
            self._block(step, [operands.pop()], "reads its channels as coordinates")
        if step.name == "Repeat":
            labels, shape = _aligned(operands[0], len(step.shapes[0]))
            sizes = zip(step.shapes[0], shape, labels.shape, strict=True)
            return [np.tile(labels, [after // before if held > 1 else 1 for after, before, held in sizes])]
        if step.name == "Glu" and operands[0].labels.shape[dim := _saved_dims(step, len(step.shapes[0]))[0]] > 1:
            values, gates = np.split(operands[0].labels, 2, dim)
            self.couplings.join(values, gates)
            return [values]
        return [
            self.elementwise(step, [self._fit(step, x, shape) for x in operands], len(shape)) for shape in step.shapes
        ]

    def elementwise(self, step: Step, operands: list[Operand], dims: int) -> np.ndarray:
        if len(operands) <= 1:
            return operands[0].labels if operands else constant(FREE, dims)
        carriers = [(operand, found) for operand in operands if (found := channel_dims(operand.labels))]
        if carriers:
            lead, lead_dims = min(carriers, key=lambda carrier: carrier[0].labels.size)
            if any(not lead_dims & found for _, found in carriers):
                return self._block(step, operands, "crosses its channels with those of another axis")[0]
        else:
            lead = max(operands, key=lambda operand: (bool(is_fixed(operand.labels).any()), operand.labels.size))
            lead_dims = {dim for dim in range(dims) if lead.labels.shape[dim] > 1}
        result = lead.labels
        for operand in operands:
            # An operand that is broadcast across the channels is not tied to them.
            if operand is not lead and any(operand.shape[dim] > 1 for dim in lead_dims):
                self.couplings.join(lead.labels, operand.labels)
                if (result == FREE).any():
                    result = np.where(result == FREE, operand.labels, result)
        return result

    def _fit(self, step: Step, operand: Operand, shape: tuple[int, ...]) -> Operand:
        """An operand's labels in the result's dimensions, after any reduction, pooling or resampling."""
        labels, own = operand
        if hasattr(step.node, "_saved_dim"):
            dims = _saved_dims(step, len(own))
            labels = self._mix(step, labels, dims)
            if len(own) - len(dims) == len(shape):
                labels, own = labels.squeeze(tuple(dims)), tuple(s for dim, s in enumerate(own) if dim not in dims)
        extra = max(len(own) - len(shape), 0)
        labels = self._mix(step, labels, list(range(extra)))
        labels, own = _aligned(Operand(labels.reshape(labels.shape[extra:]), own[extra:]), len(shape))
        return Operand(self._mix(step, labels, [dim for dim, size in enumerate(own) if size != shape[dim]]), own)

    def _mix(self, step: Step, labels: np.ndarray, dims: list[int]) -> np.ndarray:
        dims = [dim for dim in dims if labels.shape[dim] > 1]
        if not dims:
            return labels
        found = channel_dims(labels)
        if found and found <= set(dims):
            reason = f"{step.place()} computes across its channels ({step.name or 'a custom function'}); {_REMEDY}"
            return self.couplings.fixed(reason, labels.ndim, [labels])
        return self.couplings.merge(labels, dims)

    def _move(self, step: Step, inputs: list[Operand | None]) -> list[np.ndarray]:
        """An operation that only moves elements. Its own backward, given positions, says where each went."""
        ends = np.cumsum([1, *map(math.prod, step.shapes)])
        pieces = list(zip(ends[:-1], ends[1:], step.shapes, strict=True))
        moved = np.zeros(ends[-1], dtype=np.int64)
        try:
            places = step.node(*(torch.arange(a, b, dtype=torch.float64).reshape(shape) for a, b, shape in pieces))
            for operand, place in zip(inputs, [places] if torch.is_tensor(places) else places, strict=True):
                if operand:
                    moved[place.long().cpu().numpy()] = operand.labels
        except (RuntimeError, IndexError, ValueError):
            return self._block(step, [operand for operand in inputs if operand], "moves its channels in an unknown way")
        results = [compact(moved[a:b].reshape(shape)) for a, b, shape in pieces]
        if inputs[0]:
            self._constrain(step, inputs[0].labels, results)
        return results

    def _constrain(self, step: Step, before: np.ndarray, results: list[np.ndarray]) -> None:
        """What must hold for the same line of code to do the same thing to fewer channels."""
        dims = channel_dims(before)
        if not dims or step.name in ("Permute", "Transpose", "T", "Cat", "Squeeze", "Unsqueeze"):
            return
        if step.name in _RESHAPES:
            if len(channel_dims(results[0])) > len(dims):
                self.couplings.require_grid(results[0])
        elif step.name in _SHUFFLES:
            groups = step.node._saved_groups
            self._join_parts(before, 1, groups)
        elif step.name.startswith(("Split", "UnsafeSplit", "Slice")):
            dim = _saved_dims(step, before.ndim)[0]
            sizes = {shape[dim] for shape in step.shapes}
            if dim not in dims or sizes == {before.shape[dim]}:
                return
            if len(sizes) == 1 and min(sizes) and before.shape[dim] % min(sizes) == 0:
                parts, stride = before.shape[dim] // min(sizes), getattr(step.node, "_saved_step", 1)
                self._join_parts(before, dim, parts, interleaved=stride > 1)
        elif len(results) == 1 and np.array_equal(before, results[0]):
            return
        self.couplings.note_rewiring(before, step.place())

    def _join_parts(self, labels: np.ndarray, dim: int, parts: int, interleaved: bool = False) -> None:
        """Equal parts stay equal if each loses the same offsets."""
        if labels.shape[dim] > 1:
            rows = np.moveaxis(labels, dim, -1)
            grid = rows.reshape(*rows.shape[:-1], *((-1, parts) if interleaved else (parts, -1)))
            self.couplings.merge(grid, [-1 if interleaved else -2])

    def _unless_single(self, step: Step, labels: np.ndarray) -> np.ndarray:
        if labels.size > 1 or not is_channel(labels).any():
            return labels
        reason = f"{step.place()} picks it by position; give that channel a layer of its own"
        return self.couplings.fixed(reason, labels.ndim, [labels])

    def _multiply(self, step: Step, inputs: list[Operand | None]) -> list[np.ndarray]:
        """Channels pass through a matrix product along the one dimension that it neither sums nor shares."""
        (*_, left, right), shape = inputs, step.shapes[0]
        carriers = [operand for operand in inputs if operand and is_channel(operand.labels).any()]
        for operand, free, summed in ((left, -2, -1), (right, -1, -2)):
            alone = len(carriers) == 1 and carriers[0] is operand
            if operand and alone and operand.labels.size == operand.labels.shape[free] > 1:
                if step.in_eval and step.name != "SparseAddmm":  # sparse work is not counted
                    self.products.append(Product(math.prod(shape) * operand.shape[summed], operand.labels.ravel()))
                return [operand.labels]
        return self._block(step, carriers, "mixes its channels in a matrix product")

    def _block(self, step: Step, operands: list[Operand], what: str) -> list[np.ndarray]:
        reason = f"{step.place()} {what}; {_REMEDY}"
        return [self.couplings.fixed(reason, len(shape), (x.labels for x in operands)) for shape in step.shapes]


def _aligned(operand: Operand, dims: int) -> Operand:
    ones = (1,) * (dims - len(operand.shape))
    return Operand(operand.labels.reshape(ones + operand.labels.shape), ones + operand.shape)


def _saved_dims(step: Step, dims: int) -> list[int]:
    saved = step.node._saved_dim
    saved = [saved] if isinstance(saved, int) else saved or range(dims)
    # Autograd hands negative dimensions back as unsigned 64-bit numbers.
    return [(dim - (dim >> 63 << 64 if dim > 0 else 0)) % dims for dim in saved] if dims else []
