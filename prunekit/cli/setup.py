"""Turns the settings of a run into its data and its model, and makes the two fit each other.

`run` calls `find_data` and then `prepare`, and hands the resulting `Setup` to a `Job`.
"""

import hashlib
import itertools
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..errors import PruneError, brief, closest, warn
from ..graph.tracing.sandbox import sandbox
from ..integrations.loading import load_state_dict
from ..layers.adapting import adaptations
from ..runtime.devices import raise_if_out_of_memory
from . import models, networks
from .config import Config
from .data import datasets, folders
from .data.batches import Batches, Statistics
from .data.images import WHITE_OF_16_BITS, ImageFiles
from .data.listing import image_folders
from .data.splits import Data
from .data.workers import Workers
from .logits import Logits

PHOTO_SIZE = 224  # the documented default of --size for a folder
MIN_BRIGHTNESS = 0.25  # data of 14 bits or fewer stay below this share of a 16-bit range


class Setup(NamedTuple):
    model: nn.Module
    batches: Batches
    logits: Logits
    trained: bool
    digest: str | None  # identifies the weights for --resume, unless they are random or published
    statistics_are_measured: bool  # true if neither a flag nor the model gave a normalisation


def find_data(config: Config) -> Data:
    name = config.data.lower().replace("_", "-").replace("cifar-", "cifar").replace("fashionmnist", "fashion-mnist")
    folder = Path(config.data).expanduser()
    if name in datasets.NAMES:
        data = _named_data(config, name)
    elif not folder.is_dir():
        raise PruneError(f"--data {config.data} is neither a folder nor a known set. {closest(name, datasets.NAMES)}")
    elif config.data_dir:
        raise PruneError("--data already names a folder, so leave out --data-dir.")
    else:
        size = config.size or (32 if config.model in networks.NAMES else PHOTO_SIZE)
        data = folders.load(folder, size, config.splits, config.class_level, config.white)
    data = data if config.mirror is None else replace(data, mirrors=config.mirror)
    return data.for_validation() if config.validation else data


def _named_data(config: Config, name: str) -> Data:
    advice = f"For a folder, pass --data ./{config.data}."
    for flag in ("splits", "class_level", "white"):
        if getattr(config, flag):
            raise PruneError(f"--{flag.replace('_', '-')} is for a folder, and {name} is a named set. {advice}")
    if not config.data_dir and Path(config.data).is_dir() and image_folders(Path(config.data)):
        raise PruneError(f"{config.data} is a named set and also a folder of images. {advice} For the set, rename it.")
    if config.workers:
        warn(f"--workers has no effect on {name}, whose images are already in memory.")
    return datasets.load(name, config.data_dir)


def prepare(config: Config, data: Data, device: torch.device, workers: Workers) -> Setup:
    torch.manual_seed(config.seed)
    classifier = models.build(config.model, data.image_shape[0], len(data.classes), config.width, config.pretrained)
    model, logits = _adapted(classifier.model.to(device)), Logits(len(data.classes), config.logits or ())
    batches = Batches(data, min(config.batch_size, len(data.train)), device, config.seed, workers, size=0)
    _fit_input_shape(config, classifier, batches, logits)
    if config.weights:
        load_state_dict(model, config.weights, example=batches.example(2), key=config.weights_key)
    for split in (data.train, data.held_out):
        if isinstance(split.images, ImageFiles):
            split.images.size = batches.size
    statistics = _given_statistics(config, classifier, batches.channels)
    _check_images(config, batches, is_rescaled=not statistics)
    batches.statistics = statistics or batches.measure_statistics()
    trained = config.trained
    if trained is None:
        trained = bool(config.weights) or (":" in config.model and _loads_weights(config, model, batches, logits))
    digest = _digest(model) if trained or config.weights else None
    return Setup(model, batches, logits, trained, digest, not statistics)


def _adapted(model: nn.Module) -> nn.Module:
    for change in adaptations(model):
        setattr(*change)
    return model


def _loads_weights(config: Config, model: nn.Module, batches: Batches, logits: Logits) -> bool:
    """Call the factory again with other random numbers. If the outputs are the same, it loads its weights."""
    with _OtherRandomNumbers():
        twin = models.call_factory(config.model, len(batches.data.classes))
    if twin is model:
        raise PruneError(
            f"{config.model} is built only once, which hides whether it is trained. Pass --trained or --no-trained."
        )

    @torch.no_grad()
    def outputs(network: nn.Module) -> Tensor:
        torch.manual_seed(config.seed)  # some models keep dropout on in eval mode
        images = batches.example(1)
        return logits(network.eval()(torch.cat([images, torch.randn_like(images)])))

    ours, theirs = outputs(model), outputs(_adapted(twin.to(batches.device)))
    # A classifier that starts at zero hides the random layers before it, and gives every image the same answer.
    change, spread = (ours - theirs).abs().max(), (ours[0] - ours[1]).abs().max()
    return bool(change < 1e-3 * spread)


class _OtherRandomNumbers(TorchFunctionMode):
    """Draws a number before each torch call, which changes what a factory gets even if it sets its own seed."""

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        torch.rand(1, device="cpu")
        return function(*args, **(kwargs or {}))


def _digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in (value for value in model.state_dict().values() if isinstance(value, Tensor)):
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _check_images(config: Config, batches: Batches, is_rescaled: bool) -> None:
    """A 16-bit file does not say how many of its bits are used. That matters unless the data set their own scale."""
    peaks = folders.read_all(batches.data, batches.workers)
    all_are_rescaled = is_rescaled and len(peaks) == len(batches.data.train) + len(batches.data.held_out)
    if peaks and max(peaks) < MIN_BRIGHTNESS and not config.white and not all_are_rescaled:
        raise PruneError(
            f"The {len(peaks):,} images with over 8 bits a channel reach only {max(peaks) * WHITE_OF_16_BITS:.4g} of "
            f"{WHITE_OF_16_BITS}, so they would be nearly black. Pass the value that is white as --white, such as "
            "4095 for 12-bit data or 1 for floats."
        )


def _fit_input_shape(config: Config, classifier: models.Classifier, batches: Batches, logits: Logits) -> None:
    """Give `batches` the first size and number of channels that the model runs on."""
    model, failures = classifier.model, []
    other_channels = 1 if classifier.channels == 3 else 3  # a factory does not say whether it takes grey or colour
    all_channels = [classifier.channels, other_channels] if ":" in config.model else [classifier.channels]
    sizes = _sizes_to_try(config, classifier, batches.data)
    for channels, size in itertools.product(all_channels, sizes):
        batches.channels, batches.size = channels, size
        try:
            with sandbox(model):
                return logits.check(model.train()(batches.example(2)))
        except (RuntimeError, ValueError, AssertionError) as error:  # how layers refuse a shape
            raise_if_out_of_memory(error)
            failures.append(error)
    raise PruneError(
        f"{config.model} does not run at {sizes[-1]} pixels ({brief(failures[len(sizes) - 1])}). Pass another --size."
    )


def _sizes_to_try(config: Config, classifier: models.Classifier, data: Data) -> list[int]:
    if config.size:
        return [config.size]
    if ":" in config.model and isinstance(data.train.images, ImageFiles):
        return [classifier.size or min(data.train.images.typical_side(), PHOTO_SIZE)]
    native = data.image_shape[1]
    if not classifier.size:
        return [native]
    # Published models get the smallest size at which they run: a tiny image scaled to 224 pixels only costs time.
    return [*([size for size in (32, 64) if size >= native] or [native]), classifier.size]


def _given_statistics(config: Config, classifier: models.Classifier, channels: int) -> Statistics | None:
    if config.mean is not None:
        if len(config.mean) != len(config.std) or len(config.mean) not in (1, channels):
            raise PruneError(
                f"{config.model} takes {'grey' if channels == 1 else 'colour'} images here. --mean and --std "
                "need one number each for grey, and three numbers each for colour, such as 0.485,0.456,0.406."
            )
        return config.mean, config.std
    if classifier.statistics and len(classifier.statistics[0]) in (1, channels):
        return classifier.statistics
    return None
