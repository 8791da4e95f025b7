"""Measured time: what each width costs on this device, and in what multiples."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from ..graph.graph import Extent, Graph, Term, terms_from_lists
from .cost import Cost, CostContext, MeasuredCost, Target, natural_multiple
from .stopwatch import Stopwatch

STEPS = (1, 2, 4, 8, 16, 32, 64)
TOLERANCE = 1.03
CAREFUL = 3  # times the usual number of turns


class Latency(Target):
    """A target in the measured time of one forward pass on the example, in eval mode.

    Pass an example of the size that you will serve, on its device.

    Args:
        share: The part to keep, above 0 and up to 1, of the model as it is when the pruner is made.
        count: A budget in milliseconds. Pass it instead of `share`.

    Raises:
        PruneError: If both or neither are given, or the number is out of range.

    Example:
        >>> pk.Latency(0.5), pk.Latency(count=5)
        (Latency(0.5), Latency(count=5))
    """

    measure, noun, per_batch = "latency", "nanoseconds of a forward pass", True

    def budget(self, dense: int) -> int:
        """Give the most that the pruned model may cost.

        Args:
            dense: What the dense model costs.

        Returns:
            The budget. In nanoseconds.

        Example:
            >>> pk.Latency(count=2).budget(5_000_000)
            2000000
        """
        return math.floor(self.count * 1e6) if self.count else super().budget(dense)

    @staticmethod
    def _cost(context: CostContext) -> Cost:
        stopwatch, graph, first = Stopwatch(*context[:3]), context.graph, context.ranks.first
        cost = LatencyCost(terms_from_lists(first(_terms(stopwatch, graph))), stopwatch)
        cost.alignment = first(_alignment(stopwatch, graph, cost))
        return cost

    def _event_fields(self, size: int) -> dict[str, Any]:
        return {"latency_ms": size / 1e6}


class LatencyCost(MeasuredCost):
    """In nanoseconds."""

    def __init__(self, terms: Iterable[Term], stopwatch: Stopwatch) -> None:
        super().__init__(terms)
        self._stopwatch = stopwatch
        self._shares: dict[tuple[tuple[int, ...], bool], float] = {}

    def total(self, widths: Sequence[int]) -> int:
        return round(1e9 * self._stopwatch.seconds(widths))

    def share(self, widths: Sequence[int], reference: Sequence[int], careful: bool) -> float:
        pair = *widths, *reference
        key = pair, careful or (pair, True) in self._shares
        if key not in self._shares:
            self._shares[key] = self._stopwatch.share(widths, reference, CAREFUL if careful else 1)
        return self._shares[key]


def _terms(stopwatch: Stopwatch, graph: Graph) -> list[Term]:
    """Nanoseconds as a function of the widths, from each layer's time at full and at half width.

    A layer's time follows the product of its widths (arithmetic), each of them (memory traffic), or neither.
    """
    full = graph.traced_widths
    half = [group.width if group.locked else max(group.width // 2, group.least) for group in graph.groups]
    at_full, at_half = stopwatch.by_layer(full), stopwatch.by_layer(half)
    terms = []
    for name, seconds in at_full.items():
        axes = (axis for axis in graph.layers[name].axes if axis in graph.units)
        extents = tuple(graph.extent(graph.units[axis]) for axis in axes)
        shares = [extent.at(half) / extent.at(full) for extent in extents]
        product, mean = math.prod(shares), sum(shares) / len(shares) if shares else 1
        # No width is quite free, or noise would shield a layer from pruning.
        found = min(max(at_half.get(name, seconds) / (seconds or 1), product), 0.9 + 0.1 * mean)
        arithmetic = max(mean - found, 0) / (mean - product) if mean > product else 0
        fixed = 1 if mean == 1 else max(found - mean, 0) / (1 - mean)
        parts: list[tuple[float, tuple[Extent, ...]]] = [(arithmetic, extents), (fixed, ())]
        parts += [((1 - arithmetic - fixed) / len(extents), (extent,)) for extent in extents]
        terms += [Term.scaled_to(part * seconds * 1e9, factors, full) for part, factors in parts]
    return terms


def _alignment(stopwatch: Stopwatch, graph: Graph, cost: Cost) -> int:
    """The finest multiple of channels that runs about as efficiently as any coarser one."""
    full = graph.traced_widths
    trials = {tuple(_odd_multiples(graph, step)): step for step in reversed(STEPS)}
    waste = {step: stopwatch.share(widths, full, effort=2) / max(cost.at(widths), 1) for widths, step in trials.items()}
    return min(step for step in waste if waste[step] <= TOLERANCE * min(waste.values()))


def _odd_multiples(graph: Graph, step: int) -> Sequence[int]:
    """About three quarters of each width, on a multiple of this step and of no larger one."""
    widths = []
    for group in graph.groups:
        channels = natural_multiple(group.width * group.channels_per_unit, step)
        units = channels // math.gcd(channels, group.channels_per_unit)
        width = (int(0.75 * group.width / units) | 1) * units
        widths.append(group.width if group.locked else max(min(width, group.width), group.least))
    return widths
