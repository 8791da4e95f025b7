"""See which tensors are alive, and how much a piece of code needs at its peak."""

from ..reporting.memory import Census, Holding, census, peak

__all__ = ["Census", "Holding", "census", "peak"]
