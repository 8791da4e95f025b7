"""The kinds of value that the commands' flags take, and the flags that say how much to keep."""

import argparse
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import PruneError
from ..planning.keep import Quality, describe_keep, parse_keep, read_keep
from ..planning.targets.cost import TARGETS, Target
from ..planning.targets.latency import Latency

# Off by default. Its --no- form lets the command line override a settings file.
SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction, "default": False}


def at_least(least: float, kind: type = float, strictly: bool = False) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value < 2**63 or (strictly and value == least):
            noun = "a whole number" if kind is int else "a number"
            raise argparse.ArgumentTypeError(f"{text!r} is not {noun} {'above' if strictly else 'of at least'} {least}")
        return value

    return parse


def share_or_count(text: str) -> float:
    return at_least(0, strictly=True)(text) if text.startswith(("0.", ".")) else at_least(1, int)(text)


def numbers(parse: Callable[[str], float]) -> Callable[[str], list[float]]:
    return lambda text: [parse(part) for part in text.split(",")]


def path(text: str) -> Path:
    return Path(text).expanduser()


@dataclass(frozen=True, repr=False)
class Keep:
    """The value of --keep: some budgets, or else the quality that may be lost and the one cost to make small."""

    text: str
    targets: tuple[Target, ...]
    max_drop: float | None = None

    @classmethod
    def parse(cls, text: str, measure: str) -> "Keep":
        """A bare share is one of `measure`, which its text then names."""
        text = text.strip()
        if "quality" not in text.lower():
            try:
                targets = tuple(read_keep(parse_keep(text, measure)))
            except PruneError as error:
                raise argparse.ArgumentTypeError(str(error)) from None
            return cls(text if text[0].isalpha() else f"{measure}={text}", targets)
        match = re.fullmatch(r"quality[=:](\d*\.?\d+)(%?)", text.lower().replace(" ", ""))
        if not match or (drop := float(match[1]) / (100 if match[2] else 1)) >= 1:
            raise argparse.ArgumentTypeError(f"Cannot read {text!r}. Write what may be lost, alone, as in quality=1%.")
        return cls(text, (), drop)

    def completed(self, minimise: str | None, default: str, runtime: str = "torch") -> "Keep":
        """Add what --minimise and --runtime say."""
        if minimise and self.max_drop is None:
            raise PruneError("--minimise goes with a target such as --keep quality=1%. Pass that, or leave it out.")
        targets = self.targets or (TARGETS[minimise or default](1),)
        if runtime != "torch" and not isinstance(targets[0], Latency):
            raise PruneError("--runtime says where time is measured, so pass a target such as --keep latency=0.6.")
        return replace(
            self, targets=tuple(replace(x, runtime=runtime) if isinstance(x, Latency) else x for x in targets)
        )

    def for_pruning(self, metric: Callable[[Any], Any]) -> Any:
        """Give the `keep` of `prune_once`."""
        return self.targets if self.max_drop is None else Quality(metric, self.max_drop, self.targets[0])

    def __repr__(self) -> str:
        if self.max_drop is None:
            return describe_keep(self.targets)
        return f"Quality(max_drop={self.max_drop:g}, minimise={type(self.targets[0]).__name__})"


def add_keep(add: Callable[..., Any], default: str, quality: str) -> None:
    about = f"{', '.join(TARGETS)}, as in params=2M or macs=50%%,params=0.4; or quality=1%%, {quality} ({default})"
    measure = default.partition("=")[0]
    add("--keep", type=partial(Keep.parse, measure=measure), default=default, help=about)
    add("--minimise", choices=list(TARGETS), help=f"what --keep quality makes small ({measure})")


def with_flags(message: str, parser: argparse.ArgumentParser) -> str:
    """Rewrite the library's advice, such as "lower min_channels" or "pass blocks=True", for a command's flags."""
    for action in (action for action in parser._actions if action.option_strings):
        option = f"{action.dest}=True" if action.nargs == 0 else action.dest
        if option != action.option_strings[0][2:]:  # a plain word, such as "keep", may mean something else
            message = re.sub(rf"(?:^|(?<= )){option}(?:=|(?=[,.;]?(?: |$)))", _as_flag(action), message)
    return message.replace("summary() lists", "prunekit inspect lists")


def _as_flag(action: argparse.Action) -> Callable[[re.Match[str]], str]:
    return lambda match: action.option_strings[0] + " " * match[0].endswith("=")
