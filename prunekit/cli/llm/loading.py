"""Loads the model of `prunekit llm`, and refuses one that cannot write text. It runs no code from its folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...errors import PruneError, brief, some
from ...integrations.huggingface.models import quiet_transformers
from ...runtime import require
from ...runtime.devices import raise_if_out_of_memory

MAX_LEAK = 0.02  # later tokens may move the first one's logits by this share, which allows for half precision


def load_config_and_tokenizer(name: str) -> tuple[Any, Any]:
    transformers = require("transformers", "huggingface")
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise PruneError(f"There is no folder {name}. Pass one that transformers saved, or a name on the Hub.")
    with _loading(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    with _loading(name, "If its folder has no tokenizer, save one there with tokenizer.save_pretrained."):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise PruneError(f"{name} is a {config.model_type}, not a causal language model. Prune it with pk.prune_once.")
    if not tokenizer("A river", add_special_tokens=False).input_ids:
        raise PruneError(f"{name} has no tokenizer. Save one in that folder with tokenizer.save_pretrained.")
    return config, tokenizer


def load_model(name: str | Path, dtype: torch.dtype, device: torch.device) -> Any:
    kind = require("transformers", "huggingface").AutoModelForCausalLM
    with _loading(name):
        model, loaded = kind.from_pretrained(name, dtype=dtype, output_loading_info=True, trust_remote_code=False)
        model = model.to(device).eval()
    if missing := sorted(loaded["missing_keys"]):
        raise PruneError(f"{name} has no weights for {some(missing, 3)}. Pass a model that was trained to write text.")
    return model


@torch.no_grad()
def require_causal(model: Any, rows: Tensor) -> None:
    """transformers also loads encoders such as BERT as language models, but they see the token that they predict."""
    tokens, name = rows.flatten().to(model.device), model.name_or_path
    if tokens.max() >= model.get_input_embeddings().num_embeddings:
        raise PruneError(f"The tokenizer of {name} has more tokens than the model. Save the model's own beside it.")
    row, other = tokens[:8], torch.cat([tokens[:1], tokens[-7:]])
    first, second = (model(input_ids=x[None]).logits[0, 0].float() for x in (row, other))
    if not (first - second).std() <= MAX_LEAK * first.std():
        raise PruneError(f"{name} is not a causal language model, or gives NaN. Prune an encoder with pk.prune_once.")


@contextmanager
def _loading(
    name: str | Path, remedy: str = "Pass a folder that transformers saved, or a name on the Hub."
) -> Iterator[None]:
    try:
        with quiet_transformers():
            yield
    except Exception as error:  # the Hub, the files and the family's own code each fail in their own ways
        raise_if_out_of_memory(error, "Loading the model", "Pass --dtype bfloat16, or another --device")
        raise PruneError(
            f"Cannot load {name} as a causal language model with its tokenizer ({brief(error)}). {remedy}"
        ) from error
