"""Integers that tell which attributes and which tensors' lengths they were computed from."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..tracing.trace import Factor, Summand, caller, is_users, package_of

MAX_SUMMANDS = 8
_UNARY = "bool int float neg abs"
_BINARY = "add sub mul truediv floordiv mod divmod pow and or xor lshift rshift"


@dataclass(eq=False)
class Reads:
    """What one run did with its integers. A library's cache may keep an integer, and so this, for good."""

    widths: bool = False  # whether the model's own code looked at one
    paths: set[str] = field(default_factory=set)  # the attributes that were used
    on_equal: Callable[["Traced", Factor], None] | None = None  # None once the run is over
    on_number: Callable[["Traced"], None] | None = None  # for one that goes into a float


class Traced(int):
    reads: Reads
    summands: tuple[Summand, ...]

    @classmethod
    def of(cls, factor: Factor, reads: Reads) -> "Traced":
        return cls.sum_of(factor.value, (Summand(factor.value, (factor,)),), reads)

    @classmethod
    def sum_of(cls, value: int, summands: tuple[Summand, ...], reads: Reads) -> "Traced":
        size = cls(value)
        size.summands, size.reads = summands, reads
        return size

    @property
    def factor(self) -> Factor | None:
        """The attribute or length that it is, if it is just that."""
        match self.summands:
            case [Summand(value, [factor], [])] if value == factor.value:
                return factor
        return None

    def note_use(self) -> None:
        if (factor := self.factor) and factor.path:
            self.reads.paths.add(factor.path)

    def __reduce__(self) -> tuple:
        return int, (plain(self),)

    def __hash__(self) -> int:
        frame = sys._getframe(1)
        if self.reads.on_equal and (package_of(frame), frame.f_code.co_name) == ("einops", "_apply_recipe"):
            raise TypeError("einops then computes the shapes afresh, as it does for symbolic ones")
        self.note_use()
        self.reads.widths |= any(factor.path for summand in self.summands for factor in summand.factors)
        self.summands = (Summand(plain(self)),)  # a cache may hand back an equal integer from elsewhere
        return int.__hash__(self)


def plain(value: int) -> int:
    return int.__int__(value)


def _summands(value: Any, reads: Reads) -> tuple[Summand, ...]:
    return value.summands if isinstance(value, Traced) and value.reads is reads else (Summand(plain(value)),)


def _computed(operator: str, first: tuple[Summand, ...], second: tuple[Summand, ...]) -> tuple[Summand, ...]:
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
    method, operator = getattr(int, f"__{name}__"), name.removeprefix("r")

    def noted(size: Traced, *others: Any) -> Any:
        result, reads = method(size, *others), size.reads
        if not reads.on_equal:
            return result
        operands = [x for x in (size, *others) if isinstance(x, Traced) and x.reads is reads]
        for each in operands:
            each.note_use()
            reads.widths |= bool(each.factor and each.factor.has_rule and is_users(caller()))
        if name in ("eq", "ne") and len(operands) == 2 and int.__eq__(size, others[0]):
            for one, other in (operands, operands[::-1]):
                if (length := other.factor) and length.length and not (one.factor and one.factor.length):
                    reads.on_equal(one, length)
        if isinstance(result, float) and reads.on_number:
            reads.on_number(size)
        if name == "neg":
            return Traced.sum_of(result, _computed("sub", (), size.summands), reads)
        if type(result) is not int or operator not in ("add", "sub", "mul", "floordiv"):
            return result
        pair = size.summands, _summands(others[0], reads)
        summands = _computed(operator, *(pair if name == operator else pair[::-1]))
        fits = 0 < len(summands) <= MAX_SUMMANDS and all(len(x.factors) <= MAX_SUMMANDS for x in summands)
        return Traced.sum_of(result, summands, reads) if fits else result

    return noted


for _name in f"{_UNARY} eq ne lt le gt ge {_BINARY} r{_BINARY.replace(' ', ' r')}".split():
    setattr(Traced, f"__{_name}__", _noting(_name))
