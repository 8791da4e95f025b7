"""The fields of a config, and the model that it describes."""

import copy
import inspect
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ...runtime import is_a, join, stored_tensors
from .models import is_transformers_model, quiet_transformers

Fields = Mapping[str, Any]  # values by path, such as "text_config.hidden_size" or "depths.2"
Shapes = dict[str, tuple[int, ...]]
_PLAIN = (int, float, str, type(None))


def fields_of(config: Any, prefix: str = "") -> dict[str, Any]:
    """Its own and those of the configs inside it. A list is one field."""
    found = dict[str, Any]()
    for name, value in vars(config).items():
        if is_a(value, "PreTrainedConfig"):
            found |= fields_of(value, join(prefix, name))
        elif name.isidentifier() and not name.startswith("_"):
            found[join(prefix, name)] = value
    return found


def is_about_tokens(path: str) -> bool:
    return path.endswith(("_id", "_ids", "_tokens", "architectures"))


def is_size(path: str, value: Any) -> bool:
    """Whether a field with this value could give a size. An `mlp_ratio` is often written as 4.0."""
    is_whole = type(value) is int or (type(value) is float and value.is_integer() and "ratio" in path)
    return is_whole and not is_about_tokens(path)


def field_value(config: Any, path: str) -> Any:
    for step in path.split("."):
        config = config[int(step)] if step.isdigit() else getattr(config, step)
    return config


def assignments(config: Any, fields: Fields) -> Iterator[tuple[Any, str, Any]]:
    """Each as (config, name, value). Make each before asking for the next, since two may be items of one list."""
    for path, value in fields.items():
        *steps, name = path.split(".")
        index, name = (int(name), steps.pop()) if name.isdigit() else (None, name)
        owner = field_value(config, ".".join(steps)) if steps else config
        if index is not None:
            old = getattr(owner, name)
            value = type(old)(value if position == index else item for position, item in enumerate(old))
        yield owner, name, float(value) if type(vars(owner).get(name)) is float else value


def changed_config(config: Any, fields: Fields) -> Any:
    """A new config, as it would be after saving and loading. It raises if the family refuses these values."""
    edited = copy.deepcopy(config)
    for assignment in assignments(edited, fields):
        setattr(*assignment)
    with quiet_transformers(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        loaded = type(config).from_dict(edited.to_dict())
    _copy_options(config, loaded)
    return loaded


def _copy_options(source: Any, target: Any) -> None:
    """Those that are not saved, such as the attention's implementation."""
    for name, value in vars(source).items():
        if name.startswith("_"):
            vars(target)[name] = value
        elif is_a(value, "PreTrainedConfig"):
            _copy_options(value, getattr(target, name))


def is_built_from_config(model: nn.Module) -> bool:
    """Whether it is a model of transformers whose constructor needs nothing but the config."""
    if not is_transformers_model(model):
        return False
    try:
        inspect.signature(type(model)).bind(model.config)
    except TypeError:
        return False
    return True


def on_meta(model: Any, fields: Fields) -> Any:
    """A model of the same class with no weights, from its config with some fields changed."""
    config = changed_config(model.config, fields)
    with quiet_transformers(), warnings.catch_warnings(), torch.random.fork_rng([]), torch.device("meta"):
        warnings.simplefilter("ignore")
        return type(model)(config)


def shapes_of(model: nn.Module) -> Shapes:
    return {key: tuple(tensor.shape) for key, tensor in stored_tensors(model).items()}


def attributes_of(model: nn.Module) -> dict[str, Any]:
    """The numbers, words and lists of them that its modules hold, by path."""
    return {
        join(path, name): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if not name.startswith("_") and name != "training"
        if all(isinstance(item, _PLAIN) for item in (value if isinstance(value, list | tuple) else [value]))
    }


def list_lengths(model: nn.Module) -> dict[str, int]:
    return {path: len(module) for path, module in model.named_modules() if isinstance(module, nn.ModuleList)}


def unfilled(shell: Any, dtype: torch.dtype, /, **options: Any) -> Any:
    """What `from_pretrained` makes of a model on the meta device, buffers included.

    Its weights are never written, so they take neither time nor memory.
    """
    left_out = {*(shell._keys_to_ignore_on_save or ()), *getattr(shell, "all_tied_weights_keys", ())}
    parameters = shell.named_parameters(remove_duplicate=False)
    state = {key: torch.empty(x.shape, dtype=dtype, device="cpu") for key, x in parameters if key not in left_out}
    with quiet_transformers(), torch.random.fork_rng([]):
        model = type(shell).from_pretrained(None, config=shell.config, state_dict=state, dtype=dtype, **options)
    vars(model).pop("_weight_conversions", None)  # those that this load used, which a later save would go by
    return model
