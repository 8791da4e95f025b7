"""pk.Latency measured afresh, and accuracy against latency. Run it alone.

python benchmarks/latency.py [targets] [curve]

`curve` draws docs/images/accuracy-latency.png.
"""

import copy
import sys
import time
from functools import partial
from pathlib import Path

import accuracy
import fashion
import torch
import torchvision
from matplotlib import pyplot

import prunekit as pk
from prunekit.cli.measuring import latencies_ms
from prunekit.reporting.plots.style import BLUE, GREEN, ORANGE

NETWORKS = {"resnet18": (8, 112), "resnet50": (1, 224), "mobilenet_v3_large": (8, 160), "densenet121": (4, 128)}
PEER = partial(accuracy.peers, importance="magnitude", is_global=False, rounds=1)
CURVES = {
    "prunekit, pk.Latency": (BLUE, "o", accuracy.ours, [pk.Latency(share) for share in (0.75, 0.55, 0.4)]),
    "prunekit, pk.Macs": (GREEN, "s", accuracy.ours, [0.5, 0.3, 0.15]),
    "torch-pruning, magnitude": (ORANGE, "^", PEER, [0.5, 0.3, 0.15]),
    "torch-pruning, magnitude, round_to=8": (ORANGE, "v", partial(PEER, round_to=8), [0.5, 0.3, 0.15]),
}


def targets():
    print("| network | input | `Latency(0.5)`, afresh | MACs | step | seconds |\n|" + " --- |" * 6)
    for name, (batch, side) in NETWORKS.items():
        torch.manual_seed(0)
        model, x = torchvision.models.get_model(name), torch.randn(batch, 3, side, side)
        dense, start = copy.deepcopy(model), time.perf_counter()
        pruner = pk.Pruner(model, None, x, keep=pk.Latency(0.5), score="l2")
        while not pruner.done:
            pruner.prune()
        seconds = time.perf_counter() - start
        before, after = latencies_ms([dense, model], x, seconds=4)
        macs, step = pk.count(model, x).macs / pk.count(dense, x).macs, pruner.state_dict()["timing"]["step"]
        print(
            f"| {name} | {batch} x {side} px | {after / before:.2f} | {macs:.2f} | {step} | {seconds:.0f} |", flush=True
        )


def curve():
    figure, panes = pyplot.subplots(1, 2, figsize=(9, 3.8), layout="constrained")
    for ax, name in zip(panes, ("vgg", "resnet"), strict=True):
        dense = fashion.dense(name, 0)
        ax.plot(1, fashion.evaluate(dense, "test")[0], "k*", label="dense")
        for label, (colour, marker, method, keeps) in CURVES.items():
            points = []
            for keep in keeps:
                model = fashion.dense(name, 0)
                method(name, 0, model, keep=keep)
                before, after = latencies_ms([dense, model], fashion.example(), seconds=1)
                points.append((after / before, fashion.evaluate(model, "test")[0]))
            print(name, label, *(f"{share:.2f}: {right:.2f}%" for share, right in points), sep="  ", flush=True)
            ax.plot(*zip(*points, strict=True), color=colour, marker=marker, linewidth=1, label=label)
        ax.set(title={"vgg": "VGG", "resnet": "ResNet"}[name], xlabel="latency / dense", ylabel="test accuracy, %")
    panes[0].legend(frameon=False, fontsize=8)
    figure.savefig(Path(__file__).parents[1] / "docs" / "images" / "accuracy-latency.png", dpi=100)


if __name__ == "__main__":
    for part in (targets, curve):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
