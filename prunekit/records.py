"""What a pruner tells its user: plain numbers and words that hold no tensor."""

from dataclasses import dataclass, field
from typing import Any

from .errors import some
from .utils.extras import require
from .utils.tables import html_table


@dataclass(frozen=True)
class Group:
    """Channels that must shrink together, as they are now. Widths and indices are in units."""

    name: str
    width: int
    channels_per_unit: int
    original_indices: list[int] = field(repr=False)
    exact: bool
    locked: str | None


@dataclass(frozen=True)
class PruneEvent:
    """One prune, and the model's size after it."""

    step: int
    removed: dict[str, list[int]]  # by original index
    scores: dict[str, list[float]]  # of the removed units; empty for units chosen by hand
    widths: dict[str, int]
    macs: int
    params: int
    bytes: int  # of parameters and buffers
    seconds: float = field(compare=False)
    skipped: dict[str, str]  # groups that had no scores, and why
    memory: dict[str, int] = field(default_factory=dict, compare=False)  # bytes: resident, allocated, training_step
    latency_ms: float | None = field(default=None, compare=False)  # under pk.Latency

    def metrics(self, prefix: str = "prune/") -> dict[str, float]:
        """A flat dict of numbers, for TensorBoard or Weights & Biases."""
        numbers = {name: getattr(self, name) for name in ("step", "macs", "params", "bytes", "seconds")}
        numbers["removed"] = sum(map(len, self.removed.values()))
        numbers |= {} if self.latency_ms is None else {"latency_ms": self.latency_ms}
        numbers |= {f"memory/{name}": size for name, size in self.memory.items()}
        numbers |= {f"width/{name}": width for name, width in self.widths.items()}
        return {prefix + name: value for name, value in numbers.items()}

    def _repr_html_(self) -> str:
        rows = [
            [name, str(len(units)), str(self.widths[name]), some(units, 12)] for name, units in self.removed.items()
        ]
        heading = ["group", "removed", "left", "original indices"]
        return html_table([_HEADING, _row(self)], left=()) + html_table([heading, *rows], left=(0, 3))


class History(list[PruneEvent]):
    """The events so far."""

    def to_frame(self) -> Any:
        """A pandas frame with each event's `metrics` as a row."""
        pandas = require("pandas", "plots")
        return pandas.DataFrame(
            [event.metrics("") for event in self], pandas.RangeIndex(1, len(self) + 1, name="prune")
        )

    def _repr_html_(self) -> str:
        return html_table([["prune", *_HEADING], *([str(n), *_row(event)] for n, event in enumerate(self, 1))], left=())


_HEADING = ["step", "units removed", "MACs", "parameters", "seconds"]


def _row(event: PruneEvent) -> list[str]:
    counts = event.step, sum(map(len, event.removed.values())), event.macs, event.params
    return [*(f"{count:,}" for count in counts), f"{event.seconds:.3f}"]
