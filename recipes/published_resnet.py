"""The CIFAR ResNets of He et al. (2016), under the names that Idelbayev's checkpoints use.

The checkpoints are at github.com/akamaster/pytorch_resnet_cifar10. Shortcuts widen by padding with zeros.
"""

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.added = outputs - inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride=2 if self.added else 1, padding=1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)

    def forward(self, x):
        y = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        shortcut = F.pad(x[..., ::2, ::2], [0] * 4 + [self.added // 2] * 2) if self.added else x
        return F.relu(y + shortcut)


class ResNet(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.conv1, self.bn1, width = nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), 16
        for stage, outputs in enumerate((16, 32, 64), 1):
            blocks = [Block(outputs if number else width, outputs) for number in range((depth - 2) // 6)]
            self.add_module(f"layer{stage}", nn.Sequential(*blocks))
            width = outputs
        self.linear = nn.Linear(64, 10)

    def forward(self, x):
        x = F.relu(self.bn1(self.conv1(x)))
        return self.linear(self.layer3(self.layer2(self.layer1(x))).mean((2, 3)))


def build(depth=56):
    return ResNet(depth).to(memory_format=torch.channels_last)
