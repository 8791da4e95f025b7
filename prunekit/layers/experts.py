"""What stays in a model once experts have been removed from a `ModuleList` or a `ModuleDict`.

A removed expert keeps its place, with empty tensors, so that the others keep their keys in the state dict. But the
router has lost its row, and so numbers only the experts that remain. The list gets a class that numbers them alike.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

from torch import nn

from .removed import PREFIX, VERSION

EXPERT_MARKER = f"{PREFIX}{VERSION}__expert"


def remaining(holder: Any) -> list[nn.Module]:
    return [module for module in holder._modules.values() if EXPERT_MARKER not in module._buffers]


class RemainingInList:
    def __len__(self) -> int:
        return len(remaining(self))

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(remaining(self))

    def __getitem__(self, index: Any) -> Any:
        return remaining(self)[index]


class RemainingInDict:
    """The first keys, such as `expert_0` and `expert_1`, stand for the experts that remain."""

    _modules: dict[str, Any]

    def _renumbered(self) -> dict[str, nn.Module]:
        return dict(zip(self._modules, remaining(self), strict=False))

    def __len__(self) -> int:
        return len(self._renumbered())

    def __iter__(self) -> Iterator[str]:
        return iter(self._renumbered())

    def __contains__(self, key: str) -> bool:
        return key in self._renumbered()

    def __getitem__(self, key: str) -> nn.Module:
        return self._renumbered()[key]

    def keys(self) -> Any:
        return self._renumbered().keys()

    def values(self) -> Any:
        return self._renumbered().values()

    def items(self) -> Any:
        return self._renumbered().items()


@cache
def renumbering_class(kind: Any) -> Any:
    """Return a subclass of the same name that leaves out the removed experts."""
    if issubclass(kind, RemainingInList | RemainingInDict):
        return kind

    def reduce(self: nn.Module, protocol: int) -> tuple:
        return new_renumbering, (kind,), self.__getstate__()

    mixin = RemainingInDict if issubclass(kind, nn.ModuleDict) else RemainingInList
    members = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__reduce_ex__": reduce}
    return type(kind)(kind.__name__, (mixin, kind), members)


def new_renumbering(kind: type) -> Any:
    """A pickle cannot name a class that no module holds, and names this function instead."""
    return object.__new__(renumbering_class(kind))
