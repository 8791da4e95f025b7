"""Measures a language model for the report of `prunekit llm`: its perplexity, its speed and a sample of its writing."""

import math
import time
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

BATCH_TOKENS = 512  # their logits take 0.3 GiB with the largest vocabularies
NEW_TOKENS, TIMINGS = 32, 3  # the fastest of that many generations counts
MAX_LOSS = 700  # its exponential is still a finite number


def in_batches(rows: Tensor) -> tuple[Tensor, ...]:
    return rows.split(max(BATCH_TOKENS // rows.shape[1], 1))


def loss(model: Any, rows: Tensor) -> Tensor:
    """The mean loss of predicting each next token. A model's own may include other terms, such as a router's."""
    rows = rows.to(model.device)
    logits = model(input_ids=rows, use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1).float(), F.pad(rows[:, 1:], (0, 1), value=-100).flatten())


@torch.no_grad()
def mean_loss(model: Any, rows: Tensor) -> float:
    mean = sum(loss(model, part).item() * len(part) for part in in_batches(rows)) / len(rows)
    return mean if mean < MAX_LOSS else MAX_LOSS


@torch.no_grad()
def evaluate(model: Any, tokenizer: Any, rows: Tensor, prompt: Tensor) -> dict[str, Any]:
    prompt = prompt.to(model.device)
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": NEW_TOKENS, "do_sample": False}
    options["pad_token_id"] = tokenizer.pad_token_id or tokenizer.eos_token_id or 0
    sample, seconds = model.generate(prompt, repetition_penalty=1.2, **options)[0, prompt.shape[1] :], []
    for _ in range(TIMINGS):
        start = time.perf_counter()
        model.generate(prompt, min_new_tokens=NEW_TOKENS, **options).cpu()
        seconds.append(time.perf_counter() - start)
    return {
        "perplexity": math.exp(mean_loss(model, rows)),
        "params": model.num_parameters(),
        "tokens_per_second": NEW_TOKENS / min(seconds),
        "sample": tokenizer.decode(sample, skip_special_tokens=True),
    }


def prompt_tokens(tokenizer: Any, text: str) -> Tensor:
    if not tokenizer.chat_template:
        return tokenizer(text, return_tensors="pt").input_ids
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": text}], tokenize=False, add_generation_prompt=True
    )
    return tokenizer(chat, return_tensors="pt", add_special_tokens=False).input_ids
