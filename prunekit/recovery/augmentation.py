"""More inputs for refinement, from a few images. The dense model gives their targets, so they need no labels."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..calibration.samples import Sample
from ..utils import map_tensors, tensors_in, widened
from .matching import View

LEAST_SIDE = 16
MOST_CHANGE = 0.3  # in the dense model's output, as a share of its variance over the examples

Augmentation = Callable[[Tensor, torch.Generator], Tensor]


def _mirror(x: Tensor, generator: torch.Generator) -> Tensor:
    return x.flip(3)


def _shift(x: Tensor, generator: torch.Generator) -> Tensor:
    """By up to an eighth of each side."""
    (height, width), (down, right) = x.shape[2:], (side // 8 for side in x.shape[2:])
    top, left = (torch.randint(2 * reach + 1, (len(x),), generator=generator) for reach in (down, right))
    windows = F.pad(x, (right, right, down, down), "reflect").unfold(2, height, 1).unfold(3, width, 1)
    return windows[torch.arange(len(x)), :, top, left]


def _splice(x: Tensor, generator: torch.Generator) -> Tensor:
    """The left half comes from another image."""
    half = x.shape[3] // 2
    return torch.cat([x[..., :half].roll(1, 0), x[..., half:]], 3)


def harmless_augmentations(dense: nn.Module, sample: Sample) -> list[Augmentation]:
    """Those that hardly change the model's answer, and so give inputs like the real ones. A mirrored digit is not."""
    images = [x for x in tensors_in(sample.arguments) if x.dim() > 1]
    if len(images) != 1 or not _are_images(images[0]) or len(images[0]) < 2:
        return []

    def answer(change: Augmentation) -> Tensor:
        changed = _changed(sample, lambda x: change(x, torch.Generator().manual_seed(0)))
        return widened(View.of(changed.run(dense), {}).outputs[0])

    usual = answer(lambda x, _: x)
    limit = MOST_CHANGE * usual.var(0).mean()
    found: list[Augmentation] = [change for change in (_mirror, _shift) if F.mse_loss(answer(change), usual) < limit]
    return [*found, _splice] if _shift in found else found


def augmented(sample: Sample, changes: Sequence[Augmentation], generator: torch.Generator) -> Sample:
    """Each change applies to half of the images."""

    def augment(x: Tensor) -> Tensor:
        result = x.clone()  # in the same memory format
        for change in changes:
            chosen = torch.rand(len(x), 1, 1, 1, generator=generator).to(x.device) < 0.5
            result.copy_(torch.where(chosen, change(result, generator), result))
        return result

    return _changed(sample, augment) if changes else sample


def _are_images(x: Tensor) -> bool:
    return x.dim() == 4 and x.is_floating_point() and min(x.shape[2:]) >= LEAST_SIDE


def _changed(sample: Sample, change: Callable[[Tensor], Tensor]) -> Sample:
    return replace(sample, arguments=map_tensors(lambda x: change(x) if _are_images(x) else x, sample.arguments))
