"""Use the config.json beside a checkpoint while `pk.load_state_dict` resizes a model.

If that config describes the saved weights, as after `fit_config=True`, the model takes on its sizes and layer counts.
Otherwise it only serves to refuse a checkpoint of another kind of model, which may have the same keys and shapes.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ...errors import PruneError, brief
from ...runtime import is_a, join
from ...surgery.journal import Journal
from ...surgery.loading.checkpoints import SAME_MODEL
from ...surgery.loading.resizing import Extras
from ...surgery.plan import Cut
from .adapters import mark_pruned
from .alignment_heads import renumber_alignment_heads
from .config_fields import Fields, fields_of, is_about_tokens, is_size
from .key_names import is_marker
from .meta_models import Outline, Shapes, is_built_from_config, on_meta, shapes_of
from .model_updates import delete_layers, mark_resized, update_config
from .models import is_transformers_model
from .saving import CONFIG, GUARDED_FIELD


@dataclass
class SavedConfig(Extras):
    saved: Fields  # the content of config.json, or nothing if there is no such file

    @contextmanager
    def resizing(self, journal: Journal, model: Any, state: Mapping[str, Any]) -> Iterator[Collection[str]]:
        if not self.saved or not is_transformers_model(model):
            yield ()
            return
        _require_same_family(model.config, self.saved)
        shapes = {key: tuple(x.shape) for key, x in state.items() if isinstance(x, Tensor) and not is_marker(key)}
        fields = _differing_sizes(model.config, self.saved)
        may_describe = fields and GUARDED_FIELD not in self.saved and is_built_from_config(model)
        if may_describe and not _has_shapes(model, shapes) and _has_shapes(described := _build(model, fields), shapes):
            before, after, lengths = Outline.of(_build(model, {})), Outline.of(described), Outline.of(model).lengths
            surplus = {path: range(n, lengths[path]) for path, n in after.lengths.items() if n < lengths.get(path, 0)}
            delete_layers(journal, model, surplus)
            yield before.changed_attributes(after)
            _require_unsaved_shapes(shapes_of(model), after.shapes, shapes)
            mark_pruned(journal, model)  # `after_resize` does not run if it has only lost layers
            update_config(journal, model, fields, before, after)
        else:
            yield ()
            _require_same_heads(model.config, fields)

    def after_resize(self, journal: Journal, model: nn.Module, cuts: Sequence[Cut]) -> None:
        renumber_alignment_heads(journal, model, cuts, heads_are_known=False, lost={})
        mark_resized(journal, model)


def _build(model: nn.Module, fields: Fields) -> nn.Module:
    try:
        return on_meta(model, fields)
    except Exception as error:  # each family refuses a size in its own way
        raise PruneError(
            f"{type(model).__name__} cannot be built with the sizes in {CONFIG} ({brief(error)}). {SAME_MODEL}"
        ) from error


def _require_same_family(config: Any, saved: Fields) -> None:
    types = [each.get("model_type") for each in (saved, *saved.values()) if isinstance(each, dict)]
    if any(types) and config.model_type not in types:
        raise PruneError(
            f"{CONFIG} has model_type={types[0]!r}, and this model has {config.model_type!r}. {SAME_MODEL}"
        )


def _require_same_heads(config: Any, differing: Fields) -> None:
    """The same weights can be split into another number of heads."""
    own = fields_of(config)
    for path, value in differing.items():
        if "head" in path and own.get(path) is not None:
            raise PruneError(f"{CONFIG} has {path}={value!r}, and this model has {own[path]!r}. {SAME_MODEL}")


def _require_unsaved_shapes(own: Shapes, described: Shapes, saved: Shapes) -> None:
    """A tensor that the checkpoint lacks, such as a rotary table, was not resized, so it must already fit."""
    for key, shape in described.items():
        if key not in saved and own.get(key, shape) != shape and all(own[key]):
            raise PruneError(f"`{key}` has shape {shape} by the folder's config, and {own[key]} here. {SAME_MODEL}")


def _differing_sizes(config: Any, saved: Fields, prefix: str = "") -> dict[str, Any]:
    """The sizes and lists of a saved config that differ from the model's own."""
    found = dict[str, Any]()
    for name, value in saved.items():
        own = vars(config).get(name)
        is_relevant = is_size(name, value) or (isinstance(value, list) and not is_about_tokens(name))
        if is_a(own, "PreTrainedConfig") and isinstance(value, dict):
            found |= _differing_sizes(own, value, join(prefix, name))
        elif is_relevant and value != (list(own) if isinstance(own, tuple) else own):
            found[join(prefix, name)] = value
    return found


def _has_shapes(model: nn.Module, shapes: Shapes) -> bool:
    """Whether these are the model's shapes. A removed block's empty tensors fit any, and a tied one is needed once."""
    own = model.state_dict(keep_vars=True)
    saved = {id(own[key]) for key in shapes.keys() & own.keys()}
    fits = all(key in own and (own[key].shape == shape or not all(shape)) for key, shape in shapes.items())
    return fits and all(id(x) in saved for x in own.values() if isinstance(x, nn.Parameter))
