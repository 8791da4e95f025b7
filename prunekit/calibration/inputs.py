"""Running sums of x x^T over each consumer's inputs, on its device, with no host sync."""

import base64
from collections.abc import Callable, Iterable, Mapping
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..utils import get_attribute, join
from .layout import InputLayout

LEAST_RIDGE, SHARED_RIDGE = 1e-4, 0.5


class Source(IntEnum):
    """Where inputs were seen. Each kind counts only while no later one has been."""

    FORWARD = 0
    OTHER_BACKWARD = 1  # in eval mode, or under autograd.grad
    TRAINING = 2


class Correlation(NamedTuple):
    """Of one consumer's features, by block: [conv groups x blocks, size, ...]."""

    matrix: Tensor
    ridge: Tensor  # the part of each diagonal entry that was added
    deviation: Tensor  # what each feature was divided by
    mean: Tensor  # zero where no constant is fitted
    rows_a_feature: float


class InputStatistics:
    """Each block ends in a feature that is always 1, which gives the means and the count."""

    def __init__(self, model: nn.Module, layouts: Iterable[InputLayout], ranks: int, forward: bool) -> None:
        self.layouts = {layout.layer: layout for layout in layouts}
        self.steps = 0  # that had a backward pass; each samples other positions
        self.source = Source.FORWARD if forward else Source.OTHER_BACKWARD
        self._model, self._ranks = model, ranks
        self._sums: dict[str, Tensor] = {}  # the mean over the ranks
        self._correlations: dict[InputLayout, Correlation] | None = None

    def wants_forward(self, layer: str) -> bool:
        return self.source is Source.FORWARD and layer in self.layouts

    @torch.inference_mode(False)
    @torch.no_grad()
    def add(self, layer: str, x: Tensor, source: Source) -> None:
        layout = self.layouts.get(layer)
        if layout is None or source < self.source or not x.numel():
            return
        if source > self.source:
            self.source, self._sums = source, {}
        sums, rows = self._sums_of(layout), layout.rows(x, self.steps)
        if padding := layout.blocks * layout.size - rows.shape[-1]:
            rows = F.pad(rows, (0, padding))
        rows = F.pad(rows.reshape(len(rows), -1, layout.size).to(sums.dtype), (0, 1), value=1.0)
        rows = torch.where(rows.sum(-1, keepdim=True).abs() < torch.inf, rows, 0).transpose(0, 1)
        sums.baddbmm_(rows.mT, rows)
        self._correlations = None

    def share(self, sum_over_ranks: Callable[[Tensor], Tensor]) -> None:
        if self._ranks > 1 and self.layouts:
            sums = [self._sums_of(layout) for layout in self.layouts.values()]
            together = sum_over_ranks(torch.cat([part.flatten() for part in sums])) / self._ranks
            for part, values in zip(sums, together.split([part.numel() for part in sums]), strict=True):
                part.copy_(values.view_as(part))
            self._correlations = None

    def correlations(self) -> dict[InputLayout, Correlation]:
        """For the consumers that saw any input."""
        if self._correlations is None:
            seen = {layout: self._sums[name] for name, layout in self.layouts.items() if name in self._sums}
            counts = to_host([sums[:1, -1, -1] for sums in seen.values()]) * self._ranks
            pairs = zip(seen, counts.tolist(), strict=True)
            self._correlations = {each: _correlation(each, seen[each], rows) for each, rows in pairs if rows > 1}
        return self._correlations

    def plain(self) -> dict[str, Any]:
        sums = {
            name: [str(values.dtype), base64.b64encode(values.tobytes()).decode()]
            for name, values in ((name, sums.cpu().numpy()) for name, sums in self._sums.items())
        }
        flags = {"training": self.source is Source.TRAINING, "forward": self.source is Source.FORWARD}
        return {"steps": self.steps, **flags, "ranks": self._ranks, "sums": sums}

    def adopt(self, plain: Mapping[str, Any]) -> None:
        self.steps = plain["steps"]
        self.source = Source.FORWARD if plain.get("forward") else Source(Source.OTHER_BACKWARD + plain["training"])
        for name in plain["sums"].keys() & self.layouts.keys():
            dtype, text = plain["sums"][name]
            sums, values = self._sums_of(self.layouts[name]), np.frombuffer(base64.b64decode(text), dtype)
            sums.copy_(torch.from_numpy(values.reshape(sums.shape) * (plain["ranks"] / self._ranks)))

    def _sums_of(self, layout: InputLayout) -> Tensor:
        if layout.layer not in self._sums:
            weight = get_attribute(self._model, join(layout.layer, "weight"))
            shape = layout.copies * layout.blocks, layout.size + 1, layout.size + 1
            dtype = torch.promote_types(weight.dtype, torch.float32)
            self._sums[layout.layer] = torch.zeros(shape, dtype=dtype, device=weight.device)
        return self._sums[layout.layer]


def to_host(parts: list[Tensor]) -> np.ndarray:
    """End to end, with one wait for the device."""
    return torch.cat([part.flatten().to(parts[0].device) for part in parts]).cpu().numpy() if parts else np.zeros(0)


def _correlation(layout: InputLayout, sums: Tensor, rows: float) -> Correlation:
    count = sums[:, -1:, -1].clamp(min=1e-9)
    mean = sums[:, -1, :-1] / count * bool(layout.bias or layout.norm)
    square = sums.diagonal(0, 1, 2)[:, :-1] / count
    variance = square - mean.square()
    # A dead or constant feature, or one whose variance is lost in rounding, predicts nothing.
    varies = variance > 1e3 * torch.finfo(sums.dtype).eps * square
    variance = torch.where(varies, variance, 0)
    # The fewer the rows, the less of a fit is believed. A feature that is seldom active would get a huge slope,
    # so part of its ridge comes from its neighbours' variance.
    typical = variance.sum(1, keepdim=True) / varies.sum(1, keepdim=True).clamp(min=1)
    ridge = torch.where(varies, max(layout.size / rows / 2, LEAST_RIDGE) * (variance + SHARED_RIDGE * typical), 1)
    deviation = (variance + ridge).sqrt()
    scale, ridge = varies / deviation, ridge / (variance + ridge)
    matrix = sums[:, :-1, :-1] * (scale / count)[:, :, None]
    matrix.mul_(scale[:, None]).addcmul_((mean * scale)[:, :, None], (mean * scale)[:, None], value=-1)
    matrix.nan_to_num_(0, 0, 0).diagonal(0, 1, 2).fill_(1)
    return Correlation(matrix, ridge, deviation, mean.nan_to_num(0, 0, 0), rows / layout.size)
