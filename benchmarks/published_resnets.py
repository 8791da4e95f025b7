"""Published CIFAR-10 ResNets, pruned by prunekit and by torch-pruning with no training."""

import argparse
import statistics
import time
from contextlib import nullcontext

import cifar
import torch
import torch.nn.functional as F
import torch_pruning as tp
from torch.optim.swa_utils import update_bn

import prunekit as pk

RATE, PERIOD = 0.01, 8


def peer(model, example, keep):
    """Uniform L2 magnitude inside the blocks, which is torch-pruning's best setting on these models."""
    whole = [model.conv1, model.linear, *(m for name, m in model.named_modules() if name.endswith(".conv2"))]
    importance = tp.importance.GroupMagnitudeImportance()
    tp.pruner.BasePruner(model, example, importance, pruning_ratio=1 - keep, ignored_layers=whole).step()
    return model.to(memory_format=torch.channels_last)


def peer_once(model, data, seed, keep):
    batches = list(cifar.batches(data, seed, 16, augment=False))
    update_bn(batches, peer(model, batches[0][0], keep))


def ours_once(model, data, seed, keep, labels=True, **options):
    batches = list(cifar.batches(data, seed, 16, augment=False))
    loss = (lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])) if labels else None
    pk.prune_once(model, batches[0][0][:2], batches, loss, keep=pk.Macs(keep), **options)


def training(model, batches, keep, tool, example_size=2, distill=False, half_teacher=False, **options):
    """Yield after each step. Both tools get the same distillation: the peer from a pruner that never prunes."""
    example, steps = batches[0][0][:example_size], len(batches)
    optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.9, weight_decay=1e-4)
    options |= {"keep": pk.Macs(keep) if isinstance(keep, float) else keep} if tool == "prunekit" else {"score": "l2"}
    needs_pruner = tool == "prunekit" or distill
    with pk.Pruner(model, optimizer, example, distill=distill, **options) if needs_pruner else nullcontext() as pruner:
        if tool != "prunekit":
            optimizer = torch.optim.SGD(peer(model, example, keep).parameters(), RATE, momentum=0.9, weight_decay=1e-4)
        model.train()
        for step, (x, y) in enumerate(batches):
            optimizer.param_groups[0]["lr"] = RATE * min((step + 1) / (0.1 * steps), (steps - step) / (0.9 * steps))
            loss = F.cross_entropy(model(x), y)
            if distill:
                with torch.autocast("cpu", enabled=half_teacher):
                    loss = loss + pruner.distillation_loss(x)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if tool == "prunekit":
                pruner.prune_every(PERIOD)
            yield


def train(model, data, seed, keep, tool, steps, **options):
    list(training(model, list(cifar.batches(data, seed, steps, augment=True)), keep, tool, **options))


ROWS = {
    "peer-once": peer_once,
    "once": ours_once,
    "once-unlabelled": lambda *given: ours_once(*given, labels=False),
    "once-fit-alone": lambda *given: ours_once(*given, refine=0),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", help="the folder with resnet20-*.th and resnet56-*.th")
    parser.add_argument("--data", help="CIFAR-10 as lossless class folders (by default it is downloaded)")
    parser.add_argument("--cases", nargs="+", default=["20:0.5", "20:0.3", "56:0.5"], help="depth:share of the MACs")
    parser.add_argument("--rows", nargs="+", default=list(ROWS), choices=list(ROWS))
    parser.add_argument("--seeds", type=int, default=1)
    given = parser.parse_args()
    data = cifar.load(given.data)
    x = cifar.prepared(data.train.batch(torch.arange(2))[0])
    for depth, keep in (case.split(":") for case in given.cases):
        dense = cifar.published(given.checkpoints, int(depth))
        print(f"ResNet-{depth}, dense: {cifar.accuracy(dense, data.held_out):.2f}", flush=True)
        for row in given.rows:
            found, seconds = [], []
            for seed in range(given.seeds):
                torch.manual_seed(seed)
                model, start = cifar.published(given.checkpoints, int(depth)), time.perf_counter()
                ROWS[row](model, data.train, seed, float(keep))
                seconds.append(time.perf_counter() - start)
                found.append(cifar.accuracy(model, data.held_out))
            spread = f" ± {statistics.stdev(found):.2f}" if len(found) > 1 else ""
            share = pk.count(model, x).macs / pk.count(dense, x).macs
            mean, taken = statistics.mean(found), statistics.mean(seconds)
            print(f"  {row}: {mean:.2f}{spread} at {share:.1%}, {taken:.0f} s", flush=True)
