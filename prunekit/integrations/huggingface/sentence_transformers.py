"""Loads a pruned model of sentence-transformers for `pk.from_pretrained`. Its modules hold models of transformers."""

import json
import os
from pathlib import Path
from typing import Any

from ...errors import PruneError, brief
from ...surgery.journal import Journal
from ..loading import load_state_dict
from .model_updates import mark_resized
from .models import quiet_transformers, transformers_models
from .saving import GUARDED_FIELD

_MODULES = "modules.json"


def load_sentence_model(kind: Any, folder: Path, options: dict[str, Any]) -> Any:
    """Let the library build the dense model with whatever weights fit, and then shrink and fill it."""
    if not (folder / _MODULES).is_file():
        raise PruneError(f"{folder} has no {_MODULES}. Pass the folder that {kind.__name__}.save wrote.")
    options["model_kwargs"] = {**(options.get("model_kwargs") or {}), "ignore_mismatched_sizes": True}
    options["config_kwargs"] = {**(options.get("config_kwargs") or {}), GUARDED_FIELD: None}
    try:
        with quiet_transformers():
            model = kind(os.fspath(folder), **options)
    except Exception as error:  # each of its modules reads its own files
        raise PruneError(f"{kind.__name__} cannot read {folder} ({brief(error)}). Save the model again.") from error
    for entry in json.loads((folder / _MODULES).read_bytes()):
        module = model.get_submodule(entry["name"])
        for inner in map(module.get_submodule, transformers_models(module)):
            vars(inner.config).pop(GUARDED_FIELD, None)
            load_state_dict(inner, folder / entry["path"])
    mark_resized(Journal(), model)
    return model.eval()
