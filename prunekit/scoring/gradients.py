"""Running sums of input x gradient, on the device, with no host sync until they are read."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.devices import from_host


class Statistic(NamedTuple):
    """The mean of `size(s)`, where s is a unit's input x gradient, summed over one example or over one batch."""

    size: Callable[[Tensor], Tensor]
    per_example: bool = True


class GradientStatistics:
    """One column a unit, and a last one that counts examples.

    Contributions wait in `_pending` until their backward pass is over, since an example's sum runs
    over all of a group's consumers before it is squared. Row 0 of the sums is for training passes.
    Row 1 is for those that may be something else (eval mode, `autograd.grad`, a step that the loop skipped or that had
    a NaN in another pass), and counts only alone.
    """

    def __init__(self, pooled: np.ndarray, statistic: Statistic, device: torch.device, scaler: Any, ranks: int) -> None:
        self.statistic = statistic
        self.device = device
        self.by_step = False  # whether a scaler or an optimizer that skips a step takes all its passes out
        self.unscored: dict[int, str] = {}  # groups with a consumer that could not be read
        self.passes = 0
        dtype = torch.float32 if device.type == "mps" else torch.float64
        self.sums = torch.zeros(2, len(pooled), dtype=dtype, device=device)
        self._pooled = from_host(pooled | (not statistic.per_example), device)
        self._scaler = scaler
        self._ranks = ranks
        self._scale: Tensor | None = None
        self._turns: Counter[Any] = Counter()
        self._pending: dict[bool, dict[tuple[int, int], Tensor]] = defaultdict(dict)
        self._step: Tensor | None = None
        self._is_whole: Any = True  # whether every pass of that step was finite

    @property
    def pending_step(self) -> bool:
        return bool(self._pending) or self._step is not None

    def turn(self, reader: Any) -> int:
        """Several forward passes may share a backward pass. Each hook meets them in the same order."""
        self._turns[reader] += 1
        return self._turns[reader] - 1

    def begin_pass(self) -> None:
        if self._scaler and not self._pending:
            self._scale = self._present_scale()

    def add(self, units: Tensor, values: Tensor, turn: int, training: bool) -> None:
        """`values` is [examples, channels], or [channels] where the examples cannot be told apart."""
        key = (turn, len(values)) if values.dim() == 2 else (0, 0)
        pending = self._pending[training]
        if key not in pending:
            pending[key] = torch.zeros(key[1] or 1, len(self._pooled), dtype=values.dtype, device=self.device)
        pending[key].index_add_(1, units, values.reshape(-1, len(units)).to(pending[key]))

    def end_pass(self) -> Tensor | None:
        """Returns whether the backward pass was finite, if there was one."""
        if not self._pending:
            return None
        nothing = torch.zeros_like(self.sums[0])
        sums = torch.stack([self._reduce(self._pending[k]) if k in self._pending else nothing for k in (True, False)])
        is_finite = sums.isfinite().all()
        self._is_whole = is_finite & self._is_whole
        sums = self._counted(sums, by_scale=not self.by_step)
        self._step = sums if self._step is None else self._step + sums
        self.passes += 1
        self._pending.clear()
        self._turns.clear()
        return is_finite

    def end_step(self, sum_over_ranks: Callable[[Tensor], Tensor], stepped: bool) -> Tensor | None:
        """Returns whether the step counts, where its passes stand or fall together.

        Every rank gets the whole sums now, so that any one of them can save them.
        """
        step = torch.zeros_like(self.sums) if self._step is None else self._step
        doubtful = F.pad(step.sum(0, keepdim=True), (0, 0, 1, 0))
        if self.by_step and self._step is not None:
            step = torch.where(self._is_whole, step, doubtful)
        step, self._is_whole = sum_over_ranks(step if stepped else doubtful), True
        step = self._counted(step, by_scale=True) if self.by_step else step
        self.sums, self._step, self._scale = self.sums + step, None, None
        return step[:, -1].any() if self.by_step else None

    def _reduce(self, pending: dict[tuple[int, int], Tensor]) -> Tensor:
        # Ranks average their gradients, and a scaler multiplies them.
        rows = torch.cat(list(pending.values())).to(self.sums.dtype) / self._ranks
        if self._scale is not None:
            rows = rows / self._scale
        size = self.statistic.size
        # A sum down a column rounds by the column's place, which differs in a model that was traced after a prune.
        by_unit = rows.T.contiguous()
        sums = torch.where(self._pooled, size(by_unit.sum(1)), size(by_unit).sum(1))
        sizes: dict[int, int] = defaultdict(int)
        for turn, examples in pending:
            sizes[turn] = max(sizes[turn], examples, 1)
        count = sum(sizes.values()) if self.statistic.per_example else 1
        sums[-1:].mul_(0).add_(count)  # it held the channels of no group, and stays non-finite if they were
        return sums

    def _counted(self, sums: Tensor, by_scale: bool) -> Tensor:
        counts = sums.isfinite().all(1, keepdim=True)
        if by_scale and self._scale is not None:  # a scaler backs off exactly when it skips a step
            counts = counts & (self._present_scale() >= self._scale)
        return torch.where(counts, sums, 0)

    def _present_scale(self) -> Tensor:
        return self._scaler.scale(torch.ones((), device=self.device))
