"""Keeps the last few batches of a training loop in host memory, as the calibration set of `refine` and `blocks`.

The `Calibrator` says when passes and steps end, so that a batch with a NaN or from a skipped step is left out.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..runtime import map_tensors, tensors_in
from ..runtime.autograd import backward_pass_id
from ..runtime.files import tensors_from_text, tensors_to_text
from ..runtime.ranks import Ranks
from ..runtime.torch_private import tree_leaves
from ..runtime.wrappers import is_redirected
from .attachment import Attachment
from .samples import Sample


class InputLimit(NamedTuple):
    """Beyond either figure, the oldest batches are dropped."""

    examples: int
    bytes: int


FOR_BLOCKS, FOR_REFINEMENT = InputLimit(512, 32 << 20), InputLimit(4096, 256 << 20)

Call = tuple[str, tuple, dict[str, Any]]  # a module's path, and its arguments


@dataclass
class _Entry:
    call: Call
    devices: list[torch.device]  # where the model took each tensor
    is_finite: Tensor | None = None  # whether its backward pass was finite, once that has ended


class RecentInputs:
    """It also hooks the model's largest child, since a trainer's module may call its network and not itself."""

    def __init__(self, model: nn.Module, limit: InputLimit) -> None:
        self._model, self._limit = model, limit
        self._of_all_ranks: list[str] | None = None  # from `gather` until the next call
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
        if counts and self._staged:
            self._calls, self._of_all_ranks = self._newest(self._calls + self._staged), None
        self._staged, self._in_backward = [], []

    def samples(self) -> list[Sample]:
        """Give the calls whose inputs and backward passes were finite."""
        found = []
        for entry in self._finite_entries():
            name, args, kwargs = entry.call
            mask = kwargs.get("attention_mask")
            masks = [mask.ne(0)] if isinstance(mask, Tensor) and mask.dim() == 2 and not mask.all() else []
            if all(x.isfinite().all() for x in tensors_in(entry.call)):
                found.append(Sample((args, kwargs), masks, entry=name, devices=entry.devices))
        return found

    def gather(self, ranks: Ranks) -> None:
        """Make `plain` give the calls of every rank. All of them call this."""
        if ranks.count > 1:
            self._of_all_ranks = ranks.gather(self._encoded())

    def plain(self) -> str | list[str]:
        return self._of_all_ranks or self._encoded()

    def adopt(self, plain: str | list[str], ranks: Ranks) -> None:
        device = next(self._model.parameters()).device
        calls = tensors_from_text(plain if isinstance(plain, str) else plain[ranks.own % len(plain)])
        self._calls = [_Entry(call, [device for _ in tensors_in(call)]) for call in calls]

    def _encoded(self) -> str:
        """Encode the calls as text, for a Trainer's JSON. Calls with custom objects cannot load safely, so they go."""
        kinds, calls = Tensor | int | float | str | None, [entry.call for entry in self._finite_entries()]
        return tensors_to_text([c for c in calls if all(isinstance(x, kinds) for x in tree_leaves(c, _is_custom))])

    def _finite_entries(self) -> list[_Entry]:
        for device in {device for entry in self._calls for device in entry.devices if device.type == "cuda"}:
            torch.cuda.synchronize(device)  # the copies may still be under way
        return [entry for entry in self._calls if entry.is_finite is None or entry.is_finite]

    def _newest(self, calls: list[_Entry]) -> list[_Entry]:
        """Keep the newest calls that fit the limit, and always the last one."""
        while len(calls) > 1 and (
            sum(Sample(entry.call[1:], ()).size for entry in calls) > self._limit.examples
            or sum(x.nbytes for x in tensors_in([entry.call for entry in calls])) > self._limit.bytes
        ):
            calls = calls[1:]
        return calls

    def _enter(self, name: str, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        if (name and self._inside) or is_redirected(module):
            return
        self._inside = not name
        if not torch.is_grad_enabled():
            return  # validation data must not reach the weights
        if torch.compiler.is_compiling():
            self._compiled = name, args, kwargs
        elif backward_pass_id() < 0:
            self._staged = self._newest([*self._staged, _copied((name, args, kwargs))])

    def _leave(self, *_: Any) -> None:
        self._inside = False


def _copied(call: Call) -> _Entry:
    devices = []

    def copy(x: Tensor) -> Tensor:
        devices.append(x.device)
        return x.detach().to("cpu", copy=True, non_blocking=x.is_cuda)

    return _Entry(map_tensors(copy, call), devices)


def _is_custom(value: Any) -> bool:
    return type(value) not in (tuple, list, dict)
