"""Finds the layers that repair can refit, and lays their inputs and weights out as matrices.

An `InputLayout` tells `input_statistics.py` which positions of an input to sample, and `recovery/refit.py` which
entries of the weight go with each feature.
"""

import math
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..errors import some, warn
from ..graph.graph import Graph
from ..graph.parts import Consumer, ConsumerInput
from ..runtime import find_attribute, get_attribute, is_stock, join
from ..runtime.devices import from_host

# A channel is fitted from the others in its block, which keeps memory and time linear in the width.
LIGHT_BLOCK, FULL_BLOCK = 64, 1152  # the most features in a block, for light and for detailed statistics
LIGHT_POSITIONS, FULL_POSITIONS, FULL_WINDOWS = 16, 64, 32  # the most positions that are sampled from one example
MAX_TAPS = 27  # a kernel with more positions than 3x3x3 gets one feature for each channel
LIGHT_SHARE = 0.03  # light statistics cost about this share of the layer's own forward MACs
_STOCK_CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass(frozen=True, eq=False)
class InputLayout:
    """One consumer at its present size. A feature is an input channel or, if `spread`, one tap of it."""

    layer: str
    reading: ConsumerInput
    dim: int  # the weight's input dimension
    run: int  # how many entries of that dimension one flattened channel takes
    units: np.ndarray  # the unit of each channel in one conv group
    taps: int  # weights per pair of channels: the kernel's positions, or the run
    spread: bool
    blocks: int  # how many blocks one conv group's channels are split into
    share: float  # the share of the positions that is sampled
    max_positions: int
    bias: str | None  # its key, if repair may change it
    norm: str | None  # the BatchNorm that takes its output
    patch: nn.Module | None  # the conv whose windows are sampled

    @property
    def copies(self) -> int:
        return self.reading.port.repeat

    @property
    def span(self) -> int:
        """The number of features per channel."""
        return self.taps if self.spread else 1

    @cached_property
    def size(self) -> int:
        """The number of features per block."""
        return math.ceil(len(self.units) / self.blocks) * self.span

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of the sums. Each block ends in a feature that is always 1, which gives the means and the count."""
        return self.copies * self.blocks, self.size + 1, self.size + 1

    def by_feature(self, by_channel: np.ndarray, padding: float) -> np.ndarray:
        """Expand one value per channel to [blocks, size]."""
        padded = np.full(self.blocks * self.size, padding, dtype=by_channel.dtype)
        padded[: len(by_channel) * self.span] = np.repeat(by_channel, self.span)
        return padded.reshape(self.blocks, self.size)

    def rows(self, x: Tensor, step: int) -> Tensor:
        """View [examples, positions, features]. All examples give the same positions, however batches are split."""
        if self.run > 1:
            x = x.reshape(-1, 1, x.shape[-1]) if self.spread else x.reshape(-1, len(self.units), self.run).mT
        else:
            x = x.movedim(self.reading.port.dim or 0, -1)
            if x.dim() > 2 and x.dim() == self.reading.dims and self.reading.example_dim:
                channels = (self.reading.port.dim or 0) % x.dim()
                x = x.movedim(self.reading.example_dim - (self.reading.example_dim > channels), 0)
            x = x.reshape(len(x) if x.dim() > 1 else 1, -1, x.shape[-1])
        return x[:, self._positions(x.shape[1], step)]

    def real_rows(self, gradient: Tensor, step: int) -> Tensor | None:
        """Give a mask [examples, positions, 1] that is false for padding, which is known by its zero gradient."""
        if gradient.dim() != 3 or self.run > 1 or (self.reading.port.dim or 0) % 3 != 2:
            return None
        reached = gradient.sum(-1, keepdim=True) != 0
        # Where only a class token is read, the others still show what the layer's inputs are like.
        return self.rows(reached | (reached.sum(int(not self.reading.example_dim), keepdim=True) <= 1), step)

    def matrix(self, weight: Tensor) -> Tensor:
        """View the weight as [outputs, inputs, taps...]."""
        weight = weight.movedim(self.dim, 1)
        return weight.unflatten(1, (-1, self.run)) if self.run > 1 else weight

    def _positions(self, count: int, step: int) -> slice:
        stride = math.ceil(max(count / self.max_positions, min(1 / self.share, count)))
        while math.gcd(stride, count) > 1 and stride < count:  # or every sample would lie in the same columns
            stride += 1
        return slice(step * 7919 % stride, None, stride)

    def patches(self, x: Tensor, step: int, cache: dict[Any, list[Tensor]]) -> Tensor:
        """Copy the conv's windows as [examples, positions, features]. Layers of one shape share `cache`'s indices."""
        conv: Any = self.patch
        x = x.reshape(-1, *x.shape[-len(conv.kernel_size) - 1 :]).movedim(1, -1)
        key = x.shape[1:], x.device, conv.kernel_size, conv.stride, conv.padding, conv.dilation, self.max_positions
        if key not in cache:
            cache[key] = [from_host(part, x.device) for part in self._taps(conv, x.shape[1:], step)]
        is_inside, *places = cache[key]
        index: Any = slice(None), *places
        return (is_inside * x[index].mT).flatten(2)

    def _taps(self, conv: Any, shape: Sequence[int], step: int) -> list[np.ndarray]:
        """Say which [positions, channels, taps] are not padding, and where each [positions, taps] lies on each axis."""
        parts = shape[:-1], conv.kernel_size, conv.stride, conv.padding, conv.dilation
        sides, kernel, stride, padding, gaps = (np.array(part)[:, None, None] for part in parts)
        grid = ((sides + 2 * padding - (kernel - 1) * gaps - 1) // stride + 1).ravel()
        starts = np.unravel_index(np.arange(grid.prod())[self._positions(int(grid.prod()), step)], grid)
        offsets = np.indices(conv.kernel_size).reshape(len(grid), 1, -1)
        places = np.stack(starts)[..., None] * stride - padding + offsets * gaps
        is_inside = ((places >= 0) & (places < sides)).all(0)
        return [np.repeat(is_inside[:, None], shape[-1], 1), *places.clip(0, sides - 1)]


def is_linear(module: nn.Module) -> bool:
    """Hugging Face's Conv1D is a Linear with its weight transposed."""
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def is_mixer(module: Any) -> bool:
    return is_linear(module) or isinstance(module, nn.modules.conv._ConvNd)


def refittable(model: nn.Module, graph: Graph) -> list[Consumer]:
    """List the consumers that are linear in their input, with a plain weight of their own."""
    uses = Counter(graph.canonical.values())
    found = []
    for consumer in graph.consumers:
        module, key = model.get_submodule(consumer.layer.name), join(consumer.layer.name, "weight")
        if is_mixer(module) and len(consumer.readings) == 1 and uses[key] == 1 and consumer.readings[0].axis.spec.exact:
            columns = [(span.key, span.repeat, span.inner) for span in consumer.readings[0].axis.spans_of("column")]
            if columns == [(key, 1, 1)]:
                found.append(consumer)
    return found


def warn_of_unrepaired(model: nn.Module, graph: Graph, groups: set[int], reconstructs: bool) -> None:
    """Reconstruction also refits a layer whose weight is parametrized, or is used as a function's argument."""
    fitted, names = {consumer.layer for consumer in refittable(model, graph)}, []
    for consumer in graph.consumers if reconstructs else ():
        module = find_attribute(model, consumer.layer.name)
        if is_mixer(module) or isinstance(module, Tensor):
            fitted.add(consumer.layer)
    for consumer in graph.consumers:
        read = graph.group_of[np.concatenate([graph.units[axis] for axis in consumer.axes])]
        if consumer.layer not in fitted and np.isin(read, list(groups)).any():
            names.append(consumer.layer.name or "the model itself")
    if names:
        warn(f"Repair refits Linear and conv layers with a plain, untied weight. These are only cut: {some(names)}.")


def layouts_of(
    model: nn.Module,
    graph: Graph,
    mask: np.ndarray,
    groups: set[int],
    frozen: Container[str],
    full: bool,
    detailed: bool,
) -> Iterator[InputLayout]:
    """`detailed` fits each tap from large blocks, and `full` samples more positions. `frozen` tensors stay."""
    is_open = np.isin(graph.group_of, list(groups))
    single = np.array([group.channels_per_unit == 1 for group in graph.groups] + [False])[graph.group_of]
    for consumer in refittable(model, graph):
        name, reading = consumer.layer.name, consumer.readings[0]
        module, dim = get_attribute(model, name), reading.axis.spans_of("column")[0].dim
        traced, units = graph.units[reading.axis], graph.present(reading.axis, mask)
        if not any(is_open[own].any() for own in graph.units_of(reading.axis)) or join(name, "weight") in frozen:
            continue
        run = _run(traced) if module.weight.dim() == 2 and single[traced].all() else 1
        taps = run * math.prod(module.weight.shape[2:])
        stock = isinstance(module, _STOCK_CONVS) and is_stock(module)
        stock = stock and module.padding_mode == "zeros" and type(module.padding) is tuple
        spread = detailed and 1 < taps <= MAX_TAPS and (run > 1 or stock)
        channels = len(units) // run
        blocks = math.ceil(channels / ((FULL_BLOCK if detailed else LIGHT_BLOCK) // (taps if spread else 1)))
        # Not from the weight's shape: a state may be loaded before the model is resized.
        made = join(name, "weight"), 1 - dim
        outputs = int(graph.entries(*made, mask).sum()) if graph.units_along(*made) else module.weight.shape[1 - dim]
        work = outputs * taps / reading.port.repeat / math.prod(getattr(module, "stride", ()))
        share = 1 if detailed else LIGHT_SHARE * work * blocks / channels
        most = FULL_POSITIONS if full else LIGHT_POSITIONS
        most = min(most, FULL_WINDOWS) if spread else most
        # Under a transposed conv a constant input is not a constant output.
        even = not getattr(module, "transposed", False)
        key = join(name, "bias")
        bias = key if even and graph.canonical.get(key) == key and key not in frozen else None
        norm = graph.norm_after.get(name) if even else None
        norm = None if norm and join(norm, "running_mean") in frozen else norm
        patch = module if spread and run == 1 else None
        yield InputLayout(name, reading, dim, run, units[::run], taps, spread, blocks, share, most, bias, norm, patch)


def _run(units: np.ndarray) -> int:
    """Count how many inputs in a row each unit has, if that is the same for all."""
    run = len(units) // len(np.unique(units))
    return run if len(units) % run == 0 and (units.reshape(-1, run) == units[::run, None]).all() else 1
