"""More inputs for refinement, from a few images or texts. The dense model gives their targets."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..runtime import map_tensors, tensors_in, widened
from ..scoring.samples import Sample
from .matching import View
from .outputs import is_unmasked, outputs_of

MIN_SIDE, PIECES = 16, 4
MAX_CHANGE = 0.3  # in the dense model's output, as a share of its variance over the examples

Augmentation = Callable[[Tensor, torch.Generator], Tensor]


def _mirror(x: Tensor, generator: torch.Generator) -> Tensor:
    return x.flip(3)


def _shift(x: Tensor, generator: torch.Generator) -> Tensor:
    """By up to an eighth of each side."""
    (height, width), (down, right) = x.shape[2:], (side // 8 for side in x.shape[2:])
    top, left = (torch.randint(2 * reach + 1, (len(x),), generator=generator, device="cpu") for reach in (down, right))
    windows = F.pad(x, (right, right, down, down), "reflect").unfold(2, height, 1).unfold(3, width, 1)
    return windows[torch.arange(len(x), device="cpu"), :, top, left]


def _splice(x: Tensor, generator: torch.Generator) -> Tensor:
    """The left half comes from another image."""
    half = x.shape[3] // 2
    return torch.cat([x[..., :half].roll(1, 0), x[..., half:]], 3)


def harmless_augmentations(dense: nn.Module, sample: Sample) -> list[Augmentation]:
    """Those that hardly change the model's answer, and so give inputs like the real ones. A mirrored digit is not."""
    images = [x for x in tensors_in(sample.arguments) if x.dim() > 1]
    if len(images) != 1 or not _are_images(images[0]) or len(images[0]) < 2:
        return []

    def answers(change: Augmentation) -> list[Tensor]:
        changed = _changed(sample, lambda x: change(x, torch.Generator().manual_seed(0)))
        return [torch.where(is_unmasked(x), widened(x), 0) for x, _ in outputs_of(changed.run(dense)) if x.numel()]

    def is_harmless(change: Augmentation) -> bool:
        changed = answers(change)
        if not usual or [x.shape for x in changed] != [x.shape for x in usual]:
            return False
        return all(F.mse_loss(a, b) < MAX_CHANGE * b.var(0).mean() for a, b in zip(changed, usual, strict=True))

    usual = answers(lambda x, _: x)
    found: list[Augmentation] = [change for change in (_mirror, _shift) if is_harmless(change)]
    return [*found, _splice] if _shift in found else found


def augmented(sample: Sample, changes: Sequence[Augmentation], generator: torch.Generator) -> Sample:
    """Each change applies to half of the images."""

    def augment(x: Tensor) -> Tensor:
        result = x.clone()  # in the same memory format
        for change in changes:
            chosen = torch.rand(len(x), 1, 1, 1, generator=generator, device="cpu").to(x.device) < 0.5
            result.copy_(torch.where(chosen, change(result, generator), result))
        return result

    return _changed(sample, augment) if changes else sample


def is_running_text(sample: Sample, view: View) -> bool:
    """Rows of tokens with no padding, for a model that predicts at each. Pieces of such rows make new ones."""
    tensors = list(tensors_in(sample.arguments))
    logits = next((x for x, is_logits in view.outputs if is_logits), None)
    if sample.masks or not tensors or logits is None or logits.dim() != 3:
        return False
    return all(x.shape == logits.shape[:2] and not x.is_floating_point() for x in tensors)


def recombined(samples: Sequence[Sample], generator: torch.Generator) -> Sample:
    """In the first sample's shape, each row from `PIECES` stretches of any rows. All hold running text."""
    columns = list(zip(*(tensors_in(sample.arguments) for sample in samples), strict=True))
    (rows, length), total = columns[0][0].shape, sum(x.numel() for x in columns[0])
    piece = math.ceil(length / PIECES)
    starts = torch.randint(total - piece + 1, (rows, PIECES, 1), generator=generator, device="cpu")
    index = (starts + torch.arange(piece, device="cpu")).flatten(1)[:, :length]
    made = {column[0]: torch.cat([x.flatten() for x in column])[index] for column in columns}
    return replace(samples[0], arguments=map_tensors(made.__getitem__, samples[0].arguments))


def _are_images(x: Tensor) -> bool:
    return x.dim() == 4 and x.is_floating_point() and min(x.shape[2:]) >= MIN_SIDE


def _changed(sample: Sample, change: Callable[[Tensor], Tensor]) -> Sample:
    return replace(sample, arguments=map_tensors(lambda x: change(x) if _are_images(x) else x, sample.arguments))
