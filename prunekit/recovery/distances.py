"""Measures how far a pruned model's outputs and inner features are from the dense model's.

This is the loss of refinement and of `distill=True`, and the error by which reconstruction judges its stages.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..runtime import take, tensors_in, widened
from ..scoring.samples import real_rows
from .distillation import kl_divergence
from .features import Feature
from .outputs import (
    Columns,
    Output,
    error_scale,
    fill_masked,
    find_columns,
    in_chunks,
    is_unmasked,
    logits_scale,
    outputs_of,
)
from .rows import MAX_RELATIVE_NORM

EARLIER_FEATURE_WEIGHT = 0.3  # the last feature has the weight 1
WILD_EXCESS = 10  # an example this many times over the limit is taken for bad data, and fades out of the error


class Activations(NamedTuple):
    """The outputs of one forward pass, and its features by module name."""

    outputs: list[Output]
    features: dict[str, Tensor]

    @classmethod
    def of(cls, result: Any, features: Mapping[str, Tensor]) -> "Activations":
        return cls(outputs_of(result), dict(features))

    @classmethod
    def capture(cls, model: nn.Module, features: Sequence[Feature], run: Callable[[nn.Module], Any]) -> "Activations":
        """Call `run(model)` with a hook on each feature's module."""
        captured: dict[str, Tensor] = {}

        def record(name: str, module: nn.Module, args: Any, result: Any) -> None:
            captured[name] = next(tensors_in(result))

        with ExitStack() as stack:
            for name in (feature.module for feature in features):
                stack.enter_context(model.get_submodule(name).register_forward_hook(partial(record, name)))
            return cls.of(run(model), captured)

    @property
    def has_logits(self) -> bool:
        return any(output.is_logits for output in self.outputs)


def distances(
    pruned: Activations,
    dense: Activations,
    features: Sequence[Feature],
    kept: Mapping[str, Sequence[int]],
    masks: Sequence[Tensor],
    columns: Mapping[int, Columns] | None = None,
) -> tuple[Tensor | float, Tensor | float]:
    """Return the distance between the outputs, and that between the features. Each is a plain 0 if no shapes match.

    `kept` gives the dense channels that each feature still has, and `masks` the positions that are not padding.
    Without `columns`, the scales of the outputs come from this one pass.
    """

    def unpadded(x: Tensor) -> Tensor:
        real = real_rows(x.shape, masks)
        return widened(x if real is None else x.flatten(0, -2)[real.to(x.device)])

    columns = find_columns([dense.outputs]) if columns is None else columns
    output_errors = []
    for position, ((got, _), (want, is_logits)) in enumerate(zip(pruned.outputs, dense.outputs, strict=False)):
        if got.shape == want.shape and got.numel():
            got, want = unpadded(got), unpadded(want)
            if is_logits:
                scale = logits_scale(want) if len(dense.outputs) > 1 else 1
                output_errors.append(_divergence(got, want) / scale)
            else:
                output_errors.append(_output_error(got, want, columns.get(position)))
    feature_error: Tensor | float = 0.0
    for feature in features:
        if feature.module in pruned.features and feature.module in dense.features:
            got, want = pruned.features[feature.module], dense.features[feature.module]
            want = take(want, feature.dim, np.array(kept[feature.module])) if feature.module in kept else want
            if got.shape == want.shape and got.numel():
                weight = 1 if feature is features[-1] else EARLIER_FEATURE_WEIGHT
                feature_error += weight * _relative_error(unpadded(got), unpadded(want))
    return sum(output_errors) / max(len(output_errors), 1), feature_error


def _divergence(got: Tensor, want: Tensor) -> Tensor:
    """Go through the logits a few rows at a time, since the divergence makes several tensors of their size."""
    parts = [in_chunks(x) for x in (got, want)]
    sums = [kl_divergence(a, b, -1) * len(a) for a, b in zip(*parts, strict=True)]
    return torch.stack(sums).sum() / got.shape[:-1].numel()


def _output_error(got: Tensor, want: Tensor, columns: Columns | None) -> Tensor:
    unmasked = is_unmasked(want) & ~got.isinf()
    got, want = fill_masked(got, want, unmasked), fill_masked(want, want, unmasked)
    if columns and columns.fits(want):
        errors = (columns.standardised(got - want) * _example_weights(columns.standardised(want))).square()
        return errors.flatten(0, -2).mean(0).log1p().mean()  # the logarithm keeps one column from deciding alone
    return _relative_error(got, want)


def _relative_error(got: Tensor, want: Tensor) -> Tensor:
    """Return the mean squared error, divided by the variance of `want`."""
    weights = _example_weights(want)
    want = want * weights
    return F.mse_loss(got * weights, want) / error_scale(want)


def _example_weights(x: Tensor) -> Tensor:
    """Return a factor for each example, which scales down those whose norm is far above the median."""
    norms = torch.linalg.vector_norm(x[..., None], dim=list(range(1, x.dim() + 1)), keepdim=True)[..., 0]
    limit = MAX_RELATIVE_NORM * norms.flatten().sort().values[(len(norms) - 1) // 2]
    shares = torch.where(limit > 0, limit / norms, 1)
    return shares.clamp(max=1) * (WILD_EXCESS * shares).clamp(max=1)
