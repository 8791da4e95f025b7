"""Batches for a model. Each depends on the seed and the step alone, so that a run can resume at any step."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .data import Data
from .models import Statistics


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

    @property
    def steps_an_epoch(self) -> int:
        return len(self.data.train) // self.batch_size

    def training_batch(self, step: int, rank: int = 0, ranks: int = 1) -> tuple[Tensor, Tensor]:
        epoch, turn = divmod(step, self.steps_an_epoch)
        positions = _order(len(self.data.train), self.seed, epoch)[turn * self.batch_size :][: self.batch_size]
        images, labels = self.data.train.batch(positions[rank::ranks])
        generator = torch.Generator().manual_seed(derived_seed(self.seed, step, rank, 1))
        return self._prepare(self._augment(images, generator)), labels.to(self.device)

    def held_out_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        for positions in torch.arange(len(self.data.held_out)).split(self.batch_size):
            images, labels = self.data.held_out.batch(positions)
            yield self._prepare(images), labels.to(self.device)

    def example(self, count: int) -> Tensor:
        return self._prepare(self.data.train.batch(torch.arange(count) % len(self.data.train))[0])

    def _augment(self, images: Tensor, generator: torch.Generator) -> Tensor:
        """Shift each image by up to a fourteenth of its side, and mirror half of them where that is harmless."""
        count, _, height, width = images.shape
        reach = height // 14
        shifts = torch.randint(-reach, reach + 1, (2, count, 1), generator=generator)
        rows = (torch.arange(height) + shifts[0]).clamp(0, height - 1)
        columns = (torch.arange(width) + shifts[1]).clamp(0, width - 1)
        if self.data.mirrors:
            columns = torch.where(torch.rand(count, 1, generator=generator) < 0.5, columns.flip(1), columns)
        return images[torch.arange(count)[:, None, None], :, rows[:, :, None], columns[:, None]].permute(0, 3, 1, 2)

    def _prepare(self, images: Tensor) -> Tensor:
        x = images.to(self.device) / 255
        if x.shape[2:] != (self.size, self.size):
            x = F.interpolate(x, self.size, mode="bilinear", antialias=self.size < x.shape[2])
        mean, deviation = (x.new_tensor(values)[:, None, None] for values in self.statistics)
        return ((x - mean) / deviation).contiguous()  # grey is broadcast to the model's colours
