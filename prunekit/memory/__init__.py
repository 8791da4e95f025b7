"""See which tensors are alive, and how much a piece of code needs at its peak."""

from ..reporting.census import Census, Holding, census
from ..reporting.peak import peak

__all__ = ["Census", "Holding", "census", "peak"]
