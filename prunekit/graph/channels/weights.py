"""Weights that the model's own code multiplies by, as in `F.conv2d(x, self.weight * scale)`.

An element of a weight belongs to two channels, so a weight has one vector of labels for each dimension.
"""

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from ..labels import FREE
from ..operators import is_elementwise
from ..tracing.trace import Ref, Step, Stored, operator_name

# The positions of the two factors among the tensors that each product is given.
PRODUCTS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2), "convolution": (0, 1)}
GROUPED = ("_grouped_mm", "transformers::grouped_mm_fallback")
PRODUCTS |= dict.fromkeys(GROUPED, (0, 1))
PICKS = ("index", "index_select", "repeat")


class Dim(NamedTuple):
    labels: np.ndarray = np.array([FREE])
    origins: tuple[tuple[str, int], ...] = ()  # the key and dimension of each stored tensor that it comes from


class Weight(NamedTuple):
    ref: Ref
    dims: tuple[Dim, ...]

    def viewed(self, view: Ref) -> "Weight":
        """Where a dimension of the view runs over several of the weight's, the longest counts."""
        own = [(size, stride) for size, stride in zip(self.ref.shape, self.ref.strides, strict=True)]
        labelled = [d for d, dim in enumerate(self.dims) if len(dim.labels) > 1 and own[d][1]]
        dims = []
        for size, stride in zip(view.shape, view.strides, strict=True):
            positions = view.offset - self.ref.offset + np.arange(size) * stride
            indices = {d: positions // own[d][1] % own[d][0] for d in labelled}
            varying = [d for d, index in indices.items() if (index != index[:1]).any()]
            if (d := max(varying, key=lambda d: own[d][0], default=None)) is None:
                dims.append(Dim())
            else:
                dims.append(Dim(self.dims[d].labels[indices[d]], self.dims[d].origins))
        return Weight(view, tuple(dims))


def weight_side(step: Step, weights: Container[int | None]) -> int | None:
    """Which of a product's tensors is its weight."""
    sides = PRODUCTS[name := operator_name(step.action)][name == "convolution" or name in GROUPED :]
    return next((side for side in reversed(sides) if step.inputs[side].storage in weights), None)


def find_weights(steps: Sequence[Step], excluded: Container[str]) -> dict[int | None, set[str]]:
    """The storages that hold a weight, or something of its shape that is computed from it, with those weights' keys."""
    static: set[int | None] = {None}  # no input went into these
    derived: dict[int | None, set[str]] = {}
    used: set[str] = set()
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
    return {storage: keys for storage, keys in derived.items() if keys & used}


def _keeps_shape(step: Step, derived: Container[int | None], static: Container[int | None]) -> bool:
    """Whether the result is still a weight: scaled, normalised, modulated by example or picked by token."""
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
