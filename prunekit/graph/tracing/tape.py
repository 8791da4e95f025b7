"""One forward pass as a list of torch calls, which can be replayed piece by piece.

Reconstruction stops every batch at a layer, refits that layer, and goes on. Replaying makes this linear in depth for
any model, without threads and without running the model's own code again.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ...runtime import map_leaves, tensors_in
from ...runtime.torch_private import tree_leaves

CHOICES = ("topk", "argmax", "max", "sort", "argsort", "multinomial")  # the calls that a router picks experts with
SUMS = ("add", "add_", "__add__", "__iadd__", "__radd__")


@dataclass(frozen=True)
class Slot:
    """An activation on a tape: a tensor that an earlier operation made."""

    number: int


class Operation(NamedTuple):
    """One torch call on a tape."""

    name: str
    function: Callable[..., Any]
    leaves: list[Any]  # its arguments, flattened, with slots in place of activations
    nested: Any  # the same arguments, as (args, kwargs)
    reads: list[Slot]
    writes: list[Slot]

    def arguments(self, values: Mapping[Slot, Tensor] | None = None) -> tuple[tuple, dict[str, Any]]:
        return map_leaves(lambda x: values[x] if values is not None and isinstance(x, Slot) else x, self.nested)


class Tape(TorchFunctionMode):
    """Records the calls made inside it. Weights and inputs are held by reference, and activations not at all.

    With `holds_choices`, a replay routes every row as the recorded run did, since the loop over experts is not on tape.
    """

    def __init__(self, holds_choices: bool = False) -> None:
        super().__init__()
        self._holds_choices = holds_choices
        self.operations: list[Operation] = []
        self.sizes: list[int] = []  # the bytes of each slot
        self.shapes: list[torch.Size] = []
        self.readers: dict[Slot, list[int]] = defaultdict(list)  # the positions of the operations that read each slot
        self.overwritten: set[Slot] = set()  # the slots that were written in place, directly or through a view
        self._slots = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        leaves = tree_leaves(given := (args, kwargs or {}))
        versions = {x: x._version for x in leaves if isinstance(x, Tensor) and not x.is_inference()}
        leaves, nested = list(map(self.slot, leaves)), map_leaves(self.slot, given)
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        changed = [y for x, version in versions.items() if x._version != version for y in (x, x._base) if y is not None]
        self.overwritten.update(filter(None, map(self._slots.get, changed)))
        if isinstance(result, Tensor) and result in versions and result._version == versions[result]:
            return result  # as from `x.to(x.dtype)`, or dropout in eval mode
        made = _tensors(result)
        if made or name in ("__setitem__", "__set__"):
            reads, writes = [x for x in leaves if isinstance(x, Slot)], []
            for slot in reads:
                self.readers[slot].append(len(self.operations))
            for tensor in made:
                writes.append(Slot(len(self.sizes)))
                self.sizes.append(tensor.numel() * tensor.element_size())
                self.shapes.append(tensor.shape)
                is_held = self._holds_choices and name in CHOICES and not tensor.is_floating_point()
                if not is_held and not isinstance(tensor, nn.Parameter):  # a layer may write to its weight
                    self._slots[tensor] = writes[-1]
            self.operations.append(Operation(name, func, leaves, nested, reads, writes))
        return result

    def slot(self, value: Any) -> Any:
        """Return a tensor's slot, or the value itself if no operation made it."""
        return self._slots.get(value, value) if isinstance(value, Tensor) else value

    def keep(self, result: Any) -> None:
        """Count what the model returns as read, so that a replay holds it."""
        for slot in filter(None, map(self._slots.get, tensors_in(result, insides=True))):
            self.readers[slot].append(len(self.operations))

    def most_bytes(self, end: int) -> np.ndarray:
        """Return, for each position, the most bytes that a replay holds between there and `end`."""
        change = np.zeros(len(self.operations) + 2)
        for position, operation in enumerate(self.operations):
            for slot in operation.writes:
                change[position] += self.sizes[slot.number]
                change[max(self.readers[slot], default=position) + 1] -= self.sizes[slot.number]
        return np.maximum.accumulate(change.cumsum()[end::-1])[::-1]


@dataclass
class Replay:
    """A tape that has been run up to `position`, with the activations that later operations will read."""

    tape: Tape
    position: int = 0
    values: dict[Slot, Tensor] = field(default_factory=dict)

    def run_to(self, end: int) -> "Replay":
        """Run the operations before position `end`, and drop each activation after its last use."""
        for position in range(self.position, end):
            operation = self.tape.operations[position]
            args, kwargs = operation.arguments(self.values)
            self.values.update(zip(operation.writes, _tensors(operation.function(*args, **kwargs)), strict=True))
            for slot in (*operation.reads, *operation.writes):
                if max(self.tape.readers[slot], default=position) == position:
                    self.values.pop(slot, None)
        self.position = max(end, self.position)
        return self

    def fork(self) -> "Replay":
        return replace(self, values=dict(self.values))


def _tensors(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else [x for x in tree_leaves(result) if isinstance(x, Tensor)]
