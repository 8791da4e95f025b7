"""Keeps the last few batches of a training loop, which `blocks=True` needs as a calibration set.

The `Calibrator` says when passes and steps end, so that a batch with a NaN or from a skipped step is left out.
"""

import base64
import io
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime import map_tensors, tensors_in
from ..runtime.autograd import backward_pass_id
from ..runtime.torch_private import tree_leaves
from ..runtime.wrappers import is_redirected
from .attachment import Attachment
from .samples import Sample

MAX_EXAMPLES, MAX_BYTES = 512, 32 << 20  # beyond either, the oldest batches are dropped

Call = tuple[str, tuple, dict[str, Any]]  # a module's path, and its arguments


@dataclass
class _Entry:
    call: Call
    is_finite: Tensor | None = None  # whether its backward pass was finite, once that has ended


class RecentInputs:
    """It also hooks the model's largest child, since a trainer's module may call its network and not itself."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._calls: list[_Entry] = []  # the calls of the steps that have ended
        self._staged: list[_Entry] = []  # the calls of the step that is under way
        self._in_backward: list[_Entry] = []  # the staged calls that the latest backward pass belongs to
        self._compiled: Call | None = None  # a call from compiled code, which is copied later
        self._attachments: list[Attachment] = []
        self._inside = False  # whether the model's own forward is running

    def attach(self) -> None:
        if not self._attachments:
            children = sorted(self._model.named_children(), key=lambda c: -sum(p.numel() for p in c[1].parameters()))
            self._attachments = [Attachment(self._model, partial(self._enter, ""), self._leave, hooked=True)]
            self._attachments += [Attachment(m, partial(self._enter, name), None, True) for name, m in children[:1]]
            for attachment in self._attachments:
                attachment.attach()

    def detach(self) -> None:
        while self._attachments:
            self._attachments.pop().detach()

    def begin_backward(self) -> None:
        if self._compiled:
            self._staged, self._compiled = [*self._staged, _copied(self._compiled)], None
        self._in_backward = [entry for entry in self._staged if entry.is_finite is None]

    def end_pass(self, is_finite: Tensor | None) -> None:
        for entry in self._in_backward:
            entry.is_finite = is_finite
        self._in_backward = []

    def end_step(self, counts: bool) -> None:
        self.begin_backward()  # compiled code may have left a call
        self._calls = _newest(self._calls + self._staged if counts else self._calls)
        self._staged, self._in_backward = [], []

    def _finite_calls(self) -> list[Call]:
        return [entry.call for entry in self._calls if entry.is_finite is None or entry.is_finite]

    def samples(self) -> list[Sample]:
        """Give the calls whose inputs and backward passes were finite."""
        calls = [call for call in self._finite_calls() if all(x.isfinite().all() for x in tensors_in(call))]
        masks = (kwargs.get("attention_mask") for *_, kwargs in calls)
        padding = ([x.ne(0)] if isinstance(x, Tensor) and x.dim() == 2 else [] for x in masks)
        return [Sample(call[1:], mask, entry=call[0]) for call, mask in zip(calls, padding, strict=True)]

    def plain(self) -> str:
        """Encode the calls as text, for a Trainer's JSON. Calls with custom objects cannot load safely, so they go."""
        kinds = Tensor | int | float | str | None
        calls = [c for c in self._finite_calls() if all(isinstance(x, kinds) for x in tree_leaves(c, _is_custom))]
        torch.save(calls, file := io.BytesIO())
        return base64.b64encode(file.getvalue()).decode()

    def adopt(self, text: str) -> None:
        device = next(self._model.parameters()).device
        self._calls = list(map(_Entry, torch.load(io.BytesIO(base64.b64decode(text)), device, weights_only=True)))

    def _enter(self, name: str, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        if (name and self._inside) or is_redirected(module):
            return
        self._inside = not name
        if not torch.is_grad_enabled():
            return  # validation data must not reach the weights
        if torch.compiler.is_compiling():
            self._compiled = name, args, kwargs
        elif backward_pass_id() < 0:
            self._staged = _newest([*self._staged, _copied((name, args, kwargs))])

    def _leave(self, *_: Any) -> None:
        self._inside = False


def _copied(call: Call) -> _Entry:
    return _Entry(map_tensors(lambda x: x.detach().clone(), call))


def _newest(calls: list[_Entry]) -> list[_Entry]:
    """Keep the newest calls that fit the limits, and always the last one."""
    while len(calls) > 1 and (
        sum(Sample(entry.call[1:], ()).size for entry in calls) > MAX_EXAMPLES
        or sum(x.nbytes for x in tensors_in([entry.call for entry in calls])) > MAX_BYTES
    ):
        calls = calls[1:]
    return calls


def _is_custom(value: Any) -> bool:
    return type(value) not in (tuple, list, dict)
