"""Find the functional weights: those that the model's own code multiplies by, as in `F.conv2d(x, self.weight * scale)`.

An element of a weight belongs to both an input and an output channel, so one label for each element is not enough. A
`Weight` has a vector of labels for each dimension. `functional` has the rules that work on those.
"""

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from ..labels import FREE
from ..operators import is_elementwise
from ..tracing.marks import Stored
from ..tracing.trace import Ref, Step, operator_name

# The positions of the two factors among the tensors that each product is given.
PRODUCTS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2)}
CONVOLUTIONS = ("convolution", "torchvision::deform_conv2d")
GROUPED = ("_grouped_mm", "transformers::grouped_mm_fallback")
PRODUCTS |= dict.fromkeys(CONVOLUTIONS + GROUPED, (0, 1))
PICKS = ("index", "index_select", "repeat")  # these pick from a stack of weights, such as one for each expert


class WeightDim(NamedTuple):
    labels: np.ndarray = np.array([FREE])
    origins: tuple[tuple[str, int], ...] = ()  # the key and dimension of each stored tensor that it comes from


class Weight(NamedTuple):
    ref: Ref
    dims: tuple[WeightDim, ...]

    def viewed(self, view: Ref) -> "Weight":
        """Label a view of this weight. Where one of its dimensions runs over several of ours, the longest counts."""
        own = list(zip(self.ref.shape, self.ref.strides, strict=True))
        labelled = [d for d, dim in enumerate(self.dims) if len(dim.labels) > 1 and own[d][1]]
        dims = []
        for size, stride in zip(view.shape, view.strides, strict=True):
            positions = view.offset - self.ref.offset + np.arange(size) * stride
            indices = {d: positions // own[d][1] % own[d][0] for d in labelled}
            varying = [d for d, index in indices.items() if (index != index[:1]).any()]
            if (d := max(varying, key=lambda d: own[d][0], default=None)) is None:
                dims.append(WeightDim())
            else:
                dims.append(WeightDim(self.dims[d].labels[indices[d]], self.dims[d].origins))
        return Weight(view, tuple(dims))


def weight_side(step: Step, weights: Container[int | None]) -> int | None:
    """Return the position of the weight among a product's tensors, if it has one. The right factor is tried first."""
    name = operator_name(step.action)
    left, right = PRODUCTS[name]
    sides = [right] if name in CONVOLUTIONS + GROUPED else [right, left]
    return next((side for side in sides if step.inputs[side].storage in weights), None)


def find_weights(steps: Sequence[Step], excluded: Container[str]) -> set[int | None]:
    """Return the storages that hold a functional weight, or something of its shape that is computed from one."""
    static: set[int | None] = {None}  # the storages that no input went into
    derived: dict[int | None, set[str]] = {}  # by storage: the keys of the stored tensors that it was computed from
    used: set[str] = set()  # the keys that reach a product as its weight
    for step in steps:
        if step.is_view or not step.outputs:
            continue
        result = step.outputs[0]
        if isinstance(step.action, Stored):
            static.add(result.storage)
            if len(result.shape) > 1 and all(result.strides) and step.action.key not in excluded and not step.inputs:
                derived[result.storage] = {step.action.key}
        elif step.place:
            if all(ref.storage in static for ref in step.inputs):
                static.update(ref.storage for ref in step.outputs)
            if _keeps_shape(step, derived, static):
                derived[result.storage] = set().union(*(derived.get(ref.storage, ()) for ref in step.inputs))
            elif operator_name(step.action) in PRODUCTS and (side := weight_side(step, derived)) is not None:
                used |= derived[step.inputs[side].storage]
    return {storage for storage, keys in derived.items() if keys & used}


def _keeps_shape(step: Step, derived: Container[int | None], static: Container[int | None]) -> bool:
    """Return whether the result is still a weight: scaled, normalised, modulated by example or picked by token."""
    name, shape = operator_name(step.action), step.outputs[0].shape
    if name in PICKS:
        return step.inputs[0].storage in derived and len(step.inputs[0].shape) > 2
    if "batch_norm" in name:  # as a weight is standardised
        return step.inputs[0].storage in derived and all(ref.storage in static for ref in step.inputs)
    if name in PRODUCTS:  # as the two factors of a low-rank update are multiplied
        return name in ("mm", "bmm") and all(ref.storage in derived for ref in step.inputs)
    if not is_elementwise(step.action):
        return False
    filling = [ref for ref in step.inputs if math.prod(ref.shape) >= math.prod(shape[1:]) > 1]
    others = [ref for ref in (filling if name in ("mul", "div") else step.inputs) if ref.storage not in derived]
    return any(ref.storage in derived for ref in filling) and all(ref.storage in static for ref in others)
