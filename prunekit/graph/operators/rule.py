"""The interface of an operator rule, and the registry of rules.

A rule is a function under `@operators`. It gets an `Operation`, couples or locks the labels of its arguments, and
returns the labels of its results. `channels.flow` calls `apply_rule` for each operator in a trace.
"""

from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from ..labels import FREE, Couplings, can_shrink, constant, is_channel, spans_channels
from ..tracing.trace import Place, Step, argument, operator_name

REMEDY = "use a torch.nn layer for it, or describe its block with pk.register"
POINTWISE = "<pointwise>"  # in `@operators`, stands for every operator that torch tags as pointwise


class Operand(NamedTuple):
    """A tensor argument: its labels, and its full shape."""

    labels: np.ndarray
    shape: tuple[int, ...]

    def aligned(self, dims: int) -> "Operand":
        """Add leading dimensions of size 1 until there are `dims`, as broadcasting does."""
        ones = (1,) * (dims - len(self.shape))
        return Operand(self.labels.reshape(ones + self.labels.shape), ones + self.shape)


class Product(NamedTuple):
    """The MACs of a matrix product outside any layer. They are proportional to the length of each of `labels`."""

    macs: float
    labels: tuple[np.ndarray, ...]
    path: str  # its weight's key, or else the module that computes it


class Operation(NamedTuple):
    """What a rule is given: one call of an operator, the labels of its arguments, and where to note findings."""

    step: Step
    inputs: list[Operand | None]  # one for each tensor among the arguments; None for a constant
    couplings: Couplings
    products: list[Product]
    in_attention: bool = False  # whether a module around it multiplies batches of matrices in its own code
    keeps_keys: bool = False  # whether attention loses some of the queries that share a key, and not all with their key

    @property
    def name(self) -> str:
        return operator_name(self.step.action)

    @property
    def operands(self) -> list[Operand]:
        return [operand for operand in self.inputs if operand]

    def argument(self, name: str) -> Any:
        return argument(self.step.action, self.step.args, self.step.kwargs, name)

    def dims(self, count: int) -> list[int]:
        """Return the dimensions that the `dim` argument names in a tensor with `count` of them. No `dim` means all."""
        given = self.argument("dim")
        return [dim % count for dim in ([given] if isinstance(given, int) else given or range(count))] if count else []

    def lock(self, what: str, operands: Iterable[Operand] | None = None) -> list[np.ndarray]:
        """Lock these operands, or all, because the calling line does `what`. Return fixed labels for the results."""
        causes = [operand.labels for operand in (self.operands if operands is None else operands)]
        reason = f"{self.step.place} {what}; {REMEDY}"
        return [self.couplings.fixed(reason, len(shape), causes) for shape in self.step.shapes]

    def mixed(self, labels: np.ndarray, dims: Iterable[int]) -> np.ndarray:
        """Return the labels after the elements along these dimensions have been combined or rearranged.

        If the channels lie only along those dimensions, they are locked. Otherwise the combined ones are coupled.
        """
        if not (dims := [dim for dim in dims if labels.shape[dim] > 1]):
            return labels
        if spans_channels(labels, dims):
            reason = f"{self.step.place} computes across its channels ({self.name.strip('_')}); {REMEDY}"
            return self.couplings.fixed(reason, labels.ndim, [labels])
        return self.couplings.merge(labels, dims)

    def note_statistic(self, labels: np.ndarray) -> None:
        """Note that the operator takes a mean or the like across these channels, which makes their group inexact."""
        assert self.step.place
        site = statistic_site(self.step.action, self.step.args, self.step.kwargs, self.step.place)
        self.couplings.statistics.append((labels[is_channel(labels)], site))

    def note_macs(self, macs: int, *labels: np.ndarray, path: str | None = None) -> None:
        """Note that the operator's MACs shrink in proportion to each array of labels."""
        if self.step.is_counted and macs:
            self.products.append(
                Product(macs, tuple(map(np.ravel, labels)), self.step.module if path is None else path)
            )


def statistic_site(operator: Any, args: Sequence[Any], kwargs: dict[str, Any], place: Place) -> tuple:
    """Identify a call that takes a statistic, so that the proof can recognise it in a later run."""
    return *place.function, operator_name(operator), str(argument(operator, args, kwargs, "dim"))


Rule = Callable[[Operation], list[np.ndarray]]  # returns the labels of the results; any that it leaves out are FREE

_rules: dict[str, Rule] = {}


def operators(names: str) -> Callable[[Rule], Rule]:
    """Register a rule for some operators. `names` is separated by spaces, and may hold wildcards."""

    def register(rule: Rule) -> Rule:
        _rules.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


@cache
def rule_for(operator: Any) -> Rule | None:
    name = operator_name(operator)
    # An in-place variant may lack the tag that the plain one has.
    plain = getattr(getattr(torch.ops.aten, name, None), operator._overloadname, operator)
    names = [name, *(pattern for pattern in _rules if fnmatchcase(name, pattern))]
    if torch.Tag.pointwise in (*operator.tags, *plain.tags):
        names.append(POINTWISE)
    return next((_rules[each] for each in names if each in _rules), None)


def apply_rule(operation: Operation) -> list[np.ndarray]:
    """Return the labels of an operator's results. An operator with no rule locks the channels that it is given."""
    operands, shapes = operation.operands, operation.step.shapes
    if operation.name.startswith("new_"):  # these take only a type and a device from their argument
        return []
    # With nothing to shrink, no rule is needed. But zeros that `cat` joins to the model's input must stay FREE.
    if not any(can_shrink(operand.labels).any() for operand in operands) and not (operands and operation.name == "cat"):
        label = max((int(operand.labels.max(initial=FREE)) for operand in operands), default=FREE)
        return [constant(label, len(shape)) for shape in shapes]
    if rule := rule_for(operation.step.action):
        return rule(operation)
    return operation.lock(f"calls the operator `{operation.name}`, for which there is no rule")
