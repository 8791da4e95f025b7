"""Prune T5, or another encoder-decoder, with no training and no answers: the dense model writes those.

    python recipes/t5.py sentences.txt --out small

The file has one input a line. Load the result with pk.from_pretrained. Needs prunekit[huggingface].
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import prunekit as pk


def with_answers(model, inputs):
    """A tokenizer's batch feeds only the encoder. `labels` feed the decoder, and -100 marks their padding."""
    answers = model.generate(**inputs, max_new_tokens=48, num_beams=1, do_sample=False)[:, 1:]
    is_end = answers == model.config.eos_token_id
    return {**inputs, "labels": answers.masked_fill(is_end.cumsum(1) > is_end, -100)}


def loss(model, batch):
    return model(**batch).loss


def prune(model, batches, keep=0.75, **options):
    return pk.prune_once(model, batches[0], batches, loss, keep=pk.Macs(keep), **options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sentences", type=Path)
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--prefix", default="translate English to German: ")
    parser.add_argument("--keep", type=float, default=0.75, help="the share of the MACs")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    given = parser.parse_args()
    lines = [given.prefix + x.strip() for x in given.sentences.read_text("utf-8-sig").splitlines() if x.strip()][:512]
    if len(lines) < 32 or given.out.exists():
        parser.error(f"It takes at least 32 lines, and an --out that does not exist. There are {len(lines)} lines.")
    tokenizer, model = AutoTokenizer.from_pretrained(given.model), AutoModelForSeq2SeqLM.from_pretrained(given.model)
    texts = (lines[start : start + 16] for start in range(0, len(lines), 16))
    test, *batches = (
        with_answers(model, tokenizer(x, padding=True, truncation=True, return_tensors="pt")) for x in texts
    )
    prune(model, batches, given.keep)
    pk.save_pretrained(model, given.out)
    tokenizer.save_pretrained(given.out)
    with torch.no_grad():
        same = (model(**test).logits.argmax(-1) == test["labels"])[test["labels"] >= 0].float().mean()
    print(f"On held-out inputs, the pruned model predicts {same:.1%} of the dense model's tokens.")
