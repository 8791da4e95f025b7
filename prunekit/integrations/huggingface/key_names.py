"""Convert the keys of a saved folder to those of the model's `state_dict()`.

For some families, transformers renames tensors when it saves them, or splits them, as with Mixtral's experts. This
runs the same conversions as its own loader, which would refuse pruned shapes.
"""

import copy
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ...errors import PruneError, brief
from ...layers.removed import PREFIX
from ...layers.rules import SIZE_PREFIX
from ...runtime import find_attribute, require


def is_marker(key: str) -> bool:
    """Whether the key is that of a buffer which prunekit adds, to record a size or a removed block."""
    return key.rpartition(".")[2].startswith((SIZE_PREFIX, PREFIX))


def has_place(model: nn.Module, key: str) -> bool:
    """Whether the model has this tensor or, for a marker, the module that would hold it."""
    if is_marker(key):
        return isinstance(find_attribute(model, key.rpartition(".")[0]), nn.Module)
    return isinstance(find_attribute(model, key), Tensor)


def with_own_keys(model: Any, saved: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the state under the model's own keys, and for each of those a key that it was saved under."""
    if not (loading := getattr(require("transformers", "huggingface"), "core_model_loading", None)):
        return dict(saved), {key: key for key in saved}  # before version 5 the names are the same
    transforms = require("transformers.conversion_mapping", "huggingface").get_model_conversion_mapping(model)
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    state, sources, pending, prefix = {}, dict[str, str](), dict[str, Any](), f"{model.base_model_prefix}."
    for key in sorted(saved, key=loading.dot_natural_key):  # experts are stacked in this order
        new, pattern = loading.rename_source_key(key, renamings, converters)
        # A folder may hold the base model alone, or a model with a head around it.
        names = (name for x in (new, key) for name in (x, prefix + x, x.removeprefix(prefix)))
        name = next((name for name in names if has_place(model, name)), key)
        sources[name] = key
        if pattern is None or not name.endswith(new.removeprefix(prefix)) or is_marker(key):
            state[name] = saved[key]
            continue
        if name not in pending:
            pending[name] = copy.deepcopy(next(each for each in converters if pattern in each.source_patterns))
        pending[name].add_tensor(name, key, pattern, saved[key])
    for name, converter in pending.items():
        try:
            results = converter.convert(name, model=model, config=model.config)
        except Exception as error:
            raise PruneError(
                f"`{sources[name]}` and the tensors beside it do not make up `{name}` ({brief(error)}). "
                "Save the model again with pk.save_pretrained."
            ) from error
        state |= {key: value[0] if isinstance(value, list) else value for key, value in results.items()}
        sources |= dict.fromkeys(results, sources[name])

    own = model.state_dict()
    obsolete = [*(model._keys_to_ignore_on_load_unexpected or ()), r"(position_ids|inv_freq)$"]
    state = {k: x for k, x in state.items() if has_place(model, k) or not any(re.search(old, k) for old in obsolete)}
    unsaved = (key for key in model._keys_to_ignore_on_save or () if key in own and not is_marker(key))
    return {key: own[key] for key in unsaved} | state, sources
