"""From a run's settings to its data and model."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from ..errors import PruneError, brief, closest
from ..graph.sandbox import sandbox
from ..layers.adapting import adaptations
from ..surgery.loading import load_state_dict
from . import datasets, folders, models, networks
from .batches import Batches
from .config import Config
from .data import Data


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
    statistics = classifier.statistics or data.statistics()
    batches = Batches(data, min(config.batch_size, len(data.train)), native_size, statistics, device, config.seed)

    # Published models get the smallest size at which they run: a stamp blown up to 224 pixels only costs time.
    sizes = [config.size or native_size]
    if classifier.size and not config.size:
        sizes = [size for size in (32, 64) if size >= native_size]
        sizes += [native_size] * (native_size > 64) + [classifier.size]
    for batches.size in sizes:
        try:
            with sandbox(model):
                model.train()(batches.example(2))
            break
        except Exception as error:
            failure = error
    else:
        raise PruneError(
            f"{config.model} does not run at {batches.size} pixels ({brief(failure)}). Pass another --size."
        )
    if config.weights:
        load_state_dict(model, config.weights, example=batches.example(2))
    return model, batches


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
