"""Try a trained model on training images before the run, to catch images that do not reach it as they should."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from ..errors import PruneError, some, warn
from .batches import Batches
from .config import Config
from .models import IMAGENET, Statistics

IMAGES = 256
MIN_OF_CLASS, MISTAKEN = 5, 0.8  # a class is mistaken if that share of at least so many images gets one wrong answer
_USUAL_STATISTICS: list[Statistics] = [([0.0], [1.0]), ([0.5], [0.5]), IMAGENET]
_ADVICE = "Check --mean, --std and --size, and that the class folders sort in the order of the model's logits."


def assess(model: nn.Module, batches: Batches, config: Config) -> str:
    """A sentence on its accuracy. Call it before the schedule's defaults are filled in."""
    labels, answers = _answers(model, batches)
    count, errors = len(labels), int((labels != answers).sum())
    result = f"{config.model} gets {1 - errors / count:.0%} of {count} training images right, at {batches.size} pixels"
    if config.epochs:
        return f"{result}."
    if batches.statistics_are_measured and ":" in config.model:
        _require_fitting_statistics(model, batches, errors, result)
    if config.epochs is None and (swaps := _swapped_classes(labels, answers, batches.data.classes)):
        raise PruneError(
            f"The model nearly always takes {some(swaps)}. Rename the class folders so that they sort in the order of "
            "its logits, or pass --epochs to train it on the order that they have."
        )
    guessing = int(labels.bincount().max()) / count
    if errors and 1 - errors / count < guessing + 2 * math.sqrt(guessing * (1 - guessing) / count):
        if not (config.weights or config.trained):
            raise PruneError(
                f"{result}, although its weights are not random. {_ADVICE} To go on, pass --trained or --no-trained."
            )
        warn(f"{result}, which is little better than guessing. {_ADVICE} To train it first, pass --epochs.")
    return f"{result}."


@torch.no_grad()
def _answers(model: nn.Module, batches: Batches) -> tuple[Tensor, Tensor]:
    model.eval()
    parts = [torch.stack([y, batches.logits(model(x)).argmax(1)]) for x, y in batches.sample(IMAGES)]
    labels, answers = torch.cat(parts, 1).cpu()
    return labels, answers


def _require_fitting_statistics(model: nn.Module, batches: Batches, errors: int, result: str) -> None:
    """Weights do not record their normalisation. Refuse the data's own if a usual one halves the errors."""
    for mean, deviation in (pair for pair in _USUAL_STATISTICS if len(pair[0]) in (1, batches.colours)):
        labels, answers = _answers(model, replace(batches, statistics=(mean, deviation)))
        if (fewer := int((labels != answers).sum())) < errors / 2 - math.sqrt(errors):  # less a margin for chance
            raise PruneError(
                f"{result}, when they are normalised by their own statistics. With --mean {some(mean, 3, ',')} --std "
                f"{some(deviation, 3, ',')} it gets {1 - fewer / len(labels):.0%}. Pass those that it was trained with."
            )
    warn("Images are normalised by their own statistics. Pass --mean and --std if the model was trained with others.")


def _swapped_classes(labels: Tensor, answers: Tensor, classes: list[str]) -> list[str]:
    """Classes that are taken for one another in a ring. A weak model instead takes many classes for a few."""
    taken_for = {}
    for label in labels.unique().tolist():
        given = answers[labels == label]
        usual = int(given.mode().values)
        if usual != label and len(given) >= MIN_OF_CLASS and (given == usual).float().mean() >= MISTAKEN:
            taken_for[label] = usual
    for _ in range(len(taken_for)):
        taken_for = {label: usual for label, usual in taken_for.items() if usual in taken_for}
    return [f"{classes[label]!r} for {classes[usual]!r}" for label, usual in taken_for.items()]
