"""The peak memory of a prune against that of a training step, each above weights, gradients and momentum.

python benchmarks/prune_peak.py
"""

import torch
import torch.nn.functional as F
import torchvision

import prunekit as pk
from prunekit.cli.networks import build


def peak(make, x, share):
    def step():
        optimizer.zero_grad()
        F.cross_entropy(model(x), torch.zeros(len(x), dtype=torch.long)).backward()
        optimizer.step()

    with pk.memory.peak():  # the meter sees only those tensors freed that it saw allocated
        model = make()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        pruner = pk.Pruner(model, optimizer, x[:2], keep=pk.Macs(share or 1), rounds=1)
        with pruner.scoring():
            step()
    with pk.memory.peak() as measured:
        pruner.prune() if share else step()
    return measured.bytes / 2**20


for name, make, x in (
    ("VGG-11, quarter width, 64 x 28 px", lambda: build("vgg11", 1, 10, 0.25), torch.randn(64, 1, 28, 28)),
    ("ResNet-50, 16 x 128 px", torchvision.models.resnet50, torch.randn(16, 3, 128, 128)),
):
    step, small, large = (peak(make, x, share) for share in (None, 0.95, 0.5))
    print(f"{name}: step {step:.1f} MiB, prune to 95% {small:.1f} MiB, prune to 50% {large:.1f} MiB")
