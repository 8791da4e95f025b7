"""Makes new inputs for refinement out of a few images or texts, so that it overfits them less.

No labels are needed, since the dense model gives the target for each new input.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..runtime import map_tensors, tensors_in, widened
from ..scoring.samples import Sample
from .distances import Activations
from .outputs import is_unmasked, outputs_of

MIN_SIDE = 16  # pixels, for a tensor to count as images
MAX_CHANGE = 0.3  # that an augmentation may make to the dense model's output, as a share of its variance
TEXT_PIECES = 4  # in a recombined row of tokens

Augmentation = Callable[[Tensor, torch.Generator], Tensor]


def _mirror(x: Tensor, generator: torch.Generator) -> Tensor:
    return x.flip(3)


def _shift(x: Tensor, generator: torch.Generator) -> Tensor:
    """Move each image by up to an eighth of its height and width."""
    height, width = x.shape[2:]
    down, right = height // 8, width // 8
    top, left = (torch.randint(2 * reach + 1, (len(x),), generator=generator, device="cpu") for reach in (down, right))
    windows = F.pad(x, (right, right, down, down), "reflect").unfold(2, height, 1).unfold(3, width, 1)
    return windows[torch.arange(len(x), device="cpu"), :, top, left]


def _splice(x: Tensor, generator: torch.Generator) -> Tensor:
    """Replace the left half of each image with that of another."""
    half = x.shape[3] // 2
    return torch.cat([x[..., :half].roll(1, 0), x[..., half:]], 3)


def harmless_augmentations(dense: nn.Module, sample: Sample) -> list[Augmentation]:
    """Return the augmentations that hardly change the model's outputs. Others give unrealistic inputs."""
    images = [x for x in tensors_in(sample.arguments) if x.dim() > 1]
    if len(images) != 1 or not _are_images(images[0]) or len(images[0]) < 2:
        return []

    def outputs(augmentation: Augmentation) -> list[Tensor]:
        changed = _map_images(sample, lambda x: augmentation(x, torch.Generator().manual_seed(0)))
        return [torch.where(is_unmasked(x), widened(x), 0) for x, _ in outputs_of(changed.run(dense)) if x.numel()]

    def is_harmless(augmentation: Augmentation) -> bool:
        changed = outputs(augmentation)
        if not usual or [x.shape for x in changed] != [x.shape for x in usual]:
            return False
        return all(F.mse_loss(a, b) < MAX_CHANGE * b.var(0).mean() for a, b in zip(changed, usual, strict=True))

    usual = outputs(lambda x, _: x)
    found: list[Augmentation] = [augmentation for augmentation in (_mirror, _shift) if is_harmless(augmentation)]
    return [*found, _splice] if _shift in found else found


def augmented(sample: Sample, augmentations: Sequence[Augmentation], generator: torch.Generator) -> Sample:
    """Apply each augmentation to a random half of the sample's images."""

    def augment(x: Tensor) -> Tensor:
        result = x.clone()  # in the same memory format
        for augmentation in augmentations:
            chosen = torch.rand(len(x), 1, 1, 1, generator=generator, device="cpu").to(x.device) < 0.5
            result.copy_(torch.where(chosen, augmentation(result, generator), result))
        return result

    return _map_images(sample, augment) if augmentations else sample


def is_running_text(sample: Sample, activations: Activations) -> bool:
    """Whether the sample is rows of tokens with no padding, and the model gives logits at each token."""
    tensors = list(tensors_in(sample.arguments))
    logits = next((x for x, is_logits in activations.outputs if is_logits), None)
    if sample.masks or not tensors or logits is None or logits.dim() != 3:
        return False
    return all(x.shape == logits.shape[:2] and not x.is_floating_point() for x in tensors)


def recombined(samples: Sequence[Sample], generator: torch.Generator) -> Sample:
    """Return a sample shaped like the first, whose rows are joined from random stretches of all the running text."""
    by_argument = list(zip(*(tensors_in(sample.arguments) for sample in samples), strict=True))
    rows, length = by_argument[0][0].shape
    total = sum(x.numel() for x in by_argument[0])
    piece = math.ceil(length / TEXT_PIECES)
    starts = torch.randint(total - piece + 1, (rows, TEXT_PIECES, 1), generator=generator, device="cpu")
    index = (starts + torch.arange(piece, device="cpu")).flatten(1)[:, :length]
    replacements = {tensors[0]: torch.cat([x.flatten() for x in tensors])[index] for tensors in by_argument}
    return replace(samples[0], arguments=map_tensors(replacements.__getitem__, samples[0].arguments))


def _are_images(x: Tensor) -> bool:
    return x.dim() == 4 and x.is_floating_point() and min(x.shape[2:]) >= MIN_SIDE


def _map_images(sample: Sample, function: Callable[[Tensor], Tensor]) -> Sample:
    return replace(sample, arguments=map_tensors(lambda x: function(x) if _are_images(x) else x, sample.arguments))
