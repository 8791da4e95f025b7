"""How far a pruned model's outputs and inner features are from the dense model's."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime import take, widened
from ..scoring.samples import real_rows
from .distillation import divergence
from .features import Feature
from .outputs import Columns, Output, filled, find_columns, is_unmasked, logits_scale, outputs_of, scale_of
from .regression import LARGEST_PULL

EARLIER_FEATURES = 0.3  # the weight of each feature before the last


class View(NamedTuple):
    """What one forward pass gave."""

    outputs: list[Output]
    features: dict[str, Tensor]

    @classmethod
    def of(cls, result: Any, features: Mapping[str, Tensor]) -> "View":
        return cls(outputs_of(result), dict(features))

    @property
    def has_logits(self) -> bool:
        return any(output.is_logits for output in self.outputs)


def distances(
    ours: View,
    theirs: View,
    features: Sequence[Feature],
    kept: Mapping[str, Sequence[int]],
    masks: Sequence[Tensor],
    columns: Mapping[int, Columns] | None = None,
) -> tuple[Tensor | float, Tensor | float]:
    """Between the outputs, and between the features. `kept` gives the dense channels that each feature still has.

    Without `columns`, the scales of the outputs come from this one pass.
    """

    def rows(x: Tensor) -> Tensor:
        real = real_rows(x, masks)
        return widened(x if real is None else x.flatten(0, -2)[real])

    columns, outer = find_columns([theirs.outputs]) if columns is None else columns, []
    for position, ((a, _), (b, is_logits)) in enumerate(zip(ours.outputs, theirs.outputs, strict=False)):
        if a.shape == b.shape and a.numel():
            a, b = rows(a), rows(b)
            if is_logits:
                outer.append(divergence(a, b, -1) / (logits_scale(b) if len(theirs.outputs) > 1 else 1))
            else:
                outer.append(_output_error(a, b, columns.get(position)))
    inner: Tensor | float = 0.0
    for feature in features:
        got, want = ours.features.get(feature.module), theirs.features.get(feature.module)
        if got is not None and want is not None:
            want = take(want, feature.dim, np.array(kept[feature.module])) if feature.module in kept else want
            if got.shape == want.shape and got.numel():
                inner += (1 if feature is features[-1] else EARLIER_FEATURES) * _relative_error(rows(got), rows(want))
    return sum(outer) / max(len(outer), 1), inner


def _output_error(got: Tensor, want: Tensor, columns: Columns | None) -> Tensor:
    counted = is_unmasked(want) & ~got.isinf()
    got, want = filled(got, want, counted), filled(want, want, counted)
    if columns and columns.fits(want):
        errors = (columns.standardised(got - want) * _example_weights(columns.standardised(want))).square()
        return errors.flatten(0, -2).mean(0).log1p().mean()  # the logarithm keeps one column from deciding alone
    return _relative_error(got, want)


def _relative_error(got: Tensor, want: Tensor) -> Tensor:
    """The squared error over the variance."""
    weights = _example_weights(want)
    return F.mse_loss(got * weights, want * weights) / scale_of(want * weights)


def _example_weights(x: Tensor) -> Tensor:
    """An example far larger than the median counts as if it were smaller."""
    lengths = torch.linalg.vector_norm(x[..., None], dim=list(range(1, x.dim() + 1)), keepdim=True)[..., 0]
    longest = LARGEST_PULL * lengths.flatten().sort().values[(len(lengths) - 1) // 2]
    return torch.where(longest > 0, longest / lengths, 1).clamp(max=1)
