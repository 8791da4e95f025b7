"""From a run's settings to its data and model."""

import itertools
import multiprocessing
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from ..errors import PruneError, brief, closest, some, warn
from ..graph.sandbox import sandbox
from ..layers.adapting import adaptations
from ..surgery.loading import load_state_dict
from . import datasets, folders, models, networks
from .batches import Batches
from .config import Config
from .data import Data
from .images import ImageFiles
from .measuring import heads

PHOTO_SIZE, MOST_WORKERS = 224, 8


def find_data(config: Config) -> Data:
    """A folder's images are listed, but not yet read."""
    data = _find(config)
    if not config.validation:
        return data
    training, validation = data.train.hold_out(0.1)
    return replace(data, train=training, held_out=validation, held_out_from="a tenth of the training data")


def prepare(config: Config, data: Data, device: torch.device) -> tuple[nn.Module, Batches]:
    torch.manual_seed(config.seed)
    colours, files = data.shape[0], data.train.images
    classifier = models.build(config.model, colours, len(data.classes), config.width, config.pretrained)
    model = classifier.model.to(device)
    for change in adaptations(model):
        setattr(*change)
    batches = Batches(data, min(config.batch_size, len(data.train)), 0, ([0.0], [1.0]), device, config.seed)
    _find_input(config, classifier, batches)
    if config.weights:
        load_state_dict(model, config.weights, example=batches.example(2), key=config.weights_key)
    if isinstance(files, ImageFiles):
        files.size = data.held_out.images.size = batches.size
        batches.workers = _default_workers() if config.workers is None else config.workers
        folders.check(data, batches.workers)
    batches.statistics = _statistics(config, classifier, batches)
    return model, batches


def _default_workers() -> int:
    """A worker that is not forked imports the user's script again, which may have no guard against that."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return min(torch.get_num_threads(), MOST_WORKERS) if method == "fork" else 0


def _find_input(config: Config, classifier: models.Classifier, batches: Batches) -> None:
    """Set the first size and number of colours that the model runs on."""
    model, classes, failures = classifier.model, len(batches.data.classes), []
    colours = [classifier.channels, 4 - classifier.channels] if ":" in config.model else [classifier.channels]
    sizes = _sizes(config, classifier, batches.data)
    for batches.colours, batches.size in itertools.product(colours, sizes):
        try:
            with sandbox(model):
                logits = heads(model.train()(batches.example(2)))[0]
            break
        except PruneError:  # an image cannot be read
            raise
        except Exception as error:
            failures.append(error)
    else:
        raise PruneError(
            f"{config.model} does not run at {sizes[-1]} pixels ({brief(failures[len(sizes) - 1])}). "
            "Pass another --size."
        )
    if logits.shape != (2, classes):
        raise PruneError(
            f"{config.model} gives shape {tuple(logits.shape)} for 2 images, and the data has {classes} "
            f"classes ({some(batches.data.classes, 8)}). Check the folders, or build it with one logit for each class."
        )


def _sizes(config: Config, classifier: models.Classifier, data: Data) -> list[int]:
    if config.size:
        return [config.size]
    if ":" in config.model and isinstance(files := data.train.images, ImageFiles):
        return [classifier.size or min(files.typical_side(), PHOTO_SIZE)]
    native = data.shape[1]
    if not classifier.size:
        return [native]
    # Published models get the smallest size at which they run: a stamp blown up to 224 pixels only costs time.
    return [*([size for size in (32, 64) if size >= native] or [native]), classifier.size]


def _statistics(config: Config, classifier: models.Classifier, batches: Batches) -> models.Statistics:
    if config.mean is not None:
        if len(config.mean) != len(config.std) or len(config.mean) not in (1, batches.colours):
            raise PruneError(
                f"{config.model} takes {'grey' if batches.colours == 1 else 'colour'} images here. --mean and --std "
                "need one number each for grey, and three numbers each for colour, such as 0.485,0.456,0.406."
            )
        return config.mean, config.std
    if classifier.statistics and len(classifier.statistics[0]) in (1, batches.colours):
        return classifier.statistics
    if ":" in config.model and config.weights:
        warn(f"Images are normalised by their own statistics. Pass --mean and --std if {config.model} has its own.")
    return batches.pixel_statistics()


def _find(config: Config) -> Data:
    name = config.data.lower().replace("_", "-").replace("cifar-", "cifar").replace("fashionmnist", "fashion-mnist")
    if name in datasets.NAMES:
        if config.splits:
            raise PruneError(
                f"--splits is for a folder, and {name} is a named set. For a folder, pass ./{config.data}."
            )
        return datasets.load(name, config.data_dir)
    folder = Path(config.data).expanduser()
    if not folder.is_dir():
        raise PruneError(f"--data {config.data} is neither a folder nor a known set. {closest(name, datasets.NAMES)}")
    if config.data_dir:
        raise PruneError("--data already names a folder, so leave out --data-dir.")
    return folders.find(folder, config.size or (32 if config.model in networks.NAMES else PHOTO_SIZE), config.splits)
