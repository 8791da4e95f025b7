"""The random weights that a probe runs on. To save memory, a checked layer has its weights only while it runs."""

import math
import zlib
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...graph.graph import Graph
from ...layers.rules import LayerAxis, Span, refresh, spread
from ...runtime import enclosing_paths, plain_slots, slots
from ..apply import apply
from ..plan import Cuts, Plan, plan_between

MAX_STACKED_WEIGHTS = 1 << 16  # in a larger stack of experts' weights, a single matrix stands for them all
NOISE_PERIOD = 1_000_003  # a prime, so that the noise does not repeat along a dimension
MAX_CACHED_NOISE = 1 << 22  # longer noise is freed after use


class Noise:
    """Repeatable normal noise, as slices of one pool."""

    def __init__(self, dtype: torch.dtype) -> None:
        # Drawn here, since random operators give constants during a probe.
        draws = torch.randn(NOISE_PERIOD, generator=torch.Generator().manual_seed(0), device="cpu").to(dtype)
        self.dtype, self._pools = dtype, {draws.device: draws}

    def __call__(self, seed: str, shape: Any, device: torch.device) -> Tensor:
        """The same seed gives the same values. The result is a view, which must not be written to."""
        if device not in self._pools:
            self._pools[device] = next(iter(self._pools.values()))[:NOISE_PERIOD].to(device)
        pool, start, count = self._pools[device], zlib.crc32(seed.encode()) % 200_003, math.prod(shape)
        if start + count > len(pool):
            pool = pool[:NOISE_PERIOD].repeat((start + count) // NOISE_PERIOD + 1)
            if len(pool) <= MAX_CACHED_NOISE:
                self._pools[device] = pool
        return pool[start : start + count].view(shape)


class StandIns:
    """Swaps the model's tensors for random ones. Each belongs to one of the probe's `layers`, or else to layer None."""

    def __init__(self, model: nn.Module, graph: Graph, layers: Container[str], noise: Noise) -> None:
        self.model, self.graph, self._noise = model, graph, noise
        held = [*slots(model), *(slot for slot in plain_slots(model) if slot[0] in graph.layouts)]
        self._real = {key: table[name] for key, table, name in held}
        self._real = {key: x for key, x in self._real.items() if x.is_floating_point() or key in graph.layouts}
        self._slots = {key: (table, name) for key, table, name in held if key in self._real}
        self._modules = dict(model.named_modules())
        self._keys = _by_layer(layers, {key: key for key in self._real})
        self.axes = _by_layer(layers, {axis: axis.layer for axis in graph.units})
        self.functional_columns: dict[str, list[LayerAxis]] = defaultdict(list)
        for axis in (axis for axis in graph.units if axis.is_tensor and axis.spec.columns):
            self.functional_columns[axis.layer].append(axis)
        weights = {axis.layer for axis in graph.units if axis.is_tensor and (axis.spec.columns or axis.spec.filters)}
        large = {key for key in weights - graph.exposed if self._real[key].numel() > MAX_STACKED_WEIGHTS}
        self._stacks = {key for key in large if self._real[key].dim() == 3 and 0 not in graph.layouts[key]}

    def begin(self, mask: np.ndarray, zeroed: np.ndarray | None) -> None:
        """Start a pass, inside a sandbox. Functional layers get zeros in the columns that `zeroed` leaves out."""
        self._mask, self._zeroed, self._plan = mask, zeroed, plan_between(self.graph, self.graph.whole(), mask)
        self._cuts = self._plan.by_key()
        self._install(None, sliced=True)
        for layer in {*self._keys, *self.axes} - {None}:
            self._release(layer or "")

    @contextmanager
    def installed(self, layer: str, sliced: bool) -> Iterator[None]:
        """Give a layer its weights for a while: cut as a prune would cut them, or whole with removed columns zeroed."""
        self._install(layer, sliced)
        yield
        self._release(layer)

    def _install(self, layer: str | None, sliced: bool) -> None:
        for key in self._keys[layer]:
            table, name = self._slots[key]
            table[name] = self._random(first := self.graph.canonical.get(key, key))
            for axis in self.functional_columns.get(first, ()):
                self._zero(key, axis, axis.spans[0], self._zeroed)
        if sliced:
            cuts = [cut._replace(key=key) for key in self._keys[layer] for cut in self._cuts_of(key).values()]
            apply(Plan({}, cuts, self._sizes(layer, self._plan.sizes)), self.model)
        else:
            apply(Plan({}, [], self._sizes(layer, {})), self.model)
            for axis, span in ((each, span) for each in self.axes[layer] for span in each.spans_of("column")):
                self._zero(span.key, axis, span, None if axis.is_tensor else self._mask)
        for key in self._stacks.intersection(self._keys[layer]):
            table, name = self._slots[key]
            table[name] = table[name].expand(len(self._real[key]), -1, -1)
        for owner in {key.rpartition(".")[0] for key in self._keys[layer]}:
            refresh(self._modules[owner])

    def _zero(self, key: str, axis: LayerAxis, span: Span, mask: np.ndarray | None) -> None:
        if mask is not None:
            table, name = self._slots[key]
            gone = np.flatnonzero(~spread(self.graph.stays(axis, mask), span.repeat, span.inner))
            table[name].index_fill_(span.dim, torch.as_tensor(gone, device=table[name].device), 0)

    def _release(self, layer: str) -> None:
        """Between its calls a layer has the planned shapes and no values, unless other code reads them."""
        firsts = (self.graph.canonical.get(key, key) for key in self._keys[layer])
        if self._modules[layer]._forward_pre_hooks or not self.graph.exposed.isdisjoint(firsts):
            return self._install(layer, sliced=True)
        for key in self._keys[layer]:
            (table, name), cuts, real = self._slots[key], self._cuts_of(key), self._real[key]
            shape = [len(cuts[dim].keep) if dim in cuts else size for dim, size in enumerate(real.shape)]
            table[name] = placeholder(real, shape, self._noise.dtype if real.is_floating_point() else None)
        apply(Plan({}, [], self._sizes(layer, self._plan.sizes)), self.model)

    def _cuts_of(self, key: str) -> Cuts:
        return self._cuts.get(self.graph.canonical.get(key, key), {})

    def _sizes(self, layer: str | None, planned: Mapping[str, Any]) -> dict[str, Any]:
        whole = (axis.attributes_at(len(self.graph.units[axis])) for axis in self.axes[layer])
        return {path: planned.get(path, size) for sizes in whole for path, size in sizes.items()}

    def _random(self, key: str) -> Tensor:
        real = self._real[key]
        if not real.is_floating_point():
            return real.clone()
        if not real.numel() or (not isinstance(real, nn.Parameter) and key not in self.graph.layouts):
            return real.detach().to(self._noise.dtype, copy=True)  # a table or a mask, whose values may steer the model
        tensor = self._noise(key, (1, *real.shape[1:]) if key in self._stacks else real.shape, real.device)
        if sum(size > 1 for size in real.shape) <= 1:
            return tensor.abs() + 0.5  # scales and variances
        return tensor * (len(real) / real.numel()) ** 0.5


def placeholder(like: Tensor, shape: Any, dtype: torch.dtype | None = None) -> Tensor:
    """A tensor of this shape that takes no memory."""
    return torch.ones((), dtype=dtype or like.dtype, device=like.device).expand(shape)


def enclosing(path: str, names: Container[str]) -> list[str]:
    """The paths in `names` that equal or contain this one, outermost first."""
    return [name for name in enclosing_paths(path) if name in names]


def _by_layer(layers: Container[str], paths: dict[Any, str]) -> dict[str | None, list[Any]]:
    found = defaultdict(list)
    for item, path in paths.items():
        found[next(iter(enclosing(path, layers)), None)].append(item)
    return found
