"""The `pk.Latency` target.

When the pruner is made, a stopwatch times each layer at three widths, and a cost is fitted to those times. It also
finds the multiple of channels that the device favours. The fit guides planning, and measurements say when to stop.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...errors import PruneError, closest
from ...graph.graph import Graph
from ...graph.terms import Extent, Term, factors, terms_from_lists
from .cost import Cost, CostContext, MeasuredCost, Target, natural_multiple
from .onnx_stopwatch import Int8Stopwatch, OnnxStopwatch
from .stopwatch import Stopwatch

STOPWATCHES = {"torch": Stopwatch, "onnxruntime": OnnxStopwatch, "onnxruntime-int8": Int8Stopwatch}
STEPS = (8, 16, 32, 64)  # no vector unit is narrower, so a finer step could only win by noise
STEP_TOLERANCE = 1.03  # a finer step is chosen if it is at most this much slower than the best
MIN_SAVING = 0.1  # the share of a layer's time that is taken to depend on its widths, at the least
MAX_EXCESS = 1.05  # a finished model that takes more than this times its budget has missed it
CAREFUL_EFFORT = 3  # a careful measurement takes this many times as long


@dataclass(frozen=True, repr=False)
class Latency(Target):
    """A target in the measured time of one forward pass on the example, in eval mode.

    Pass an example of the size that you will serve, on its device.

    Args:
        share: The part to keep, above 0 and up to 1, of the model as it is when the pruner is made.
        count: A budget in milliseconds. Pass it instead of `share`.
        runtime: "torch" for eager PyTorch, "onnxruntime" to time the exported model in ONNX Runtime on the CPU, or
            "onnxruntime-int8" to time it there after static quantisation.

    Raises:
        PruneError: If both or neither are given, the number is out of range, or the runtime is unknown.

    Examples:
        >>> pk.Latency(0.5), pk.Latency(count=5)
        (Latency(0.5), Latency(count=5))
    """

    measure, noun, per_batch = "latency", "milliseconds of a forward pass", True
    runtime: str = field(default="torch", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.runtime not in list(STOPWATCHES):
            raise PruneError(f"pk.Latency knows no runtime {self.runtime!r}. {closest(str(self.runtime), STOPWATCHES)}")

    def __repr__(self) -> str:
        text = super().__repr__()
        return text if self.runtime == "torch" else f"{text[:-1]}, runtime={self.runtime!r})"

    def budget(self, dense: int) -> int:
        """Give the most that the pruned model may cost.

        Args:
            dense: What the dense model costs.

        Returns:
            The budget. In nanoseconds.

        Examples:
            >>> pk.Latency(count=2).budget(5_000_000)
            2000000
        """
        return math.floor(self.count * 1e6) if self.count else super().budget(dense)

    def _cost(self, context: CostContext) -> Cost:  # type: ignore[override]
        model, example, graph, _, ranks = context
        stopwatch = STOPWATCHES[self.runtime](model, example, graph)
        cost = LatencyCost(terms_from_lists(ranks.first(_fit_terms(stopwatch, graph))), stopwatch)
        cost.alignment = ranks.first(_alignment(stopwatch, graph, cost))
        return cost

    def _amount(self, size: int) -> str:
        return f"{size / 1e6:,.3f}"

    def _event_fields(self, size: int) -> dict[str, Any]:
        return {"latency_ms": size / 1e6}


class LatencyCost(MeasuredCost):
    """The time of a forward pass, in nanoseconds."""

    def __init__(self, terms: Iterable[Term], stopwatch: Stopwatch) -> None:
        super().__init__(terms)
        self._stopwatch = stopwatch
        self._shares: dict[tuple[tuple[int, ...], bool], float] = {}

    def total(self, widths: Sequence[int]) -> int:
        return round(1e9 * self._stopwatch.timing([widths], CAREFUL_EFFORT).seconds[0])

    def share(self, widths: Sequence[int], reference: Sequence[int], careful: bool) -> float:
        pair = *widths, *reference
        key = pair, careful or (pair, True) in self._shares  # a careful measurement also answers a quick question
        if key not in self._shares:
            self._shares[key] = self._stopwatch.share(widths, reference, CAREFUL_EFFORT if careful else 1)
        return self._shares[key]

    def confirm(self, widths: Sequence[int], reference: Sequence[int]) -> tuple[float, str | None]:
        (ours, theirs), doubt = self._stopwatch.timing([widths, reference], 2 * CAREFUL_EFFORT)
        return ours / theirs, doubt


def _fit_terms(stopwatch: Stopwatch, graph: Graph) -> list[Term]:
    """Fit the time as a function of the widths, from each layer's time at full, half and an eighth of the width."""
    full = graph.traced_widths
    narrow = [[g.width if g.locked else max(g.width // part, g.least) for g in graph.groups] for part in (2, 8)]
    at_full, at_narrow = stopwatch.by_layer(full), [stopwatch.by_layer(widths) for widths in narrow]
    terms = []
    for name, seconds in at_full.items():
        extents = (graph.extent(graph.units[axis]) for axis in graph.layers[name].axes if axis in graph.units)
        varying = tuple(extent for extent in extents if extent.at(narrow[1]) < extent.at(full))
        parts: list[tuple[float, tuple[Extent, ...]]] = [(1.0, ())]
        if varying:
            # The last channels of a kernel's block are free, so even a single width bends the curve.
            curved = varying * 2 if len(varying) == 1 else varying
            shares = np.array([[extent.at(widths) / extent.at(full) for extent in curved] for widths in narrow])
            found = np.array([times.get(name, seconds) / (seconds or 1) for times in at_narrow])
            arithmetic, traffic = _fit_layer(shares, found)
            parts = [(arithmetic, curved), (1 - arithmetic - traffic, ())]
            parts += [(traffic / len(varying), (extent,)) for extent in varying]
        present = factors(graph.blocks_of(name))
        terms += [Term.scaled_to(part * seconds * 1e9, lengths + present, full) for part, lengths in parts]
    return terms


def _fit_layer(shares: np.ndarray, found: np.ndarray) -> tuple[float, float]:
    """Find the parts of a layer's time that follow the product of its widths (arithmetic) and their mean (traffic).

    `shares` has a row of relative widths for each relative time in `found`. The rest of the time is fixed.
    """
    parts = np.linspace(0, 1, 21)
    arithmetic, traffic = (grid[..., None] for grid in np.meshgrid(parts, parts))
    errors = np.square(1 - arithmetic * (1 - shares.prod(1)) - traffic * (1 - shares.mean(1)) - found).sum(-1)
    # No width is quite free, or noise would shield a layer from pruning.
    possible = (arithmetic + traffic >= MIN_SAVING) & (arithmetic + traffic <= 1)
    best = np.where(possible[..., 0], errors, np.inf).argmin()
    return arithmetic.flat[best], traffic.flat[best]


def _alignment(stopwatch: Stopwatch, graph: Graph, cost: Cost) -> int:
    """Find the finest multiple of channels that runs about as efficiently as any coarser one."""
    full = graph.traced_widths
    trials = {tuple(_odd_multiples(graph, step)): step for step in reversed(STEPS)}
    waste = {step: stopwatch.share(widths, full, effort=2) / max(cost.at(widths), 1) for widths, step in trials.items()}
    return min(step for step in waste if waste[step] <= STEP_TOLERANCE * min(waste.values()))


def _odd_multiples(graph: Graph, step: int) -> Sequence[int]:
    """Give about three quarters of each width, on a multiple of this step and of no larger one."""
    widths = []
    for group in graph.groups:
        channels = natural_multiple(group.width * group.channels_per_unit, step)
        units = channels // math.gcd(channels, group.channels_per_unit)
        width = (int(0.75 * group.width / units) | 1) * units
        widths.append(group.width if group.locked else max(min(width, group.width), group.least))
    return widths


def speed_warning(time: float, macs: float, asked: float | None, blocks: bool, doubt: str | None) -> str | None:
    """Give a message if the time cannot be trusted, misses the target, or has fallen much less than the MACs.

    `time`, `macs` and the `asked` time, if there was one, are shares of the dense model's.
    """
    is_missed = asked is not None and time > MAX_EXCESS * asked
    found = f"The pruned model takes {time:.0%} of the dense model's time"
    if asked is not None and is_missed:
        found += f", which misses the target of {asked:.0%}"
    if doubt and asked is not None:
        return f"{found}, but the machine is too noisy to trust that: {doubt}. Prune on an idle machine."
    if is_missed:
        return f"{found}. It was faster when it was planned, so ask for a little less, on an idle machine."
    if doubt or 1 - time >= (1 - macs) / 2 or time - macs < 0.2:
        return None
    remedies = [] if blocks else ["remove whole blocks (blocks=True, or --blocks)"]
    remedies += ["ask for time with pk.Latency (--keep latency=0.6)"] if asked is None else []
    remedy = ", and ".join(remedies) or "time a larger batch, or another runtime"
    return (
        f"The pruned model has {macs:.0%} of the MACs but takes {time:.0%} of the time, since a narrow layer still "
        f"pays for its calls and its memory traffic. To gain more, {remedy}."
    )
