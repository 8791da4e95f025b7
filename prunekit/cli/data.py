"""Labelled images, split for training and evaluation."""

import multiprocessing
import os
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..errors import PruneError


@dataclass(frozen=True)
class Split(Dataset):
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

    def __getitem__(self, positions: list[int]) -> Any:
        """In a worker. Arrays need none of a container's scarce shared memory, and a raised error would be reworded."""
        try:
            return [part.numpy() for part in self.batch(torch.tensor(positions))]
        except PruneError as error:
            return error

    def stream(self, batches: Iterable[Tensor], workers: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
        """The images at each of these positions, which workers decode a few batches ahead."""
        sampler = (positions.tolist() for positions in batches)
        options: dict[str, Any] = {"num_workers": workers, "collate_fn": _as_it_is, "generator": torch.Generator()}
        for batch in DataLoader(self, None, sampler=sampler, worker_init_fn=_end_with_parent, **options):
            if isinstance(batch, PruneError):
                raise batch
            yield torch.from_numpy(batch[0]), torch.from_numpy(batch[1])

    def hold_out(self, share: float) -> tuple["Split", "Split"]:
        """The same share of each class, and the same images whatever the run's seed."""
        shuffled = self.indices[torch.randperm(len(self), generator=torch.Generator().manual_seed(0))]
        held, labels = torch.zeros(len(self), dtype=torch.bool), self.labels[shuffled]
        for label in labels.unique():
            members = (labels == label).nonzero()[:, 0]
            held[members[: min(max(round(share * len(members)), 1), len(members) - 1)]] = True
        if not held.any():
            raise PruneError("No class has two images, so none can be held out for evaluation. Add more images.")
        return replace(self, indices=shuffled[~held]), replace(self, indices=shuffled[held])


def _end_with_parent(_: int) -> None:
    """After a kill -9, a worker would wait for ever to hand over its batch."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def _as_it_is(batch: Any) -> Any:
    return batch


@dataclass(frozen=True)
class Data:
    train: Split
    held_out: Split
    classes: list[str]
    mirrors: bool  # whether a mirrored image keeps its class
    held_out_from: str = "the test set"
    digest: str | None = None  # of a folder's files

    @property
    def shape(self) -> torch.Size:
        return self.train.batch(torch.arange(1))[0].shape[1:]

    def plain(self) -> dict[str, Any]:
        sizes = {"train": len(self.train), "held_out": len(self.held_out)}
        return {"classes": self.classes, **sizes, "held_out_from": self.held_out_from, "digest": self.digest}
