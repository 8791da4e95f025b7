"""Bring a Hugging Face model's config, attributes and way of saving into line with its new shapes.

These run after a cut (`constraints.py`) and after a load (`saved_config.py`). The journal can undo every change.
"""

from collections import OrderedDict
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from torch import nn

from ...layers.experts import RemainingInDict, RemainingInList, remaining
from ...layers.rules import SIZE_PREFIX
from ...runtime import find_attribute, stored_tensors
from ...surgery.journal import Journal
from .adapters import mark_pruned
from .config_fields import Fields, set_fields
from .meta_models import Outline
from .models import is_sentence_model, is_transformers_model
from .saving import save_pretrained

_UNSAVED = "_keys_to_ignore_on_save"


def mark_resized(journal: Journal, model: nn.Module) -> None:
    """Make `save_pretrained` write everything, since a fresh model can no longer supply what it would leave out."""
    for module in model.modules():
        if getattr(module, _UNSAVED, None):
            journal.assign(module, _UNSAVED, set())
    mark_pruned(journal, model)
    for holder in (module for module in model.modules() if is_sentence_model(type(module))):
        for inner in filter(is_transformers_model, holder.children()):  # the holder's `save` calls this method
            journal.assign(inner, "save_pretrained", partial(save_pretrained, inner))


def update_config(journal: Journal, model: Any, fields: Fields, before: Outline, after: Outline) -> None:
    """Write fields into the config, and set the attributes that change with them, such as a head count."""
    for path in before.changed_attributes(after):
        owner, _, name = path.rpartition(".")
        module = find_attribute(model, owner)
        if module and name in vars(module):
            journal.assign(module, name, after.attributes[path])
    set_fields(model.config, fields, journal.assign)
    # The config now gives the sizes that prunekit recorded in buffers, so a folder needs none of those.
    journal.assign(model, _UNSAVED, {key for key in stored_tensors(model) if SIZE_PREFIX in key})


def delete_layers(journal: Journal, model: nn.Module, layers: Mapping[str, Collection[int]]) -> None:
    """Delete items of ModuleLists, given by the list's path, and renumber the rest."""
    for path, removed in layers.items():
        holder = model.get_submodule(path)
        kept = (layer for index, layer in enumerate(holder._modules.values()) if index not in removed)
        journal.assign(holder, "_modules", OrderedDict((str(index), layer) for index, layer in enumerate(kept)))


def delete_experts(journal: Journal, model: nn.Module) -> None:
    """Delete the removed experts from their lists. The others then have the keys that a smaller model gives them."""
    for holder in [module for module in model.modules() if isinstance(module, RemainingInList | RemainingInDict)]:
        journal.assign(holder, "_modules", OrderedDict(zip(holder._modules, remaining(holder), strict=False)))
        journal.assign(holder, "__class__", type(holder).__bases__[1])
