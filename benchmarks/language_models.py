"""A Llama-style language model loses 30% of the weights in its blocks, with prunekit, OSSCAR and optipfair.

pip install amd-quark optipfair
python benchmarks/language_models.py FOLDER     # with WikiText-2's valid.txt and test.txt

Run one row in each process if its peak memory matters. The peers narrow only the MLPs, which is all that they offer.
"""

import argparse
import resource
import time
from functools import partial
from pathlib import Path

import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import prunekit as pk

REMOVED, LENGTH = 0.3, 128
OSSCAR_MULTIPLE = 128  # it rounds every width to this


def read_rows(file, tokenizer):
    tokens = tokenizer(file.read_text("utf-8")[:600_000], return_tensors="pt").input_ids[0].unfold(0, LENGTH, LENGTH)
    return tokens[torch.randperm(len(tokens), generator=torch.Generator().manual_seed(0))]


@torch.no_grad()
def perplexity(model, rows):
    return torch.stack([model(x, labels=x).loss for x in rows.split(2)]).mean().exp().item()


def block_weights(model):
    """OSSCAR sets a unit's output weights to zero, and such a unit counts as removed."""
    zeroed = sum(int((layer.mlp.down_proj.weight == 0).all(0).sum()) for layer in model.model.layers)
    return sum(p.numel() for p in model.model.layers.parameters()) - 3 * model.config.hidden_size * zeroed


def mlp_width(model):
    """The mean width at which the MLPs alone make up the removed weights."""
    unit = 3 * model.config.hidden_size * len(model.model.layers)
    return model.config.intermediate_size - REMOVED * block_weights(model) / unit


def ours(model, rows, **options):
    keep = pk.Params(count=model.num_parameters() - REMOVED * block_weights(model))
    pk.prune_once(model, {"input_ids": rows[:2, :16]}, [{"input_ids": x} for x in rows.split(4)], keep=keep, **options)


def osscar(model, rows, damping=0.01):
    """To reach the same size despite its rounding, the first and last layers get the next larger width."""
    from quark.torch.algorithm.osscar.osscar import OsscarProcessor
    from quark.torch.pruning.config import OSSCARConfig

    layers, (multiples, rest) = model.model.layers, divmod(mlp_width(model) / OSSCAR_MULTIPLE, 1)
    wider = sorted(range(len(layers)), key=lambda n: min(n, len(layers) - 1 - n))[: round(rest * len(layers))]
    names = {"inside_layer_modules": ["mlp.down_proj"], "mlp_pruning_modules": ["mlp.down_proj"]}
    config = OSSCARConfig(damp_percent=damping, model_decoder_layers="model.layers", **names)
    processor = OsscarProcessor(model, config, torch.utils.data.DataLoader(rows, 4))
    for n, layer in enumerate(layers):
        ratio = 1 - (multiples + (n in wider)) * OSSCAR_MULTIPLE / model.config.intermediate_size
        layer.register_forward_pre_hook(lambda *_, ratio=ratio: setattr(processor, "mlp_pruning_ratio", ratio))
    with torch.no_grad():
        processor.apply()


def optipfair(model, rows, with_data):
    from optipfair import prune_model

    batches = [{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in rows]
    percent = 100 * (1 - mlp_width(model) / model.config.intermediate_size)
    loader = torch.utils.data.DataLoader(batches, 4) if with_data else None
    prune_model(model, pruning_percentage=percent, dataloader=loader, show_progress=False)


ROWS = {
    "optipfair": partial(optipfair, with_data=False),
    "optipfair-data": partial(optipfair, with_data=True),
    "osscar": osscar,
    "fit-alone": partial(ours, refine=0),
    "prunekit": ours,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=32_768)
    parser.add_argument("--rows", nargs="+", default=list(ROWS), choices=list(ROWS))
    given = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(given.model)
    calibration = read_rows(given.folder / "valid.txt", tokenizer)[: given.tokens // LENGTH]
    test = read_rows(given.folder / "test.txt", tokenizer)[:32]
    for row in given.rows:
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
        start, dense, size = time.process_time(), perplexity(model, test), model.num_parameters()
        one_pass, blocks = (time.process_time() - start) * len(calibration) / len(test), block_weights(model)
        others = size - blocks
        start, loaded = time.process_time(), psutil.Process().memory_info().rss
        ROWS[row](model, calibration)
        seconds, peak = time.process_time() - start, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        left = block_weights(model) if row == "osscar" else model.num_parameters() - others
        print(
            f"{row}: perplexity {dense:.1f} to {(pruned := perplexity(model, test)):.1f} ({pruned / dense:.3f} times), "
            f"{1 - left / blocks:.1%} removed, {seconds:.0f} s ({seconds / one_pass:.1f} forward passes), "
            f"{(peak - loaded) / 2**30:.1f} GiB more",
            flush=True,
        )
