"""Plots that check the scores against the measured effect of removing units."""

from collections.abc import Sequence
from numbers import Real

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm

from ...errors import PruneError, positive_integer
from ...pruner.inspection import Measure
from .sources import Source, live_only, read, require_groups
from .style import BLUE, axes, font_size_for, height_for, name_rows, scale_for

_EXAMPLE_LOSS = "lambda model: F.cross_entropy(model(x), y)"


def score_check(source: Source, loss: Measure | None = None, *, units: int = 256, ax: Axes | None = None) -> Axes:
    """Plot scores against the change in loss when each unit alone is removed, with Spearman's rho.

    Args:
        source: A pruner, the path of a run's report.json, or that report as a dict.
        loss: A function `loss(model)` that gives a number. A pruner needs it, and a report does not take it.
        units: The most units to try, spread evenly over the ranking.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The matplotlib axes.

    Raises:
        PruneError: If there are no scores, or the loss is not finite or never changes.

    Examples:
        >>> with pruner.scoring():
        ...     F.cross_entropy(model(x), y).backward()
        >>> loss = lambda model: F.cross_entropy(model(x), y)
        >>> ax = pk.plots.score_check(pruner, loss, units=8)
    """
    live_only(source, "loss", loss, _EXAMPLE_LOSS)
    most = positive_integer("units", units)
    found = read(source, "loss_changes", lambda live: loss and live.loss_changes(loss, most))
    scores, changes = (np.array([unit[key] for unit in found], dtype=float) for key in ("score", "change"))
    if not np.isfinite(changes).all():
        raise PruneError("The loss is not finite. Check that `loss(model)` gives a number for the whole model.")
    if len(set(scores)) < 2 or len(set(changes)) < 2:
        raise PruneError("The scores or the losses are all equal, so they have no order. Does `loss` run the model?")
    ax = axes(ax)
    ax.set_xscale(**scale_for(scores))
    ax.set_yscale(**scale_for(abs(changes)))
    ax.scatter(scores, abs(changes), 16, BLUE, alpha=0.6, linewidths=0)
    ax.set(xlabel="score", ylabel="|change in loss| without the unit")
    ax.set_title(f"Spearman {spearman(scores, abs(changes)):.2f} over {len(found)} units", fontsize=10)
    return ax


def sensitivity(
    source: Source,
    metric: Measure | None = None,
    *,
    shares: Sequence[float] = (0.25, 0.5, 0.75),
    ax: Axes | None = None,
) -> Axes:
    """Show a metric as each group alone loses some of its units, with no repair and no training.

    Args:
        source: A pruner, the path of a run's report.json, or that report as a dict.
        metric: A function `metric(model)` that gives a number. A pruner needs it, and a report does not take it.
        shares: The shares of each group to remove, lowest scores first.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The matplotlib axes.

    Raises:
        PruneError: If there are no scores, or a share does not lie between 0 and 1.

    Examples:
        >>> with pruner.scoring():
        ...     F.cross_entropy(model(x), y).backward()
        >>> loss = lambda model: F.cross_entropy(model(x), y)
        >>> ax = pk.plots.sensitivity(pruner, loss)
    """
    live_only(source, "metric", metric, _EXAMPLE_LOSS)
    if not len(shares) or not all(isinstance(share, Real) and 0 < float(share) < 1 for share in shares):
        raise PruneError(f"shares must lie between 0 and 1, as in (0.25, 0.5), not {shares!r}.")
    found = read(source, "sensitivity", lambda live: metric and live.sensitivity(metric, sorted(shares)))
    require_groups(found["values"], "group that can shrink")
    values, base = np.array(list(found["values"].values()), dtype=float), found["base"]
    ax = axes(ax, height_for(len(values)))
    norm = CenteredNorm(base, np.abs(values[np.isfinite(values)] - base).max(initial=0) or 1)
    ax.imshow(values, "RdBu_r", norm=norm, aspect="auto", interpolation="nearest")
    name_rows(ax, list(found["values"]))
    size = font_size_for(len(values))
    for row in ax.get_yticks().astype(int):
        for column, value in enumerate(values[row]):
            colour = "white" if abs(norm(value) - 0.5) > 0.3 else "black"
            ax.text(column, row, f"{value:.3g}", ha="center", va="center", color=colour, fontsize=size)
    ax.set_xticks(range(values.shape[1]), [f"{share:.0%}" for share in found["shares"]])
    ax.set_xlabel("units removed from that group alone")
    ax.set_title(f"{found.get('metric', 'metric')}: {base:.3g} with none removed", fontsize=10, parse_math=False)
    return ax


def spearman(first: np.ndarray, second: np.ndarray) -> float:
    def ranks(values: np.ndarray) -> np.ndarray:
        _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
        return (counts.cumsum() - (counts - 1) / 2)[inverse]  # ties share their mean rank

    return float(np.corrcoef(ranks(first), ranks(second))[0, 1])
