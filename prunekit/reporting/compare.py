"""`pk.compare`, which says what a pruned model has gained and lost against the dense one."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from html import escape
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import PruneError, as_number, check_metric
from ..graph.example import Example, Forward
from ..graph.tracing.profiling import count
from ..graph.tracing.sandbox import kept_random_state
from ..planning.targets.counts import stored_bytes
from ..planning.targets.stopwatch import time_models
from ..recovery.calibration import reported_as
from ..recovery.closeness import COLLAPSE_ADVICE, Closeness, Excerpt, excerpts, has_collapsed
from ..recovery.reconstruction import evaluating
from ..recovery.stateless import state_paths, stateless
from ..runtime import html_table, stored_tensors, table
from ..runtime.wrappers import Wrappers
from .findings import accuracy_row, closeness_tables, metric_row, size_row
from .labels import ClassCounts, ClassLoss, Names, split_batch

TIMING_SECONDS = 1.0  # for both models together
_FAILS = (
    "The %s model fails on a batch: {}. Pass a list of batches that both models take, such as [x], [(x, labels)] or "
    "[keywords], or pass `forward`."
)


@dataclass(frozen=True)
class Measurements:
    metric: float | None
    accuracy: float | None
    macs: int
    params: int
    bytes: int
    latency_ms: float


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `pk.compare` found. It prints as a table and shows in a notebook, and `dataclasses.asdict` gives plain data.

    Args:
        agreement: The share of predictions on which both models pick the same class. It is None if no output looks like
            class scores, which are one that is named like `logits`, or else the first of a plain tensor or tuple.
        majority: The share of the dense model's predictions that its commonest class has. A model that always gives
            that class has this agreement.
        errors: For each output by name, the norm of the difference, divided by that of the dense output less its
            mean. So 0 is exact, and 1 is no better than a constant. It is None where the two shapes differ.
        rows: How many predictions, or rows of the first output, were compared.
        dense: The dense model's `metric`, `accuracy` on the labels, `macs` for one example, `params`, the `bytes` of
            its tensors, and the `latency_ms` of the first batch.
        pruned: The same for the pruned model.
        classes: The classes that lost accuracy, those that lost the most examples first. Each has a `name`, its number
            of `examples`, and the `dense` and the `pruned` accuracy.
        timing_doubt: None, or why the machine was too noisy to trust the times.

    Examples:
        >>> pk.compare(model, model, loader).agreement
        1.0
    """

    agreement: float | None
    majority: float | None
    errors: dict[str, float | None]
    rows: int
    dense: Measurements
    pruned: Measurements
    classes: list[ClassLoss] = field(default_factory=list)
    timing_doubt: str | None = None

    def _tables(self) -> list[list[list[str]]]:
        rows = [["", "dense", "pruned", "change"]]
        if self.dense.metric is not None and self.pruned.metric is not None:
            rows.append(metric_row("metric", self.dense.metric, self.pruned.metric))
        if self.dense.accuracy is not None and self.pruned.accuracy is not None:
            rows.append(accuracy_row("accuracy", self.dense.accuracy, self.pruned.accuracy))
        sizes = {"macs": "MACs", "params": "parameters", "bytes": "bytes", "latency_ms": "ms for the first batch"}
        rows += [size_row(label, getattr(self.dense, key), getattr(self.pruned, key)) for key, label in sizes.items()]
        return [rows, *closeness_tables(vars(self))]

    def _notes(self) -> list[str]:
        # A fine-tuned model may be far from the dense one and as good, so a measure of its quality comes first.
        is_judged = self.pruned.metric is not None or self.pruned.accuracy is not None
        notes = [COLLAPSE_ADVICE] if has_collapsed(vars(self)) and not is_judged else []
        if self.timing_doubt:
            notes.append(f"The machine was too noisy to trust the times: {self.timing_doubt}.")
        return notes

    def __repr__(self) -> str:
        return "\n\n".join([*map(table, self._tables()), *self._notes()])

    def _repr_html_(self) -> str:
        return "".join([*map(html_table, self._tables()), *(f"<p>{escape(note)}</p>" for note in self._notes())])


def compare(
    dense: nn.Module,
    pruned: nn.Module,
    batches: Iterable[Any],
    metric: Callable[[Any], Any] | None = None,
    *,
    classes: Names | None = None,
    forward: Forward | None = None,
) -> Comparison:
    """Compare a pruned model with the dense one: its answers, its size and its measured time.

    Both run in eval mode and without gradients, each on its own device, and are left as they were.

    Args:
        dense: The model before pruning. Pruning works in place, so keep a `copy.deepcopy` of it.
        pruned: The model after pruning.
        batches: A list, a DataLoader or an iterator, which is read once. Each batch is an input, a pair of inputs and
            labels, or a mapping of keywords that may have `labels`. The first one is timed.
        metric: A function `metric(model)` that gives a number.
        classes: The name of each class. By default they are those in a Hugging Face config, or else numbers.
        forward: A function `forward(model, batch)`, for a model that a plain call does not run. It gets whole batches.

    Returns:
        A `pk.Comparison`.

    Raises:
        PruneError: If there are no batches, their form is ambiguous, or a model fails on one.

    Examples:
        >>> import copy
        >>> small = copy.deepcopy(model)
        >>> _ = pk.prune_once(small, x, loader, keep=pk.Macs(0.5), refine=0)
        >>> found = pk.compare(model, small, loader)
        >>> found.pruned.macs <= found.dense.macs / 2
        True
    """
    if any(Wrappers(each).sharded for each in (dense, pruned)):
        raise PruneError("pk.compare needs whole weights. Load both models in one process, without fully_shard.")
    if isinstance(batches, Tensor | Mapping) or not isinstance(batches, Iterable):
        raise PruneError("batches must hold several batches. Pass a list of them, such as x.split(64) or [batch].")
    if metric is not None:
        check_metric(metric)
    models = {"dense": Wrappers(dense).model, "pruned": Wrappers(pruned).model}
    with ExitStack() as stack:
        for model in models.values():
            stack.enter_context(kept_random_state(model))
            stack.enter_context(evaluating(model))
        stack.enter_context(torch.no_grad())
        calls = (split_batch(models["dense"], batch, forward) for batch in batches)
        if not (head := list(itertools.islice(calls, 1))):
            raise PruneError("pk.compare needs at least one batch. An iterator may have been used up already.")
        first = head[0][0].mapped(torch.clone)
        for model, name in {model: name for name, model in models.items()}.items():  # once, if both are one
            with reported_as(_FAILS % name):
                stack.enter_context(stateless(model, state_paths(model, first.beside(model))))
        names = getattr(getattr(models["dense"], "config", None), "id2label", None) if classes is None else classes
        found, accuracies = compare_answers(models, itertools.chain(head, calls), names)
        metrics = [as_number(metric(model)) if metric else None for model in models.values()]
        seconds, doubt = time_models([model.eval() for model in models.values()], first, TIMING_SECONDS)
    parts = zip(models.values(), metrics, accuracies, seconds, strict=True)
    before, after = (Measurements(x, right, *_sizes(model, first), 1000 * time) for model, x, right, time in parts)
    return Comparison(**found, dense=before, pruned=after, timing_doubt=doubt)


@torch.no_grad()
def compare_answers(
    models: Mapping[str, nn.Module], calls: Iterable[tuple[Example, Any]], names: Names | None
) -> tuple[dict[str, Any], list[float | None]]:
    """Run both models on calls with their labels. Give some fields of a `Comparison`, and the accuracies."""
    closeness, hits = Closeness(), ClassCounts()
    for call, labels in calls:
        mask = call.attention_mask(models["dense"])
        masks = [mask.ne(0).cpu()] if mask is not None and mask.dim() == 2 else []
        outputs = [_outputs(name, model, call, masks) for name, model in models.items()]
        closeness.add(*outputs)
        if not _writes_text(models["dense"]):
            hits.add(labels, outputs, masks)
    return closeness.plain() | {"classes": hits.losses(names)}, hits.accuracies()


def _outputs(name: str, model: nn.Module, call: Example, masks: list[Tensor]) -> dict[str, Excerpt]:
    with reported_as(_FAILS % name):
        return excerpts(model, partial(call.call, value=call.beside(model).copied()), masks)


def _writes_text(model: nn.Module) -> bool:
    """A language model's labels are tokens, which it may shift by a position."""
    can_generate = getattr(model, "can_generate", None)
    return callable(can_generate) and can_generate()


def _sizes(model: nn.Module, call: Example) -> tuple[int, int, int]:
    macs, params = count(model, call.beside(model).value, forward=call.forward)
    return macs, params, sum(map(stored_bytes, set(stored_tensors(model).values())))
