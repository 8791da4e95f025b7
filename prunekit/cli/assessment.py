"""Try a model on training images before the run: is it trained, and do the images suit it?"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..errors import some, warn
from .batches import Batches
from .config import Config
from .measuring import heads

IMAGES = 256
LEAST_SKILL = 0.25  # the share of the way from guessing to no errors that a trained model has come
MIRRORED_ACCURACY = 0.9  # the share of its accuracy that a model keeps on mirrored images, if those keep their class
LEAST_OF_CLASS, MISTAKEN = 5, 0.8
_ADVICE = "Check --mean, --std and --size, and that the class folders sort in the order of the model's logits."


class Assessment(NamedTuple):
    trained: bool
    mirrors: bool
    note: str = ""


@torch.no_grad()
def assess(model: nn.Module, batches: Batches, config: Config) -> Assessment:
    """A factory may load weights of its own, and only the model's answers tell."""
    data = batches.data
    if not (config.weights or ":" in config.model):
        return Assessment(False, data.mirrors)
    model.eval()
    answers = (
        torch.stack([y, *(heads(model(images))[0].argmax(1) for images in (x.clone(), x.flip(3)))])
        for x, y in batches.sample(IMAGES, batches.batch_size)
    )
    labels, plain, mirrored = torch.cat(list(answers), 1).cpu()
    accuracy, when_mirrored = ((x == labels).float().mean().item() for x in (plain, mirrored))
    guessing = labels.bincount().max().item() / len(labels)
    noise = 2 * math.sqrt(guessing * (1 - guessing) / len(labels))
    result = f"{config.model} gets {accuracy:.0%} of {len(labels)} training images right, at {batches.size} pixels"
    _warn_of_mistaken_classes(labels, plain, data.classes)
    if accuracy >= min(guessing + max(LEAST_SKILL * (1 - guessing), noise), 1):
        return Assessment(True, data.mirrors and when_mirrored >= MIRRORED_ACCURACY * accuracy, f"{result}.")
    if config.weights and not config.epochs:
        warn(f"{result}, which is little better than guessing. {_ADVICE} To train it first, pass --epochs.")
    elif config.epochs is None:
        warn(f"{result}, so it is taken for untrained, and is trained first. Is it trained? {_ADVICE}")
    return Assessment(bool(config.weights), data.mirrors)


def _warn_of_mistaken_classes(labels: Tensor, answers: Tensor, classes: list[str]) -> None:
    mistakes = {}
    for label in labels.unique().tolist():
        given = answers[labels == label]
        usual = int(given.mode().values)
        if usual != label and len(given) >= LEAST_OF_CLASS and (given == usual).float().mean() >= MISTAKEN:
            mistakes[usual] = f"{classes[label]!r} for {classes[usual]!r}"
    if len(mistakes) > 1:  # a model that always gives one answer has another fault
        warn(f"The model nearly always takes {some(mistakes.values())}. {_ADVICE}")
