"""Plots of how the units rank, before a prune or after it: by their scores, their kernels or their feature maps."""

import base64
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ...pruner.inspection import Inspection
from .sources import Source, live_only, one_group, read, require_groups
from .style import BLUE, GREEN, ORANGE, RED, axes, height_for, legend_above, name_rows, scale_for

MAX_TILES, MAX_TILE_PIXELS = 32, 64  # four rows of tiles, each at most this many pixels a side
_CONV_GROUP = "group with scores that a conv starts"


def ranking(source: Source, *, prune: str | None = None, ax: Axes | None = None) -> Axes:
    """Plot what decided a prune: each unit's priority, the line below which units go, and those that went.

    A priority is a unit's score, less what repair restores, divided by the cost that the unit saves. Marks show the
    units that a floor kept, and those that crossed the line so that their group has a round width. Right after a prune,
    this is the ranking that it used. Once there are new scores, it is that of the next prune.

    Args:
        source: A pruner, the path of a run's report.json, or that report as a dict.
        prune: "last" or "next", to choose one of those rankings. A report holds only that of the dense model.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The matplotlib axes.

    Raises:
        PruneError: If there are no scores.

    Examples:
        >>> with pruner.scoring():
        ...     F.cross_entropy(model(x), y).backward()
        >>> ax = pk.plots.ranking(pruner)
    """
    groups = _ranked(source, prune)
    ax = axes(ax, height_for(len(groups)))
    first = next(iter(groups.values()))
    # An earlier release's report has only the scores, and so has a pruner that has nothing left to plan.
    values = np.concatenate([group.get("priorities", group["scores"]) for group in groups.values()])
    rows = np.concatenate([np.full(len(group["scores"]), row) for row, group in enumerate(groups.values())])
    y, size = rows + np.random.default_rng(0).uniform(-0.28, 0.28, len(rows)), 12 if len(values) < 2000 else 4
    ax.set_xscale(**scale_for(values))
    entries = _mark(ax, values, y, np.concatenate([_listed(x, "next") for x in groups.values()]), groups, size)
    moved = "moved across by rounding" + (f" or by {first['tied_by']}" if first.get("tied_by") else "")
    for key, label, marker, colour in (("floor", "kept by a floor", "s", GREEN), ("rounding", moved, "o", ORANGE)):
        if (own := np.concatenate([_listed(group, key) for group in groups.values()])).any():
            look: dict[str, Any] = {"facecolors": "none", "edgecolors": colour, "linewidths": 0.4 + size / 24}
            entries.append((ax.scatter(values[own], y[own], 4 * size, marker=marker, **look), f"{label} ({own.sum()})"))
    bands = [
        ax.axhspan(n - 0.5, n + 0.5, color="0.9", zorder=0)
        for n, x in enumerate(groups.values())
        if x.get("with_block")
    ]
    entries += [(band, "goes with its block") for band in bands[:1]]
    if first.get("cutoff") is not None:
        entries.append((ax.axvline(first["cutoff"], color="black", linewidth=1, linestyle="--"), "where the cut ends"))
    legend_above(ax, entries)
    name_rows(ax, list(groups))
    ax.grid(axis="x", color="0.92")
    ax.set(xlabel=first.get("by", "score, before planning weighs cost and overlap with other units"), axisbelow=True)
    return ax


def layer_scores(source: Source, group: str | None = None, *, prune: str | None = None, ax: Axes | None = None) -> Axes:
    """Plot one group's scores, from the best to the worst.

    Args:
        source: A pruner, the path of a run's report.json, or that report as a dict.
        group: The group's name. By default it is the first that fits.
        prune: "last" or "next", as for `ranking`.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The matplotlib axes.

    Raises:
        PruneError: If there are no scores, or the group is unknown.

    Examples:
        >>> with pruner.scoring():
        ...     F.cross_entropy(model(x), y).backward()
        >>> ax = pk.plots.layer_scores(pruner, "0")
    """
    groups = _ranked(source, prune)
    group = one_group(group, groups, "group with scores")
    scores = np.array(groups[group]["scores"])
    order = np.argsort(-scores, kind="stable")
    ax = axes(ax)
    ax.set_yscale(**scale_for(scores))
    taken = _listed(groups[group], "next")[order]
    legend_above(ax, _mark(ax, np.arange(1, len(order) + 1), scores[order], taken, groups, size=20))
    ax.locator_params(axis="x", integer=True)
    ax.set_xlabel(f"rank in group {group}", parse_math=False)
    ax.set_ylabel("score")
    return ax


def kernels(source: Source, group: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Show a conv's filters from the best to the worst, each by its strongest input channel.

    Args:
        source: A pruner, the path of a run's report.json, or that report as a dict.
        group: The group's name. By default it is the first that fits.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The matplotlib axes.

    Raises:
        PruneError: If there are no scores, or no conv starts the group.

    Examples:
        >>> with pruner.scoring():
        ...     F.cross_entropy(model(x), y).backward()
        >>> ax = pk.plots.kernels(pruner)
    """
    found = read(source, "kernels", lambda live: live.kernels([one_group(group, live.convs(), _CONV_GROUP)], MAX_TILES))
    return _mosaic(found, group, "kernels", ax)


def feature_maps(source: Source, group: str | None = None, *, example: Any = None, ax: Axes | None = None) -> Axes:
    """Show a conv's outputs on one input, from the best to the worst, each less its mean.

    Args:
        source: A pruner, the path of a run's report.json, or that report as a dict.
        group: The group's name. By default it is the first that fits.
        example: A batch, whose first input is shown. A pruner needs it, and a report does not take it.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The matplotlib axes.

    Raises:
        PruneError: If there are no scores, no conv starts the group, or the example does not run.

    Examples:
        >>> with pruner.scoring():
        ...     F.cross_entropy(model(x), y).backward()
        >>> ax = pk.plots.feature_maps(pruner, example=x)
    """
    live_only(source, "example", example, "a batch of inputs")

    def live(inspection: Inspection) -> Any:
        name = one_group(group, inspection.convs(), _CONV_GROUP)
        return inspection.feature_maps([name], example, MAX_TILES, MAX_TILE_PIXELS)

    return _mosaic(read(source, "feature_maps", live), group, "feature maps", ax)


def _ranked(source: Source, prune: str | None) -> Mapping[str, Any]:
    if prune is not None:
        live_only(source, "prune", prune, "'last'")
    groups = read(source, "ranking", lambda live: live.ranking(prune))
    require_groups(groups, "group with scores")
    return groups


def _listed(group: Mapping[str, Any], key: str) -> np.ndarray:
    return np.isin(np.arange(len(group["scores"])), group.get(key, []))


def _mark(
    ax: Axes, x: np.ndarray, y: np.ndarray, taken: np.ndarray, groups: Mapping[str, Any], size: float
) -> list[tuple[Any, str]]:
    """Scatter the units, with a cross for each that the prune takes. Returns the entries of the legend."""
    number = next(iter(groups.values())).get("prune")  # only the ranking of a past prune has one
    stay = ax.scatter(x[~taken], y[~taken], size, BLUE, alpha=0.55, linewidths=0, rasterized=True)
    go = ax.scatter(x[taken], y[taken], 1.6 * size, RED, marker="x", linewidths=0.5 + size / 16)
    fate = f"removed in prune {number}" if number else "would go in a prune from these scores"
    return [(stay, "kept" if number else "would stay"), (go, f"{fate} ({taken.sum()})")]


def _mosaic(pictures: Mapping[str, Any], group: str | None, what: str, ax: Axes | None) -> Axes:
    group = one_group(group, pictures, _CONV_GROUP)
    picture = pictures[group]
    tiles = np.frombuffer(base64.b64decode(picture["int8"]), np.int8).reshape(picture["shape"])
    columns = min(len(tiles), 8)
    rows = math.ceil(len(tiles) / columns)
    ax = axes(ax, 0.5 + 1.05 * rows)
    for number, (tile, rank) in enumerate(zip(tiles, picture["ranks"], strict=True)):
        left, top = 1.1 * (number % columns), 1.3 * (number // columns)
        ax.imshow(tile, "RdBu_r", vmin=-127, vmax=127, extent=(left, left + 1, top + 1, top), interpolation="nearest")
        ax.text(left + 0.5, top - 0.04, f"#{rank}", ha="center", va="bottom", fontsize=8)
    ax.set(xlim=(-0.05, 1.1 * columns), ylim=(1.3 * rows - 0.25, -0.3))
    ax.set_axis_off()
    ax.set_title(f"{group}: {what} by rank (red positive, blue negative)", fontsize=10, parse_math=False)
    return ax
