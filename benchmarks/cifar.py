"""CIFAR-10, and Idelbayev's published ResNets for it (github.com/akamaster/pytorch_resnet_cifar10)."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from prunekit.cli import datasets, folders

MEAN, STD = (torch.tensor(values)[:, None, None] for values in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))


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


def published(folder, depth):
    saved = torch.load(next(Path(folder).glob(f"resnet{depth}-*.th")), "cpu", weights_only=True)["state_dict"]
    model = ResNet(depth)
    model.load_state_dict({key.removeprefix("module."): value for key, value in saved.items()})
    return model.eval().to(memory_format=torch.channels_last)


def load(folder):
    """From class folders under train and test, or else downloaded."""
    return folders.load(Path(folder), 32) if folder else datasets.load("cifar10", None)


def prepared(images):
    return ((images / 255 - MEAN) / STD).contiguous(memory_format=torch.channels_last)


def batches(split, seed, steps, augment):
    """Of 64 images. Augmented ones are shifted by up to 4 pixels, and half are mirrored."""
    generator = torch.Generator().manual_seed(seed)
    for positions in torch.randperm(len(split), generator=generator)[: 64 * steps].split(64):
        images, labels = split.batch(positions)
        if augment:
            top, left = torch.randint(9, (2, 64), generator=generator)
            images = F.pad(images, [4] * 4).unfold(2, 32, 1).unfold(3, 32, 1)[torch.arange(64), :, top, left]
            images = images.where(torch.rand(64, 1, 1, 1, generator=generator) < 0.5, images.flip(3))
        yield prepared(images), labels


@torch.no_grad()
def accuracy(model, split):
    parts = (split.batch(positions) for positions in torch.arange(len(split)).split(100))
    return 100 * sum((model.eval()(prepared(x)).argmax(1) == y).sum().item() for x, y in parts) / len(split)
