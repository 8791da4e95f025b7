"""Tries a trained model on training images before the run, to catch a wrong normalisation, size or class order."""

import math
from dataclasses import replace

from torch import Tensor

from ..errors import PruneError, some, warn
from .config import Config
from .data.batches import Statistics
from .models import IMAGENET
from .setup import Setup

IMAGES = 256  # the documented size of the sample
# A class is taken for another if it has that many images in the sample, and that share of them get one wrong answer.
MIN_CLASS_IMAGES, MIN_CONFUSED_SHARE = 5, 0.8
_USUAL_STATISTICS: list[Statistics] = [([0.0], [1.0]), ([0.5], [0.5]), IMAGENET]
_ADVICE = "Check --mean, --std and --size, and that the class folders sort in the order of the model's logits."


def assess(setup: Setup, config: Config) -> str:
    """Return a sentence on the accuracy. Call it before `fill_schedule`, since it asks whether --epochs was given."""
    batches = setup.batches
    predictions, labels = setup.logits.predict(setup.model, batches.sample(IMAGES))
    count, errors = len(labels), int((labels != predictions).sum())
    result = f"{config.model} gets {1 - errors / count:.0%} of {count} training images right, at {batches.size} pixels"
    if config.epochs:
        return f"{result}."
    if setup.statistics_are_measured and ":" in config.model:
        _require_fitting_statistics(setup, errors, result)
    if config.epochs is None and (swaps := _swapped_classes(labels, predictions, batches.data.classes)):
        raise PruneError(
            f"The model nearly always takes {some(swaps)}. Rename the class folders so that they sort in the order of "
            "its logits, or pass --epochs to train it on the order that they have."
        )
    chance = int(labels.bincount().max()) / count
    if errors and 1 - errors / count < chance + 2 * math.sqrt(chance * (1 - chance) / count):
        if not (config.weights or config.trained):
            raise PruneError(
                f"{result}, although its weights are not random. {_ADVICE} To go on, pass --trained or --no-trained."
            )
        warn(f"{result}, which is little better than guessing. {_ADVICE} To train it first, pass --epochs.")
    return f"{result}."


def _require_fitting_statistics(setup: Setup, errors: int, result: str) -> None:
    """Weights do not record their normalisation. Refuse the data's own if a usual one halves the errors."""
    for mean, std in _USUAL_STATISTICS:
        if len(mean) not in (1, setup.batches.channels):
            continue
        sample = replace(setup.batches, statistics=(mean, std)).sample(IMAGES)
        predictions, labels = setup.logits.predict(setup.model, sample)
        fewer = int((labels != predictions).sum())
        if fewer < errors / 2 - math.sqrt(errors):  # the root is a margin for chance
            raise PruneError(
                f"{result}, when they are normalised by their own statistics. With --mean {some(mean, 3, ',')} --std "
                f"{some(std, 3, ',')} it gets {1 - fewer / len(labels):.0%}. Pass those that it was trained with."
            )
    warn("Images are normalised by their own statistics. Pass --mean and --std if the model was trained with others.")


def _swapped_classes(labels: Tensor, predictions: Tensor, classes: list[str]) -> list[str]:
    """Find classes that are taken for one another in a cycle. A weak model instead takes many classes for a few."""
    taken_for = {}
    for label in labels.unique().tolist():
        given = predictions[labels == label]
        usual = int(given.mode().values)
        if usual != label and len(given) >= MIN_CLASS_IMAGES and (given == usual).float().mean() >= MIN_CONFUSED_SHARE:
            taken_for[label] = usual
    for _ in range(len(taken_for)):  # drop the chains that lead into no cycle
        taken_for = {label: usual for label, usual in taken_for.items() if usual in taken_for}
    return [f"{classes[label]!r} for {classes[usual]!r}" for label, usual in taken_for.items()]
