"""How a layer declares its channel axes, and the registry of those declarations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, TypeVar

from torch import nn

from ..errors import PruneError
from ..utils.modules import find_attribute


@dataclass(frozen=True)
class At:
    """Where an axis lies.

    `where` is a tensor's path from the layer (`"qkv.weight"`), or the position of an argument or
    result of `forward`. Dimension `dim` holds `repeat` copies of the axis, one after the other, and
    each index of the axis covers an equal run of entries. For an argument or result, `dim=None`
    means whichever dimension carries the channels.
    """

    where: str | int
    dim: int | None
    repeat: int = 1


@dataclass(frozen=True)
class Axis:
    """One width of a layer, and everything that shrinks with it.

    size:       its present length.
    inputs:     the arguments that carry it.
    outputs:    the results that carry it. A layer with outputs is not looked into.
    filters:    the weights that compute its channels.
    columns:    the weights that mix its channels with one another.
    tensors:    other parameters and buffers. Those that are `None` are passed over.
    attributes: integers proportional to it, such as `"out_features"`.
    exact:      False if the layer takes statistics across it.
    sealed:     True if it lives between child layers, as attention heads do. The code between
                them is then proven but not traced.
    locked:     why it cannot shrink, if so.
    """

    size: int
    inputs: Sequence[At] = ()
    outputs: Sequence[At] = ()
    filters: Sequence[At] = ()
    columns: Sequence[At] = ()
    tensors: Sequence[At] = ()
    attributes: Sequence[str] = ()
    exact: bool = True
    sealed: bool = False
    locked: str | None = None


Rule = Callable[[Any], Sequence[Axis]]
_R = TypeVar("_R", bound=Rule)

_rules: list[tuple[type[nn.Module] | str, Rule]] = []


def register(*layers: type[nn.Module] | str) -> Callable[[_R], _R]:
    """Decorate a function that lists a layer's axes. It also serves subclasses.

    A string matches a class's full name, with wildcards, so that its package need not be imported.
    """
    if not layers or not all(isinstance(x, str) or (isinstance(x, type) and issubclass(x, nn.Module)) for x in layers):
        raise PruneError(f"register takes module classes or their names, not {layers}. Write @pk.register(MyLayer).")

    def decorate(rule: _R) -> _R:
        _rules.extend((layer, rule) for layer in layers)
        rule_for.cache_clear()
        return rule

    return decorate


@cache
def rule_for(layer_type: type) -> Rule | None:
    """The latest rule for the nearest class that has one."""
    for base in layer_type.__mro__:
        name = f"{base.__module__}.{base.__name__}"
        for layer, rule in reversed(_rules):
            if layer is base or (isinstance(layer, str) and fnmatchcase(name, layer)):
                return rule
    return None


def present(layer: nn.Module, *names: str) -> list[str]:
    """The attributes that this version of a third-party layer has."""
    return [name for name in names if find_attribute(layer, name) is not None]
