"""CIFAR-10, and Idelbayev's published ResNets for it (github.com/akamaster/pytorch_resnet_cifar10)."""

import itertools
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

import prunekit as pk
from prunekit.cli.data import datasets, folders

sys.path.insert(0, str(Path(__file__).parents[1] / "recipes"))
from published_resnet import build

MEAN, STD = (torch.tensor(values)[:, None, None] for values in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))


def published(folder, depth):
    return pk.load_state_dict(build(depth), next(Path(folder).glob(f"resnet{depth}-*.th"))).eval()


def load(folder):
    """From class folders under train and test, or else downloaded."""
    return folders.load(Path(folder), 32) if folder else datasets.load("cifar10", None)


def prepared(images):
    return ((images / 255 - MEAN) / STD).contiguous(memory_format=torch.channels_last)


def batches(split, seed, steps, augment):
    """Of 64 images. Augmented ones are shifted by up to 4 pixels, and half are mirrored."""
    generator = torch.Generator().manual_seed(seed)
    epochs = (torch.randperm(len(split), generator=generator).split(64)[:-1] for _ in itertools.count())
    for positions in itertools.islice(itertools.chain.from_iterable(epochs), steps):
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
