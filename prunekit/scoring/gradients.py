"""Running sums of each unit's input x gradient. They stay on the device, with no host sync until they are read.

Values arrive from the `Collector`, and wait in `_pending` until their backward pass has ended, because an example's sum
runs over all of a group's consumers before it is squared. A finite pass then joins its step, and the step joins `sums`.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.devices import from_host


class Statistic(NamedTuple):
    """The mean of `transform(s)`, where s is a unit's input x gradient, summed over one example or over one batch."""

    transform: Callable[[Tensor], Tensor]
    per_example: bool = True


class GradientStatistics:
    """`sums` has a column for each unit, and a last one that counts examples.

    Row 0 is for training passes. Row 1 is for doubtful ones (eval mode, `autograd.grad`, a step that the loop skipped
    or that had a NaN in another pass), and is used only if row 0 is empty.
    """

    def __init__(self, pooled: np.ndarray, statistic: Statistic, device: torch.device, scaler: Any, ranks: int) -> None:
        self.statistic = statistic
        self.device = device
        self.by_step = False  # whether a step that the scaler or the optimizer skips loses all its passes
        self.unscored: dict[int, str] = {}  # the groups with a consumer that could not be read, and why
        self.passes = 0
        dtype = torch.float32 if device.type == "mps" else torch.float64
        self.sums = torch.zeros(2, len(pooled), dtype=dtype, device=device)
        self._pooled = from_host(pooled | (not statistic.per_example), device)
        self._scaler = scaler
        self._ranks = ranks
        self._scale: Tensor | None = None
        self._calls: Counter[Any] = Counter()
        self._pending: dict[bool, dict[tuple[int, int], Tensor]] = defaultdict(dict)  # training ones or not
        self._step: Tensor | None = None
        self._all_finite: Any = True  # whether every pass of the present step was finite

    @property
    def pending_step(self) -> bool:
        return bool(self._pending) or self._step is not None

    def next_call(self, reader: Any) -> int:
        """Number the forward passes that share this backward pass. Each hook meets them in the same order."""
        self._calls[reader] += 1
        return self._calls[reader] - 1

    def begin_pass(self) -> None:
        if self._scaler and not self._pending:
            self._scale = self._present_scale()

    def add(self, units: Tensor, values: Tensor, call: int, training: bool) -> None:
        """`values` is [examples, channels], or [channels] where the examples cannot be told apart."""
        key = (call, len(values)) if values.dim() == 2 else (0, 0)
        pending = self._pending[training]
        if key not in pending:
            pending[key] = torch.zeros(key[1] or 1, len(self._pooled), dtype=values.dtype, device=self.device)
        pending[key].index_add_(1, units, values.reshape(-1, len(units)).to(pending[key]))

    def end_pass(self) -> Tensor | None:
        """Add the pending pass to the step. Return whether it was finite, or None if there was none."""
        if not self._pending:
            return None
        nothing = torch.zeros_like(self.sums[0])
        sums = torch.stack([self._reduce(self._pending[k]) if k in self._pending else nothing for k in (True, False)])
        is_finite = sums.isfinite().all()
        self._all_finite = is_finite & self._all_finite
        sums = self._valid_rows(sums, by_scale=not self.by_step)
        self._step = sums if self._step is None else self._step + sums
        self.passes += 1
        self._pending.clear()
        self._calls.clear()
        return is_finite

    def end_step(self, sum_over_ranks: Callable[[Tensor], Tensor], stepped: bool) -> Tensor | None:
        """Add the step to `sums`. With `by_step`, return whether it counts.

        Every rank gets the total now, so that any one of them can save it.
        """
        step = torch.zeros_like(self.sums) if self._step is None else self._step
        doubtful = F.pad(step.sum(0, keepdim=True), (0, 0, 1, 0))  # all of it in row 1
        if self.by_step and self._step is not None:
            step = torch.where(self._all_finite, step, doubtful)
        step, self._all_finite = sum_over_ranks(step if stepped else doubtful), True
        step = self._valid_rows(step, by_scale=True) if self.by_step else step
        self.sums, self._step, self._scale = self.sums + step, None, None
        return step[:, -1].any() if self.by_step else None

    def _reduce(self, pending: dict[tuple[int, int], Tensor]) -> Tensor:
        # Ranks average their gradients, and a scaler multiplies them.
        rows = torch.cat(list(pending.values())).to(self.sums.dtype) / self._ranks
        if self._scale is not None:
            rows = rows / self._scale
        transform = self.statistic.transform
        # A sum down a column rounds by the column's place, which differs in a model that was traced after a prune.
        by_unit = rows.T.contiguous()
        sums = torch.where(self._pooled, transform(by_unit.sum(1)), transform(by_unit).sum(1))
        sizes: dict[int, int] = defaultdict(int)
        for call, examples in pending:
            sizes[call] = max(sizes[call], examples, 1)
        count = sum(sizes.values()) if self.statistic.per_example else 1
        sums[-1:].mul_(0).add_(count)  # it held the channels of no group, and stays non-finite if they were
        return sums

    def _valid_rows(self, sums: Tensor, by_scale: bool) -> Tensor:
        counts = sums.isfinite().all(1, keepdim=True)
        if by_scale and self._scale is not None:  # a scaler backs off exactly when it skips a step
            counts = counts & (self._present_scale() >= self._scale)
        return torch.where(counts, sums, 0)

    def _present_scale(self) -> Tensor:
        return self._scaler.scale(torch.ones((), device=self.device))
