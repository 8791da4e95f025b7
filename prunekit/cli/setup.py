"""From a run's settings to its data and model."""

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
from . import datasets, folders, models, networks
from .batches import Batches
from .config import Config
from .data import Data
from .images import WHITE_OF_16_BITS, ImageFiles
from .listing import picture_folders
from .logits import Logits
from .workers import Workers

PHOTO_SIZE = 224
MIN_BRIGHTNESS = 0.25  # data of 14 bits or fewer stay below this share of a 16-bit range


class Start(NamedTuple):
    """What a run starts from."""

    model: nn.Module
    batches: Batches
    trained: bool
    digest: str | None  # of the weights, unless they are random or published


def find_data(config: Config) -> Data:
    """A folder's images are listed, but not yet read."""
    data = _find(config)
    data = data if config.mirror is None else replace(data, mirrors=config.mirror)
    return data.for_validation() if config.validation else data


def prepare(config: Config, data: Data, device: torch.device, workers: Workers) -> Start:
    torch.manual_seed(config.seed)
    classifier = models.build(config.model, data.shape[0], len(data.classes), config.width, config.pretrained)
    model = _adapted(classifier.model.to(device))
    batch_size, logits = min(config.batch_size, len(data.train)), Logits(len(data.classes), config.logits or ())
    batches = Batches(data, batch_size, 0, ([0.0], [1.0]), device, config.seed, workers=workers, logits=logits)
    _find_input(config, classifier, batches)
    if config.weights:
        load_state_dict(model, config.weights, example=batches.example(2), key=config.weights_key)
    for split in (data.train, data.held_out):
        if isinstance(split.images, ImageFiles):
            split.images.size = batches.size
    given = _given_statistics(config, classifier, batches)
    _check_images(config, batches, rescaled=not given)
    batches.statistics, batches.statistics_are_measured = given or batches.pixel_statistics(), not given
    trained = config.trained
    if trained is None:
        trained = bool(config.weights) or (":" in config.model and _factory_loads_weights(config, model, batches))
    return Start(model, batches, trained, _digest(model) if trained or config.weights else None)


def _adapted(model: nn.Module) -> nn.Module:
    for change in adaptations(model):
        setattr(*change)
    return model


def _factory_loads_weights(config: Config, model: nn.Module, batches: Batches) -> bool:
    """Build the model again from other random numbers. If it answers the same, its weights were loaded."""
    with _OtherRandomNumbers():
        twin = models.call_factory(config.model, len(batches.data.classes))
    if twin is model:
        raise PruneError(
            f"{config.model} is built only once, which hides whether it is trained. Pass --trained or --no-trained."
        )

    @torch.no_grad()
    def answers(network: nn.Module) -> Tensor:
        torch.manual_seed(config.seed)  # some models keep dropout on in eval mode
        images = batches.example(1)
        return batches.logits(network.eval()(torch.cat([images, torch.randn_like(images)])))

    ours, theirs = answers(model), answers(_adapted(twin.to(batches.device)))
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


def _check_images(config: Config, batches: Batches, rescaled: bool) -> None:
    """A 16-bit file does not say how many of its bits are used. That matters unless the data set their own scale."""
    data = batches.data
    count, brightest = folders.check(data, batches.workers)
    all_are_rescaled = rescaled and count == len(data.train) + len(data.held_out)
    if count and brightest < MIN_BRIGHTNESS and not config.white and not all_are_rescaled:
        raise PruneError(
            f"The {count:,} images with more than 8 bits a channel reach only {brightest * WHITE_OF_16_BITS:.4g} of "
            f"{WHITE_OF_16_BITS}, so they would be nearly black. Pass the value that is white as --white, such as "
            "4095 for 12-bit data or 1 for floats."
        )


def _find_input(config: Config, classifier: models.Classifier, batches: Batches) -> None:
    """Set the first size and number of colours that the model runs on."""
    model, failures = classifier.model, []
    colours = [classifier.channels, 4 - classifier.channels] if ":" in config.model else [classifier.channels]
    sizes = _sizes(config, classifier, batches.data)
    for batches.colours, batches.size in itertools.product(colours, sizes):
        try:
            with sandbox(model):
                return batches.logits.check(model.train()(batches.example(2)))
        except (RuntimeError, ValueError, AssertionError) as error:  # how layers refuse a shape
            raise_if_out_of_memory(error)
            failures.append(error)
    raise PruneError(
        f"{config.model} does not run at {sizes[-1]} pixels ({brief(failures[len(sizes) - 1])}). Pass another --size."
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


def _given_statistics(config: Config, classifier: models.Classifier, batches: Batches) -> models.Statistics | None:
    if config.mean is not None:
        if len(config.mean) != len(config.std) or len(config.mean) not in (1, batches.colours):
            raise PruneError(
                f"{config.model} takes {'grey' if batches.colours == 1 else 'colour'} images here. --mean and --std "
                "need one number each for grey, and three numbers each for colour, such as 0.485,0.456,0.406."
            )
        return config.mean, config.std
    if classifier.statistics and len(classifier.statistics[0]) in (1, batches.colours):
        return classifier.statistics
    return None


def _find(config: Config) -> Data:
    name = config.data.lower().replace("_", "-").replace("cifar-", "cifar").replace("fashionmnist", "fashion-mnist")
    if name in datasets.NAMES:
        own = f"For a folder, pass --data ./{config.data}."
        for flag in (flag for flag in ("splits", "class_level", "white") if getattr(config, flag)):
            raise PruneError(f"--{flag.replace('_', '-')} is for a folder, and {name} is a named set. {own}")
        if not config.data_dir and Path(config.data).is_dir() and picture_folders(Path(config.data)):
            raise PruneError(
                f"{config.data} is both a named set and a folder of images. {own} For the set, rename that."
            )
        if config.workers:
            warn(f"--workers has no effect on {name}, whose images are already in memory.")
        return datasets.load(name, config.data_dir)
    folder = Path(config.data).expanduser()
    if not folder.is_dir():
        raise PruneError(f"--data {config.data} is neither a folder nor a known set. {closest(name, datasets.NAMES)}")
    if config.data_dir:
        raise PruneError("--data already names a folder, so leave out --data-dir.")
    size = config.size or (32 if config.model in networks.NAMES else PHOTO_SIZE)
    return folders.find(folder, size, config.splits, config.class_level, config.white)
