"""Keeps the many forward passes of `prune_once` from changing a stateful model.

Some models update a buffer or a counter in every pass, even in eval mode. Each pass must then start from the state that
the user left, and put that back when it ends.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from ..graph.example import Example
from ..graph.tracing.sandbox import Deterministic, sandbox
from ..runtime import get_attribute, join


def state_paths(model: nn.Module, example: Example) -> list[str]:
    """Return the paths of the buffers and attributes that a pass in eval mode replaces or writes to."""

    def attributes() -> dict[str, Any]:
        tables = ((path, vars(module) | module._buffers) for path, module in model.named_modules())
        return {join(path, name): value for path, table in tables for name, value in table.items()}

    with sandbox(model), Deterministic(model):
        model.eval()
        before = attributes()
        versions = {path: value._version for path, value in before.items() if isinstance(value, Tensor)}
        example.run(model, training=False)
        written = {path for path, version in versions.items() if before[path]._version != version}
        return [path for path, value in attributes().items() if before.get(path, value) is not value or path in written]


@contextmanager
def stateless(model: nn.Module, paths: Sequence[str]) -> Iterator[None]:
    """Inside, a forward pass leaves these paths as it found them. So does that of a copy which is made inside."""
    if not paths:
        yield
        return
    saved: dict[str, Any] = {}

    def set_aside(module: nn.Module, args: Any) -> None:
        saved.update({path: get_attribute(module, path) for path in paths})
        _set(module, {path: value.clone() for path, value in saved.items() if isinstance(value, Tensor)})

    def put_back(module: nn.Module, args: Any, result: Any) -> None:
        _set(module, saved)

    with model.register_forward_pre_hook(set_aside), model.register_forward_hook(put_back):
        yield


def _set(model: nn.Module, values: dict[str, Any]) -> None:
    for path, value in values.items():
        owner, _, name = path.rpartition(".")
        setattr(model.get_submodule(owner), name, value)
