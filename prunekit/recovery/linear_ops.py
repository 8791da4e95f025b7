"""Finds the Linear and conv operations in a recorded forward pass, for `layerwise_fit.py`.

For each it says where it is on the tape, what it reads, and where its result is compared with the dense model's.
"""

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
_PASS_THROUGH = ("dropout", "dropout1d", "dropout2d", "dropout3d", "view", "reshape", "contiguous")


@dataclass(frozen=True)
class LinearOp:
    """A Linear or a conv, with the BatchNorm and the residual sum that directly follow it."""

    start: int  # positions on the tape
    end: int
    name: str
    kwargs: Mapping[str, Any]  # all its arguments, by name
    norm: Mapping[str, Any] | None  # the arguments of the BatchNorm
    results: Sequence[Slot]  # before `end` runs: its result and, if that is a sum, the shortcut

    @property
    def is_conv(self) -> bool:
        return self.name.startswith("conv")

    @property
    def output_dim(self) -> int:
        """The dimension of the weight that holds the outputs."""
        return int(self.name == "addmm")

    @property
    def matrix(self) -> Tensor:
        """A view of the weight, with the outputs first."""
        return self.kwargs["weight"].movedim(self.output_dim, 0)

    @property
    def groups(self) -> int:
        return self.kwargs.get("groups", 1)

    @property
    def scale(self) -> Tensor:
        """What each output is multiplied by before it is compared."""
        if not self.norm:
            return widened(self.matrix.new_ones(len(self.matrix)))
        gain = self.norm.get("weight")
        return (widened(self.norm["running_var"]) + self.norm.get("eps", 1e-5)).rsqrt() * (1 if gain is None else gain)

    def inputs(self, replay: Replay) -> Tensor:
        """Return the inputs as [*rows, inputs, *kernel], from a replay that stands before this operation."""
        x, kernel = replay.values[self.kwargs["input"]], self.matrix.shape[2:]
        if not self.is_conv:
            return x
        stride = np.broadcast_to(self.kwargs.get("stride", 1), len(kernel)).tolist()
        dilation = np.broadcast_to(self.kwargs.get("dilation", 1), len(kernel)).tolist()
        padding = self.kwargs.get("padding", 0)
        if padding == "same":
            reach = [(size - 1) * gap for size, gap in zip(kernel, dilation, strict=True)]
            x = F.pad(x, [pad for total in reversed(reach) for pad in (total // 2, total - total // 2)])
        padding = 0 if isinstance(padding, str) else padding
        return windows(x, kernel, stride, np.broadcast_to(padding, len(kernel)).tolist(), dilation)

    def outputs(self, replay: Replay, rows: torch.Size) -> list[Tensor]:
        """Advance the replay to `end`, and return each result as [*rows, outputs]."""
        values = [replay.run_to(self.end).values[slot] for slot in self.results]
        return [(x.movedim(1 - self.matrix.dim(), -1) if self.is_conv else x).reshape(*rows, -1) for x in values]


def find_linear_ops(tape: Tape, model: nn.Module) -> dict[str, LinearOp]:
    """Return the operations by their weight's key, in forward order. A weight that is used twice is left out."""
    keys = {tensor: key for key, tensor in stored_tensors(model).items()}
    uses = Counter(x for operation in tape.operations for x in operation.leaves if isinstance(x, Tensor))
    starts = {}
    for position, operation in enumerate(tape.operations):
        kwargs = _named_arguments(operation) if operation.name != "batch_norm" else {}
        weight = kwargs.get("weight")
        if not isinstance(weight, Tensor) or weight not in keys or uses[weight] > 1 or weight.dim() < 2:
            continue
        if isinstance(kwargs["input"], Slot) and not {"alpha", "beta"} & kwargs.keys():
            starts[position] = keys[weight]
    return {key: _follow(tape, start, starts, uses) for start, key in starts.items()}


def _named_arguments(operation: Operation) -> dict[str, Any]:
    if operation.name not in _PARAMETERS:
        return {}
    args, keywords = operation.arguments()
    return dict(zip(_PARAMETERS[operation.name], args, strict=False)) | keywords


def _follow(tape: Tape, start: int, starts: Container[int], uses: Mapping[Tensor, int]) -> LinearOp:
    """Follow the result of the operation at `start` through a BatchNorm, dropout and reshapes, up to a sum."""
    operation, norm, end = tape.operations[start], None, start + 1
    kwargs, slot = _named_arguments(operation), operation.writes[0]
    if uses.get(kwargs.get("bias"), 0) != 1:  # type: ignore[arg-type]
        kwargs["bias"] = None  # computed or shared, so no constant can go there
    while len(tape.readers[slot]) == 1 and tape.readers[slot][0] < len(tape.operations):
        position = tape.readers[slot][0]
        reader, between = tape.operations[position], range(end, position)
        # What lies between is run on trial, so it must write to nothing. A later layer takes the sum for itself.
        if any(n in starts or _is_in_place(tape.operations[n]) for n in between):
            break
        if reader.name in SUMS and len(reader.leaves) == len(set(reader.reads)) == 2:
            shortcut = next(other for other in reader.reads if other != slot)
            if tape.shapes[shortcut.number] == tape.shapes[slot.number]:
                return LinearOp(start, position, operation.name, kwargs, norm, (slot, shortcut))
        found = _named_arguments(reader) if reader.name == "batch_norm" and end == start + 1 else {}
        channels_first = operation.name.startswith("conv") or len(tape.shapes[slot.number]) == 2
        if channels_first and not found.get("training") and uses.get(found.get("running_mean"), 0) == 1:  # type: ignore[arg-type]
            norm = found
        elif reader.name not in _PASS_THROUGH or (operation.name.startswith("conv") and "drop" not in reader.name):
            break
        slot, end = reader.writes[0], position + 1
    return LinearOp(start, end, operation.name, kwargs, norm, (slot,) if tape.readers[slot] else ())


def _is_in_place(operation: Operation) -> bool:
    inplace = operation.name.endswith("_") and not operation.name.endswith("__")
    return inplace or operation.name.startswith(("__i", "__set")) or operation.arguments()[1].get("inplace", False)
