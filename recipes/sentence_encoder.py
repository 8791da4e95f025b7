"""Prune a sentence-transformers model with no training, into a folder that the library itself loads.

    python recipes/sentence_encoder.py sentences.txt --out small

The file has one sentence a line, like those that the model will see. Needs sentence-transformers.
"""

import argparse
from pathlib import Path

from sentence_transformers import SentenceTransformer

import prunekit as pk


def embed(model, features):
    """The model also returns its inputs and every token's vector, which need not stay close."""
    return model(features)["sentence_embedding"]


def prune(model, sentences, keep=0.6, **options):
    batches = [model.preprocess(sentences[start : start + 32]) for start in range(0, len(sentences), 32)]
    return pk.prune_once(model, batches[0], batches, keep=pk.Macs(keep), forward=embed, fit_config=True, **options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sentences", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--keep", type=float, default=0.6, help="the share of the MACs")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    given = parser.parse_args()
    lines = [line.strip() for line in given.sentences.read_text("utf-8-sig").splitlines() if line.strip()]
    if len(lines) < 32 or given.out.exists():
        parser.error(f"It takes at least 32 lines, and an --out that does not exist. There are {len(lines)} lines.")
    model, test = SentenceTransformer(given.model, device="cpu"), lines[-len(lines) // 10 :][:500]
    dense = model.encode(test)
    prune(model, lines[: -len(test)][:1024], given.keep)
    model.save(str(given.out))
    pruned = SentenceTransformer(str(given.out)).encode(test)
    print(f"Mean cosine with the dense model's embeddings: {model.similarity_pairwise(dense, pruned).mean():.3f}")
