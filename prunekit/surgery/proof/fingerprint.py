"""A digest of the path that a model's forward pass takes: its torch calls, and what each one reads.

A flag or a hook may change that path after the groups were proven. `Recheck` sees this by comparing digests, which
costs one forward pass, where the proof would take several and wait for the device at every layer.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ...graph.example import Example
from ...graph.tracing.sandbox import Deterministic, sandbox
from ...graph.tracing.tape import Slot, Tape
from ...runtime import find_attribute, full_precision, join, stored_tensors, tensors_in
from ...runtime.devices import unless_it_fails


def fingerprint(model: nn.Module, example: Example, modes: Sequence[bool]) -> str | None:
    """Returns None if the model does not run. A cut changes the digest only if the code passes widths around."""
    steps: list[Any] = []
    with unless_it_fails(), sandbox(model), full_precision(model), Deterministic(model):
        keys = {tensor: key for key, tensor in stored_tensors(model).items()}
        for training in modes:
            with Tape() as tape:
                outputs = example.run_all(model, training)
            steps += [(operation.name, _arguments(operation.leaves, keys)) for operation in tape.operations]
            steps.append(_arguments([tape.slot(x) for x in tensors_in(outputs)], keys))
        return hashlib.sha256(repr(steps).encode()).hexdigest()
    return None


def carried_state(model: nn.Module, example: Example) -> list[str]:
    """The paths of the buffers and attributes that start as None and that a pass fills, as with a recurrent state."""
    with unless_it_fails(), sandbox(model), Deterministic(model):  # which also blocks writes to the real weights
        empty = [
            join(path, name)
            for path, module in model.named_modules()
            for name, value in (vars(module) | module._buffers).items()
            if value is None
        ]
        example.run_all(model, training=False)
        return [path for path in empty if isinstance(find_attribute(model, path), Tensor)]
    return []


def _arguments(leaves: list[Any], keys: dict[Tensor, str]) -> list[Any]:
    """What identifies a call's arguments. The numbers beside a weight are sizes that shrink, so they are left out."""
    tensors = [x if isinstance(x, Slot) else keys.get(x) for x in leaves if isinstance(x, Slot | Tensor)]
    if any(isinstance(x, str) for x in tensors):
        return tensors
    return tensors + [x for x in leaves if isinstance(x, int | float | str | slice)]
