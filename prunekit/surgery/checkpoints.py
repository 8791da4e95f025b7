"""Find a model's weights in what a user saved."""

import argparse
import os
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch

from ..errors import PruneError, brief, some
from ..rules import SIZE_PREFIX
from ..utils import plain_name, require
from .blocks import skips_in

SAME_MODEL = "Build the model as it was before pruning."
ADAPTERS_ALONE = (
    "holds adapters alone, which say nothing of how their base was pruned. "
    "Save the whole model with pk.save_pretrained. Adapters of a model that was not pruned load with PEFT."
)


def read_weights(path: str | os.PathLike) -> Any:
    """A file from `torch.save` or safetensors, told apart by content."""
    try:
        with open(path, "rb") as file:
            if file.read(9)[8:] != b"{":
                file.seek(0)
                with torch.serialization.safe_globals([argparse.Namespace]):  # training scripts save their options
                    return torch.load(file, map_location="cpu", weights_only=True)
        return require("safetensors.torch").load_file(path)
    except PruneError:
        raise
    except OSError as error:
        raise PruneError(f"Cannot read {os.fspath(path)}: {error.strerror or error}. Check the path.") from error
    except Exception as error:
        raise PruneError(
            f"{os.fspath(path)} holds no plain weights ({brief(error)[:120]}). "
            "Write it with torch.save(model.state_dict(), path) or with safetensors."
        ) from error


def find_weights(own: Mapping[str, Any], state: Any, key: str | None) -> dict[str, Any]:
    """The state dict, under plain names. It may be one entry of a training checkpoint."""
    if not _is_table(state):
        raise PruneError(f"state must be a state dict or the path of one, not {type(state).__name__}.")
    names = {plain_name(name): name for name in own}
    if key is not None and not _is_table(state.get(key)):
        raise PruneError(f"The checkpoint has no state dict under {key!r}. Its keys are {some(state)}.")
    found = _unprefixed(state if key is None else state[key], names)
    if found.keys().isdisjoint(names):
        parts = {name: _unprefixed(part, names) for name, part in found.items() if _is_table(part)}
        parts = {name: part for name, part in parts.items() if not part.keys().isdisjoint(names)}
        if len(parts) > 1:
            raise PruneError(
                f"The checkpoint holds weights for this model under {' and '.join(map(repr, parts))}. Choose one with "
                f"key={next(iter(parts))!r}, or with --weights-key on the command line."
            )
        found = next(iter(parts.values()), found)
    return found


def match_keys(own: Mapping[str, Any], found: Mapping[str, Any]) -> "OrderedDict[str, Any]":
    """The state under the model's own keys."""
    names = {plain_name(name): name for name in own}
    values = OrderedDict((names[name], value) for name, value in found.items() if name in names)

    # safetensors stores a tied tensor once.
    stored = {id(own[name]) for name in values}
    missing = [name for name in own if id(own[name]) not in stored and not name.endswith("num_batches_tracked")]
    missing = [name for name in missing if SIZE_PREFIX not in name]  # release 1 recorded no sizes
    extra = [name for name in found if name not in names]
    if restored := skips_in(missing):
        raise PruneError(
            f"This model has lost `{next(iter(restored))}`, which the state dict still has. Load it into a fresh model."
        )
    if missing and found and all("lora_" in name for name in found):
        raise PruneError(f"The state dict {ADAPTERS_ALONE}")
    if missing or extra:
        faults = [f"{how} {some(keys)}" for how, keys in (("lacks", missing), ("has unknown keys", extra)) if keys]
        raise PruneError(f"The state dict {' and '.join(faults)}. {SAME_MODEL}")
    return values


def _is_table(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(key, str) for key in value)


def _unprefixed(state: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """Without what compile and DataParallel add to the keys."""
    found = {plain_name(key): value for key, value in state.items()}
    while found and found.keys() - names.keys() and all(key.startswith("module.") for key in found):
        found = {key.removeprefix("module."): value for key, value in found.items()}
    return found
