"""Make a pruned model with PEFT adapters save itself whole, whether the adapters came before the prune or after it.

PEFT would save the adapters alone, under the name of the dense model, and they would later load onto that.
"""

import importlib.util
from functools import cache, partial

from torch import nn

from ...runtime import is_a
from ...surgery.journal import Journal
from .models import is_transformers_model, saves_adapters_alone
from .saving import save_with_base

PRUNED = "_is_pruned_base"  # the attribute that marks a model which differs from the folder in its `name_or_path`


def mark_pruned(journal: Journal, model: nn.Module) -> None:
    """Replace `save_pretrained` wherever the model has adapters, and mark the model for adapters that come later."""
    _watch_for_adapters()
    for module in model.modules():
        if module is model or is_transformers_model(module):
            journal.assign(module, PRUNED, True)
        if saves_adapters_alone(module) and "save_pretrained" not in vars(module):
            journal.assign(module, "save_pretrained", partial(save_with_base, module))


@cache
def _watch_for_adapters() -> None:
    """`get_peft_model` calls nothing on the model that it wraps, so only torch can tell when that happens."""
    if importlib.util.find_spec("peft"):
        nn.modules.module.register_module_module_registration_hook(_on_new_child)


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    # `add_adapter` and `load_adapter` pass the model to a tuner, and `get_peft_model` then wraps that in a PeftModel.
    is_tuner = name == "model" and is_a(parent, "BaseTuner")
    is_wrapper = name == "base_model" and is_a(parent, "PeftModel")
    if child is None or not (is_tuner or is_wrapper) or not any(vars(x).get(PRUNED) for x in child.modules()):
        return
    if is_wrapper:
        vars(parent)["save_pretrained"] = partial(save_with_base, parent)
        for inner in filter(is_transformers_model, child.modules()):
            if not saves_adapters_alone(inner):  # a pickle of the merged model then needs no prunekit
                vars(inner).pop("save_pretrained", None)
    elif is_transformers_model(child):
        vars(child)["save_pretrained"] = partial(save_with_base, child)
