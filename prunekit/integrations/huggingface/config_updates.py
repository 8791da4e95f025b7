"""Keep a Hugging Face model's config, and what it saves, in step with its shapes."""

from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ...errors import PruneError, brief
from ...layers.rules import SIZE_PREFIX
from ...runtime import find_attribute, is_a, join, stored_tensors
from ...surgery.journal import Journal
from ...surgery.loading.checkpoints import SAME_MODEL
from ...surgery.loading.resizing import Extras
from ...surgery.plan import Cut
from .adapters import saving_whole
from .alignment_heads import follow_alignment_heads
from .configs import (
    Fields,
    assignments,
    attributes_of,
    fields_of,
    is_about_tokens,
    is_built_from_config,
    is_size,
    list_lengths,
    on_meta,
    shapes_of,
)
from .keys import is_marker
from .models import is_transformers_model
from .saving import CONFIG, GUARDED_FIELD

UNSAVED = "_keys_to_ignore_on_save"
Layers = Mapping[str, Collection[int]]  # by the path of a ModuleList


def note_resized(journal: Journal, model: nn.Module) -> None:
    """From now on, `save_pretrained` must write all that a fresh model would lack."""
    for module in model.modules():
        if getattr(module, UNSAVED, None):
            journal.assign(module, UNSAVED, set())
    for assignment in saving_whole(model):
        journal.assign(*assignment)


def set_fields(journal: Journal, model: Any, fields: Fields) -> None:
    """The config then tells the sizes that were recorded in buffers, so a folder needs none of those."""
    for assignment in assignments(model.config, fields):
        journal.assign(*assignment)
    journal.assign(model, UNSAVED, {key for key in stored_tensors(model) if SIZE_PREFIX in key})


def drop_layers(journal: Journal, model: nn.Module, layers: Layers) -> None:
    for path, gone in layers.items():
        holder = model.get_submodule(path)
        kept = (layer for index, layer in enumerate(holder._modules.values()) if index not in gone)
        journal.assign(holder, "_modules", OrderedDict((str(index), layer) for index, layer in enumerate(kept)))


def follow_attributes(journal: Journal, model: nn.Module, before: nn.Module, after: nn.Module) -> None:
    """Set those that differ between two models on the meta device, such as a head count or a layer's index."""
    old = attributes_of(before)
    for path, value in attributes_of(after).items():
        owner, _, name = path.rpartition(".")
        if path in old and old[path] != value and name in vars(module := find_attribute(model, owner) or nn.Module()):
            journal.assign(module, name, value)


@dataclass
class SavedConfig(Extras):
    """The config that lies beside a checkpoint, if there is one."""

    fields: Fields | None

    def resizing(self, journal: Journal, model: nn.Module, state: Mapping[str, Any]) -> AbstractContextManager[None]:
        return _following_config(journal, model, self.fields, state)

    def after_resize(self, journal: Journal, model: nn.Module, cuts: Sequence[Cut]) -> None:
        follow_alignment_heads(journal, model, cuts, are_known=False)
        note_resized(journal, model)


@contextmanager
def _following_config(journal: Journal, model: Any, saved: Fields | None, state: Mapping[str, Any]) -> Iterator[None]:
    """Resize the model inside. If a folder's config describes its smaller weights, the model takes those sizes too."""
    shapes = {key: tuple(x.shape) for key, x in state.items() if isinstance(x, Tensor) and not is_marker(key)}
    fields, after = _other_sizes(model.config, saved) if saved and is_transformers_model(model) else {}, None
    _require_same_kind(model, saved or {}, {})
    if fields and GUARDED_FIELD not in (saved or {}) and is_built_from_config(model) and not _describes(model, shapes):
        try:
            before, after = on_meta(model, {}), on_meta(model, fields)
        except Exception as error:  # each family refuses a size in its own way
            raise PruneError(
                f"{type(model).__name__} cannot be built with the sizes in {CONFIG} ({brief(error)}). {SAME_MODEL}"
            ) from error
    if after is None or not _describes(after, shapes):
        yield
        _require_same_kind(model, saved or {}, fields)
        return
    lengths = list_lengths(model)
    layers = {path: range(n, lengths[path]) for path, n in list_lengths(after).items() if n < lengths.get(path, 0)}
    drop_layers(journal, model, layers)
    yield
    own = shapes_of(model)
    for key, shape in shapes_of(after).items():
        if key not in shapes and own.get(key, shape) != shape and all(own[key]):
            raise PruneError(f"`{key}` has shape {shape} by the folder's config, and {own[key]} here. {SAME_MODEL}")
    follow_attributes(journal, model, before, after)
    for assignment in saving_whole(model):  # it may have lost layers alone
        journal.assign(*assignment)
    set_fields(journal, model, fields)


def _require_same_kind(model: Any, saved: Fields, others: Fields) -> None:
    """Another family, or the same weights in other heads, can have the same keys and shapes."""
    if not is_transformers_model(model):
        return
    kinds = [each.get("model_type") for each in (saved, *saved.values()) if isinstance(each, dict)]
    own = fields_of(model.config)
    faults = [(path, x, own[path]) for path, x in others.items() if "head" in path and own.get(path) is not None]
    if any(kinds) and model.config.model_type not in kinds:
        faults.insert(0, ("model_type", kinds[0], model.config.model_type))
    for path, theirs, ours in faults[:1]:
        raise PruneError(f"{CONFIG} has {path}={theirs!r}, and this model has {ours!r}. {SAME_MODEL}")


def _other_sizes(config: Any, saved: Fields, prefix: str = "") -> dict[str, Any]:
    """The sizes and lists in which a saved config differs."""
    found = dict[str, Any]()
    for name, value in saved.items():
        own = vars(config).get(name)
        if is_a(own, "PreTrainedConfig") and isinstance(value, dict):
            found |= _other_sizes(own, value, join(prefix, name))
        elif is_size(name, value) or (isinstance(value, list) and not is_about_tokens(name)):
            found |= {join(prefix, name): value} if value != (list(own) if isinstance(own, tuple) else own) else {}
    return found


def _describes(model: nn.Module, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """The empty tensors of a removed block fit any shape. A tied tensor need be saved only once."""
    own = model.state_dict(keep_vars=True)
    saved = {id(own[key]) for key in shapes.keys() & own.keys()}
    fits = all(key in own and (own[key].shape == shape or not all(shape)) for key, shape in shapes.items())
    return fits and all(id(x) in saved for key, x in own.items() if isinstance(x, nn.Parameter))
