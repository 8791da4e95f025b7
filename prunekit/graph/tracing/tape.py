"""One forward pass as a list of torch calls, which can be replayed piece by piece.

Reconstruction stops every batch at a layer, refits that layer, and goes on. Replaying makes this linear in depth for
any model, without threads and without running the model's own code again. One tape can serve every batch of the same
shape, as long as that code takes the same path for each.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ...runtime import map_leaves, tensors_in
from ...runtime.tensors import map_arguments
from ...runtime.torch_private import tree_leaves

CHOICES = ("topk", "argmax", "max", "sort", "argsort", "multinomial")  # the calls that a router picks experts with
SUMS = ("add", "add_", "__add__", "__iadd__", "__radd__")
# The shapes of these calls' results depend on the values of their arguments.
_DYNAMIC = ("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount", "one_hot", "nms")
_READS_VALUES = ("item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "__array__", "__contains__")
_CONVERSIONS = ("__bool__", "__int__", "__index__", "__float__")

Fetch = Callable[[Tensor], Tensor]  # gives a weight on the device where it is used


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
    has_gradient: bool = True  # false where the model's code has switched autograd off

    def arguments(self) -> tuple[tuple, dict[str, Any]]:
        return self.nested

    def run(self, values: Mapping[Slot, Tensor], fetch: Fetch) -> Any:
        args, kwargs = map_arguments((Slot, Tensor), lambda x: values[x] if type(x) is Slot else fetch(x), self.nested)
        if self.has_gradient:
            return self.function(*args, **kwargs)
        with torch.no_grad():
            return self.function(*args, **kwargs)

    def equals(self, other: "Operation") -> bool:
        pairs = zip(self.leaves, other.leaves, strict=False)
        same = all(a is b or (not isinstance(a, Tensor | np.ndarray) and repr(a) == repr(b)) for a, b in pairs)
        return same and (self.name, len(self.leaves), self.writes) == (other.name, len(other.leaves), other.writes)


class Decision(NamedTuple):
    """A value that the model's code has read from a tensor, and may have branched on."""

    position: int
    operation: Operation
    result: Any


class Tape(TorchFunctionMode):
    """Records the calls made inside it. Weights are held by reference, and activations not at all.

    The `inputs` get the first slots, so that a replay can be given others.
    With `holds_choices`, a replay routes every row as the recorded run did, since the loop over experts is not on tape.
    """

    def __init__(self, holds_choices: bool = False, inputs: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self._holds_choices = holds_choices
        self.operations: list[Operation] = []
        self.sizes: list[int] = []  # the bytes of each slot
        self.shapes: list[torch.Size] = []
        self.readers: dict[Slot, list[int]] = defaultdict(list)  # the positions of the operations that read each slot
        self.overwritten: set[Slot] = set()  # the slots that were written in place, directly or through a view
        self.decisions: list[Decision] = []
        self.has_dynamic_shapes = False
        self._slots = WeakIdKeyDictionary()
        self._slots.update({tensor: self._new_slot(tensor) for tensor in inputs})

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        leaves = tree_leaves(given := (args, kwargs or {}))
        versions = {x: x._version for x in leaves if isinstance(x, Tensor) and not x.is_inference()}
        name, has_gradient = getattr(func, "__name__", ""), torch.is_grad_enabled()
        self.has_dynamic_shapes |= _is_dynamic(name, leaves)
        leaves, nested = list(map(self.slot, leaves)), map_leaves(self.slot, given)
        result, reads = func(*args, **(kwargs or {})), [x for x in leaves if isinstance(x, Slot)]
        changed = [y for x, version in versions.items() if x._version != version for y in (x, x._base) if y is not None]
        self.overwritten.update(filter(None, map(self._slots.get, changed)))
        if isinstance(result, Tensor) and result in versions and result._version == versions[result]:
            return result  # as from `x.to(x.dtype)`, or dropout in eval mode
        operation, made = Operation(name, func, leaves, nested, reads, [], has_gradient), _tensors(result)
        if made or name in ("__setitem__", "__set__"):
            for slot in reads:
                self.readers[slot].append(len(self.operations))
            for tensor in made:
                operation.writes.append(self._new_slot(tensor))
                is_held = self._holds_choices and name in CHOICES and not tensor.is_floating_point()
                if not is_held and not isinstance(tensor, nn.Parameter):  # a layer may write to its weight
                    self._slots[tensor] = operation.writes[-1]
            self.operations.append(operation)
        elif reads and name in (*_READS_VALUES, *_CONVERSIONS):
            self.decisions.append(Decision(len(self.operations), operation, result))
        return result

    def _new_slot(self, tensor: Tensor) -> Slot:
        self.sizes.append(tensor.numel() * tensor.element_size())
        self.shapes.append(tensor.shape)
        return Slot(len(self.sizes) - 1)

    def repeats(self, other: "Tape") -> bool:
        """Whether two recordings made the same calls, and so hold nothing that is particular to their batch."""
        if self.has_dynamic_shapes or self.shapes != other.shapes or len(self.operations) != len(other.operations):
            return False
        return all(map(Operation.equals, self.operations, other.operations))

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
    values: dict[Slot, Tensor] = field(default_factory=dict)
    fetch: Fetch = lambda tensor: tensor
    position: int = 0

    def run_to(self, end: int, keeping: Collection[Slot] = ()) -> "Replay":
        """Run the operations before position `end`, and drop each activation after its last use."""
        for position in range(self.position, end):
            operation = self.tape.operations[position]
            self.values.update(zip(operation.writes, _tensors(operation.run(self.values, self.fetch)), strict=True))
            for slot in (*operation.reads, *operation.writes):
                if max(self.tape.readers[slot], default=position) == position and slot not in keeping:
                    self.values.pop(slot, None)
        self.position = max(end, self.position)
        return self

    def read(self, end: int, slots: Sequence[Slot]) -> list[Tensor]:
        """Run to `end` and return these activations, even if no later operation reads them."""
        values = self.run_to(end, slots).values
        return [values[s] if max(self.tape.readers[s], default=-1) >= end else values.pop(s) for s in slots]

    def fork(self) -> "Replay":
        """Return a replay that can go on without disturbing this one."""
        return replace(self, values={s: x.clone() if s in self.tape.overwritten else x for s, x in self.values.items()})

    def decides_alike(self) -> bool:
        """Whether the model's code would read the same values as when it was recorded, and so take the same path."""
        replay, needed = self.fork(), {slot for decision in self.tape.decisions for slot in decision.operation.reads}
        return all(
            np.array_equal(operation.run(replay.run_to(position, needed).values, self.fetch), result)
            for position, operation, result in self.tape.decisions
        )


def _is_dynamic(name: str, leaves: list[Any]) -> bool:
    tensors = [x for x in leaves if isinstance(x, Tensor)]
    if any(isinstance(bound, Tensor) for x in leaves if isinstance(x, slice) for bound in (x.start, x.stop, x.step)):
        return True
    if name == "__getitem__":
        return any(x.dtype == torch.bool for x in tensors[1:])
    takes_sizes = name in ("repeat_interleave", "arange", "split", "narrow") and len(tensors) > (name != "arange")
    return name in _DYNAMIC or takes_sizes or (name == "where" and len(leaves) == 1)


def _tensors(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else [x for x in tree_leaves(result) if isinstance(x, Tensor)]
