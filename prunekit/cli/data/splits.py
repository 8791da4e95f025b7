"""`Data` holds the labelled images of a run, as one `Split` to train on and one to evaluate on."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import tee
from typing import Any

import torch
from torch import Tensor

from ...errors import PruneError
from .images import ImageFiles, read_batch
from .workers import Workers


@dataclass(frozen=True)
class Split:
    images: Tensor | ImageFiles  # [images, channels, height, width], from 0 to 255
    labels: Tensor
    indices: Tensor  # the images and labels that belong to this split

    @classmethod
    def whole(cls, images: Tensor | ImageFiles, labels: Tensor) -> "Split":
        return cls(images, labels.long(), torch.arange(len(labels)))

    def __len__(self) -> int:
        return len(self.indices)

    def batch(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self.images[self.indices[positions]], self.labels[self.indices[positions]]

    def stream(self, batches: Iterable[Tensor], workers: Workers) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the images and labels for each batch of positions. The workers decode files ahead of time."""
        if not isinstance(self.images, ImageFiles):
            return map(self.batch, batches)
        ahead, behind = tee(self.indices[positions] for positions in batches)
        decoded = self.images.map(read_batch, ahead, workers)
        return ((torch.from_numpy(x), self.labels[indices]) for x, indices in zip(decoded, behind, strict=True))

    def hold_out(self, share: float) -> tuple["Split", "Split"]:
        """Return the rest, and that share of each class. The choice does not depend on the run's seed."""
        shuffled = self.indices[torch.randperm(len(self), generator=torch.Generator().manual_seed(0))]
        held, labels = torch.zeros(len(self), dtype=torch.bool), self.labels[shuffled]
        for label in labels.unique():
            members = (labels == label).nonzero()[:, 0]
            held[members[: min(max(round(share * len(members)), 1), len(members) - 1)]] = True
        if not held.any():
            raise PruneError("No class has two images, so none can be held out for evaluation. Add more images.")
        return replace(self, indices=shuffled[~held]), replace(self, indices=shuffled[held])


@dataclass(frozen=True)
class Data:
    train: Split
    held_out: Split
    classes: list[str]
    mirrors: bool  # whether a mirrored image is known to keep its class
    held_out_from: str = "the test set"
    digest: str | None = None  # identifies a folder's files, so that --resume notices a change

    @property
    def image_shape(self) -> torch.Size:
        return self.train.batch(torch.arange(1))[0].shape[1:]

    def for_validation(self) -> "Data":
        """Return data in which a tenth of the training images takes the place of the held-out ones."""
        training, validation = self.train.hold_out(0.1)
        return replace(self, train=training, held_out=validation, held_out_from="a tenth of the training data")

    def plain(self) -> dict[str, Any]:
        sizes = {"train": len(self.train), "held_out": len(self.held_out)}
        return {"classes": self.classes, **sizes, "held_out_from": self.held_out_from, "digest": self.digest}
