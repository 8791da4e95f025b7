"""Proves that the heads of an attention can be rotated, and that they can get narrower.

A `HeadProbe` is a `Probe` in which the projections give their noise in another basis, and with fewer directions. What
reaches the output projection is then turned back, and must equal what the whole heads give with those directions
zeroed. Everything else in the model must not change at all. An attention that fails keeps its head size.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...graph.attention import Attention, Projection
from ...graph.example import Example
from ...graph.graph import Graph
from ...graph.head_sizes import MIN_DIRECTIONS, find_attentions, with_head_sizes
from ...graph.tracing.sandbox import sandbox
from ...layers.rules import Layer
from ...runtime import stored_tensors
from ...runtime.devices import unless_it_fails
from ...runtime.distributed import is_sharded
from ...runtime.ranks import Ranks
from ..apply import apply
from ..plan import Plan, head_attributes
from .probe import Probe, precise_probe

MIN_TOLERANCE = 1e-5  # a model may compute its scale in float32, whatever type the probe has


class Narrowing(NamedTuple):
    """One attention with some of its directions."""

    attention: Attention  # with the channels that its layers have now
    kept: np.ndarray  # true for the directions that stay
    sizes: Mapping[str, Any]  # its attributes at that head size

    @classmethod
    def of(cls, graph: Graph, number: int, before: np.ndarray, after: np.ndarray) -> "Narrowing":
        """Describe the cut of one group of directions between two masks, as if nothing else were cut."""
        units, alone = graph.direction_units(number), before.copy()
        alone[units] = after[units]
        return cls(
            graph.attention_at(number, before), after[units][before[units]], head_attributes(graph, number, alone)
        )


class _Change(NamedTuple):
    """What a probe does to one projection: it multiplies each head by a matrix, and moves the results."""

    source: np.ndarray  # the channels that are read, as in `Projection`
    matrix: np.ndarray  # [key-value heads, directions that are read, directions that are written]
    target: np.ndarray  # the channels that are written


class HeadProbe(Probe):
    """The pass that it records has whole heads, with zeros in the directions that `narrowings` leave out."""

    def __init__(
        self, narrowings: Sequence[Narrowing], model: nn.Module, example: Example, graph: Graph, *options: Any
    ) -> None:
        self._narrowings = narrowings
        self._plan_changes(())
        # No other group is cut, and a statistic across the directions must show.
        layers = {name: layer for name, layer in graph.layers.items() if layer.opaque}
        graph = replace(graph, layers=layers, units={}, attentions={}, statistics=frozenset())
        super().__init__(model, example, graph, *options)
        self.tolerance = max(self.tolerance, MIN_TOLERANCE)

    def narrowed_fault(self, narrowings: Sequence[Narrowing]) -> str | None:
        """Rotate and narrow some of the attentions, and describe what goes wrong."""
        self._plan_changes(narrowings)
        with sandbox(self.model):
            apply(Plan({}, [], {path: x for each in narrowings for path, x in each.sizes.items()}), self.model)
            return self.fault(self.graph.whole(), thorough=False)

    def _plan_changes(self, narrowed: Sequence[Narrowing]) -> None:
        self._results, self._arguments = defaultdict(list), defaultdict(list)
        by_reader = {each.attention.output.layer: each for each in narrowed}
        for each in self._narrowings:
            layers = [projection.layer for projection in each.attention.projections]
            *results, argument = _narrowed(by_reader[layers[-1]]) if layers[-1] in by_reader else _zeroed(each)
            for layer, change in zip(layers, results, strict=False):
                self._results[layer].append(change)
            self._arguments[layers[-1]].append(argument)

    def _step(self, layer: Layer, forward: Callable[..., Any], args: tuple, kwargs: Any) -> Any:
        if layer.name in self._arguments:
            args, kwargs = layer.map_inputs(lambda x, *_: _changed(x, self._arguments[layer.name]), args, kwargs)
        result = super()._step(layer, forward, args, kwargs)
        return _changed(result, self._results[layer.name]) if layer.name in self._results else result


def _changed(x: Tensor, changes: Sequence[_Change]) -> Tensor:
    if x.shape[-1] < (length := 1 + max(int(change.source.max()) for change in changes)):
        raise ValueError(f"{x.shape[-1]} channels where {length} are due")
    parts = [x[..., torch.as_tensor(c.source, device=x.device)] @ torch.as_tensor(c.matrix).to(x) for c in changes]
    order = np.argsort(np.concatenate([change.target.ravel() for change in changes]))
    return torch.cat([part.flatten(-3) for part in parts], -1)[..., torch.as_tensor(order, device=x.device)]


def _zeroed(narrowing: Narrowing) -> list[_Change]:
    matrix = np.diag(narrowing.kept.astype(float))
    return [_Change(x.channels, matrix, x.channels) for x in narrowing.attention.projections]


def _narrowed(narrowing: Narrowing) -> list[_Change]:
    attention, kept, _ = narrowing
    size, generator = int(kept.sum()), np.random.default_rng(0)

    def basis(mixed: np.ndarray) -> np.ndarray:
        """A well-conditioned matrix for each head that mixes and stretches these directions."""
        shape = len(attention.key.channels), len(mixed), len(mixed)
        matrices = np.tile(np.eye(size), (shape[0], 1, 1))
        matrices[:, mixed[:, None], mixed] = np.linalg.qr(generator.normal(size=shape))[0]
        matrices[:, :, mixed] *= generator.uniform(0.5, 2, (shape[0], 1, len(mixed)))
        return matrices

    def narrow_channels(projection: Projection) -> np.ndarray:
        beside = [x.channels[..., kept].ravel() for x in attention.projections if x.places == projection.places]
        return np.searchsorted(np.sort(np.concatenate(beside)), projection.channels[..., kept])

    logits = basis(np.flatnonzero(np.isin(np.flatnonzero(kept), attention.free)))
    values, select = basis(np.arange(size)), np.eye(attention.size)[:, kept]
    matrices = logits * attention.gain(attention.size, size), np.linalg.inv(logits).swapaxes(1, 2), values
    pairs = zip(attention.projections, matrices, strict=False)
    back = _Change(narrow_channels(attention.output), np.linalg.inv(values) @ select.T, attention.output.channels)
    return [*(_Change(x.channels, select @ matrix, narrow_channels(x)) for x, matrix in pairs), back]


def head_fault(
    model: nn.Module, example: Example, graph: Graph, modes: Sequence[bool], narrowings: Mapping[int, Narrowing]
) -> tuple[int | None, str] | None:
    """Prove a cut at its own head sizes. A fault comes with the number of a group that fails by itself, if one does."""
    for training in modes:
        probe = precise_probe(model, example, graph, training, partial(HeadProbe, list(narrowings.values())))
        if fault := probe.narrowed_fault(list(narrowings.values())):
            return next((n for n, each in narrowings.items() if probe.narrowed_fault([each])), None), fault
    return None


def add_head_sizes(
    model: nn.Module, example: Example, graph: Graph, modes: Sequence[bool], protected: Container[str], ranks: Ranks
) -> Graph:
    """Give the graph a group for each attention that passes the proof, and has none of the `protected` tensors."""
    if any(map(is_sharded, stored_tensors(model).values())):
        return graph
    proven: list[Attention] = []
    with unless_it_fails():  # this runs the model's own code, on random values
        found = [x for x in find_attentions(model, example, graph) if not any(key in protected for key in x.keys)]
        proven = _proven(model, example, graph, modes, found)
    if not ranks.agree([(each.output.layer, len(each.free), each.power) for each in proven]) or not proven:
        return graph
    macs = ranks.first([each.macs for each in proven])  # ranks may hold examples of different sizes
    return with_head_sizes(graph, [each._replace(macs=x) for each, x in zip(proven, macs, strict=True)])


def _proven(
    model: nn.Module, example: Example, graph: Graph, modes: Sequence[bool], found: list[Attention]
) -> list[Attention]:
    """First rotate the whole heads, and then narrow them in each mode. Modules of one class pass or fail together."""
    for stage, training in enumerate([False, *modes]):
        if not found:
            break
        narrowings = partial(_trial_narrowings, graph, narrows=stage > 0)
        probe = precise_probe(model, example, graph, training, partial(HeadProbe, narrowings(found)))
        kinds = defaultdict(list)
        for attention in found:
            kinds[type(model.get_submodule(attention.module))].append(attention)
        passed: dict[str, Attention] = {}
        for kind in kinds.values():
            variants = _ways_to_scale(kind) if stage == 1 else [kind]
            proven = next((each for each in variants if not probe.narrowed_fault(narrowings(each))), [])
            passed |= {each.output.layer: each for each in proven}
        found = [passed[each.output.layer] for each in found if each.output.layer in passed]
    return found


def _ways_to_scale(attentions: Sequence[Attention]) -> Iterator[list[Attention]]:
    """Yield guesses at how the softmax's scale depends on the head size.

    The first makes a module equal to one that was built with the new head size, so that all its code paths agree.
    """
    yield [each._replace(power=0.5) for each in attentions]
    for power in (0, 0.5, 1):
        yield [each._replace(scales=(), power=power) for each in attentions]


def _trial_narrowings(graph: Graph, attentions: Sequence[Attention], narrows: bool) -> list[Narrowing]:
    graph = with_head_sizes(graph, attentions)
    mask = graph.whole()
    for group in (graph.groups[number] for number in graph.attentions if narrows):
        count = min(max(group.width // 4 // group.multiple, 1) * group.multiple, group.width - MIN_DIRECTIONS)
        mask[group.start + np.random.default_rng(0).permutation(group.width)[:count]] = False
    return [Narrowing.of(graph, number, graph.whole(), mask) for number in graph.attentions]
