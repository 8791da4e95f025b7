"""Prune a language model with no training, into a folder that plain transformers loads.

    python recipes/language_model.py text.txt --out small

The text is UTF-8, and should be like what the model will see. Pruning reads its first part, and the perplexity is that
of its last tenth, or of `--test`. Needs prunekit[huggingface].
"""

import argparse
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import prunekit as pk

LENGTH, BATCH, TEST_ROWS, NEW_TOKENS = 128, 4, 32, 48
PROMPT = "In two sentences, what is a river?"


def rows_of(tokenizer, path):
    try:
        text = path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"Cannot read {path} as UTF-8 text: {error}") from error
    tokens = torch.tensor(tokenizer(text[:1_000_000], verbose=False).input_ids, dtype=torch.long)
    if len(tokens) < 10 * LENGTH or "\0" in text:
        raise SystemExit(f"{path} must hold at least {10 * LENGTH:,} tokens of UTF-8 text.")
    return tokens.unfold(0, LENGTH, LENGTH)


def some_of(rows, count):
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:count]]


def loss(model, rows):
    return model(rows, labels=rows).loss


@torch.no_grad()
def report(label, model, tokenizer, rows):
    perplexity = (sum(loss(model, part) * len(part) for part in rows.to(model.device).split(BATCH)) / len(rows)).exp()
    chat, text = [{"role": "user", "content": PROMPT}], PROMPT
    if tokenizer.chat_template:
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    prompt, seconds = tokenizer(text, return_tensors="pt", add_special_tokens=False).to(model.device), []
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "repetition_penalty": 1.2}
    sample = model.generate(**prompt, **options)[0, prompt.input_ids.shape[1] :]
    for _ in range(3):
        start = time.perf_counter()
        model.generate(**prompt, min_new_tokens=NEW_TOKENS, **options).cpu()
        seconds.append(time.perf_counter() - start)
    speed = NEW_TOKENS / min(seconds)
    print(f"{label}: {model.num_parameters():,} parameters, perplexity {perplexity:.1f}, {speed:.1f} tokens a second")
    print(f"  {tokenizer.decode(sample, skip_special_tokens=True)!r}", flush=True)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--test", type=Path, help="another text, to measure the perplexity on")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--out", type=Path, default=Path("small"))
    parser.add_argument("--keep", type=float, default=0.8, help="the share of the parameters")
    parser.add_argument("--rows", type=int, default=64, help=f"of {LENGTH} tokens, to prune with")
    parser.add_argument("--refine", type=int, help="steps after the fit")
    parser.add_argument("--blocks", action="store_true", help="whole layers may go too")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    given = parser.parse_args(arguments)
    if given.out.exists() and (given.out.is_file() or any(given.out.iterdir())):
        raise SystemExit(f"{given.out} is not an empty folder. Pass another --out.")

    tokenizer = AutoTokenizer.from_pretrained(given.model)
    rows = rows_of(tokenizer, given.text)
    seen, unseen = (rows, rows_of(tokenizer, given.test)) if given.test else rows.tensor_split([-(len(rows) // 10)])
    seen, unseen = some_of(seen, given.rows).to(given.device), some_of(unseen, TEST_ROWS)
    model = AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32).to(given.device)
    report("dense", model, tokenizer, unseen)

    start = time.perf_counter()
    options = {"keep": pk.Params(given.keep), "refine": given.refine, "blocks": given.blocks}
    pk.prune_once(model, seen[:2, :16], seen.split(BATCH), loss, fit_config=True, **options)
    model.save_pretrained(given.out)
    tokenizer.save_pretrained(given.out)
    print(f"Pruned in {time.perf_counter() - start:.0f} s, and saved to {given.out}.")

    report("pruned", AutoModelForCausalLM.from_pretrained(given.out).to(given.device), tokenizer, unseen)


if __name__ == "__main__":
    try:
        main()
    except pk.PruneError as error:
        raise SystemExit(error) from error
