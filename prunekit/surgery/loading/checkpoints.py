"""Finds a model's state dict in what a user saved, and matches its keys to the model's, for `resizing`."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from ...errors import PruneError, some
from ...layers.rules import SIZE_PREFIX
from ...runtime import join, plain_name
from ..blocks import skips_in
from .plain_data import has_skipped

MAX_NESTING = 3  # how many dicts and lists deep a state dict is looked for
SAME_MODEL = "Build the model as it was before pruning."
ADAPTERS_ALONE = (
    "holds adapters alone, which say nothing of how their base was pruned. "
    "Save the whole model with pk.save_pretrained. Adapters of a model that was not pruned load with PEFT."
)


def find_weights(own: Mapping[str, Any], state: Any, key: str | None) -> "OrderedDict[str, Any]":
    """Find the state dict that fits `own`, the model's. It may be an entry of a checkpoint, or the keys under a prefix.

    The result's keys have no prefixes. It keeps the `_metadata` that torch gave it, whose keys may still have them.
    """
    if not _is_dict(state) and not (isinstance(state, list | tuple) and any(map(_is_dict, state))):
        raise PruneError(f"state must be a state dict or the path of one, not {type(state).__name__}.")
    names = {plain_name(name): name for name in own}
    parts = dict(_parts_that_fit(state, names, "", MAX_NESTING))
    if key is not None:
        parts = {name: part for name, part in parts.items() if f"{name}.".startswith(f"{key}.")}
        keys = list(state) if _is_dict(state) else range(len(state))
        state = state[key] if key in keys else None
        if not _is_dict(state) and not parts:
            raise PruneError(f"The checkpoint has no state dict under {key!r}. Its keys are {some(keys)}.")
    if len(parts) > 1:
        raise PruneError(
            f"The checkpoint holds weights for this model under {' and '.join(map(repr, parts))}. Choose one with "
            f"key={next(iter(parts))!r}, or with --weights-key on the command line."
        )
    found = next(iter(parts.values()), None) or _unprefixed(state if _is_dict(state) else {}, names)
    if found.keys().isdisjoint(names):  # the error will list its keys
        return found
    weights = {name: x for name, x in found.items() if name in names or isinstance(x, Tensor) or "_extra_state" in name}
    return _with_metadata(found, weights)


def _parts_that_fit(value: Any, names: Mapping[str, str], path: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield each state dict in `value` that has keys of the model, with its path."""
    entries = dict(zip(map(str, range(len(value))), value, strict=True)) if isinstance(value, list | tuple) else value
    if not _is_dict(entries):
        return
    if not (table := _unprefixed(entries, names)).keys().isdisjoint(names):
        yield path, table
        return
    # A prefix is found from the model's last weight, and counts if most of the model's keys lie under it.
    last = next((name for name in reversed(list(names)) if name.endswith("weight")), "")
    for prefix in (key.removesuffix(last) for key in table if key.endswith(f".{last}")):
        part = {key.removeprefix(prefix): x for key, x in table.items() if key.startswith(prefix)}
        if 2 * len(part.keys() & names) > len(names):
            yield join(path, prefix[:-1]), _with_metadata(table, part)
    if depth:
        for name, entry in entries.items():
            yield from _parts_that_fit(entry, names, join(path, name), depth - 1)


def match_keys(own: Mapping[str, Any], found: Mapping[str, Any]) -> "OrderedDict[str, Any]":
    """Put the state under the model's own keys. Raises if a key is missing or unknown."""
    names = {plain_name(name): name for name in own}
    values = OrderedDict((names[name], value) for name, value in found.items() if name in names)
    for name, value in values.items():
        if has_skipped(value):
            raise PruneError(
                f"`{name}` holds an object that is not built while loading. "
                "Allow its class with torch.serialization.add_safe_globals, or save it as plain values."
            )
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
    if missing and not extra and not any(isinstance(own[name], nn.Parameter) for name in missing):
        raise PruneError(
            f"The state dict lacks {some(missing)}, though it has every parameter. "
            "Save the buffers too, with the whole model.state_dict()."
        )
    if missing or extra:
        faults = [f"{how} {some(keys)}" for how, keys in (("lacks", missing), ("has unknown keys", extra)) if keys]
        raise PruneError(f"The state dict {' and '.join(faults)}. {SAME_MODEL}")
    return values


def _is_dict(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(key, str) for key in value)


def _unprefixed(state: Mapping[str, Any], names: Mapping[str, str]) -> "OrderedDict[str, Any]":
    """The state without the prefixes that compile and DataParallel add to its keys."""
    found = {plain_name(key): value for key, value in state.items()}
    while found and found.keys() - names.keys() and all(key.startswith("module.") for key in found):
        found = {key.removeprefix("module."): value for key, value in found.items()}
    return _with_metadata(state, found)


def _with_metadata(source: Mapping[str, Any], entries: Mapping[str, Any]) -> "OrderedDict[str, Any]":
    """The entries, with the metadata of the state dict that they came from."""
    state = OrderedDict(entries)
    vars(state)["_metadata"] = getattr(source, "_metadata", None)
    return state
