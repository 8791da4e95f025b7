"""The `pk.TrainingMemory` target. Weights, gradients and optimizer state are counted, and activations are measured."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim import Optimizer

from ...errors import PruneError, brief
from ...graph.example import Example
from ...graph.graph import Graph
from ...graph.terms import Term, factors, terms_from_lists
from ...graph.tracing.sandbox import Deterministic
from ...runtime import slots, stored_tensors
from ...surgery.apply import trial
from ...surgery.plan import plan_between
from .cost import Cost, CostContext, Target
from .counts import stored_bytes, tensor_terms


class TrainingMemory(Target):
    """A target in bytes of a training step on the example: weights, gradients, optimizer state and activations.

    Args:
        share: The part to keep, above 0 and up to 1, of the model as it is when the pruner is made.
        count: A budget in bytes. Pass it instead of `share`.

    Raises:
        PruneError: If both or neither are given, or the number is out of range.

    Examples:
        >>> pk.TrainingMemory(0.5), pk.TrainingMemory(count=8000000)
        (TrainingMemory(0.5), TrainingMemory(count=8000000))
    """

    measure, noun, per_batch = "memory", "bytes of a training step", True

    @staticmethod
    def _cost(context: CostContext) -> Cost:
        copies: dict[Tensor, float] = defaultdict(lambda: 1.0)  # the gradient, plus the optimizer's state
        for optimizer in context.optimizers:
            for group in optimizer.param_groups:
                ratio = _state_ratio(optimizer, group) if group["params"] else 0
                for parameter in group["params"]:
                    copies[parameter] += ratio
        terms = tensor_terms(context, stored_bytes)
        terms += tensor_terms(context, lambda x: stored_bytes(x) * copies[x] * _trains(x))
        terms += _activation_terms(context.model, context.example, context.graph)
        return Cost(terms_from_lists(context.ranks.first(terms)))

    def _event_fields(self, size: int) -> dict[str, Any]:
        return {"memory": {"training_step": size}}


def _trains(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.requires_grad


def _activation_terms(model: nn.Module, example: Example, graph: Graph) -> list[Term]:
    """Activations are linear in the widths, so the slopes can be measured on a very narrow, and so quick, model."""
    saved = partial(_saved_bytes, model, replace(example, size=2), graph)  # BatchNorm needs two examples to train
    narrow = [max(group.width if group.locked else min(group.width - 1, 2), group.least) for group in graph.groups]
    terms = []
    try:
        constant, base = saved(graph.traced_widths), saved(narrow)
        for number, width in enumerate(graph.traced_widths):
            if narrow[number] < width:
                slope = saved([*narrow[:number], narrow[number] + 1, *narrow[number + 1 :]]) - base
                terms.append(Term(slope, factors([number, *graph.around.get(number, ())])))
                constant -= slope * width
    except Exception as error:
        raise PruneError(
            f"pk.TrainingMemory needs a training pass on the example, which fails: {brief(error)}. "
            "Pass a batch as the model takes it in training."
        ) from error
    return [*terms, Term(constant, ())]


def _saved_bytes(model: nn.Module, example: Example, graph: Graph, widths: list[int]) -> int:
    """Count the bytes that autograd would save. It saves none, so this needs no more memory than inference."""
    mask = graph.whole()
    for group, width in zip(graph.groups, widths, strict=True):
        mask[group.start + width : group.units.stop] = False
    trains = {key for key, tensor in stored_tensors(model).items() if _trains(tensor)}
    sizes: dict[StorageWeakRef, int] = {}

    def note(tensor: Tensor) -> None:
        if tensor.layout == torch.strided:
            sizes.setdefault(StorageWeakRef(tensor.untyped_storage()), tensor.untyped_storage().nbytes())

    with trial(plan_between(graph, graph.whole(), mask), model):
        deterministic = Deterministic(model)
        for key, table, name in slots(model):
            table[name] = table[name].detach().requires_grad_(key in trains)
            if not table[name].is_sparse:
                sizes[StorageWeakRef(table[name].untyped_storage())] = 0  # counted as weights
        with (
            deterministic,
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)),
        ):
            example.run(model, training=True)
    return sum(sizes.values())


def _state_ratio(optimizer: Optimizer, group: dict[str, Any]) -> float:
    """Give the bytes of state per byte of weights. If there is no state yet, a copy steps on a small matrix."""
    stepped = [(p, optimizer.state[p]) for p in group["params"] if optimizer.state.get(p)]
    if not stepped:
        like = group["params"][0]
        probe = nn.Parameter(torch.ones(8, 8, dtype=like.dtype, device=like.device))
        gradient = torch.ones_like(probe)
        probe.grad = gradient.to_sparse() if isinstance(optimizer, torch.optim.SparseAdam) else gradient
        twin = object.__new__(type(optimizer))
        try:
            parts = {"defaults": dict(optimizer.defaults), "state": defaultdict(dict)}
            Optimizer.__setstate__(twin, parts | {"param_groups": [group | {"params": [probe]}]})
            twin.step()
        except Exception as error:
            raise PruneError(
                f"Cannot tell how much state {type(optimizer).__name__} keeps ({brief(error)}). "
                "Take one training step before constructing the pruner."
            ) from error
        stepped = [(probe, twin.state[probe])]
    parameter, state = max(stepped, key=lambda entry: entry[0].numel())
    shaped = (x for x in state.values() if isinstance(x, Tensor) and x.shape == parameter.shape)
    return sum(x.element_size() for x in shaped) / parameter.element_size()
