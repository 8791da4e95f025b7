"""Finds the Linear and conv operations in a recorded forward pass.

For each it says where it is on the tape, what it reads, where its result is compared with the dense model's, and how
its weight turns into a matrix and back.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from ..graph.tracing.tape import SUMS, Fetch, Operation, Replay, Slot, Tape
from ..layers.rules import owner_path
from ..runtime import stored_tensors, widened
from ..surgery.plan import Cuts

_CONV = ("input", "weight", "bias", "stride", "padding")
_PARAMETERS = {
    "linear": ("input", "weight", "bias"),
    "addmm": ("bias", "input", "weight"),
    **dict.fromkeys(["matmul", "mm"], ("input", "weight")),
    **{f"conv{n}d": (*_CONV, "dilation", "groups") for n in (1, 2, 3)},
    **{f"conv_transpose{n}d": (*_CONV, "output_padding", "groups", "dilation") for n in (1, 2, 3)},
}
_BATCH_NORM = ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps")
_PASS_THROUGH = ("dropout", "dropout1d", "dropout2d", "dropout3d", "view", "reshape", "contiguous")


@dataclass(frozen=True)
class LinearOp:
    """A Linear or a conv, with the BatchNorm and the residual sum that directly follow it."""

    key: str  # of the parameter that holds its weight
    parameter: Tensor
    derivation: Sequence[Operation]  # what makes the weight from the parameter, as under weight_norm
    start: int  # the position on the tape of the derivation, or else of the operation
    position: int
    end: int
    name: str
    kwargs: Mapping[str, Any]  # all its arguments, by name
    output_dim: int  # the dimension of the parameter that holds the outputs
    rows: int  # how many vectors of outputs it gives
    norm: Mapping[str, Any] | None = None  # the arguments of the BatchNorm
    results: Sequence[Slot] = ()  # before `end` runs: its result and, if that is a sum, the shortcut

    @property
    def layer(self) -> str:
        return owner_path(self.key)

    @property
    def is_conv(self) -> bool:
        return self.name.startswith("conv")

    @property
    def is_transposed(self) -> bool:
        return self.name.startswith("conv_transpose")

    @property
    def groups(self) -> int:
        return self.kwargs.get("groups", 1)

    @property
    def outputs(self) -> int:
        return self.parameter.shape[self.output_dim] * (self.groups if self.is_transposed else 1)

    @property
    def features(self) -> int:
        """How many inputs one output is computed from."""
        return self.parameter.numel() // self.outputs

    @property
    def offset(self) -> Tensor | None:
        """The tensor that can take a constant: the bias, or else the running mean of the norm that follows."""
        return self.norm["running_mean"] if self.kwargs["bias"] is None and self.norm else self.kwargs["bias"]

    def kept_outputs(self, cuts: Mapping[str, Cuts]) -> np.ndarray | None:
        """List the outputs that a plan's cuts have kept, or return None if they kept all."""
        cut = cuts.get(self.key, {}).get(self.output_dim)
        copies = np.arange(self.groups if self.is_transposed else 1)[:, None]
        return None if cut is None else (np.array(cut.keep) + cut.length * copies).ravel()

    def scale(self, fetch: Fetch) -> Tensor:
        """Return what each output is multiplied by before it is compared."""
        if not self.norm:
            return widened(fetch(self.parameter).new_ones(self.outputs))
        gain = 1 if self.norm.get("weight") is None else fetch(self.norm["weight"])
        return (widened(fetch(self.norm["running_var"])) + self.norm.get("eps", 1e-5)).rsqrt() * gain

    def matrix(self, fetch: Fetch) -> Tensor:
        """Return the weight as [conv groups, features, outputs]."""
        weight, values = fetch(self.parameter), dict[Slot, Tensor]()
        for operation in self.derivation if not _is_transpose(self.derivation) else ():
            weight = values[operation.writes[0]] = operation.run(values, fetch)
        if self.is_transposed:
            return weight.flip(self._kernel_dims).unflatten(0, (self.groups, -1)).movedim(2, -1).flatten(1, -2)
        return weight.movedim(self.output_dim, 0).reshape(self.groups, -1, self.features).mT

    def as_weight(self, matrix: Tensor) -> Tensor:
        """Undo `matrix`."""
        shape = self.parameter.shape
        if self.is_transposed:
            return matrix.reshape(shape[0], *shape[2:], shape[1]).movedim(-1, 1).flip(self._kernel_dims)
        return matrix[0] if self.output_dim else matrix.mT.reshape(shape)

    @property
    def _kernel_dims(self) -> list[int]:
        return list(range(2, self.parameter.dim()))

    def inputs(self, replay: Replay) -> Tensor:
        """Advance the replay to `start`, and return the inputs as [*rows, inputs, *kernel]."""
        slot, kernel = self.kwargs["input"], self.parameter.shape[2:]
        values = replay.run_to(self.start).values
        x = values[slot] if slot in values else replay.fork().run_to(self.position).values[slot]
        if not self.is_conv:
            return x
        stride, dilation = (self._each_dim(name, 1) for name in ("stride", "dilation"))
        reach, padding = dilation * (np.array(kernel) - 1), self.kwargs.get("padding")
        before = reach // 2 * (padding == "same") if isinstance(padding, str) else self._each_dim("padding", 0)
        after = reach - before if padding == "same" else before
        if self.is_transposed:  # it is a plain conv over inputs with zeros between them
            spaced = x.new_zeros(*x.shape[: -len(kernel)], *((x.shape[-len(kernel) :] - np.array(1)) * stride + 1))
            spaced[(slice(None),) * (x.dim() - len(kernel)) + tuple(slice(None, None, step) for step in stride)] = x
            x, stride, before = spaced, np.ones_like(stride), reach - before
            after = before + self._each_dim("output_padding", 0)
        if before.any() or after.any():
            x = F.pad(x, np.stack([before, after], 1)[::-1].ravel().tolist())
        return _windows(x, kernel, stride.tolist(), dilation.tolist())

    def _each_dim(self, name: str, default: int) -> np.ndarray:
        return np.broadcast_to(self.kwargs.get(name, default), self.parameter.dim() - 2)

    def result(self, replay: Replay, parts: int = 2) -> Tensor:
        """Advance the replay to `end`, and return [examples, positions, outputs]. `parts=1` leaves the shortcut out."""
        first, *shortcut = replay.read(self.end, self.results[:parts])
        x = widened(first) + shortcut[0] if shortcut else first
        if not self.is_conv:
            return x.reshape(1, -1, self.outputs)
        return x.reshape(-1, self.outputs, x.shape[2 - self.parameter.dim() :].numel()).mT


def _windows(x: Tensor, kernel: Sequence[int], stride: Sequence[int], gaps: Sequence[int]) -> Tensor:
    """View what a conv reads from a padded input as [examples, *output positions, channels, *kernel]."""
    x = x.reshape(-1, *x.shape[-len(kernel) - 1 :])
    for axis, (size, step, gap) in enumerate(zip(kernel, stride, gaps, strict=True)):
        x = x.unfold(2 + axis, (size - 1) * gap + 1, step)[..., ::gap]
    return x.movedim(1, 1 + len(kernel))


def inverse(scale: Tensor) -> Tensor:
    """Return 1 / `scale`, but about 0 for a channel that its norm has switched off."""
    return scale / (scale.square() + 1e-4 * scale.square().mean() + 1e-30)


def find_linear_ops(tape: Tape, model: nn.Module) -> dict[str, LinearOp]:
    """Return the operations by their weight's key, in forward order. A weight that is used twice is left out."""
    keys = {tensor: key for key, tensor in stored_tensors(model).items()}
    uses, makers = uses_of(tape), {slot: n for n, operation in enumerate(tape.operations) for slot in operation.writes}
    found = {}
    for position, operation in enumerate(tape.operations):
        kwargs = _named_arguments(operation, _PARAMETERS.get(operation.name, ()))
        if not isinstance(kwargs.get("input"), Slot) or "weight" not in kwargs or {"alpha", "beta"} & kwargs.keys():
            continue
        weight = kwargs["weight"]
        shape = tape.shapes[weight.number] if isinstance(weight, Slot) else weight.shape
        steps = _derivation(tape, weight, makers)
        if steps is None or len(shape) < 2 or (len(shape) > 2) != operation.name.startswith("conv"):
            continue
        derivation = [tape.operations[n] for n in steps]
        flipped = _is_transpose(derivation)
        leaves = {x for step in derivation for x in step.leaves if isinstance(x, Tensor)} if steps else {weight}
        sources = [x for x in leaves if x in keys and x.shape == (shape[::-1] if flipped else shape)]
        sources = [x for x in sources if isinstance(x, nn.Parameter)] if len(sources) > 1 else sources
        if len(sources) != 1 or not uses[sources[0]] <= {*steps, position} or not shape.numel():
            continue
        if isinstance(weight, Slot) and len(tape.readers[weight]) > 1:
            continue
        if not isinstance(bias := kwargs.get("bias"), Tensor) or len(uses[bias]) > 1 or bias.dim() != 1:
            kwargs["bias"] = None  # computed or shared, so no constant can go there
        dim = int((operation.name != "linear" and not operation.name[4:5].isdigit()) != flipped)
        places = min(steps, default=position), position, position + 1
        op = LinearOp(keys[sources[0]], sources[0], derivation, *places, operation.name, kwargs, dim, 0)
        found[position] = replace(op, rows=tape.shapes[operation.writes[0].number].numel() // op.outputs)
    starts = {op.start for op in found.values()}
    return {op.key: _followed(op, tape, starts, uses) for op in found.values()}


def uses_of(tape: Tape) -> dict[Tensor, set[int]]:
    """Return the positions at which each weight or other constant is read."""
    uses: dict[Tensor, set[int]] = defaultdict(set)
    for position, operation in enumerate(tape.operations):
        for tensor in (x for x in operation.leaves if isinstance(x, Tensor)):
            uses[tensor].add(position)
    return uses


def _derivation(tape: Tape, weight: Slot | Tensor, makers: Mapping[Slot, int]) -> list[int] | None:
    """Return the positions that compute a weight, or None if it depends on the model's inputs."""
    steps, waiting = set(), [weight] if isinstance(weight, Slot) else []
    while waiting:
        slot = waiting.pop()
        if slot not in makers or slot in tape.overwritten or len(tape.operations[makers[slot]].writes) > 1:
            return None
        if makers[slot] not in steps:
            steps.add(makers[slot])
            waiting += tape.operations[makers[slot]].reads
    return sorted(steps)


def _is_transpose(derivation: Sequence[Operation]) -> bool:
    # A property such as `T` is recorded as its `__get__`.
    names = [cast(Any, x.function).__self__.__name__ if x.name == "__get__" else x.name for x in derivation]
    return names in (["t"], ["T"], ["mT"], ["transpose"])


def _named_arguments(operation: Operation, names: Sequence[str]) -> dict[str, Any]:
    args, keywords = operation.arguments()
    return dict(zip(names, args, strict=False)) | keywords if names else {}


def _followed(op: LinearOp, tape: Tape, starts: Collection[int], uses: Mapping[Tensor, set[int]]) -> LinearOp:
    """Follow the operation's result through a BatchNorm, dropout and reshapes, up to a sum."""
    slot, end, norm = tape.operations[op.position].writes[0], op.end, None
    while len(tape.readers[slot]) == 1:
        position = tape.readers[slot][0]
        reader, between = tape.operations[position], range(end, position)
        # What lies between is run on trial, so it must write to nothing. A later layer takes the sum for itself.
        if any(n in starts or _is_in_place(tape.operations[n]) for n in between):
            break
        if reader.name in SUMS and len(reader.leaves) == len(set(reader.reads)) == 2:
            shortcut = next(other for other in reader.reads if other != slot)
            if tape.shapes[shortcut.number] == tape.shapes[slot.number]:
                return replace(op, end=position, norm=norm, results=(slot, shortcut))
        found = _named_arguments(reader, _BATCH_NORM) if reader.name == "batch_norm" and end == op.end else {}
        channels_first = op.is_conv or len(tape.shapes[slot.number]) == 2
        is_stored = not any(isinstance(found.get(name), Slot) for name in ("running_var", "weight"))
        has_own_mean = "running_mean" in found and len(uses.get(found["running_mean"], ())) == 1
        if channels_first and is_stored and has_own_mean and not found.get("training"):
            norm = found
        elif reader.name not in _PASS_THROUGH or (op.is_conv and "drop" not in reader.name):
            break
        slot, end = reader.writes[0], position + 1
    return replace(op, end=end, norm=norm, results=(slot,))


def _is_in_place(operation: Operation) -> bool:
    inplace = operation.name.endswith("_") and not operation.name.endswith("__")
    return inplace or operation.name.startswith(("__i", "__set")) or operation.arguments()[1].get("inplace", False)
