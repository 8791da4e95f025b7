"""Read and write the fields of a transformers config by path, such as "text_config.hidden_size" or "depths.2"."""

import copy
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from ...runtime import is_a, join, require
from .models import quiet_transformers

Fields = Mapping[str, Any]  # values by path


def fields_of(config: Any, prefix: str = "") -> dict[str, Any]:
    """The public fields of a config and of the configs nested in it. A list is one field."""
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
    for step in filter(None, path.split(".")):
        config = config[int(step)] if step.isdigit() else getattr(config, step)
    return config


def set_fields(config: Any, fields: Fields, assign: Callable[[Any, str, Any], None] = setattr) -> None:
    """Write the values in place. A list is replaced, not edited, so that a journal's `assign` can undo the change."""
    for path, value in fields.items():
        parent, _, name = path.rpartition(".")
        if name.isdigit():
            old = field_value(config, parent)
            value = type(old)(value if index == int(name) else item for index, item in enumerate(old))
            parent, _, name = parent.rpartition(".")
        owner = field_value(config, parent)
        assign(owner, name, float(value) if type(vars(owner).get(name)) is float else value)


def changed_config(config: Any, fields: Fields) -> Any:
    """A copy with these values, as it would be after saving and loading. It may raise any of `config_errors()`."""
    edited = copy.deepcopy(config)
    set_fields(edited, fields)
    with quiet_transformers(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        loaded = type(config).from_dict(edited.to_dict())
    _copy_unsaved_options(config, loaded)
    return loaded


def config_errors() -> tuple[type[Exception], ...]:
    """What a family's config or constructor raises for values that it does not take. Few check them on purpose."""
    validation = require("huggingface_hub.errors", "huggingface").StrictDataclassError
    by_accident = ArithmeticError, AttributeError, ImportError, LookupError, RuntimeError, TypeError
    return validation, AssertionError, ValueError, *by_accident


def _copy_unsaved_options(source: Any, target: Any) -> None:
    """Saving drops private attributes, such as the choice of attention kernel."""
    for name, value in vars(source).items():
        if name.startswith("_"):
            vars(target)[name] = value
        elif is_a(value, "PreTrainedConfig"):
            _copy_unsaved_options(value, getattr(target, name))
