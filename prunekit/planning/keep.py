"""Reads the `keep` option, which is a target, a list of them, or their text form, such as "macs=0.5,params=2M"."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from ..errors import PruneError, check_metric
from .targets.cost import TARGETS, Target
from .targets.counts import Macs, Params
from .targets.latency import Latency

_SUFFIXES = {"": 1, "%": 0.01, "k": 1e3, "m": 1e6, "g": 1e9}
_FORM = re.compile(r"(?:([a-z]+)[=:])?(\d*\.?\d+(?:e[+-]?\d+)?)([%kmg]?)")


@dataclass(frozen=True)
class Quality:
    """A target for `pk.prune_once`: the smallest model whose metric stays near the dense model's.

    Several sizes are tried, each with all its recovery. The metric is called at most eight times, in eval mode and
    without gradients. Measure it on validation data, since the search favours a model that is lucky on them.

    Args:
        metric: A function `metric(model)` that gives a number, where higher is better. Negate a loss.
        max_drop: How far the metric may fall below the dense model's, in the metric's own unit.
        minimise: What to make small: `pk.Macs`, `pk.Params` or another kind of target. For one with options, pass an
            instance such as `pk.Latency(1, runtime="onnxruntime")`, whose share is not used.

    Raises:
        PruneError: If the metric is no function, the drop is negative, or `minimise` is no target.

    Examples:
        >>> pk.Quality(lambda model: (model(x).argmax(1) == y).float().mean(), max_drop=0.02)
        Quality(max_drop=0.02, minimise=Macs)
    """

    metric: Callable[[Any], Any]
    max_drop: float = 0.01
    minimise: type[Target] | Target = Macs

    def __post_init__(self) -> None:
        check_metric(self.metric)
        drop = self.max_drop
        if isinstance(drop, bool) or not isinstance(drop, Real) or not 0 <= float(drop) < math.inf:
            raise PruneError(f"max_drop is how far the metric may fall, such as 0.01, and cannot be {drop!r}.")
        if not isinstance(self.minimise, Target) and self.minimise not in TARGETS.values():
            raise PruneError(f"minimise must be a kind of target, such as pk.Macs or pk.Params, not {self.minimise!r}.")

    def __repr__(self) -> str:
        return f"Quality(max_drop={self.max_drop:g}, minimise={type(self._at(1)).__name__})"

    def _at(self, share: float) -> Target:
        """Give the budget that one trial of the search aims at."""
        kind = self.minimise
        return replace(kind, share=share, count=None) if isinstance(kind, Target) else kind(share)


def read_keep(keep: Any) -> list[Target]:
    """Give the budgets that must all be met. The one that is measured, or else the most detailed one, comes first."""
    targets: list[Target] = []
    for item in keep if isinstance(keep, list | tuple) else [keep]:
        if isinstance(item, Quality) and item is keep:
            raise PruneError(
                "pk.Quality is for pk.prune_once, which can go back to a larger model. In a loop, follow "
                '"Stop at an accuracy floor" in docs/while-training.md.'
            )
        if isinstance(item, Quality):
            raise PruneError("pk.Quality finds the size by itself. Pass it alone, as the `keep` of pk.prune_once.")
        if not isinstance(item, str | Target):
            raise PruneError(
                f"keep={keep!r} does not say what to measure. Pass pk.Macs(0.5), pk.Params or pk.Channels."
            )
        targets += parse_keep(item) if isinstance(item, str) else [item]
    if not targets:
        raise PruneError("keep is an empty list. Pass a target such as pk.Macs(0.5).")
    if len({target.runtime for target in targets if isinstance(target, Latency)}) > 1:
        raise PruneError("keep asks for the time in several runtimes. Choose the one that you will serve in.")
    return sorted(targets, key=lambda x: (not isinstance(x, Latency), not x.per_batch, not isinstance(x, Macs)))


def describe_keep(targets: Sequence[Target]) -> str:
    return str(targets[0] if len(targets) == 1 else list(targets))


def parse_keep(text: str, measure: str = "macs") -> list[Target]:
    """Read `macs=0.5`, `MACs=50%` or `params=2M`, or several with commas between. A bare share is of `measure`."""
    # A comma before a digit would be a decimal comma or a thousands separator.
    return [_parse_target(part.strip(), measure) for part in re.split(r",(?=\s*[A-Za-z])", text)]


def _parse_target(text: str, measure: str) -> Target:
    kinds, match = TARGETS | {"parameters": Params}, _FORM.fullmatch(text.lower().replace(" ", ""))
    if not match or (name := match[1] or measure) not in kinds:
        raise PruneError(f"Cannot read {text!r} as a target. Write macs=0.5, params=50%, channels=0.7 or params=2M.")
    suffix = match[3]
    value = float(match[2]) * _SUFFIXES[suffix]
    if kinds[name].per_batch and (value > 1 or suffix not in "%"):
        raise PruneError(f"Cannot keep {text!r}. Write a share of the {name}, as in {name}=50%.")
    if not suffix and 1 < value <= 100:
        raise PruneError(f"{text!r} is ambiguous. Write {name}={value:g}% or {name}={value / 100:g}.")
    if value == 0 or (value > 1 and (suffix == "%" or not match[1])) or not math.isfinite(value):
        raise PruneError(f"Cannot keep {text!r}. Write a share up to 100%, as in {name}=50%.")
    return kinds[name](value) if value <= 1 else kinds[name](count=value)
