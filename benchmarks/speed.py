"""What scoring, pruning and planning cost. Run it alone.

python benchmarks/speed.py [steps] [prunes] [planning]
"""

import itertools
import statistics
import sys
import time
import warnings

import torch
import torch.nn.functional as F
import torch_pruning as tp
import torchvision
from torch import nn

import prunekit as pk

NETWORKS = ("resnet50", "densenet121", "mobilenet_v3_large")
BATCH, SIDE, PAIRS = 16, 96, 30
SETTINGS = {"default": {}, "`repair=False`": {"repair": False}}


class Training:
    def __init__(self, name, batch=BATCH, side=SIDE):
        torch.manual_seed(0)
        self.model = torchvision.models.get_model(name)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-4, momentum=0.9)
        self.x, self.y = torch.randn(batch, 3, side, side), torch.randint(1000, (batch,))

    def step(self):
        self.optimizer.zero_grad()
        F.cross_entropy(self.model(self.x), self.y).backward()
        self.optimizer.step()

    def pruner(self, **options):
        return pk.Pruner(self.model, self.optimizer, self.x[:2], **options)


def timed(action, *arguments):
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def scored_step(training, pruner):
    """Putting the hooks on and taking them off is not counted here, but is in the loop's figure."""
    with pruner.scoring():
        return timed(training.step)


def step_overhead(name):
    training = Training(name)
    pruners = [training.pruner(**options) for options in SETTINGS.values()]
    turns = [[timed(training.step), *(scored_step(training, p) for p in pruners)] for _ in range(PAIRS + 2)][2:]
    plain = statistics.median(turn[0] for turn in turns)
    return plain, [statistics.median(turn[number] / turn[0] for turn in turns) for number in (1, 2)]


def loop_overhead(name):
    """Two models take turns for a period of 30 steps. One loses a single unit in the last, so their sizes agree."""
    plain, pruned = Training(name), Training(name)
    plain.step(), pruned.step()
    with pruned.pruner() as pruner:
        turns = [(timed(plain.step), timed(pruned.step) + timed(pruner.prune_every, 30)) for _ in range(30)]
    (event,), (without, within) = pruner.history, map(sum, zip(*turns, strict=True))
    return within / without, event.seconds / within


def steps():
    print(f"| network | plain step | scored / plain: {' | '.join(SETTINGS)} | loop | its prune |\n|{' --- |' * 6}")
    for name in NETWORKS:
        plain, ratios = step_overhead(name)
        cells = " | ".join(f"{ratio:.3f}" for ratio in (*ratios, *loop_overhead(name)))
        print(f"| {name} | {1000 * plain:.0f} ms | {cells} |", flush=True)


def our_prune(name, options):
    training = Training(name, side=64)
    pruner = training.pruner(keep=pk.Channels(0.95), rounds=1, **options)
    with pruner.scoring():
        training.step()
        training.step()
    return timed(pruner.prune)


def peer_prune(name):
    """It does not carry the optimizer over, so it has less to do."""
    training = Training(name, side=64)
    model, importance = training.model, tp.importance.GroupTaylorImportance()
    head = [module for module in model.modules() if isinstance(module, nn.Linear)]
    pruner = tp.pruner.BasePruner(model, training.x[:2], importance, True, pruning_ratio=0.05, ignored_layers=head)
    model.train()
    training.step()
    return timed(pruner.step)


def prunes():
    print(f"| network | torch-pruning | prunekit: {' | '.join(SETTINGS)} |\n|{' --- |' * 4}")
    for name in NETWORKS[:2]:
        turns = [[peer_prune(name), *(our_prune(name, options) for options in SETTINGS.values())] for _ in range(5)]
        peer, *own = map(statistics.median, zip(*turns, strict=True))
        cells = " | ".join(f"{1000 * seconds:.0f} ms, {peer / seconds:.1f}x faster" for seconds in own)
        print(f"| {name} | {1000 * peer:.0f} ms | {cells} |", flush=True)


def planning_time(depth, width):
    sizes = [16, *[width] * depth, 4]
    model = nn.Sequential(
        *(part for pair in itertools.pairwise(sizes) for part in (nn.Linear(*pair), nn.LeakyReLU(0.5)))
    )
    for layer in model[::2]:
        nn.init.kaiming_normal_(layer.weight, 0.5)
    x = torch.randn(256, 16)
    pruner = pk.Pruner(model, None, x[:2], keep=pk.Macs(0.5), rounds=1, round_to=1)
    times = []
    for _ in range(5):
        with pruner.scoring():
            model(x).square().mean().backward()
        times.append(timed(pruner.plan))
    return statistics.median(times)


def planning():
    base = planning_time(10, 256)
    print(f"Planning for 10 layers of 256 channels: {1000 * base:.1f} ms")
    for depth, width in ((10, 2560), (100, 256)):
        print(f"{depth} layers of {width}: {planning_time(depth, width) / base:.1f}x")


if __name__ == "__main__":
    warnings.simplefilter("ignore", pk.PruneWarning)
    for part in (steps, prunes, planning):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
