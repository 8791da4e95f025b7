"""`pk.from_pretrained`, which loads a Hugging Face folder of any widths.

It builds the model that the config describes with empty weights, adds any adapters, and then shrinks and fills it as
`pk.load_state_dict` does.
"""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...errors import PruneError, brief
from ...runtime import require, stored_tensors
from ...surgery.journal import Journal
from ..loading import load_checkpoint
from .adapters import PRUNED, mark_pruned
from .checkpoints import Checkpoint, read_json
from .meta_models import with_empty_weights
from .models import is_sentence_model, quiet_transformers
from .saving import CONFIG, GUARDED_FIELD, MANIFEST
from .sentence_transformers import load_sentence_model

_GENERATION = "generation_config.json"
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")


def from_pretrained(kind: Any, folder: str | os.PathLike, **options: Any) -> Any:
    """Load a Hugging Face model of any widths, in eval mode. No layer starts from random weights.

    Args:
        kind: An auto class such as `AutoModelForCausalLM`, the model's own class, or `SentenceTransformer`.
        folder: What `pk.save_pretrained`, the model's own `save_pretrained` or the Trainer wrote, or its name on the
            Hub.
        **options: Those of `kind.from_pretrained`, such as `dtype` and `attn_implementation`.

    Returns:
        The model, with its generation config and any PEFT adapters.

    Raises:
        PruneError: If the folder is damaged, or holds another kind of model. It names the file and the tensor.

    Examples:
        >>> def load():
        ...     return pk.from_pretrained(transformers.AutoModelForCausalLM, "small", dtype="bfloat16")
    """
    transformers = require("transformers", "huggingface")
    hub = {name: options.pop(name) for name in _HUB_OPTIONS if name in options}
    if isinstance(kind, type) and is_sentence_model(kind):
        return load_sentence_model(kind, _local_folder(folder, hub), options)
    if not isinstance(kind, type) or not (hasattr(kind, "from_config") or hasattr(kind, "config_class")):
        raise PruneError(f"The first argument must be a model class such as AutoModelForCausalLM, not {kind!r}.")
    for name in ("ignore_mismatched_sizes", "output_loading_info", "state_dict"):
        if options.get(name):
            raise PruneError(f"pk.from_pretrained loads every tensor of the folder, or fails. Leave out `{name}`.")
    folder = _local_folder(folder, hub) / options.pop("subfolder", "")
    saved = Checkpoint.read(folder, options.pop("variant", None))
    classes = read_json(folder / CONFIG).get("architectures") or []
    options.pop("is_trainable", None)  # adapters always are
    dtype = options.pop("dtype", None) or options.pop("torch_dtype", None) or "auto"
    if options.get("quantization_config"):
        raise PruneError("pk.from_pretrained cannot quantise while it loads. Quantise the loaded model.")
    generation = options.pop("generation_config", None)
    if has_generation := (folder / _GENERATION).exists():
        read_json(folder / _GENERATION)  # transformers would not say what is wrong with it
    try:
        with torch.random.fork_rng([]):
            model = base = _build_dense(transformers, kind, folder, dtype, options)
            if base.can_generate() and has_generation:
                generation = generation or transformers.GenerationConfig.from_pretrained(folder)
            if adapters := saved.manifest.get("adapters"):
                model = _with_adapters(model, adapters)
    except PruneError:
        raise
    except Exception as error:
        raise PruneError(
            f"{kind.__name__} cannot build a model from the configs in {folder} ({brief(error)}). "
            f"Check the class and the options against {CONFIG}."
        ) from error
    if dtype == "auto" and saved.manifest:  # each tensor keeps the type in which it was saved
        for key, tensor in stored_tensors(model).items():
            tensor.data = tensor.data.to(saved.state.get(key, tensor).dtype)
    try:
        load_checkpoint(model, saved, undo=False)
    except PruneError as error:
        if not classes or any(type(module).__name__ in classes for module in model.modules()):
            raise
        raise PruneError(f"{error} The folder holds a {classes[0]}, so load it as that class.") from error
    if generation and base.can_generate():  # only now, since it describes the pruned model
        base.generation_config = generation
    if adapters:  # the folder holds no base that they could be saved apart from
        mark_pruned(Journal(), model)
    else:  # new adapters will name this folder as their base
        for module in model.modules():
            vars(module).pop(PRUNED, None)
    return model.eval()


def _local_folder(folder: str | os.PathLike, options: dict[str, Any]) -> Path:
    if (path := Path(folder).expanduser()).is_dir():
        return path
    remedy = "Pass the folder that the model was saved to."
    if not isinstance(folder, str) or folder.count("/") != 1 or path.parent.is_dir():
        raise PruneError(f"{path} is not a folder. {remedy}")
    download = require("huggingface_hub", "huggingface").snapshot_download
    try:
        return Path(download(folder, allow_patterns=["*.json", "*.safetensors", "*.py"], **options))
    except Exception as error:
        raise PruneError(f"{path} is not a folder, nor a model on the Hub ({brief(error)}). {remedy}") from error


def _build_dense(transformers: Any, kind: Any, folder: Path, dtype: Any, options: dict[str, Any]) -> Any:
    trust, is_auto = {"trust_remote_code": options.pop("trust_remote_code", None)}, hasattr(kind, "from_config")
    if (config := options.pop("config", None)) is None:
        reader = transformers.AutoConfig if is_auto else kind.config_class
        config, options = reader.from_pretrained(folder, return_unused_kwargs=True, **options, **trust)
    vars(config).pop(GUARDED_FIELD, None)
    options.pop("name_or_path", None)
    with quiet_transformers(), torch.device("meta"):
        shell = kind.from_config(config, **trust) if is_auto else kind(config)
    dtype = (config.dtype or torch.float32) if dtype == "auto" else dtype
    model = with_empty_weights(shell, getattr(torch, dtype) if isinstance(dtype, str) else dtype, **options)
    model.name_or_path = model.config.name_or_path = str(folder)
    return model


def _with_adapters(model: Any, adapters: dict[str, Any]) -> nn.Module:
    peft = require("peft", "peft")
    for name, values in adapters["configs"].items():
        # Some ways to start an adapter decompose the base's weights, which are not there yet.
        fresh = {"init_lora_weights": True} if values.get("init_lora_weights") not in (None, False) else {}
        try:
            config = peft.PeftConfig.from_peft_type(**(values | fresh))
        except (KeyError, TypeError, ValueError) as error:
            raise PruneError(
                f"{MANIFEST} describes adapter {name!r} wrongly ({brief(error)}). Save it again."
            ) from error
        if not adapters["wrapped"]:
            model.add_adapter(config, name)
        elif isinstance(model, peft.PeftModel):
            model.add_adapter(name, config)
        else:
            model = peft.get_peft_model(model, config, adapter_name=name)
    if len(adapters["configs"]) > 1:
        (model.base_model if adapters["wrapped"] else model).set_adapter(adapters["active"])
        if adapters["wrapped"]:
            model.active_adapter = adapters["active"][0]
    return model
