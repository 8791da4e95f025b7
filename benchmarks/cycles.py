"""Memory over prune-train cycles of a VGG, with the garbage collector off.

python benchmarks/cycles.py [cycles] [kernel cache capacity, or "default"]
"""

import gc
import itertools
import os
import statistics
import sys

from prunekit.__main__ import KERNEL_CACHE_CAPACITY

cycles = int(sys.argv[1]) if len(sys.argv) > 1 else 300
capacity = sys.argv[2] if len(sys.argv) > 2 else str(KERNEL_CACHE_CAPACITY)
if capacity != "default":
    os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"] = os.environ["LRU_CACHE_CAPACITY"] = capacity


def main():
    import torch
    import torch.nn.functional as F

    import prunekit as pk
    from prunekit.cli.networks import build

    def live_bytes():
        storages = (x.untyped_storage() for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter))
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def step():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    torch.manual_seed(0)
    model = build("vgg11", 1, 10, width=0.25) if cycles <= 600 else build("vgg19", 1, 10, width=0.6)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    x = torch.randn(32, 1, 16, 16) if cycles <= 600 else torch.randn(8, 1, 8, 8)
    y = torch.randint(10, (len(x),))
    live = []
    with pk.Pruner(model, optimizer, x, window=1) as pruner:
        gc.collect()
        gc.disable()
        for cycle in range(cycles):
            for _ in range(2):
                step()
                pruner.prune_every(2)
            if cycles <= 600 or cycle % 30 == 0:
                live.append(live_bytes())
    rises = sum(after > before for before, after in itertools.pairwise(live))
    print(f"{len(pruner.history)} prunes; live tensors {live[0]:,} to {live[-1]:,} bytes, with {rises} rises")
    resident = [event.memory["resident"] / 2**20 for event in pruner.history]
    early = statistics.median(resident[10:30])
    print(
        f"resident: {early:.0f} MiB early, at most {max(resident[30:]) - early:+.1f}, last {resident[-1] - early:+.1f}"
    )


main()
