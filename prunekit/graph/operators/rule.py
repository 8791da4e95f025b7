"""What an operator's rule is given, and the registry of rules."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from ..labels import FREE, Couplings, constant, is_live, spans_channels
from ..tracing.trace import Step, argument, operator_name

REMEDY = "use a torch.nn layer for it, or describe its block with pk.register"
POINTWISE = "<pointwise>"  # stands for every operator that torch tags so


class Operand(NamedTuple):
    labels: np.ndarray
    shape: tuple[int, ...]

    def aligned(self, dims: int) -> "Operand":
        ones = (1,) * (dims - len(self.shape))
        return Operand(self.labels.reshape(ones + self.labels.shape), ones + self.shape)


class Product(NamedTuple):
    """A matrix product whose work is proportional to the channels along each of some dimensions."""

    macs: float
    labels: tuple[np.ndarray, ...]
    path: str  # of its weight, or else of the module that computes it


class Operation(NamedTuple):
    step: Step
    inputs: list[Operand | None]  # one for each tensor among the arguments; None for a constant
    couplings: Couplings
    products: list[Product]
    in_attention: bool = False  # whether a module that is running multiplies batches of matrices in its own code

    @property
    def name(self) -> str:
        return operator_name(self.step.action)

    @property
    def operands(self) -> list[Operand]:
        return [operand for operand in self.inputs if operand]

    def argument(self, name: str) -> Any:
        return argument(self.step.action, self.step.args, self.step.kwargs, name)

    def dims(self, count: int) -> list[int]:
        """Those that its `dim` names, of a tensor with `count` of them. No `dim` means all."""
        given = self.argument("dim")
        return [dim % count for dim in ([given] if isinstance(given, int) else given or range(count))] if count else []

    def lock(self, what: str, operands: Iterable[Operand] | None = None) -> list[np.ndarray]:
        """Lock these operands, or all. Returns labels for results that cannot shrink."""
        causes = [operand.labels for operand in (self.operands if operands is None else operands)]
        reason = f"{self.step.place} {what}; {REMEDY}"
        return [self.couplings.fixed(reason, len(shape), causes) for shape in self.step.shapes]

    def mixed(self, labels: np.ndarray, dims: Iterable[int]) -> np.ndarray:
        """The labels after the elements along these dimensions have been combined or rearranged."""
        if not (dims := [dim for dim in dims if labels.shape[dim] > 1]):
            return labels
        if spans_channels(labels, dims):
            reason = f"{self.step.place} computes across its channels ({self.name.strip('_')}); {REMEDY}"
            return self.couplings.fixed(reason, labels.ndim, [labels])
        return self.couplings.merge(labels, dims)


Rule = Callable[[Operation], list[np.ndarray]]  # gives the labels of the results; any that it leaves out are free

_rules: dict[str, Rule] = {}


def operators(names: str) -> Callable[[Rule], Rule]:
    """Register a rule for the operators with these names, which may hold wildcards."""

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
    names += [POINTWISE] if torch.Tag.pointwise in (*operator.tags, *plain.tags) else []
    return next((_rules[each] for each in names if each in _rules), None)


def apply_rule(operation: Operation) -> list[np.ndarray]:
    operands, shapes = operation.operands, operation.step.shapes
    if operation.name.startswith("new_"):  # these take only a type and a device from their argument
        return []
    # Zeros joined to the model's input, such as a start state, are still free to shrink.
    if not any(is_live(operand.labels).any() for operand in operands) and not (operands and operation.name == "cat"):
        label = max((int(operand.labels.max(initial=FREE)) for operand in operands), default=FREE)
        return [constant(label, len(shape)) for shape in shapes]
    if rule := rule_for(operation.step.action):
        return rule(operation)
    return operation.lock(f"calls the operator `{operation.name}`, for which there is no rule")
