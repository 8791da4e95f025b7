"""The records with which a rule declares a layer's channel axes, and the registry behind `pk.register`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, TypeVar

from torch import nn

from ...errors import PruneError
from ...runtime import find_attribute


@dataclass(frozen=True)
class At:
    """Where an axis lies: in a tensor of the layer, or in an argument or result of its `forward`.

    Args:
        where: A tensor's path from the layer, such as `"qkv.weight"`, or the position of an argument or result.
        dim: The dimension that holds the axis. For an argument or result, None means whichever carries the channels.
        repeat: How many copies of the axis that dimension holds, one after the other. Each index of the axis covers an
            equal run of entries.

    Examples:
        >>> heads_in_a_fused_weight = pk.At("qkv.weight", 0, repeat=3)
    """

    where: str | int
    dim: int | None
    repeat: int = 1


@dataclass(frozen=True)
class Axis:
    """One width of a layer, and everything that shrinks with it.

    Args:
        size: Its present length.
        inputs: The arguments that carry it.
        outputs: The results that carry it. A layer with outputs is not traced inside, so its rule must list every
            width that may change.
        filters: The weights that compute its channels.
        columns: The weights that mix its channels with one another.
        tensors: Other parameters and buffers. Those that are None are skipped, and those of child layers with a rule
            of their own follow by themselves.
        attributes: The names of integers that are proportional to it, such as `"out_features"`.
        exact: False if the layer takes statistics across it.
        sealed: True if it lives between child layers, as attention heads do. The code between them is then proven but
            not traced.
        locked: Why it cannot shrink, if so.

    Examples:
        >>> outputs = pk.Axis(16, outputs=[pk.At(0, -1)], filters=[pk.At("weight", 0)], attributes=["width"])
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
    """Decorate a function that lists a layer's axes. The rule also serves subclasses.

    Args:
        *layers: Module classes, or their full names with wildcards, so that their package need not be imported.

    Returns:
        A decorator that registers the function and returns it unchanged.

    Raises:
        PruneError: If no layer is given, or one is neither a module class nor a string.

    Examples:
        >>> @pk.register("my_package.*.Scale")
        ... def scale(layer):
        ...     port = [pk.At(0, -1)]
        ...     return [pk.Axis(len(layer.gain), inputs=port, outputs=port, tensors=[pk.At("gain", 0)])]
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
    """Return the rule that was last registered for this class, or else for its nearest base class that has one."""
    for base in layer_type.__mro__:
        name = f"{base.__module__}.{base.__name__}"
        for layer, rule in reversed(_rules):
            if layer is base or (isinstance(layer, str) and fnmatchcase(name, layer)):
                return rule
    return None


def is_built_in(rule: Rule | None) -> bool:
    return getattr(rule, "__module__", "").startswith(f"{__package__}.")


def present(layer: nn.Module, *names: str) -> list[str]:
    """Keep the attribute paths that this version of a third-party layer has."""
    return [name for name in names if find_attribute(layer, name) is not None]
