"""Says, in figures that a user can read, how near a pruned model's outputs are to the dense model's.

`pk.compare` and `prune_once` use it. The *agreement* is the share of predictions on which both pick the same class.
An output's *error* is the norm of the difference, divided by the norm of the dense output less its mean. So 0 is exact,
and a model that always gives the mean gets 1.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import some
from ..runtime import named_tensors, tensors_in, widened
from ..scoring.input_layout import is_linear, is_mixer
from ..scoring.samples import real_rows
from .outputs import fill_masked, is_unmasked

MAX_ENTRIES = 1 << 22  # of one output in one batch; beyond that, the error is taken over evenly spaced rows
COLLAPSE_ERROR = 0.7  # at this error, a model explains only half of what varies in the dense model's output
COMMON_CLASS = 2 / 3  # of the predictions
COLLAPSE_ADVICE = "The pruned model has lost most of what the dense one computed, so keep more, or fine-tune it."
MAX_ERROR = 1e6  # stands for an output that is not finite


_Channels = dict[tuple[int, ...], tuple[int, int]]  # by a result's sorted shape: the number and stride of its channels


class Excerpt(NamedTuple):
    """As much of one output as a comparison needs, on the host."""

    shape: torch.Size
    dim: int  # that holds the classes or features
    rows: Tensor  # [some examples or positions, classes or features]
    predictions: Tensor | None  # of every row that is not padding, if this output is taken for class scores


def excerpts(model: nn.Module, run: Callable[[nn.Module], Any], masks: Sequence[Tensor] = ()) -> dict[str, Excerpt]:
    """Read the floating-point outputs by name, except scalars such as a loss. `masks` mark what is not padding."""
    made: _Channels = {}

    def note(layer: nn.Module, args: Any, result: Any) -> None:
        if isinstance(result, Tensor) and result.dim() > 2 and not result.is_nested:
            dim = -1 if is_linear(layer) else 1
            made[tuple(sorted(result.shape))] = result.shape[dim], result.stride(dim)

    with ExitStack() as stack:
        for layer in filter(is_mixer, model.modules()):
            stack.enter_context(layer.register_forward_hook(note))
        result = run(model)
    found, has_classes, results = {}, False, set(tensors_in(result))  # which leaves out hidden states
    for name, x in named_tensors(result):
        if x not in results or not x.is_floating_point() or not x.dim():
            continue
        dim = _class_dim(x, made)
        channels_last = x.detach()[:, None] if x.dim() == 1 else x.detach().movedim(dim, -1)
        rows, real = channels_last.flatten(0, -2), real_rows(channels_last.shape, masks)
        real = torch.arange(len(rows), device=x.device) if real is None else real.to(x.device).nonzero()[:, 0]
        is_logits = "logits" in name or name == "out"  # torchvision's name for those of a segmentation
        predicts = not has_classes and rows.shape[1] > 1 and (is_logits or name in ("", "0"))
        has_classes |= predicts
        chosen = widened(rows[real[:: math.ceil(len(real) * rows.shape[1] / MAX_ENTRIES) or 1]]).cpu()
        if is_logits and rows.shape[1] > 1:  # a softmax ignores what all classes share, which can be most of a logit
            chosen = chosen - chosen.where(is_unmasked(chosen), math.nan).nanmean(1, keepdim=True).nan_to_num()
        found[name or "output"] = Excerpt(x.shape, dim, chosen, rows.argmax(1)[real].cpu() if predicts else None)
    return found


def _class_dim(x: Tensor, made: _Channels) -> int:
    """Tell [examples, classes, time] from [examples, time, classes] by the last layer that gave those lengths."""
    length, stride = made.get(tuple(sorted(x.shape)), (0, 0))
    usual_first = [1, -1] if x.dim() > 3 else [-1, 1] if x.dim() == 3 else [-1]
    return max(usual_first, key=lambda dim: (x.shape[dim] == length) * (1 + (x.stride(dim) == stride)))


def class_counts(classes: Tensor) -> dict[int, int]:
    return dict(zip(*(x.tolist() for x in classes.unique(return_counts=True)), strict=True))


class Closeness:
    """Sums over batches. `plain` gives the result."""

    def __init__(self) -> None:
        self._same, self._classes = 0, Counter[int]()  # how often the dense model predicts each class
        self._rows: dict[str, int] = defaultdict(int)
        self._errors: dict[str, float] = defaultdict(float)
        self._moments: dict[tuple[str, int], Tensor] = {}  # by output and width: count, sums and sums of squares

    def add(self, dense: Mapping[str, Excerpt], pruned: Mapping[str, Excerpt]) -> None:
        for name, want in dense.items():
            if (got := pruned.get(name)) is None or got.shape != want.shape:
                self._errors[name] = math.nan  # as for a detector's boxes, whose number varies
            elif want.rows.numel():
                self._add_rows(name, got.rows, want.rows)
                if want.predictions is not None and got.predictions is not None:
                    self._same += int((got.predictions == want.predictions).sum())
                    self._classes.update(class_counts(want.predictions))

    def _add_rows(self, name: str, got: Tensor, want: Tensor) -> None:
        unmasked = is_unmasked(want)
        got, want = (fill_masked(x, want, unmasked).double() for x in (got, want))
        self._errors[name] += float((got - want).square().sum().nan_to_num(math.inf, math.inf))
        self._rows[name] += len(want)
        moments = torch.stack([torch.ones_like(want).sum(0), want.sum(0), want.square().sum(0)])
        self._moments[name, want.shape[1]] = moments + self._moments.get((name, want.shape[1]), 0)

    def plain(self) -> dict[str, Any]:
        """An output whose shapes differ between the models has None for its error."""
        errors = {name: None if math.isnan(x) else self._relative(name, x) for name, x in self._errors.items()}
        total = self._classes.total()
        agreement, majority = (self._same / total, max(self._classes.values()) / total) if total else (None, None)
        rows = total or next(iter(self._rows.values()), 0)
        return {"agreement": agreement, "majority": majority, "errors": errors, "rows": rows}

    def _relative(self, name: str, error: float) -> float:
        moments = [x for (own, _), x in self._moments.items() if own == name]
        total = sum(float(squares.sum()) for _, _, squares in moments)
        spread = total - sum(float((sums.square() / count).sum()) for count, sums, _ in moments)
        # One row, or a constant output, has no spread.
        return min(math.sqrt(error / (spread if spread > 1e-12 * total else total or 1)), MAX_ERROR)


def has_collapsed(closeness: Mapping[str, Any]) -> bool:
    """The first output decides, since later ones are often auxiliary."""
    return next((x for x in closeness["errors"].values() if x is not None), 0) > COLLAPSE_ERROR


def has_majority(closeness: Mapping[str, Any]) -> bool:
    """Whether one class, such as a detector's "no object", is so common that it flatters the agreement."""
    return (closeness.get("majority") or 0) > COMMON_CLASS


def describe_closeness(closeness: Mapping[str, Any]) -> str:
    """Put the `closeness` of a `PruneEvent` into sentences."""
    errors = [f"{error:.3f} in `{name}`" for name, error in closeness["errors"].items() if error is not None]
    text = "No output could be compared with the dense model's."
    if errors:
        rows = f"{closeness['rows']:,} {'held-out' if closeness['held_out'] else 'calibration'} predictions"
        agreement = closeness["agreement"]
        agrees = "" if agreement is None else f"agrees with the dense one on {agreement:.1%}, and "
        text = f"Of {rows}, the model {agrees}has a relative error of {some(errors, 3)}."
    if has_majority(closeness):
        text += f" A model that always gives the commonest class would agree on {closeness['majority']:.1%}."
    if has_collapsed(closeness):
        text += f" {COLLAPSE_ADVICE}"
    if "metric" in closeness:
        text += " The metric went from {:.4g} to {:.4g}.".format(*closeness["metric"])
    return text
