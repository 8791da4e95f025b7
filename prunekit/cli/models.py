"""Builds the classifier that `--model` names: one of `networks`, of torchvision or of timm, or the user's own."""

import inspect
import os
import pkgutil
import sys
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..errors import PruneError, brief, closest
from ..runtime import require
from . import networks
from .data.batches import Statistics

IMAGENET: Statistics = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
_CLASS_COUNT_ARGUMENTS = ("num_classes", "n_classes", "classes", "num_labels")


@dataclass
class Classifier:
    model: nn.Module
    channels: int
    size: int | None = None  # the image size that it was designed for
    statistics: Statistics | None = None  # what its pretrained weights expect


def build(name: str, channels: int, classes: int, width: float = 1.0, pretrained: bool = False) -> Classifier:
    """A name without the prefix `torchvision/` or `timm/` is looked up in `networks`, then torchvision, then timm."""
    if ":" in name:
        if pretrained or width != 1:
            raise PruneError(f"{name} builds the model itself. Leave out --pretrained and --width.")
        model = call_factory(name, classes)
        made_by_timm = (part for part in model.modules() if isinstance(getattr(part, "pretrained_cfg", None), dict))
        part = next(made_by_timm, None)
        return replace(_described_by_timm(part), model=model) if part else Classifier(model, channels)
    if name in networks.NAMES:
        if pretrained:
            raise PruneError(
                f"The small-image {name} has no pretrained weights. Pass --weights FILE, or a name such as "
                "torchvision/vgg16 or timm/resnet18.a1_in1k."
            )
        model = networks.build(name, channels, classes, width)
        return Classifier(model.to(memory_format=torch.channels_last), channels)
    library, _, short = name.rpartition("/")
    torchvision = require("torchvision.models")
    known = torchvision.list_models(torchvision)
    is_torchvision = library in ("", "torchvision") and short in known
    if not is_torchvision and not (library in ("", "timm") and require("timm").is_model(short)):
        raise PruneError(
            f"Unknown model {name!r}. {closest(short, [*networks.NAMES, *known, *require('timm').list_models()])}"
        )
    if width != 1:
        raise PruneError(f"--width applies to {', '.join(networks.NAMES)} only. Leave it out for {name}.")
    try:
        if is_torchvision:
            return _from_torchvision(short, classes, pretrained)
        return _described_by_timm(require("timm").create_model(short, pretrained=pretrained, num_classes=classes))
    except Exception as error:
        remedy = "Check the name and the connection, or pass --weights FILE" if pretrained else "Check the name"
        raise PruneError(f"Cannot build {name}: {brief(error)}. {remedy}.") from error


def _from_torchvision(name: str, classes: int, pretrained: bool) -> Classifier:
    models = require("torchvision.models")
    weights = models.get_model_weights(name).DEFAULT
    transform = weights.transforms()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # GoogLeNet and Inception announce a new initialisation
        source = models.get_model(name, weights=weights) if pretrained else None
        options: dict[str, Any] = {"transform_input": True} if getattr(source, "transform_input", False) else {}
        model = models.get_model(name, num_classes=classes, **options)
    if source:  # copy all but the classifier, which has another number of classes
        own = model.state_dict()
        own.update({k: value for k, value in source.state_dict().items() if k in own and own[k].shape == value.shape})
        model.load_state_dict(own)
    statistics = (list(transform.mean), list(transform.std)) if pretrained else IMAGENET
    return Classifier(model, 3, transform.crop_size[0], statistics)


def _described_by_timm(model: Any) -> Classifier:
    config = model.pretrained_cfg
    channels, size, _ = config.get("input_size", (3, 224, 224))
    mean, std = config.get("mean", IMAGENET[0]), config.get("std", IMAGENET[1])
    return Classifier(model, channels, size, (list(mean), list(std)))


def call_factory(name: str, classes: int) -> nn.Module:
    """Call `package.module:name` or `folder/file.py:name`, with the number of classes if it requires that."""
    module, _, attribute = name.rpartition(":")
    file = Path(module).expanduser() if module.endswith(".py") else None
    folders = [str(file.absolute().parent), os.getcwd()] if file else [os.getcwd()]  # as under `python`
    sys.path[:0] = folders
    try:
        if file and not file.samefile(inspect.getfile(pkgutil.resolve_name(file.stem))):
            raise ImportError(f"another module is named {file.stem}, so rename the file")
        model = found = pkgutil.resolve_name(f"{file.stem}:{attribute}" if file else name)
        if not isinstance(found, nn.Module):
            required = (each for each in inspect.signature(found).parameters.values() if each.default is each.empty)
            model = found(**{each.name: classes for each in required if each.name in _CLASS_COUNT_ARGUMENTS})
    except (Exception, SystemExit) as error:  # a training script may parse our arguments as it is imported
        raise PruneError(
            f"Cannot build {name}: {brief(error)}. Name a module that imports from here with no side effects, and a "
            "function or class in it that needs no argument but num_classes, as in models.detector:build."
        ) from error
    finally:
        for folder in folders:
            sys.path.remove(folder)
    if not isinstance(model, nn.Module):
        raise PruneError(f"{name} returned {type(model).__name__}. It must return a torch.nn.Module.")
    return model
