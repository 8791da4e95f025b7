"""The weight of distillation, which falls by itself once the teacher holds the model back.

The user's loss is never seen, but its gradient g at the model's outputs is. A step from those outputs towards the
teacher's changes that loss by g . (teacher - model). Each step lowers the weight if this is positive, and
raises it, up to 1, if it is negative. Only ratios count, so a GradScaler or gradient accumulation makes no difference.
"""

import math

import torch
from torch import Tensor

from ..runtime import widened
from ..runtime.ranks import Ranks
from .outputs import CHUNK_ENTRIES

RATE = 0.2  # the most that one step changes the weight's logarithm
MIN_WEIGHT = 1e-3  # from which it can recover in a few dozen steps, as it must after a prune


class TeacherWeight:
    def __init__(self, value: float = 1.0) -> None:
        self.value = torch.tensor(value, dtype=torch.float32, device="cpu")  # it follows the outputs to their device
        self._sums: Tensor | None = None  # of this step's changes in the loss, and of their sizes

    def watch(self, output: Tensor, target: Tensor) -> Tensor:
        """Return the output as distillation must read it, so that its gradient can be told from the user's."""
        if not (output.requires_grad and torch.is_grad_enabled() and output.shape == target.shape and output.numel()):
            return output
        vote = _Vote(self, (_some_rows(target) - _some_rows(output)).nan_to_num_(0, 0, 0))
        alias = output.view_as(output)
        alias.register_hook(vote.note_own)
        output.register_hook(vote.cast)
        return alias

    def add(self, changes: Tensor) -> None:
        """`changes` holds the change in the user's loss for each row of the outputs."""
        sums = torch.stack([changes.sum(), changes.abs().sum()]).float()
        self._sums = sums if self._sums is None else self._sums + sums.to(self._sums.device)

    def end_step(self, ranks: Ranks, device: torch.device) -> None:
        """Update the weight. Every rank gets the mean, so that any of them can save it."""
        if self._sums is not None:
            balance, self._sums = (self._sums[0] / self._sums[1]).nan_to_num(0, 0, 0), None
            self.value = (self.value * torch.exp(-RATE * balance)).clamp(MIN_WEIGHT, 1)
        if ranks.count > 1:
            self.value = ranks.sum(self.value.to(device, copy=True)) / ranks.count


class _Vote:
    """One output's say in the weight."""

    def __init__(self, weight: TeacherWeight, direction: Tensor) -> None:
        self.weight = weight
        self.direction: Tensor | None = direction
        self.own: Tensor | float = 0.0

    def note_own(self, gradient: Tensor | None) -> None:
        self.own = self._along(gradient)

    def cast(self, gradient: Tensor | None) -> None:
        if isinstance(total := self._along(gradient), Tensor):
            self.weight.add(total - self.own)
        self.direction = None  # the graph may live on in the user's `loss`

    def _along(self, gradient: Tensor | None) -> Tensor | float:
        return 0.0 if gradient is None or self.direction is None else (_some_rows(gradient) * self.direction).sum(-1)


def _some_rows(x: Tensor) -> Tensor:
    """A language model's logits are too large to copy whole."""
    x = x.detach() if x.dim() > 1 else x.detach()[:, None]
    return widened(x[..., :: math.ceil(x.numel() / CHUNK_ENTRIES), :])
