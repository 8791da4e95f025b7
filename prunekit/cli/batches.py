"""Batches for a model. Each depends on the seed and the step alone, so that a run can resume at any step."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .data import Data, Split
from .logits import Logits
from .models import Statistics
from .workers import Workers

STATISTICS_IMAGES = 1000
_LUMA = (0.299, 0.587, 0.114)  # ITU-R BT.601, as in Pillow and torchvision


def derived_seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


@lru_cache(maxsize=1)
def _order(count: int, seed: int, epoch: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(derived_seed(seed, epoch)))


@dataclass
class Batches:
    data: Data
    batch_size: int
    size: int
    statistics: Statistics
    device: torch.device
    seed: int
    colours: int = 3  # that the model takes
    workers: Workers = field(default_factory=Workers)
    statistics_are_measured: bool = False  # on the data, since neither a flag nor the model gave any
    logits: Logits = field(default_factory=lambda: Logits(0))  # where the model answers these batches

    @property
    def steps_an_epoch(self) -> int:
        return len(self.data.train) // self.batch_size

    def training_batches(self, steps: range, rank: int = 0, ranks: int = 1) -> Iterator[tuple[Tensor, Tensor]]:
        def positions(step: int) -> Tensor:
            epoch, turn = divmod(step, self.steps_an_epoch)
            order = _order(len(self.data.train), self.seed, epoch)
            return order[turn * self.batch_size :][: self.batch_size][rank::ranks]

        stream = self.data.train.stream(map(positions, steps), self.workers)
        for step, (images, labels) in zip(steps, stream, strict=True):
            generator = torch.Generator().manual_seed(derived_seed(self.seed, step, rank, 1))
            yield self._prepare(self._augment(images, generator)), labels.to(self.device)

    def held_out_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        return self._plain(self.data.held_out, torch.arange(len(self.data.held_out)).split(self.batch_size))

    def sample(self, count: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Up to `count` training images, as they are."""
        positions = _order(len(self.data.train), self.seed, 0)[:count]
        return self._plain(self.data.train, positions.split(self.batch_size))

    def _plain(self, split: Split, batches: Iterable[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        for images, labels in split.stream(batches, self.workers):
            yield self._prepare(images), labels.to(self.device)

    def pixel_statistics(self) -> Statistics:
        """The mean and deviation of each colour, from a sample of the training images."""
        train = self.data.train
        positions = torch.arange(0, len(train), -(-len(train) // STATISTICS_IMAGES)).split(16)
        parts = (self._in_colours(images / 255).double() for images, _ in train.stream(positions, self.workers))
        mean, square = torch.cat([torch.stack([x.mean((2, 3)), x.square().mean((2, 3))]) for x in parts], 1).mean(1)
        deviation = (square - mean**2).clamp(0).sqrt()
        # Four places suit 8-bit images. Data that fill little of a 16-bit range need more.
        places = 4 if deviation.min() >= 0.01 else 8
        return [round(x, places) for x in mean.tolist()], [round(x, places) or 1.0 for x in deviation.tolist()]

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

    def _prepare(self, images: Tensor) -> Tensor:
        x = self._in_colours(images.to(self.device) / 255)
        if x.shape[2:] != (self.size, self.size):
            x = F.interpolate(x, self.size, mode="bilinear", antialias=self.size < x.shape[2])
        mean, deviation = (x.new_tensor(values)[:, None, None] for values in self.statistics)
        return ((x - mean) / deviation).contiguous()

    def _in_colours(self, x: Tensor) -> Tensor:
        if x.shape[1] > self.colours:
            return (x * x.new_tensor(_LUMA)[:, None, None]).sum(1, keepdim=True)
        return x.expand(-1, self.colours, -1, -1)
