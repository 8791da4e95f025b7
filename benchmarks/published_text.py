"""Published text models, pruned with no training.

python benchmarks/published_text.py sst2 FOLDER         # with train.tsv and dev.tsv: a sentence, a tab, a label
python benchmarks/published_text.py wikitext FOLDER     # with WikiText-2's valid.txt and test.txt
"""

import argparse
import time
from pathlib import Path

import torch
import torch.nn.functional as F
import torch_pruning as tp
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import prunekit as pk


def some_of(count, among):
    return torch.randperm(among, generator=torch.Generator().manual_seed(0))[:count]


def sst2(folder, name):
    """Half the MACs, with 512 sentences. The peer narrows the feed-forward layers, which hold two thirds of them."""
    name = name or "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = AutoTokenizer.from_pretrained(name)

    def batches(split, count):
        rows = [line.split("\t") for line in (folder / f"{split}.tsv").read_text("utf-8").splitlines()]
        for part in some_of(count, len(rows)).split(16):
            sentences, labels = zip(*(rows[n] for n in part), strict=True)
            yield dict(tokenizer(list(sentences), padding=True, return_tensors="pt")), torch.tensor([*map(int, labels)])

    def loss(model, batch):
        return F.cross_entropy(model(**batch[0]).logits, batch[1])

    def peer(model, importance):
        narrowed = [m for path, m in model.named_modules() if path.endswith("lin1")]
        whole = [m for m in model.modules() if not [*m.children()] and hasattr(m, "weight") and m not in narrowed]
        options = {"pruning_ratio": 0.76, "ignored_layers": whole, "output_transform": lambda result: result.logits}
        pruner = tp.pruner.BasePruner(model, calibration[0][0], importance, **options)
        for batch in calibration if isinstance(importance, tp.importance.GroupTaylorImportance) else ():
            loss(model, batch).backward()
        pruner.step()

    calibration = list(batches("train", 512))
    ways = {
        "dense": lambda model: None,
        "torch-pruning, magnitude": lambda model: peer(model, tp.importance.GroupMagnitudeImportance()),
        "torch-pruning, Taylor": lambda model: peer(model, tp.importance.GroupTaylorImportance()),
        "prunekit": lambda model: pk.prune_once(model, calibration[0][0], calibration, loss, keep=pk.Macs(0.5)),
    }
    for label, prune in ways.items():
        model, start = AutoModelForSequenceClassification.from_pretrained(name), time.perf_counter()
        dense = pk.count(model, calibration[0][0]).macs
        prune(model)
        seconds, share = time.perf_counter() - start, pk.count(model, calibration[0][0]).macs / dense
        with torch.no_grad():
            right = torch.cat([model.eval()(**x).logits.argmax(1) == y for x, y in batches("dev", 1000)])
        print(f"{label}: {right.float().mean():.2%} at {share:.1%} of the MACs, {seconds:.0f} s", flush=True)


def wikitext(folder, name):
    """30% of the blocks' parameters go, with 8,192 tokens. The residual width stays."""
    name = name or "distilbert/distilgpt2"
    tokenizer = AutoTokenizer.from_pretrained(name)

    def rows(split, count):
        tokens = tokenizer((folder / f"{split}.txt").read_text("utf-8")[:600_000], return_tensors="pt").input_ids[0]
        return tokens.unfold(0, 128, 128)[some_of(count, len(tokens) // 128)]

    def loss(model, x):
        return model(x, labels=x).loss

    @torch.no_grad()
    def perplexity():
        return torch.stack([loss(model, x) for x in test.split(4)]).mean().exp().item()

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    calibration, test = rows("valid", 64), rows("test", 32)
    blocks = sum(p.numel() for key, p in model.named_parameters() if ".h." in key or ".layers." in key)
    keep, whole = pk.Params(count=model.num_parameters() - 0.3 * blocks), [model.get_input_embeddings()]
    dense, start = perplexity(), time.perf_counter()
    pk.prune_once(model, calibration[:2, :16], calibration.split(4), loss, keep=keep, ignore=whole)
    seconds, pruned = time.perf_counter() - start, perplexity()
    print(f"{name}: perplexity {dense:.1f} to {pruned:.1f}, {pruned / dense:.3f} times, {seconds:.0f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["sst2", "wikitext"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", help="another name on the Hugging Face Hub")
    given = parser.parse_args()
    torch.manual_seed(0)
    {"sst2": sst2, "wikitext": wikitext}[given.task](given.folder, given.model)
