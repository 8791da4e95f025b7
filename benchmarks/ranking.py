"""Spearman's rho of each criterion against really removing each filter of the VGG, on Fashion-MNIST.

python benchmarks/ranking.py [images]

Scores and losses come from the same training images, in train mode. A filter is removed by zeroing its BatchNorm.
"""

import statistics
import sys
from collections import defaultdict

import fashion
import numpy as np
import torch
import torch.nn.functional as F
import torch_pruning as tp
from torch import nn

import prunekit as pk
from prunekit.reporting.plots.checks import spearman

PEER_CRITERIA = {
    "Taylor": tp.importance.GroupTaylorImportance,
    "Taylor, multivariable": lambda **options: tp.importance.GroupTaylorImportance(multivariable=True, **options),
    "magnitude": tp.importance.GroupMagnitudeImportance,
    "BatchNorm scale": tp.importance.BNScaleImportance,
    "FPGM": tp.importance.FPGMImportance,
    "LAMP": tp.importance.LAMPImportance,
    "Hessian": tp.importance.GroupHessianImportance,
}


@torch.no_grad()
def loss_changes(model, batches):
    changes, inputs, done = [], [x for x, _ in batches], 0

    def loss():
        losses = (F.cross_entropy(model[done:](x), y).item() for x, (_, y) in zip(inputs, batches, strict=True))
        return statistics.mean(losses)

    base = loss()
    for position, norm in enumerate(model):
        if isinstance(norm, nn.BatchNorm2d):
            inputs, done = [model[done:position](x) for x in inputs], position
            for channel in range(norm.num_features):
                saved = norm.weight[channel].item(), norm.bias[channel].item()
                norm.weight[channel] = norm.bias[channel] = 0
                changes.append(abs(loss() - base))
                norm.weight[channel], norm.bias[channel] = saved
    return np.array(changes)


def backward(model, batches):
    model.zero_grad()
    for x, y in batches:
        F.cross_entropy(model(x), y).backward()


def our_scores(model, batches):
    for score in ("taylor", "molchanov2017", "molchanov2019", "l2"):
        pruner = pk.Pruner(model, None, fashion.example(), score=score)
        with pruner.scoring():
            backward(model, batches)
        yield f"prunekit, `{score}`", torch.cat(list(pruner.scores().values()))


def peer_scores(model, batches):
    graph = tp.DependencyGraph().build_dependency(model, fashion.example()[:2])
    convs = [layer for layer in model.train() if isinstance(layer, nn.Conv2d)]
    groups = [graph.get_pruning_group(c, tp.prune_conv_out_channels, list(range(c.out_channels))) for c in convs]
    for name, build in PEER_CRITERIA.items():
        for options in ({}, {"normalizer": None}) if name != "LAMP" else ({},):
            importance = build(**options)
            for batch in batches if name == "Hessian" else ():
                backward(model, [batch])
                importance.accumulate_grad(model)
            backward(model, batches)
            yield f"torch-pruning, {name}", torch.cat([importance(group) for group in groups])


if __name__ == "__main__":
    images = int(sys.argv[1]) if sys.argv[1:] else 4096
    rhos = defaultdict(lambda: [-1.0] * 3)
    for seed in range(3):
        model, batches = fashion.dense("vgg", seed).train(), list(fashion.batches(3000 + seed, images // fashion.BATCH))
        truth = loss_changes(model, batches)
        for name, scores in (*our_scores(model, batches), *peer_scores(model, batches)):
            # Of the peer's scores with and without its normaliser, the better counts.
            rhos[name][seed] = max(rhos[name][seed], spearman(scores.detach().numpy(), truth))
    print("| criterion | rho |\n| --- | --- |")
    for name, values in rhos.items():
        print(f"| {name} | {statistics.mean(values):.2f} ± {statistics.stdev(values):.2f} |")
