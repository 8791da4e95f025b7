"""Takes folders of transformers through the real llama.cpp: conversion to GGUF, Q4_K_M, perplexity and generation.

python benchmarks/llama_cpp.py FOLDER... --text test.txt --converter convert_hf_to_gguf.py --programs llama.cpp/bin

llama-perplexity scores the second half of each row, so transformers is measured in the same way on the same rows.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

LENGTH, ROWS = 256, 16


def output_of(*words):
    done = subprocess.run(
        list(map(str, words)), capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL
    )
    if done.returncode:
        raise SystemExit(done.stderr[-2000:])
    return done.stdout, done.stderr


@torch.no_grad()
def in_transformers(folder, text):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(folder, dtype="float32"),
        AutoTokenizer.from_pretrained(folder),
    )
    rows = tokenizer(text, return_tensors="pt").input_ids[0, : ROWS * LENGTH].view(ROWS, LENGTH)
    if rows[0, 0] == tokenizer.bos_token_id:
        rows[:, 0] = tokenizer.bos_token_id
    losses = [F.cross_entropy(model(row[None]).logits[0, LENGTH // 2 : -1], row[LENGTH // 2 + 1 :]) for row in rows]
    return torch.stack(losses).mean().exp().item()


def measure(folder, given, scratch):
    half, small, text = scratch / "f16.gguf", scratch / "q4.gguf", scratch / "text.txt"
    text.write_text(given.text.read_text("utf-8")[: 20 * ROWS * LENGTH], "utf-8")
    output_of(sys.executable, given.converter, folder, "--outtype", "f16", "--outfile", half)
    log = "".join(output_of(given.programs / "llama-quantize", half, small, "Q4_K_M"))
    fallbacks = re.search(r"\d+ of \d+ tensor\S* required fallback", log)
    print(f"{folder}: perplexity {in_transformers(folder, text.read_text('utf-8')):.2f} in transformers")
    print(f"  {fallbacks[0] if fallbacks else 'no tensor required fallback'}")
    for file in (half, small):
        common = "-m", file, "-t", torch.get_num_threads()
        log = "".join(
            output_of(given.programs / "llama-perplexity", *common, "-f", text, "-c", LENGTH, "--chunks", ROWS)
        )
        options = "-p", "The river", "-n", 64, "--temp", 0, "--repeat-penalty", 1.2, "--ignore-eos", "-no-cnv"
        sample, timing = output_of(given.programs / "llama-completion", *common, *options)
        perplexity, speed = re.search(r"PPL = ([\d.]+)", log)[1], re.findall(r"([\d.]+) tokens per second", timing)[-1]
        print(f"  {file.stem}: {file.stat().st_size / 1e6:.0f} MB, perplexity {perplexity}, {speed} tokens a second")
        print(f"    {sample[:160]!r}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    for name in ("--text", "--converter", "--programs"):
        parser.add_argument(name, type=Path, required=True)
    given = parser.parse_args()
    for folder in given.folders:
        with tempfile.TemporaryDirectory() as scratch:
            measure(folder, given, Path(scratch))
