"""The products with a weight on a tape: where each is, what it reads, and where its result is compared."""

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..graph.tracing.tape import SUMS, Operation, Replay, Slot, Tape
from ..runtime import stored_tensors, widened
from ..scoring.input_layout import windows

_PARAMETERS = {
    "linear": ("input", "weight", "bias"),
    "addmm": ("bias", "input", "weight"),
    **dict.fromkeys(
        ["conv1d", "conv2d", "conv3d"], ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
    ),
    "batch_norm": ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps"),
}
_UNCHANGED = ("dropout", "dropout1d", "dropout2d", "dropout3d", "view", "reshape", "contiguous")


@dataclass(frozen=True)
class Product:
    """A Linear or a conv, with the BatchNorm and the residual sum that directly follow it."""

    start: int  # positions on the tape
    end: int
    name: str
    given: Mapping[str, Any]  # its arguments
    norm: Mapping[str, Any] | None
    results: Sequence[Slot]  # before `end` runs: its result and, if that is a sum, the shortcut

    @property
    def is_conv(self) -> bool:
        return self.name.startswith("conv")

    @property
    def output_dim(self) -> int:
        """Of the weight."""
        return int(self.name == "addmm")

    @property
    def matrix(self) -> Tensor:
        """A view of the weight, with the outputs first."""
        return self.given["weight"].movedim(self.output_dim, 0)

    @property
    def groups(self) -> int:
        return self.given.get("groups", 1)

    @property
    def scale(self) -> Tensor:
        """What each output is multiplied by before it is compared."""
        if not self.norm:
            return widened(self.matrix.new_ones(len(self.matrix)))
        gain = self.norm.get("weight")
        return (widened(self.norm["running_var"]) + self.norm.get("eps", 1e-5)).rsqrt() * (1 if gain is None else gain)

    def inputs(self, replay: Replay) -> Tensor:
        """[*rows, inputs, *kernel], from a replay that stands before the product."""
        x, kernel = replay.values[self.given["input"]], self.matrix.shape[2:]
        if not self.is_conv:
            return x
        stride, padding, gaps = (self.given.get(*pair) for pair in (("stride", 1), ("padding", 0), ("dilation", 1)))
        stride, gaps = (np.broadcast_to(value, len(kernel)).tolist() for value in (stride, gaps))
        if padding == "same":
            reach = [(size - 1) * gap for size, gap in zip(kernel, gaps, strict=True)]
            x = F.pad(x, [pad for total in reversed(reach) for pad in (total // 2, total - total // 2)])
        padding = 0 if isinstance(padding, str) else padding
        return windows(x, kernel, stride, np.broadcast_to(padding, len(kernel)).tolist(), gaps)

    def outputs(self, replay: Replay, rows: torch.Size) -> list[Tensor]:
        """Each result as [*rows, outputs]. The replay moves on to the end of the product."""
        values = [replay.run_to(self.end).values[slot] for slot in self.results]
        return [(x.movedim(1 - self.matrix.dim(), -1) if self.is_conv else x).reshape(*rows, -1) for x in values]


def find_products(tape: Tape, model: nn.Module) -> dict[str, Product]:
    """By the weight's key, in forward order. A weight that is used twice is left out."""
    keys = {tensor: key for key, tensor in stored_tensors(model).items()}
    uses = Counter(x for operation in tape.operations for x in operation.leaves if isinstance(x, Tensor))
    starts = {}
    for position, operation in enumerate(tape.operations):
        given = _given(operation) if operation.name != "batch_norm" else {}
        weight = given.get("weight")
        if not isinstance(weight, Tensor) or weight not in keys or uses[weight] > 1 or weight.dim() < 2:
            continue
        if isinstance(given["input"], Slot) and not {"alpha", "beta"} & given.keys():
            starts[position] = keys[weight]
    return {key: _follow(tape, start, starts, uses) for start, key in starts.items()}


def _given(operation: Operation) -> dict[str, Any]:
    if operation.name not in _PARAMETERS:
        return {}
    args, kwargs = operation.arguments()
    return dict(zip(_PARAMETERS[operation.name], args, strict=False)) | kwargs


def _follow(tape: Tape, start: int, starts: Container[int], uses: Mapping[Tensor, int]) -> Product:
    operation, norm, end = tape.operations[start], None, start + 1
    given, slot = _given(operation), operation.writes[0]
    if uses.get(given.get("bias"), 0) != 1:  # type: ignore[arg-type]
        given["bias"] = None  # computed or shared, so no constant can go there
    while len(tape.readers[slot]) == 1 and tape.readers[slot][0] < len(tape.operations):
        position = tape.readers[slot][0]
        reader, between = tape.operations[position], range(end, position)
        # What lies between is run on trial, so it must write to nothing. A later layer takes the sum for itself.
        if any(n in starts or _writes(tape.operations[n]) for n in between):
            break
        if reader.name in SUMS and len(reader.leaves) == len(set(reader.reads)) == 2:
            shortcut = next(other for other in reader.reads if other != slot)
            if tape.shapes[shortcut.number] == tape.shapes[slot.number]:
                return Product(start, position, operation.name, given, norm, (slot, shortcut))
        found = _given(reader) if reader.name == "batch_norm" and end == start + 1 else {}
        channels_first = operation.name.startswith("conv") or len(tape.shapes[slot.number]) == 2
        if channels_first and not found.get("training") and uses.get(found.get("running_mean"), 0) == 1:  # type: ignore[arg-type]
            norm = found
        elif reader.name not in _UNCHANGED or (operation.name.startswith("conv") and "drop" not in reader.name):
            break
        slot, end = reader.writes[0], position + 1
    return Product(start, end, operation.name, given, norm, (slot,) if tape.readers[slot] else ())


def _writes(operation: Operation) -> bool:
    inplace = operation.name.endswith("_") and not operation.name.endswith("__")
    return inplace or operation.name.startswith(("__i", "__set")) or operation.arguments()[1].get("inplace", False)
