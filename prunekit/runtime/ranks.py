"""Collectives for the processes that train one model together. Through them, every rank makes the same cut."""

import itertools
import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Ranks:
    """All the ranks of some process groups, one for each dimension of a device mesh. No groups means one process."""

    def __init__(self, groups: Sequence[Any] = (), device: torch.device | None = None) -> None:
        self._groups, self._device = list(groups), device
        self.count = math.prod(map(dist.get_world_size, groups))

    def __reduce__(self) -> tuple:
        return Ranks, ()  # process groups cannot be copied

    def sum(self, tensor: Tensor) -> Tensor:
        for group in self._groups:
            dist.all_reduce(tensor, group=group)
        return tensor

    def total(self, *values: float) -> list[float]:
        """Add each number up over the ranks."""
        return (
            self.sum(torch.tensor(values, dtype=torch.float64, device=self._device)).tolist()
            if self._groups
            else list(values)
        )

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite the tensors with the first rank's values."""
        for tensor, group in itertools.product(tensors, self._groups):
            values = tensor.detach().contiguous()
            dist.broadcast(values, group_src=0, group=group)
            tensor.detach().copy_(values)

    def first(self, value: Any) -> Any:
        """Return the first rank's value. It travels as JSON."""
        return self._from(0, value)

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value, in their order. It needs ranks that are in one group, as DDP's are."""
        return [self._from(source, value) for source in range(self.count)]

    @property
    def own(self) -> int:
        """This process's place in `gather`."""
        return dist.get_rank(self._groups[0]) if self._groups else 0

    def _from(self, source: int, value: Any) -> Any:
        for group in self._groups:
            text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8).to(self._device)
            length = torch.tensor(len(text), device=self._device)
            dist.broadcast(length, group_src=source, group=group)
            text = text if dist.get_rank(group) == source else text.new_empty(int(length))
            dist.broadcast(text, group_src=source, group=group)
            value = json.loads(text.cpu().numpy().tobytes())
        return value

    def common(self, names: list[str]) -> list[str]:
        """Keep the names that every rank has passed, in the first rank's order."""
        first = self.first(names)
        counts = self.total(*(name in names for name in first))
        return [name for name, count in zip(first, counts, strict=True) if count == self.count]

    def agree(self, value: Any) -> bool:
        """Whether every rank passed the same value. All ranks get the same answer."""
        if not self._groups:
            return True
        differs = self.first(value) != json.loads(json.dumps(value))
        return not self.sum(torch.tensor(int(differs), device=self._device)).item()
