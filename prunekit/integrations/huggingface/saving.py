"""`pk.save_pretrained`, which writes a Hugging Face folder for a model of any widths.

If the config describes the model, transformers writes an ordinary folder. Otherwise the folder also gets a manifest of
shapes for `pk.from_pretrained`, and its config gets a guard that stops plain transformers from loading it.
"""

import inspect
import json
import os
import re
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ...errors import PruneError, brief, closest
from ...runtime import is_a, require
from ...runtime.replacing import replacing_files
from ...runtime.wrappers import Wrappers
from .key_names import is_marker
from .meta_models import is_built_from_config, on_meta, shapes_of
from .models import base_name, is_transformers_model, saves_adapters_alone

MANIFEST, FORMAT, VERSION = "prunekit.json", "prunekit.pretrained", 1
CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
# As the value of these fields, this text makes transformers and PEFT refuse the folder, and they quote it.
GUARD = "This model is pruned to widths that its config cannot describe. Load it with prunekit.from_pretrained."
GUARDED_FIELD, GUARDED_ADAPTER_FIELD = "transformers_weights", "peft_type"
_OPTIONS = ("max_shard_size", "safe_serialization", "state_dict", "variant")
_WEIGHTS = r"(model{}(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index{}\.json|adapter_model\.(safetensors|bin))"


def save_pretrained(model: nn.Module, folder: str | os.PathLike, **options: Any) -> None:
    """Save a Hugging Face model of any widths, for `pk.from_pretrained`.

    Where the config describes the model, as with `fit_config=True`, the folder is an ordinary one. Otherwise plain
    transformers refuses it. A PEFT model is saved whole, since its adapters fit only the pruned base.

    Args:
        model: A model of transformers, or a PEFT model.
        folder: Where to write. Weights from an earlier save are replaced, and other files stay. If the process is
            killed, the folder holds the earlier model or this one.
        **options: Those of the model's own `save_pretrained`, such as `max_shard_size`.

    Raises:
        PruneError: If the model is of another kind, or cannot be written. The folder's files are then as they were.

    Examples:
        >>> def share(model, tokenizer):
        ...     pk.save_pretrained(model, "small", max_shard_size="2GB")
        ...     tokenizer.save_pretrained("small")
    """
    require("transformers", "huggingface")
    wrappers = Wrappers(model)
    model, folder = wrappers.model, Path(folder).expanduser()
    if not is_transformers_model(model) and not saves_adapters_alone(model):
        raise PruneError(
            f"pk.save_pretrained takes a model of transformers or PEFT, not a {type(model).__name__}. "
            "Save its state_dict(), and load that with pk.load_state_dict."
        )
    if wrappers.sharded and options.get("state_dict") is None:
        raise PruneError("This model is sharded. Gather its full state dict, and pass that as `state_dict`.")
    if options.get("push_to_hub"):
        raise PruneError("pk.save_pretrained only writes a folder. Upload that with huggingface_hub.upload_folder.")
    known = [*inspect.signature(type(model).save_pretrained).parameters, *_OPTIONS]  # type: ignore[attr-defined]
    if unknown := sorted(options.keys() - known):
        raise PruneError(f"Unknown option {unknown[0]!r}. {closest(unknown[0], known)}")
    if any(is_a(module, "BaseTunerLayer") and module.merged for module in model.modules()):
        raise PruneError(
            "This model's adapters are merged, and would count twice once loaded. "
            "Call unmerge_adapter() first, or save what merge_and_unload() returns."
        )
    if not options.pop("is_main_process", True):
        return
    try:
        with replacing_files(folder, partial(_is_saved_file, options.get("variant"))) as new:
            _write(model, new, options)
            for file in new.iterdir():  # safetensors lets only the owner read
                file.chmod(new.stat().st_mode & 0o666)
    except PruneError:
        raise
    except Exception as error:
        raise PruneError(
            f"Cannot save the model to {folder}: {brief(error)}. Check the path and the options."
        ) from error


def save_with_base(model: Any, save_directory: str | os.PathLike, *arguments: Any, **options: Any) -> None:
    """Stands in for the `save_pretrained` of a pruned model with adapters, which would write the adapters alone.

    Pickled models name this function.
    """
    if saves_adapters_alone(model):
        save_pretrained(model, save_directory, **options)
    else:
        type(model).save_pretrained(model, save_directory, *arguments, **options)


def _write(model: Any, folder: Path, options: dict[str, Any]) -> None:
    base = model.get_base_model() if is_a(model, "PeftModel") else model
    dense = shapes_of(on_meta(base, {})) if is_built_from_config(base) else {}
    given = options.pop("state_dict", None)
    state = dict(model.state_dict() if given is None else given)
    shapes = {key: tuple(x.shape) for key, x in state.items() if isinstance(x, Tensor)}
    unsaved = getattr(model, "_keys_to_ignore_on_save", None) or ()
    is_described = all(dense.get(key) == shape or (is_marker(key) and key in unsaved) for key, shape in shapes.items())
    if is_described and not saves_adapters_alone(model):
        return type(model).save_pretrained(model, folder, state_dict=state, **options)

    _write_weights(state, folder, options)
    prefix = next(path for path, module in model.named_modules() if module is base)
    before = {key: dense.get(base_name(key).removeprefix(f"{prefix}.")) for key in shapes}
    manifest = {"format": FORMAT, "version": VERSION, "shapes": shapes}
    manifest["dense_shapes"] = {key: shape for key, shape in before.items() if shape}
    if saves_adapters_alone(model):
        manifest["adapters"] = _write_adapters(model, state, folder)
    if is_transformers_model(base):
        base.config.save_pretrained(folder)
        added = {"architectures": [type(base).__name__], "dtype": str(base.dtype).removeprefix("torch.")}
        _write_json(folder / CONFIG, json.loads((folder / CONFIG).read_bytes()) | added | {GUARDED_FIELD: GUARD})
        if base.can_generate():
            base.generation_config.save_pretrained(folder)
        if base.is_remote_code():
            require("transformers.dynamic_module_utils").custom_object_save(base, folder)
    _write_json(folder / MANIFEST, manifest)


def _write_adapters(model: Any, state: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Write PEFT's own files, and return the manifest's entry from which `from_pretrained` rebuilds the adapters."""
    is_wrapped = is_a(model, "PeftModel")
    active = model.active_adapters if is_wrapped else model.active_adapters()
    _write_json(folder / ADAPTER_CONFIG, {GUARDED_ADAPTER_FIELD: GUARD, "base_model_name_or_path": None})
    if is_wrapped:  # the Trainer takes a PeftModel's best weights from this file alone
        alone = require("peft", "peft").get_peft_model_state_dict(model, state, active[0], save_embedding_layers=False)
        copies = {key: tensor.contiguous().clone() for key, tensor in alone.items()}
        require("safetensors.torch", "huggingface").save_file(copies, folder / "adapter_model.safetensors")
    configs = {name: config.to_dict() for name, config in model.peft_config.items()}
    return {"configs": configs, "active": active, "wrapped": is_wrapped}


def _write_weights(state: dict[str, Any], folder: Path, options: dict[str, Any]) -> None:
    """Write shards under the keys of `state_dict()`, since a family's conversions assume the widths of its config."""
    variant = f".{options['variant']}" if options.get("variant") else ""
    distinct = dict[Any, str]()
    for key, tensor in state.items():  # a tied tensor is stored once
        distinct.setdefault((tensor.data_ptr(), tensor.shape, tensor.stride()) if tensor.numel() else key, key)
    state = {key: state[key] for key in distinct.values()}
    split = require("huggingface_hub", "huggingface").split_torch_state_dict_into_shards(
        state,
        filename_pattern=f"model{variant}{{suffix}}.safetensors",
        max_shard_size=options.get("max_shard_size", "50GB"),
    )
    for name, keys in split.filename_to_tensors.items():
        shard = {key: state[key].contiguous() for key in keys}
        require("safetensors.torch", "huggingface").save_file(shard, folder / name, {"format": "pt"})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        _write_json(folder / f"model.safetensors.index{variant}.json", index)


def _write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=1, default=sorted), "utf-8")  # an adapter's config holds sets


def _is_saved_file(variant: str | None, name: str) -> bool:
    """Whether a save owns this file. A stale one, such as a single file beside new shards, would be loaded instead."""
    suffix = re.escape(f".{variant}") if variant else ""
    return name in (MANIFEST, ADAPTER_CONFIG) or bool(re.fullmatch(_WEIGHTS.format(suffix, suffix), name))
