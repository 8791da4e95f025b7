"""Turns `Data` into a model's input: shuffled, augmented, resized and normalised.

A training batch depends on the seed and the step alone, so that a run can resume at any step.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.devices import from_host
from .splits import Data, Split
from .workers import Workers

Statistics = tuple[list[float], list[float]]  # the mean and standard deviation of each channel
STATISTICS_IMAGES = 1000  # the sample that measures them, where neither a flag nor the model gives any
_LUMA = (0.299, 0.587, 0.114)  # ITU-R BT.601, as in Pillow and torchvision


def derived_seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


@lru_cache(maxsize=1)
def _permutation(count: int, seed: int, epoch: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(derived_seed(seed, epoch)))


@dataclass
class Batches:
    data: Data
    batch_size: int
    device: torch.device
    seed: int
    workers: Workers
    size: int  # the side of the model's input, in pixels
    channels: int = 3
    statistics: Statistics = ([0.0], [1.0])

    @property
    def steps_per_epoch(self) -> int:
        return len(self.data.train) // self.batch_size

    def training_batches(self, steps: range, rank: int = 0, world_size: int = 1) -> Iterator[tuple[Tensor, Tensor]]:
        def positions(step: int) -> Tensor:
            epoch, batch = divmod(step, self.steps_per_epoch)
            order = _permutation(len(self.data.train), self.seed, epoch)
            return order[batch * self.batch_size :][: self.batch_size][rank::world_size]

        stream = self.data.train.stream(map(positions, steps), self.workers)
        for step, (images, labels) in zip(steps, stream, strict=True):
            generator = torch.Generator().manual_seed(derived_seed(self.seed, step, rank, 1))
            yield self._prepare(self._augment(images, generator)), self._moved(labels)

    def held_out_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        return self._unaugmented(self.data.held_out, torch.arange(len(self.data.held_out)).split(self.batch_size))

    def sample(self, count: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield up to `count` training images in batches, without augmentation."""
        positions = _permutation(len(self.data.train), self.seed, 0)[:count]
        return self._unaugmented(self.data.train, positions.split(self.batch_size))

    def _unaugmented(self, split: Split, batches: Iterable[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        for images, labels in split.stream(batches, self.workers):
            yield self._prepare(images), self._moved(labels)

    def measure_statistics(self) -> Statistics:
        train = self.data.train
        positions = torch.arange(0, len(train), math.ceil(len(train) / STATISTICS_IMAGES)).split(16)
        parts = (self._convert_channels(images / 255).double() for images, _ in train.stream(positions, self.workers))
        mean, square = torch.cat([torch.stack([x.mean((2, 3)), x.square().mean((2, 3))]) for x in parts], 1).mean(1)
        std = (square - mean**2).clamp(0).sqrt()
        # Four places suit 8-bit images. Data that fill little of a 16-bit range need more.
        places = 4 if std.min() >= 0.01 else 8
        return [round(x, places) for x in mean.tolist()], [round(x, places) or 1.0 for x in std.tolist()]

    def example(self, count: int) -> Tensor:
        return self._prepare(self.data.train.batch(torch.arange(count) % len(self.data.train))[0])

    def _augment(self, images: Tensor, generator: torch.Generator) -> Tensor:
        """Shift each image by up to a fourteenth of its side, and mirror half of them if the data allow it."""
        count, _, height, width = images.shape
        reach = height // 14
        shifts = torch.randint(-reach, reach + 1, (2, count, 1), generator=generator)
        rows = (torch.arange(height) + shifts[0]).clamp(0, height - 1)
        columns = (torch.arange(width) + shifts[1]).clamp(0, width - 1)
        if self.data.mirrors:
            columns = torch.where(torch.rand(count, 1, generator=generator) < 0.5, columns.flip(1), columns)
        return images[torch.arange(count)[:, None, None], :, rows[:, :, None], columns[:, None]].permute(0, 3, 1, 2)

    def _moved(self, x: Tensor) -> Tensor:
        """From pinned memory, the copy to a GPU overlaps with the step before it."""
        is_cuda = self.device.type == "cuda"
        return (x.contiguous().pin_memory() if is_cuda else x).to(self.device, non_blocking=is_cuda)

    def _prepare(self, images: Tensor) -> Tensor:
        x = self._convert_channels(self._moved(images) / 255)
        if x.shape[2:] != (self.size, self.size):
            x = F.interpolate(x, self.size, mode="bilinear", antialias=self.size < x.shape[2])
        mean, std = (from_host(np.array(values), x.device, x.dtype)[:, None, None] for values in self.statistics)
        return ((x - mean) / std).contiguous()

    def _convert_channels(self, x: Tensor) -> Tensor:
        if x.shape[1] > self.channels:
            return (x * from_host(np.array(_LUMA), x.device, x.dtype)[:, None, None]).sum(1, keepdim=True)
        return x.expand(-1, self.channels, -1, -1)
