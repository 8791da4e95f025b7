"""Integers that remember which attributes and tensor lengths they were computed from.

`SizeWatcher` puts them in place of a model's own. They keep that history through `+`, `-`, `*` and exact `//`.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..tracing.marks import Factor, Summand
from ..tracing.trace import caller, is_users, package_of

MAX_SUMMANDS = 8  # past this many summands or factors the result is a plain int, or a loop would grow it without end
_UNARY = "bool int float neg abs"
_BINARY = "add sub mul truediv floordiv mod divmod pow and or xor lshift rshift"


@dataclass(eq=False)
class IntLog:
    """What one run did with its integers. A library's cache may keep an integer, and so this, for good."""

    read_a_width: bool = False  # whether the model's own code looked at a width
    paths: set[str] = field(default_factory=set)  # the attributes that were used
    on_equal: Callable[["TrackedInt", Factor], None] | None = None  # for one that equals a length; None after the run
    on_number: Callable[["TrackedInt"], None] | None = None  # for one that goes into a float


class TrackedInt(int):
    log: IntLog
    summands: tuple[Summand, ...]

    @classmethod
    def of(cls, factor: Factor, log: IntLog) -> "TrackedInt":
        return cls.sum_of(factor.value, (Summand(factor.value, (factor,)),), log)

    @classmethod
    def sum_of(cls, value: int, summands: tuple[Summand, ...], log: IntLog) -> "TrackedInt":
        size = cls(value)
        size.summands, size.log = summands, log
        return size

    @property
    def factor(self) -> Factor | None:
        """The attribute or length that this integer is, or None if it was computed."""
        match self.summands:
            case [Summand(value, [factor], [])] if value == factor.value:
                return factor
        return None

    def note_use(self) -> None:
        if (factor := self.factor) and factor.path:
            self.log.paths.add(factor.path)

    def __reduce__(self) -> tuple:
        return int, (plain(self),)

    def __hash__(self) -> int:
        frame = sys._getframe(1)
        if self.log.on_equal and (package_of(frame), frame.f_code.co_name) == ("einops", "_apply_recipe"):
            raise TypeError("einops then computes the shapes afresh, as it does for symbolic ones")
        self.note_use()
        self.log.read_a_width |= any(factor.path for summand in self.summands for factor in summand.factors)
        self.summands = (Summand(plain(self)),)  # a cache may hand back an equal integer from elsewhere
        return int.__hash__(self)


def plain(value: int) -> int:
    return int.__int__(value)


def summands_of(value: Any, log: IntLog) -> tuple[Summand, ...]:
    """Return an integer's history. One that is left over from another run counts as a constant."""
    return value.summands if isinstance(value, TrackedInt) and value.log is log else (Summand(plain(value)),)


def _computed(operator: str, first: tuple[Summand, ...], second: tuple[Summand, ...]) -> tuple[Summand, ...]:
    """Return the summands of a sum, difference, product or quotient. An inexact quotient has none."""
    if operator in ("add", "sub"):
        signed = (x._replace(value=-x.value) if operator == "sub" else x for x in second)
        return tuple(x for x in (*first, *signed) if x.value)
    if operator == "mul":
        pairs = ((a, b) for a in first for b in second)
        return tuple(Summand(a.value * b.value, a.factors + b.factors, a.divisors + b.divisors) for a, b in pairs)
    if len(second) != 1 or any(a.value % second[0].value for a in first):
        return ()
    ((value, factors, divisors),) = second
    return tuple(Summand(a.value // value, a.factors + divisors, a.divisors + factors) for a in first)


def _noting(name: str) -> Callable[..., Any]:
    """Wrap the method `__name__` of `int`, so that it logs its operands and tracks its result."""
    method, operator = getattr(int, f"__{name}__"), name.removeprefix("r")

    def noted(size: TrackedInt, *others: Any) -> Any:
        result, log = method(size, *others), size.log
        if not log.on_equal:
            return result
        operands = [x for x in (size, *others) if isinstance(x, TrackedInt) and x.log is log]
        for each in operands:
            each.note_use()
            log.read_a_width |= bool(each.factor and each.factor.has_rule and is_users(caller()))
        if name in ("eq", "ne") and len(operands) == 2 and int.__eq__(size, others[0]):
            for one, other in (operands, operands[::-1]):
                if (length := other.factor) and length.length and not (one.factor and one.factor.length):
                    log.on_equal(one, length)
        if isinstance(result, float) and log.on_number:
            log.on_number(size)
        if name == "neg":
            return TrackedInt.sum_of(result, _computed("sub", (), size.summands), log)
        if type(result) is not int or operator not in ("add", "sub", "mul", "floordiv"):
            return result
        pair = size.summands, summands_of(others[0], log)
        summands = _computed(operator, *(pair if name == operator else pair[::-1]))
        fits = 0 < len(summands) <= MAX_SUMMANDS and all(len(x.factors) <= MAX_SUMMANDS for x in summands)
        return TrackedInt.sum_of(result, summands, log) if fits else result

    return noted


for _name in f"{_UNARY} eq ne lt le gt ge {_BINARY} r{_BINARY.replace(' ', ' r')}".split():
    setattr(TrackedInt, f"__{_name}__", _noting(_name))
