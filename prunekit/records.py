"""The records that a pruner gives its user: its groups, and one event for each prune.

They hold plain numbers and strings and no tensor, so they are cheap to keep, log and save.
"""

from dataclasses import dataclass, field
from typing import Any

from .errors import some
from .runtime import html_table, require


@dataclass(frozen=True)
class Group:
    """Channels that must shrink together, as they are now. A unit is the least that the group can lose.

    Args:
        name: The first layer that produces it, as in `named_modules()` without the prefixes of wrappers. Where one
            layer starts several groups, `#0`, `#1` and so on are added.
        width: How many units it has.
        channels_per_unit: How many channels each unit holds.
        original_indices: Which of the dense model's units remain.
        exact: Whether removing a unit equals zeroing it. It does not under LayerNorm, RMSNorm, GroupNorm,
            `weight_norm`, `spectral_norm`, or a statistic that your own code takes across channels.
        locked: None, or why it cannot shrink and what to change.
        is_block: Whether it is a residual block, under `blocks=True`. Its width is 1, and 0 once it is removed.

    Examples:
        >>> pruner.groups[0]
        Group(name='0', width=32, channels_per_unit=1, exact=True, locked=None)
    """

    name: str
    width: int
    channels_per_unit: int
    original_indices: list[int] = field(repr=False)
    exact: bool
    locked: str | None
    is_block: bool = field(default=False, repr=False)


@dataclass(frozen=True)
class PruneEvent:
    """One prune, and the model's size after it.

    Args:
        step: How often `prune_every` had been called. Under `pk.prune_once` it is the round's number, from 1.
        removed: For each group, the original indices of the units that went. Narrower heads show only in `widths`.
        scores: The scores of those units. It is empty for units chosen by hand.
        widths: Each group's units afterwards.
        macs: The model's multiply-accumulates for one example.
        params: Its parameters.
        bytes: The size of its parameters and buffers.
        seconds: How long ranking, planning, cutting and refitting took.
        skipped: The groups that had no scores and were left whole, each with the reason.
        memory: Sizes in bytes. `resident` is the process's, `allocated` is there on CUDA and XPU, and `training_step`
            is there under `pk.TrainingMemory`.
        latency_ms: The measured time under `pk.Latency`, otherwise None.
        closeness: Under `pk.prune_once`, how near the model then was to the dense one, and otherwise None. It has the
            `agreement`, `majority` and `errors` that `pk.compare` defines, the number of `rows` behind them, and
            whether those were `held_out` from the fit. Under `pk.Quality` it has the dense and the pruned `metric` too.

    Examples:
        >>> pruner.remove("0", [1, 5]).widths["0"]
        30
    """

    step: int
    removed: dict[str, list[int]]
    scores: dict[str, list[float]]
    widths: dict[str, int]
    macs: int
    params: int
    bytes: int
    seconds: float = field(compare=False)
    skipped: dict[str, str]
    memory: dict[str, int] = field(default_factory=dict, compare=False)
    latency_ms: float | None = field(default=None, compare=False)
    closeness: dict[str, Any] | None = field(default=None, compare=False)

    def metrics(self, prefix: str = "prune/") -> dict[str, float]:
        """Give the event's numbers, for TensorBoard or Weights & Biases.

        Args:
            prefix: What each key starts with.

        Returns:
            A flat dict of numbers.

        Examples:
            >>> pruner.remove("0", [1, 5]).metrics()["prune/removed"]
            2
        """
        numbers = {name: getattr(self, name) for name in ("step", "macs", "params", "bytes", "seconds")}
        numbers["removed"] = sum(map(len, self.removed.values()))
        if self.latency_ms is not None:
            numbers["latency_ms"] = self.latency_ms
        if self.closeness and self.closeness["agreement"] is not None:
            numbers["agreement"] = self.closeness["agreement"]
        numbers |= {f"memory/{name}": size for name, size in self.memory.items()}
        numbers |= {f"width/{name}": width for name, width in self.widths.items()}
        return {prefix + name: value for name, value in numbers.items()}

    def _repr_html_(self) -> str:
        rows = [[name, str(len(gone)), str(self.widths[name]), some(gone, 12)] for name, gone in self.removed.items()]
        heading = ["group", "removed", "left", "original indices"]
        return html_table([_HEADING, _row(self)], left=()) + html_table([heading, *rows], left=(0, 3))


class History(list[PruneEvent]):
    """A pruner's events, from its first prune to its latest."""

    def to_frame(self) -> Any:
        """Return a pandas frame with each event's `metrics` as a row."""
        pandas = require("pandas", "plots")
        index = pandas.RangeIndex(1, len(self) + 1, name="prune")
        return pandas.DataFrame([event.metrics("") for event in self], index)

    def _repr_html_(self) -> str:
        return html_table([["prune", *_HEADING], *([str(n), *_row(event)] for n, event in enumerate(self, 1))], left=())


_HEADING = ["step", "units removed", "MACs", "parameters", "seconds"]


def _row(event: PruneEvent) -> list[str]:
    counts = event.step, sum(map(len, event.removed.values())), event.macs, event.params
    return [*(f"{count:,}" for count in counts), f"{event.seconds:.3f}"]
