"""The library's errors and its warning, with helpers that word their messages. Every other part imports this."""

import difflib
import inspect
import sys
import warnings
from collections.abc import Iterable
from contextlib import suppress
from numbers import Integral
from types import FrameType
from typing import Any

_OWN_FRAMES = ("prunekit.", "contextlib.", "torch.utils._contextlib.")  # the last two wrap our decorated functions


class PruneError(Exception):
    """prunekit cannot do what was asked. The message names the cause and the remedy."""


class ExampleError(PruneError):
    """The model does not run on the example."""


class Misfit(ValueError):
    """A module lacks a tensor or size that its rule names, or holds it in another shape."""


class PruneWarning(UserWarning):
    """prunekit carries on, but does less than was asked."""


def warn(message: str) -> None:
    """Warn at the first caller outside this package."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and f"{frame.f_globals.get('__name__')}.".startswith(_OWN_FRAMES):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, PruneWarning, stacklevel=level)


def some(items: Iterable[object], most: int = 5, separator: str = ", ") -> str:
    """Join the first few items for a message, as in "a, b and 7 more"."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return separator.join(texts[:most]) + rest


def closest(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the likeliest choices for a mistyped name."""
    choices = list(choices)
    near = difflib.get_close_matches(name, choices, n=3)
    return f"Did you mean {some(map(repr, near))}?" if near else f"Choose from {some(map(repr, choices), 10)}."


def brief(error: BaseException) -> str:
    """Describe an exception on one line."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


def positive_integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise PruneError(f"{name} must be a whole number of at least 1, not {value!r}.")
    return int(value)


def check_metric(metric: Any) -> None:
    try:
        with suppress(ValueError):  # a compiled function may have no signature
            inspect.signature(metric).bind("model")
    except TypeError as error:
        raise PruneError(
            f"metric must be a function metric(model) that gives a number ({brief(error)}). "
            "It gets only the model, so give it its data in a lambda."
        ) from error


def as_number(result: Any) -> float:
    """Convert what the user's metric or loss has returned."""
    try:
        return float(result)
    except (TypeError, ValueError, RuntimeError) as error:
        raise PruneError(f"The metric or loss must return one number ({brief(error)}). Return a mean.") from error
