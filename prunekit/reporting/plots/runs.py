"""Plots of what a run did: the widths that it left, when each unit went, and the model's size over the steps."""

from collections.abc import Iterable, Mapping
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ...errors import PruneError, brief
from ...pruner.inspection import Inspection
from .sources import Source, read
from .style import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, SKY, axes, font_size_for, height_for, legend_above, name_rows

Series = Mapping[float, Any] | Iterable[tuple[float, Any]]
_MEMORY = {
    "resident": ("resident memory", GREEN),
    "allocated": ("device memory", PURPLE),
    "training_step": ("training memory", SKY),
}


def widths(source: Source, *, ax: Axes | None = None) -> Axes:
    """Plot each group's width before and after, with the locked ones marked.

    Args:
        source: A pruner, the path of a run's report.json, or that report as a dict.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The matplotlib axes.

    Raises:
        PruneError: If the source is neither a pruner nor a report.

    Examples:
        >>> ax = pk.plots.widths(pruner)
    """
    groups = read(source, None, Inspection.run)["groups"]
    ax = axes(ax, height_for(len(groups)))
    rows = np.arange(len(groups))
    before, after = (np.array([group[key] for group in groups]) for key in ("dense_width", "width"))
    locked = np.array([bool(group["locked"]) for group in groups], dtype=bool)
    # A classifier's thousand outputs would dwarf the groups that can shrink.
    longest = before[~locked].max() if (~locked).any() else before.max(initial=1)
    shown = np.minimum(before, longest)
    lock: dict[str, Any] = {"facecolor": "white", "edgecolor": ORANGE, "hatch": "////"}
    ax.barh(rows[~locked], before[~locked], color=GREY)
    ax.barh(rows[~locked], after[~locked], color=BLUE)
    ax.barh(rows[locked], shown[locked], **lock)
    name_rows(ax, [group["name"] for group in groups])
    for row in ax.get_yticks().astype(int):
        text = f" {before[row]}" if before[row] == after[row] else f" {after[row]} of {before[row]}"
        ax.text(shown[row], row, text, va="center", fontsize=font_size_for(len(groups)))
    ax.set(xlabel="units", xlim=(0, 1.17 * longest))
    legend_above(ax, [(Patch(color=BLUE), "kept"), (Patch(color=GREY), "removed"), (Patch(**lock), "locked")])
    return ax


def removals(source: Source, *, ax: Axes | None = None) -> Axes:
    """Show which units left in which prune.

    Args:
        source: A pruner, the path of a run's report.json, or that report as a dict.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The matplotlib axes.

    Raises:
        PruneError: If nothing has been pruned yet.

    Examples:
        >>> _ = pruner.remove("0", [1, 5])
        >>> ax = pk.plots.removals(pruner)
    """
    run = read(source, None, Inspection.run)
    events = _events(run)
    groups = [group for group in run["groups"] if not group["locked"] and not group.get("is_head_size")]
    ax = axes(ax, height_for(len(groups)))
    colours = colormaps["viridis"].resampled(len(events)).with_extremes(bad="0.92")
    for row, group in enumerate(groups):
        left_in = np.full((1, group["dense_width"]), np.nan)
        for number, event in enumerate(events, 1):
            left_in[0, event["removed"].get(group["name"], [])] = number
            if not event["widths"][group["name"]]:  # the rest went with its block
                np.nan_to_num(left_in, copy=False, nan=number)
        limits: dict[str, Any] = {"vmin": 0.5, "vmax": len(events) + 0.5, "extent": (0, 1, row + 0.42, row - 0.42)}
        image = ax.imshow(left_in, colours, aspect="auto", interpolation="nearest", **limits)
    name_rows(ax, [group["name"] for group in groups])
    ax.set(xticks=[0, 1], xticklabels=["first", "last"], xlabel="unit, by original index (grey: kept)")
    ticks = MaxNLocator(integer=True, min_n_ticks=1)
    ax.figure.colorbar(image, ax=ax, label="removed in prune", ticks=ticks, shrink=min(1, 30 / len(groups)))
    return ax


def history(source: Source, metrics: Mapping[str, Series] | None = None, *, ax: Axes | None = None) -> Axes:
    """Plot MACs, parameters and memory over the steps.

    Args:
        source: A pruner, the path of a run's report.json, or that report as a dict.
        metrics: Your own series to add, as `{name: {step: value}}`. Steps count the calls of `prune_every`.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The matplotlib axes.

    Raises:
        PruneError: If nothing has been pruned yet, or the metrics cannot be read.

    Examples:
        >>> _ = pruner.remove("0", [1, 5])
        >>> ax = pk.plots.history(pruner, {"accuracy": {1: 0.9}})
    """
    run = read(source, None, Inspection.run)
    events = _events(run)
    series = read_series(run.get("metrics", {}) if metrics is None else metrics)
    ax, entries = axes(ax), []
    steps = _lay_out_steps(ax, run, max((points[:, 0].max() for points in series.values()), default=0))
    for key, label, colour, width in (("macs", "MACs", BLUE, 3), ("params", "parameters", ORANGE, 1.5)):
        shares = [1, *(event[key] / (run["dense"][key] or 1) for event in events)]
        line = ax.step(steps, [*shares, shares[-1]], where="post", color=colour, linewidth=width)[0]
        entries.append((line, f"{label} ({shares[-1]:.1%} left)"))
    ax.set_ylabel("share of the dense model")
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    if series:
        right = _right_axis(ax, ", ".join(series), 0)
        looks = cycle([("black", "--"), (RED, ":"), ("0.45", "-."), (PURPLE, "--")])
        for (name, points), (colour, dashes) in zip(series.items(), looks, strict=False):
            marker = "." if len(points) < 30 else ""
            entries.append((right.plot(*points.T, dashes, color=colour, linewidth=1, marker=marker)[0], name))
    # Memory gets an axis of its own, since a process's memory hardly follows the size of its model.
    if kinds := [key for key in _MEMORY if all(event["memory"].get(key) for event in events)]:
        right = _right_axis(ax, "memory at each prune, MiB", 58 if series else 0)
        sizes = np.array([[event["memory"][key] / 2**20 for event in events] for key in kinds])
        for (label, colour), values in zip((_MEMORY[key] for key in kinds), sizes, strict=True):
            entries.append((right.plot(steps[1:-1], values, ".:", color=colour, linewidth=1)[0], label))
        right.set_ylim(0, 1.3 * sizes.max())
    legend_above(ax, entries)
    return ax


def _lay_out_steps(ax: Axes, run: Mapping[str, Any], last_point: float) -> list[float]:
    """Give the prunes a good part of the x axis. Returns the x of the start, of each prune and of the end."""
    steps = [0 if event.get("closeness") else event["step"] for event in run["history"]]  # prune_once counts rounds
    trained = run.get("training", {}).get("extra_steps", run.get("steps"))
    ax.locator_params(axis="x", integer=True)
    if not steps[-1] and trained and last_point:
        before = np.linspace(-last_point / 3, 0, len(steps) + 1)
        ax.axvspan(before[0], 0, color="0.94", linewidth=0)
        ax.set_xticks([tick for tick in MaxNLocator(6, integer=True).tick_values(0, last_point) if tick <= last_point])
        ax.set_xlabel("step (the prunes, on grey, came before the first)")
        return [*before, last_point]
    ax.set_xlabel("step" if steps[-1] else "prune")  # prune() alone counts no steps
    steps = steps if steps[-1] else list(range(1, len(steps) + 1))
    if last_point > 5 * steps[-1]:
        ax.set_xscale("symlog", linthresh=steps[-1], linscale=0.3 * np.log10(last_point / steps[-1]))
        ax.set_xticks([0, *np.geomspace(steps[-1], last_point, 4).round()])
        ax.xaxis.set_major_formatter("{x:,.0f}")
        ax.set_xlabel(f"{ax.get_xlabel()} (logarithmic after the last prune)")
    return [0, *steps, max(1.08 * steps[-1], last_point)]


def _right_axis(ax: Axes, label: str, offset: float) -> Axes:
    right: Any = ax.twinx()
    right.spines["top"].set_visible(False)
    right.spines["right"].set_position(("outward", offset))
    right.ticklabel_format(axis="y", scilimits=(-2, 5))  # longer numbers would reach the next axis
    right.set_ylabel(label, parse_math=False)
    return right


def _events(run: Mapping[str, Any]) -> list[Any]:
    if not run["history"]:
        raise PruneError("Nothing has been pruned yet. Plot this after a prune, or plot the ranking now.")
    return run["history"]


def read_series(metrics: Any) -> dict[str, np.ndarray]:
    """Convert each of the user's curves to an array with a row of (step, value) for each point, in order."""
    series = {}
    try:
        for name, points in metrics.items():
            pairs = points.items() if hasattr(points, "items") else points
            series[str(name)] = np.array(sorted((float(step), float(value)) for step, value in pairs))
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise PruneError(f"Cannot read metrics ({brief(error)}). Pass {{'accuracy': {{step: value}}}}.") from error
    return {name: points for name, points in series.items() if len(points)}
