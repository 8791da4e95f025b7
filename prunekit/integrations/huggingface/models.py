"""Recognise the models and adapters of transformers, PEFT and sentence-transformers, without importing them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from ...runtime import is_a, plain_name, require

# The child in which each of PEFT's wrappers keeps the module that it replaced.
_WRAPPED = {"BaseTunerLayer": "base_layer", "AuxiliaryTrainingWrapper": "original_module"}


def is_transformers_model(module: nn.Module) -> bool:
    return is_a(module, "PreTrainedModel")


def is_sentence_model(kind: type) -> bool:
    return any(base.__module__.startswith("sentence_transformers.") for base in kind.__mro__)


def transformers_models(model: nn.Module) -> list[str]:
    """The paths of the outermost transformers models inside a model."""
    paths: list[str] = []
    for path, module in model.named_modules():
        if is_transformers_model(module) and not any(not outer or path.startswith(f"{outer}.") for outer in paths):
            paths.append(path)
    return paths


def saves_adapters_alone(module: nn.Module) -> bool:
    return is_a(module, "PeftModel") or bool(vars(module).get("_hf_peft_config_loaded"))


def strip_adapters(model: nn.Module) -> None:
    """Replace each PEFT wrapper with the module that it wraps. This cannot be undone, so call it inside a sandbox."""
    for name, child in model.named_children():
        while inner := next((inner for kind, inner in _WRAPPED.items() if is_a(child, kind)), None):
            child = model._modules[name] = child.get_submodule(inner)
        strip_adapters(child)


def base_name(path: str) -> str:
    """What a module or tensor is called in the model without its adapters."""
    return ".".join(step for step in plain_name(path).split(".") if step not in _WRAPPED.values())


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silence transformers' logs and progress bars, for models and configs that the user did not ask for."""
    logging: Any = require("transformers.utils.logging", "huggingface")
    verbosity, shows_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if shows_bars:
            logging.enable_progress_bar()
