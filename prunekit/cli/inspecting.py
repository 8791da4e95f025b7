"""`prunekit inspect` builds a model, and prints what can be pruned in it and why the rest cannot."""

import argparse
import re

import torch

from ..errors import ExampleError, PruneError, brief
from ..layers import adapting
from ..pruner import Pruner
from . import models
from .flags import at_least


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a name that `prunekit run` knows, or package.module:factory")
    add("--input-shape", "--shape", nargs="+", metavar="N", help="such as 1,3,224,224 or 3x224x224")
    add("--tokens", action="store_true", help="the input holds token numbers, not floats")
    add("--classes", type=at_least(1, int), default=10, help="for a model by name, or a factory that asks (10)")
    add("--blocks", action="store_true", help="list the residual blocks too")
    add("--adapt", action="store_true", help="apply pk.adapt first")


def inspect(model: str, input_shape: list[str] | None, tokens: bool, classes: int, adapt: bool, blocks: bool) -> None:
    shape = _parse_shape(input_shape) if input_shape else None
    if ":" in model:
        if shape is None:
            raise PruneError("A model of your own needs --input-shape, such as --input-shape 1,3,224,224.")
        network = models.call_factory(model, classes)
    else:
        classifier = models.build(model, shape[-3] if shape and len(shape) > 2 else 3, classes)
        network, size = classifier.model, classifier.size or 32
        shape = shape or [classifier.channels, size, size]
    if adapt:
        adapting.adapt(network)
    parameter = next(network.parameters(), torch.zeros(()))
    failures = []
    for full in (shape, [1, *shape]):  # people give a shape with its batch size or without
        example = torch.ones(full, dtype=torch.long).to(parameter.device) if tokens else torch.randn(full).to(parameter)
        try:
            summary = Pruner(network, None, example, blocks=blocks).summary()
        except PruneError as error:
            failures.append(error)
        else:
            print(f"{model} on an input of shape {tuple(full)}\n\n{summary}")
            return
    if isinstance(failures[0], ExampleError) and (cause := failures[0].__cause__):
        raise PruneError(
            f"{model} does not run on shape {tuple(shape)} ({brief(cause)}). Check --input-shape and --tokens."
        )
    raise failures[0]


def _parse_shape(words: list[str]) -> list[int]:
    parts = re.split(r"[\sx,]+", " ".join(words).lower().strip("()[], "))
    if not all(part.isdecimal() and int(part) for part in parts):
        raise PruneError(f"Cannot read the shape {' '.join(words)!r}. Write positive sizes, such as 1,3,224,224.")
    return [int(part) for part in parts]
