"""Time measured afresh: after pk.Latency, and at half the MACs beside torch-pruning. Run it alone.

python benchmarks/latency.py [targets] [widths]
"""

import copy
import sys
import time

import cifar
import torch
import torch.nn.functional as F
import torch_pruning as tp
import torchvision
from torch import nn

import prunekit as pk
from prunekit.graph.example import Example
from prunekit.planning.targets.stopwatch import time_models

NETWORKS = {"resnet18": (8, 112), "resnet50": (1, 224), "mobilenet_v3_large": (8, 160), "densenet121": (4, 128)}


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
        before, after = time_models([dense.eval(), model.eval()], Example(x), seconds=4).seconds
        macs, step = pk.count(model, x).macs / pk.count(dense, x).macs, pruner.state_dict()["timing"]["step"]
        print(
            f"| {name} | {batch} x {side} px | {after / before:.2f} | {macs:.2f} | {step} | {seconds:.0f} |", flush=True
        )


def peer_at_half(dense, x, round_to):
    """Uniform L2 magnitude, at the least ratio that halves the MACs. The ResNet-56's padded shortcuts stay whole."""
    for ratio in torch.arange(0.25, 0.7, 0.0125).tolist():
        model = copy.deepcopy(dense)
        whole = [m for m in model.modules() if isinstance(m, nn.Linear)]
        if hasattr(model, "linear"):
            whole += [model.conv1, *(m for name, m in model.named_modules() if name.endswith(".conv2"))]
        options = {"pruning_ratio": ratio, "ignored_layers": whole, "round_to": round_to}
        tp.pruner.BasePruner(model, x[:2], tp.importance.GroupMagnitudeImportance(), **options).step()
        if pk.count(model, x[:2]).macs <= 0.505 * pk.count(dense, x[:2]).macs:
            return model


def widths():
    print("| network | input | prunekit | torch-pruning | with `round_to=8` |\n|" + " --- |" * 5)
    for name, (batch, side) in {"resnet56": (32, 32), "resnet50": (8, 128), "mobilenet_v2": (8, 160)}.items():
        torch.manual_seed(0)
        dense = cifar.build(56) if name == "resnet56" else torchvision.models.get_model(name)
        model, x = copy.deepcopy(dense), torch.randn(batch, 3, side, side)
        pruner = pk.Pruner(model, None, x[:2], keep=pk.Macs(0.5))
        while not pruner.done:
            with pruner.scoring():
                for _ in range(4):
                    F.cross_entropy(model(torch.randn_like(x)), torch.randint(10, (batch,))).backward()
            pruner.prune()
        models = [dense.eval(), model, peer_at_half(dense, x, None), peer_at_half(dense, x, 8)]
        layout = {"memory_format": torch.channels_last}
        before, *after = time_models(
            [m.to(**layout).eval() for m in models], Example(x.contiguous(**layout)), 10
        ).seconds
        print(f"| {name} | {batch} x {side} px | {' | '.join(f'{ms / before:.2f}' for ms in after)} |", flush=True)


if __name__ == "__main__":
    for part in (targets, widths):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
