"""The memory and time of `prune_once` on Llamas with random weights, which lose a fifth of their parameters.

python benchmarks/large_llama.py memory     # a billion weights in bfloat16
python benchmarks/large_llama.py time       # a small one, at ten times the depth and at ten times the tokens
"""

import argparse
import resource
import time
import warnings

import psutil
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import prunekit as pk

LENGTH, GIB = 128, 1 << 30


def llama(hidden, inner, layers, vocabulary, dtype):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary}
    config = LlamaConfig(**sizes, num_attention_heads=hidden // 64, num_key_value_heads=hidden // 128)
    return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def seconds_to_prune(model, tokens, **options):
    rows, start = torch.randint(model.config.vocab_size, (tokens // LENGTH, LENGTH)), time.process_time()
    batches = [{"input_ids": x} for x in rows.split(2)]
    pk.prune_once(model, {"input_ids": rows[:2, :16]}, batches, keep=pk.Params(0.8), fit_config=True, **options)
    return time.process_time() - start


def memory():
    """The peak is that of the process, less what Python and the libraries took before the model was built."""
    seconds_to_prune(llama(128, 256, 1, 100, torch.bfloat16), 1024, refine=0)  # loads the libraries
    before = psutil.Process().memory_info().rss
    model = llama(1536, 4096, 35, 32_000, torch.bfloat16)
    count, seconds = model.num_parameters(), seconds_to_prune(model, 2048, refine=0)
    peak, weights = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before, 2 * count
    print(f"{count:,} weights take {weights / GIB:.2f} GiB. The peak is {peak / weights:.2f} of that; {seconds:.0f} s")


def times():
    seconds_to_prune(llama(128, 256, 1, 100, torch.float32), 1024)
    for layers, tokens in ((2, 8192), (20, 8192), (2, 81_920)):
        seconds = seconds_to_prune(llama(256, 512, layers, 256, torch.float32), tokens, refine=0)
        print(f"{layers} layers, {tokens:,} tokens: {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["memory", "time"])
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", "The batches give too few rows")
    {"memory": memory, "time": times}[parser.parse_args().what]()
