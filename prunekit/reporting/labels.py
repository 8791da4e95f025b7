"""Finds the labels in a user's batches, and counts by class what the dense and the pruned model get right."""

import inspect
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..errors import PruneError
from ..graph.example import Example, Forward
from ..recovery.closeness import Excerpt, class_counts

Names = Sequence[str] | Mapping[int, str]  # of the classes
_LABEL_NAMES = ("label", "labels", "target", "targets", "y")
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def split_batch(model: nn.Module, batch: Any, forward: Forward | None) -> tuple[Example, Any]:
    """Return the call, and the labels or None."""
    if not isinstance(batch, Mapping | list | tuple) or not batch:
        return Example(batch, forward), None
    parameters = inspect.signature(model.forward).parameters.values()
    if isinstance(batch, Mapping):
        is_input = forward or any(each.name == "labels" or each.kind is each.VAR_KEYWORD for each in parameters)
        rest = {name: value for name, value in batch.items() if name != "labels"}
        takes_keywords = not rest.keys().isdisjoint(each.name for each in parameters)
        return Example(rest if takes_keywords and not is_input else batch, forward), batch.get("labels")
    if forward:
        return Example(batch, forward), batch[-1] if len(batch) > 1 else None
    positional = [each for each in parameters if each.kind in _POSITIONAL]
    required = max(sum(each.default is each.empty for each in positional), 1)
    if len(batch) == 2 and isinstance(batch[0], Mapping | tuple):
        return Example(batch[0]), batch[1]
    if len(batch) <= required:
        return Example(batch[0] if len(batch) == 1 else tuple(batch)), None
    takes_more = len(positional) > required or any(each.kind is each.VAR_POSITIONAL for each in parameters)
    names = [each.name for each in positional[required:]]
    if len(batch) == required + 1 and (not takes_more or names[:1] in ([name] for name in _LABEL_NAMES)):
        return Example(batch[0] if required == 1 else tuple(batch[:-1])), batch[-1]
    raise PruneError(
        f"A batch has {len(batch)} parts, and it is not clear which are inputs of the model and which are labels. Pass "
        "each as ((inputs...), labels), such as ((x,), y) or ((x, mask), None), or as a dict of keywords."
    )


def _class_labels(labels: Any, scores: Excerpt, masks: list[Tensor]) -> Tensor | None:
    """Give one class for each prediction, or None if the labels are something else, such as boxes."""
    if not isinstance(labels, Tensor) or (predictions := scores.predictions) is None:
        return None
    labels, dim = labels.cpu(), scores.dim
    if labels.shape == scores.shape and (labels.ne(0).sum(dim) == 1).all() and (labels.sum(dim) == 1).all():  # one-hot
        labels = labels.float().argmax(dim)
    if labels.is_floating_point():
        return None
    labels = next((labels[mask] for mask in masks if mask.shape == labels.shape), labels).flatten().long()
    return labels if labels.shape == predictions.shape else None


class ClassLoss(NamedTuple):
    name: str
    examples: int
    dense: float  # the share of them that the dense model gets right
    pruned: float


class ClassCounts:
    """Counts, for each class, its examples and those that the dense and the pruned model get right."""

    def __init__(self) -> None:
        self._examples, self._right = Counter[int](), (Counter[int](), Counter[int]())
        self._classes = 0

    def add(self, labels: Any, outputs: Sequence[Mapping[str, Excerpt]], masks: list[Tensor]) -> None:
        scores = [next((x for x in own.values() if x.predictions is not None), None) for own in outputs]
        if scores[0] is None or scores[1] is None or scores[0].shape != scores[1].shape:
            return
        if (labels := _class_labels(labels, scores[0], masks)) is None:
            return
        self._classes = scores[0].rows.shape[1]
        is_class = (labels >= 0) & (labels < self._classes)  # -100 and 255 mean that there is no label
        self._examples.update(class_counts(labels[is_class]))
        for right, own in zip(self._right, filter(None, scores), strict=True):
            right.update(class_counts(labels[is_class & (labels == own.predictions)]))

    def accuracies(self) -> list[float | None]:
        return [right.total() / self._examples.total() if self._examples else None for right in self._right]

    def losses(self, names: Names | None) -> list[ClassLoss]:
        (dense, pruned), examples = self._right, self._examples
        known = dict(names) if isinstance(names, Mapping) else dict(enumerate(() if names is None else names))
        if len(known) < self._classes:  # such a list may not be in the order of the logits either
            known = {}
        lost = sorted((dense - pruned).items(), key=lambda item: (-item[1], examples[item[0]], item[0]))
        return [
            ClassLoss(str(known.get(n, n)), examples[n], dense[n] / examples[n], pruned[n] / examples[n])
            for n, _ in lost
        ]
