"""How far a pruned model's outputs and inner features are from the dense model's."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..calibration.samples import real_rows
from ..errors import PruneError
from ..utils import take, tensors_in, widened
from .distillation import divergence
from .features import Feature
from .regression import LARGEST_PULL

EARLIER_FEATURES = 0.3  # the weight of each feature before the last


class View(NamedTuple):
    """What one forward pass gave."""

    outputs: list[Tensor]
    are_logits: bool
    features: dict[str, Tensor]

    @classmethod
    def of(cls, result: Any, features: Mapping[str, Tensor]) -> "View":
        """Only a result that names its `logits`, as Hugging Face's do, is known to hold any."""
        logits = result.get("logits") if isinstance(result, Mapping) else getattr(result, "logits", None)
        if isinstance(logits, Tensor) and logits.dim() in (2, 3) and logits.shape[-1] > 1:
            return cls([logits], True, dict(features))
        return cls([x for x in tensors_in(result) if x.is_floating_point() and x.dim()], False, dict(features))


def distances(
    ours: View, theirs: View, features: Sequence[Feature], kept: Mapping[str, Sequence[int]], masks: Sequence[Tensor]
) -> tuple[Tensor | float, Tensor | float]:
    """Between the outputs, and between the features. `kept` gives the dense channels that each feature still has."""

    def rows(x: Tensor) -> Tensor:
        real = real_rows(x, masks)
        return widened(x if real is None else x.flatten(0, -2)[real])

    pairs = [(rows(a), rows(b)) for a, b in zip(ours.outputs, theirs.outputs, strict=False) if a.shape == b.shape]
    outer = [divergence(a, b, -1) if ours.are_logits else _relative_error(a, b) for a, b in pairs if a.numel()]
    inner: Tensor | float = 0.0
    for feature in features:
        got, want = ours.features.get(feature.module), theirs.features.get(feature.module)
        if got is not None and want is not None:
            want = take(want, feature.dim, np.array(kept[feature.module])) if feature.module in kept else want
            if got.shape == want.shape and got.numel():
                inner += (1 if feature is features[-1] else EARLIER_FEATURES) * _relative_error(rows(got), rows(want))
    return sum(outer) / max(len(outer), 1), inner


def _relative_error(got: Tensor, want: Tensor) -> Tensor:
    """The squared error over the variance. An example far larger than the median counts as if it were smaller."""
    lengths = torch.linalg.vector_norm(want[..., None], dim=list(range(1, want.dim() + 1)), keepdim=True)[..., 0]
    longest = LARGEST_PULL * lengths.flatten().sort().values[(len(lengths) - 1) // 2]
    weights = torch.where(longest > 0, longest / lengths, 1).clamp(max=1)
    want = want * weights
    return F.mse_loss(got * weights, want) / want.var(correction=0).clamp(min=1e-6 * want.square().mean() + 1e-30)


def random_probe(result: Any, attention_mask: Any, generator: torch.Generator) -> Tensor:
    """A loss whose squared change, on average, is the change in the outputs: KL for logits, else squared error."""
    view, total = View.of(result, {}), []
    for x in (x for x in view.outputs if x.requires_grad):
        direction = torch.randn(x.shape, generator=generator, device="cpu").to(x.device)
        if view.are_logits:  # with the softmax's Fisher matrix as its covariance
            p = widened(x.detach()).softmax(-1)
            direction = direction * p.sqrt()
            direction = direction - p * direction.sum(-1, keepdim=True)
        else:
            direction = direction / widened(x.detach()).square().mean().sqrt().clamp(min=1e-20)
        if isinstance(attention_mask, Tensor) and x.dim() == 3 and x.shape[:2] == attention_mask.shape:
            direction = direction * attention_mask.ne(0)[..., None]
        total.append((x * direction).sum())
    if not total:
        raise PruneError("The model returns no tensor with a gradient, so pass a function loss(model, batch).")
    return torch.stack(total).sum()
