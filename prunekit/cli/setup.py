"""From a run's settings to its data and model."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from ..errors import PruneError, brief, closest, warn
from ..graph.sandbox import sandbox
from ..layers.adapting import adaptations
from ..surgery.loading import load_state_dict
from . import datasets, folders, models, networks
from .batches import Batches
from .config import Config
from .data import Data
from .measuring import heads


def prepare(config: Config, device: torch.device) -> tuple[nn.Module, Batches]:
    torch.manual_seed(config.seed)
    data = _load(config)
    if config.validation:
        training, validation = data.train.hold_out(0.1)
        data = replace(data, train=training, held_out=validation)
    channels, native_size, _ = data.shape
    classifier = models.build(config.model, channels, len(data.classes), config.width, config.pretrained)
    model = classifier.model.to(device)
    for change in adaptations(model):
        setattr(*change)
    statistics = _statistics(config, classifier, data)
    batches = Batches(data, min(config.batch_size, len(data.train)), native_size, statistics, device, config.seed)

    # Published models get the smallest size at which they run: a stamp blown up to 224 pixels only costs time.
    sizes = [config.size or native_size]
    if classifier.size and not config.size:
        sizes = [size for size in (32, 64) if size >= native_size]
        sizes += [native_size] * (native_size > 64) + [classifier.size]
    for batches.size in sizes:
        try:
            with sandbox(model):
                logits = heads(model.train()(batches.example(2)))[0]
            break
        except Exception as error:
            failure = error
    else:
        raise PruneError(
            f"{config.model} does not run at {batches.size} pixels ({brief(failure)}). Pass another --size."
        )
    if logits.shape != (2, len(data.classes)):
        raise PruneError(
            f"{config.model} gives shape {tuple(logits.shape)} for 2 images, and the data has {len(data.classes)} "
            "classes. Build it with one logit for each class."
        )
    if config.weights:
        load_state_dict(model, config.weights, example=batches.example(2), key=config.weights_key)
    return model, batches


def _statistics(config: Config, classifier: models.Classifier, data: Data) -> models.Statistics:
    if config.mean is None:
        if ":" in config.model and config.weights:
            warn(f"Images are normalised by their own statistics. Pass --mean and --std if {config.model} has its own.")
        return classifier.statistics or data.statistics()
    if len(config.mean) != len(config.std) or len(config.mean) not in (1, 3):
        raise PruneError("--mean and --std need three numbers each, such as 0.485,0.456,0.406, or one each for grey.")
    return config.mean, config.std


def _load(config: Config) -> Data:
    name = config.data.lower().replace("_", "-").replace("cifar-", "cifar").replace("fashionmnist", "fashion-mnist")
    if name in datasets.NAMES:
        return datasets.load(name, config.data_dir)
    folder = Path(config.data).expanduser()
    if not folder.is_dir():
        raise PruneError(f"--data {config.data} is neither a folder nor a known set. {closest(name, datasets.NAMES)}")
    if config.data_dir:
        raise PruneError("--data already names a folder, so leave out --data-dir.")
    return folders.load(folder, config.size or (32 if config.model in networks.NAMES else 224))
