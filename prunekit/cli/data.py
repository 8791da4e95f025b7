"""Labelled images, split for training and evaluation."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..errors import PruneError


@dataclass(frozen=True)
class Split:
    images: Any  # indexed by a tensor, it gives [images, channels, height, width] as bytes
    labels: Tensor
    indices: Tensor  # which of them belong to this split

    @classmethod
    def whole(cls, images: Any, labels: Tensor) -> "Split":
        return cls(images, labels.long(), torch.arange(len(labels)))

    def __len__(self) -> int:
        return len(self.indices)

    def batch(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self.images[self.indices[positions]], self.labels[self.indices[positions]]

    def hold_out(self, share: float) -> tuple["Split", "Split"]:
        """The same share of each class, and the same images whatever the run's seed."""
        shuffled = self.indices[torch.randperm(len(self), generator=torch.Generator().manual_seed(0))]
        held = torch.zeros(len(self), dtype=torch.bool)
        for label in self.labels[shuffled].unique():
            members = (self.labels[shuffled] == label).nonzero()[:, 0]
            held[members[: min(max(round(share * len(members)), 1), len(members) - 1)]] = True
        if not held.any():
            raise PruneError("No class has two images, so none can be held out for evaluation. Add more images.")
        return replace(self, indices=shuffled[~held]), replace(self, indices=shuffled[held])


@dataclass(frozen=True)
class Data:
    train: Split
    held_out: Split
    classes: list[str]
    mirrors: bool  # whether a mirrored image keeps its class

    @property
    def shape(self) -> torch.Size:
        return self.train.batch(torch.arange(1))[0].shape[1:]

    def statistics(self) -> tuple[list[float], list[float]]:
        """The mean and deviation of each colour, from a sample of the training images."""
        sample = self.train.batch(torch.arange(0, len(self.train), -(-len(self.train) // 1000)))[0] / 255
        deviation, mean = torch.std_mean(sample, (0, 2, 3))
        return [round(x, 4) for x in mean.tolist()], [max(round(x, 4), 0.01) for x in deviation.tolist()]
