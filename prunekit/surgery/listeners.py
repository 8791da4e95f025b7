"""Tells each calibrator that has hooks on a model when a load, or another pruner, resizes that model."""

import weakref
from collections.abc import Container
from typing import Protocol

from torch import Tensor


class Listener(Protocol):
    def resized(self, tensors: Container[Tensor]) -> None: ...


listeners: "weakref.WeakSet[Listener]" = weakref.WeakSet()


def announce(tensors: Container[Tensor]) -> None:
    for listener in list(listeners):
        listener.resized(tensors)
