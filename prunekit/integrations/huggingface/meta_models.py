"""Build the model that a config describes on the meta device, where it costs no memory, and read its structure.

Comparing such models is how prunekit learns what a config field does, for any family.
"""

import inspect
import warnings
from typing import Any, NamedTuple

import torch
from torch import nn

from ...runtime import join, stored_tensors
from .config_fields import Fields, changed_config, config_errors
from .models import is_transformers_model, quiet_transformers

Shapes = dict[str, tuple[int, ...]]  # by the tensor's key


class Outline(NamedTuple):
    """The structure of a model, apart from its weights."""

    shapes: Shapes
    attributes: dict[str, Any]  # the numbers and strings that its modules hold, and lists of them, by path
    lengths: dict[str, int]  # of its ModuleLists, by path

    @classmethod
    def of(cls, model: nn.Module) -> "Outline":
        outline = cls(shapes_of(model), {}, {})
        for path, module in model.named_modules():
            if isinstance(module, nn.ModuleList):
                outline.lengths[path] = len(module)
            for name, value in vars(module).items():
                items = value if isinstance(value, list | tuple) else [value]
                is_plain = all(isinstance(item, int | float | str | None) for item in items)
                if is_plain and not name.startswith("_") and name != "training":
                    outline.attributes[join(path, name)] = value
        return outline

    @classmethod
    def with_fields(cls, model: Any, fields: Fields) -> "Outline | None":
        """The outline of `on_meta(model, fields)`, or None if the family refuses these values."""
        try:
            return cls.of(on_meta(model, fields))
        except config_errors():
            return None

    def changed_dims(self, other: "Outline") -> list[tuple[str, int]]:
        pairs = ((key, shape, other.shapes.get(key, shape)) for key, shape in self.shapes.items())
        return [(key, dim) for key, old, new in pairs for dim, n in enumerate(old) if new[dim : dim + 1] != (n,)]

    def changed_attributes(self, other: "Outline") -> list[str]:
        return [path for path, value in self.attributes.items() if other.attributes.get(path, value) != value]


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
    """Build a model of the same class with no weights, from its config with these fields changed."""
    config = changed_config(model.config, fields)
    with quiet_transformers(), warnings.catch_warnings(), torch.random.fork_rng([]), torch.device("meta"):
        warnings.simplefilter("ignore")
        return type(model)(config)


def shapes_of(model: nn.Module) -> Shapes:
    return {key: tuple(tensor.shape) for key, tensor in stored_tensors(model).items()}


def with_empty_weights(shell: Any, dtype: torch.dtype, /, **options: Any) -> Any:
    """Turn a model on the meta device into one on the CPU, through `from_pretrained` so that its buffers are right.

    Its weights are allocated but never written, so they take neither time nor memory.
    """
    left_out = {*(shell._keys_to_ignore_on_save or ()), *getattr(shell, "all_tied_weights_keys", ())}
    parameters = shell.named_parameters(remove_duplicate=False)
    state = {key: torch.empty(x.shape, dtype=dtype, device="cpu") for key, x in parameters if key not in left_out}
    with quiet_transformers(), torch.random.fork_rng([]):
        model = type(shell).from_pretrained(None, config=shell.config, state_dict=state, dtype=dtype, **options)
    vars(model).pop("_weight_conversions", None)  # a later save would reverse the conversions of this load
    return model
