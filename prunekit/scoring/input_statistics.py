"""Running sums of x x^T over each consumer's inputs, kept on its device with no host sync.

The hooks add to them. At a prune they become correlations, from which `recovery/refit.py` predicts the removed inputs
by those that stay, and from which `residual.py` and `discount.py` correct the scores.
"""

import base64
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..runtime import get_attribute, join
from ..runtime.batching import add_all, in_batches, multiply_all, to_host
from ..runtime.devices import from_host
from ..runtime.modules import without_autocast
from .input_layout import InputLayout
from .least_squares import BATCH_FLOATS, Correlation, correlation

MAX_SIZE_RATIO = 10.0  # an example whose inputs are more than this many times the usual size is weighted down
MAX_GROWTH = 4.0  # the usual size may grow by this factor from one pass to the next


class Source(IntEnum):
    """Where inputs were seen. Each kind counts only while no later one has been."""

    FORWARD = 0
    OTHER_BACKWARD = 1  # in eval mode, or under autograd.grad
    TRAINING = 2


class Rows(NamedTuple):
    """Some positions of one layer's input."""

    layout: InputLayout
    features: Tensor  # [examples, positions, conv groups x blocks, size]
    real: Tensor | None  # false for padding

    @property
    def kind(self) -> tuple[int, torch.dtype]:
        """Rows of one kind can be added together."""
        return len(self.features), self.features.dtype

    @property
    def shape(self) -> Hashable:
        """Rows of one shape share their operators."""
        _, positions, _, size = self.features.shape
        return positions, size, self.real is None


class _Batch:
    """The blocks of several layers side by side."""

    def __init__(self, layers: Sequence[Rows], places: Sequence[int]) -> None:
        self.layers, self.counts = layers, [rows.features.shape[2] for rows in layers]
        self.features = torch.cat([rows.features for rows in layers], 2) if len(layers) > 1 else layers[0].features
        self.owners = np.tile(np.repeat(places, self.counts), self.features.shape[1])  # by position and block

    def lengths(self) -> Tensor:
        """Give the length of each row, as [examples, positions x blocks]."""
        return torch.linalg.vector_norm(self.features, dim=3).flatten(1)

    def sums(self, weights: Tensor) -> dict[str, Tensor]:
        """Sum x x^T for each layer, with a last feature that is always 1. `weights` is shaped like `lengths`."""
        scale = weights.unflatten(1, self.features.shape[1:3])
        if real := [rows.real.expand(rows.features.shape[:3]) for rows in self.layers if rows.real is not None]:
            scale = scale * torch.cat(real, 2)
        self.features = F.pad(self.features, (0, 1), value=1)
        rows = self.features.mul_(scale[..., None]).nan_to_num_(0, 0, 0).flatten(0, 1).transpose(0, 1)
        sums = torch.bmm(rows.mT, rows).split(self.counts)
        del self.features
        return {each.layout.layer: part for each, part in zip(self.layers, sums, strict=True)}


class InputStatistics:
    """A pass's sums join its step's once it is known to be finite, and those join the rest if the step counts."""

    def __init__(
        self, model: nn.Module, layouts: Iterable[InputLayout], ranks: int, forward: bool, detailed: bool
    ) -> None:
        self.detailed = detailed
        self.layouts = {layout.layer: layout for layout in layouts}
        self.steps = 0  # the steps that had a backward pass; each samples other positions
        self.source = Source.FORWARD if forward else Source.OTHER_BACKWARD
        self._model, self._ranks = model, ranks
        self._sums: dict[str, Tensor] = {}  # this rank's sums, or the mean over the ranks once they are shared
        self._staged: dict[str, Tensor] = {}  # the sums of the step that is under way
        self._pass: dict[str, Tensor] = {}  # the sums of its latest pass
        self._before_pass: dict[str, Tensor] = {}  # the usual sizes before that pass
        self._first_weights: dict[str, Tensor] = {}  # what the second pass says that the first should have weighed
        self._earlier: dict[str, Tensor] = {}  # the sums before the last step, until the next one begins
        self._staged_source = Source.FORWARD
        self._usual: dict[str, tuple[Tensor, int]] = {}  # the log of the size of an example's inputs, and passes seen
        self._correlations: dict[InputLayout, Correlation] | None = None
        self._windows: dict[int, dict[Any, list[Tensor]]] = {}  # where this step samples the convs' inputs

    def wants_forward(self, layer: str) -> bool:
        return max(self.source, self._staged_source) is Source.FORWARD and layer in self.layouts

    def sample(self, layer: str, source: Source, x: Tensor, gradient: Tensor | None = None) -> Rows | None:
        """Copy the sampled positions of this input, for `add`. None means that the input does not count."""
        layout = self.layouts.get(layer)
        if layout is None or source < max(self.source, self._staged_source) or not x.numel():
            return None
        if source > max(self.source, self._staged_source) == Source.FORWARD:
            self._usual, self._before_pass, self._first_weights = {}, {}, {}  # or a batch would count twice
        if source > self._staged_source:
            self._staged_source, self._staged, self._pass = source, {}, {}
        self._earlier = {}
        if layout.patch is None:
            rows = layout.rows(x, self.steps)
        else:
            self._windows = {self.steps: self._windows.get(self.steps, {})}
            rows = layout.patches(x, self.steps, self._windows[self.steps])
        if padding := layout.blocks * layout.size - rows.shape[2] // layout.copies:
            rows = F.pad(rows.unflatten(2, (layout.copies, -1)), (0, padding))
        dtype, is_view = x.dtype if x.itemsize > 4 else torch.float32, not padding and layout.patch is None
        features = rows.to(dtype, copy=is_view, memory_format=torch.contiguous_format)
        features = features.reshape(*rows.shape[:2], -1, layout.size)
        return Rows(layout, features, None if gradient is None else layout.real_rows(gradient, self.steps))

    @torch.inference_mode(False)
    @torch.no_grad()
    def add(self, layers: Sequence[Rows]) -> Tensor:
        """Add rows to the pass. Return each example's weight in each layer, which is 1 unless it is an outlier."""
        places: dict[Hashable, list[int]] = defaultdict(list)
        for place, rows in enumerate(layers):
            places[rows.shape].append(place)
        batches = [_Batch([layers[place] for place in part], part) for part in places.values()]
        lengths = torch.cat([batch.lengths() for batch in batches], 1)
        owners = from_host(np.concatenate([batch.owners for batch in batches]), lengths.device)
        positions = from_host(np.array([[rows.features.shape[1]] for rows in layers]), lengths.device)
        squares = lengths.new_zeros(len(layers), len(lengths)).index_add_(0, owners, lengths.square_().T) / positions
        weights = self._example_weights([rows.layout.layer for rows in layers], squares)
        by_row = weights.index_select(0, owners).T.split([len(batch.owners) for batch in batches], 1)
        with without_autocast([lengths.device]):
            for batch, own in zip(batches, by_row, strict=True):
                _accumulate(self._pass, batch.sums(own))
        return weights

    @torch.inference_mode(False)
    def end_pass(self, is_finite: Tensor | None) -> None:
        """Stage the pass if it was finite. `is_finite` is None for a forward pass."""
        if is_finite is not None and self._pass:
            multiply_all(list(self._pass.values()), is_finite)
            names = list(self._before_pass)
            pairs = [self._usual[name][0] for name in names], self._before_pass.values()
            now, before = (torch.stack([x.to(is_finite.device) for x in part]) for part in pairs)
            for name, size in zip(names, torch.where(is_finite, now, before), strict=True):
                self._usual[name] = size.to(self._usual[name][0]), self._usual[name][1]
        for name, weight in self._first_weights.items():
            for sums in (table[name] for table in (self._sums, self._staged) if name in table):
                sums.mul_(weight if is_finite is None else weight.where(is_finite.to(weight.device), 1))
                sums.nan_to_num_(0, 0, 0)
        _accumulate(self._staged, self._pass)
        self._pass, self._before_pass, self._first_weights = {}, {}, {}

    @torch.inference_mode(False)
    def commit(self, counts: Tensor | None = None, stepped: bool = True) -> None:
        """Add what was staged, if `counts`. A step that no optimizer took counts only while no other has."""
        source = self._staged_source if stepped else min(self._staged_source, Source.OTHER_BACKWARD)
        if self._staged and source > self.source:
            self.source, self._sums = source, {}
        if self._staged and source == self.source:
            if counts is not None:
                multiply_all(list(self._staged.values()), counts)
            earlier = {name: self._sums[name] for name in self._staged if name in self._sums}
            add_all([self._staged[name] for name in earlier], list(earlier.values()))
            self._earlier, self._sums, self._correlations = self._earlier | earlier, self._sums | self._staged, None
        self._staged_source, self._staged = Source.FORWARD, {}

    def _example_weights(self, names: Sequence[str], mean_squares: Tensor) -> Tensor:
        sizes = mean_squares.sqrt_().log_()
        usual = sizes.nan_to_num(math.nan, math.nan, math.nan).nanmean(1)
        unknown = usual.new_full((), math.nan), 0
        known = [self._usual.get(name, unknown) for name in names]
        before, passes = torch.stack([size for size, _ in known]), [seen for _, seen in known]
        # Earlier batches set a limit too, which catches a whole batch of outliers. The second batch judges the first.
        judged = _weights(before, usual.nan_to_num(math.inf)).square() if 1 in passes else before
        usual = usual.fmin(before + math.log(MAX_GROWTH))
        for name, (old, seen), weight, size in zip(names, known, judged, usual, strict=True):
            if seen == 1:
                self._first_weights[name] = weight
            self._before_pass.setdefault(name, old)
            self._usual[name] = size, seen + 1
        return _weights(sizes, usual[:, None])

    @torch.inference_mode(False)
    def share(self, sum_over_ranks: Callable[[Tensor], Tensor]) -> None:
        """Give every rank the mean of their sums, also of those before the last step, so that all fit alike."""
        if self._ranks == 1 or not self.layouts:
            return
        now = [self._sums_of(layout) for layout in self.layouts.values()]
        parts = [*now, *(self._earlier.get(name, torch.zeros_like(self._sums[name])) for name in self.layouts)]
        together = sum_over_ranks(torch.cat([part.flatten() for part in parts])) / self._ranks
        for part, values in zip(parts, together.split([part.numel() for part in parts]), strict=True):
            part.copy_(values.view_as(part))
        earlier = dict(zip(self.layouts, parts[len(now) :], strict=True))
        rows = to_host([sums[:1, -1, -1] for sums in earlier.values()])
        self._earlier = {name: earlier[name] for name, count in zip(earlier, rows, strict=True) if count > 0}
        self._correlations = None

    def correlations(self) -> dict[InputLayout, Correlation]:
        """Give the correlation of each consumer that has seen any input."""
        if self._correlations is None:
            seen = {layout: self._sums[name] for name, layout in self.layouts.items() if name in self._sums}
            counts = to_host([sums[:1, -1, -1] for sums in seen.values()]) * self._ranks
            rows = {layout: count for layout, count in zip(seen, counts.tolist(), strict=True) if count > 1}
            self._correlations = dict(_correlations(seen, rows))
        return self._correlations

    def held_out(self, layouts: Iterable[InputLayout]) -> Iterator[tuple[InputLayout, Correlation, Tensor]]:
        """Yield each layer's correlation without the last step, and that step's sums, if there were other steps."""
        earlier = {each: self._earlier[each.layer] for each in layouts if each.layer in self._earlier}
        share = 1 - 1 / max(self.steps, 2)
        rows = {each: self.correlations()[each].rows_a_feature * each.size * share for each in earlier}
        for layout, found in _correlations(earlier, rows):
            yield layout, found, self._sums[layout.layer] - earlier[layout]

    def plain(self) -> dict[str, Any]:
        sums = {
            name: [str(values.dtype), base64.b64encode(values.tobytes()).decode()]
            for name, values in ((name, sums.cpu().numpy()) for name, sums in self._sums.items())
        }
        usual = {name: [size.item(), passes] for name, (size, passes) in self._usual.items() if size.isfinite()}
        flags = {"training": self.source is Source.TRAINING, "forward": self.source is Source.FORWARD}
        flags["detailed"] = self.detailed
        return {"steps": self.steps, **flags, "ranks": self._ranks, "sums": sums, "usual": usual}

    def adopt(self, plain: Mapping[str, Any]) -> None:
        self.steps = plain["steps"]
        self.source = Source.FORWARD if plain.get("forward") else Source(Source.OTHER_BACKWARD + plain["training"])
        for name in plain["sums"].keys() & self.layouts.keys():
            dtype, text = plain["sums"][name]
            sums, values = self._sums_of(self.layouts[name]), np.frombuffer(base64.b64decode(text), dtype)
            sums.copy_(torch.from_numpy(values.reshape(sums.shape) * (plain["ranks"] / self._ranks)))
            if name in plain.get("usual", ()):
                self._usual[name] = sums.new_tensor(plain["usual"][name][0]), plain["usual"][name][1]

    def _sums_of(self, layout: InputLayout) -> Tensor:
        if layout.layer not in self._sums:
            weight = get_attribute(self._model, join(layout.layer, "weight"))
            dtype = torch.promote_types(weight.dtype, torch.float32)
            self._sums[layout.layer] = torch.zeros(layout.shape, dtype=dtype, device=weight.device)
        return self._sums[layout.layer]


def _accumulate(totals: dict[str, Tensor], parts: Mapping[str, Tensor]) -> None:
    begun = [name for name in parts if name in totals]
    add_all([totals[name] for name in begun], [parts[name] for name in begun])
    totals.update({name: part for name, part in parts.items() if name not in totals})


def _weights(sizes: Tensor, usual: Tensor) -> Tensor:
    """Weight examples by their log sizes. A weight falls with the square of the excess, so outliers pull least."""
    return (usual + math.log(MAX_SIZE_RATIO) - sizes).mul_(2).clamp_(max=0).exp_().nan_to_num_(0)


def _correlations(
    sums: Mapping[InputLayout, Tensor], rows: Mapping[InputLayout, float]
) -> Iterator[tuple[InputLayout, Correlation]]:
    """Standardise the sums of the layers in `rows`. Those of one shape share their operators."""

    def kind(layout: InputLayout) -> tuple:
        return rows[layout], bool(layout.bias or layout.norm), layout.size, sums[layout].dtype, sums[layout].device

    for batch in in_batches(rows, kind, lambda layout: sums[layout].numel(), BATCH_FLOATS):
        parts = [sums[layout] for layout in batch]
        found = correlation(torch.cat(parts) if len(parts) > 1 else parts[0], *kind(batch[0])[:2])
        for layout, *own in zip(batch, *(x.split(list(map(len, parts))) for x in found[:4]), strict=True):
            yield layout, Correlation._make([*own, found.rows_a_feature])
