"""The engine that scores, plans, cuts and recovers, and its two drivers: `Pruner` and `prune_once`."""

from .pruner import Pruner

__all__ = ["Pruner"]
