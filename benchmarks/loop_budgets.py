"""Accuracy against total time, for the published ResNet-20 at half its MACs and three lengths of fine-tuning.

The runs of one length take their steps in turn, so that other load slows all alike. A run's time is its processor time
for everything but loading the images.
"""

import argparse
import time

import cifar
import torch
from matplotlib.figure import Figure
from published_resnets import training

import prunekit as pk

RUNS = {
    "torch-pruning": {"tool": "torch-pruning"},
    "torch-pruning, distilled": {"tool": "torch-pruning", "distill": True},
    "prunekit": {"tool": "prunekit"},
    "prunekit, refine=100, distill=True": {"tool": "prunekit", "refine": 100, "distill": True},
}
LOOKS = [("#E69F00", ":"), ("#E69F00", "-"), ("#0072B2", ":"), ("#0072B2", "-")]


def measure(given, data, steps):
    batches = list(cifar.batches(data.train, given.seed, steps, augment=True))
    models, seconds = {name: cifar.published(given.checkpoints, 20) for name in RUNS}, dict.fromkeys(RUNS, 0.0)
    runs = {name: training(models[name], batches, 0.5, half_teacher=given.half_teacher, **RUNS[name]) for name in RUNS}
    for _ in range(steps + 1):
        for name, run in runs.items():
            start = time.process_time()
            next(run, None)
            seconds[name] += time.process_time() - start
    found = {name: (seconds[name], cifar.accuracy(model, data.held_out)) for name, model in models.items()}
    for name, (taken, accuracy) in found.items():
        macs = pk.count(models[name], batches[0][0]).macs
        print(f"{steps} steps, {name}: {accuracy:.2f}% in {taken:.0f} s, {macs:,} MACs", flush=True)
    return found


def draw(results, dense, path):
    ax = Figure(figsize=(7, 3.6), layout="constrained").add_subplot()
    for name, (colour, dashes) in zip(RUNS, LOOKS, strict=True):
        ax.plot(*zip(*(found[name] for found in results), strict=True), f"o{dashes}", color=colour, label=name)
    ax.axhline(dense, color="0.5", linewidth=1, label="the dense model")
    ax.set(xlabel="total seconds, on one thread", ylabel="test accuracy, %", xlim=(0, None))
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False, loc="lower right")
    ax.figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", help="the folder with resnet20-*.th")
    parser.add_argument("--data", help="CIFAR-10 as lossless class folders (by default it is downloaded)")
    parser.add_argument("--steps", type=int, nargs="+", default=[100, 300, 1500])
    parser.add_argument("--half-teacher", action="store_true", help="for a processor that computes in bfloat16")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="accuracy-seconds.png")
    given = parser.parse_args()
    torch.manual_seed(given.seed)
    data = cifar.load(given.data)
    results = [measure(given, data, steps) for steps in given.steps]
    draw(results, cifar.accuracy(cifar.published(given.checkpoints, 20), data.held_out), given.plot)
