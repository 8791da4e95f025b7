"""The plot of a `pk.sweep`: what each size gains and costs."""

from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, PercentFormatter

from ...errors import PruneError, closest
from ...pruner.sweep import Sweep
from .style import BLUE, axes, legend_above

_COSTS = {"macs": "MACs", "params": "parameters", "bytes": "bytes", "latency_ms": "milliseconds for the example"}


def sweep(source: Sweep, against: str = "macs", *, ax: Axes | None = None) -> Axes:
    """Plot a sweep's metric against the size or the time of each model, with the dense model marked.

    Each point has the number that `Sweep.model` takes. A sweep with no metric shows its agreement with the dense model.

    Args:
        source: What `pk.sweep` returned.
        against: "macs", "params", "bytes" or "latency_ms".
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The matplotlib axes.

    Raises:
        PruneError: If `against` is unknown, or the sweep has neither a metric nor an agreement.

    Examples:
        >>> ax = pk.plots.sweep(pk.sweep(model, x, [x], keep=["macs=0.7", "macs=0.4"], repair=False), "params")
    """
    if not isinstance(source, Sweep):
        raise PruneError(f"This plot takes what pk.sweep returned, not a {type(source).__name__}.")
    if against not in list(_COSTS):
        raise PruneError(f"A sweep has no column {against!r} to plot against. {closest(str(against), _COSTS)}")
    dense, *rows = source._timed_rows() if against == "latency_ms" else source._rows
    shown = "agreement" if dense["metric"] is None else "metric"
    if rows[0][shown] is None:
        raise PruneError(
            "This model's outputs are no class scores, so there is nothing to draw. Give pk.sweep a metric."
        )
    ax, points = axes(ax), [(row[against], row[shown]) for row in rows]
    ax.axhline(dense[shown], color="0.6", linewidth=1, linestyle=":")
    line = ax.plot(*zip(*sorted(points), strict=True), "o-", color=BLUE)[0]
    star = ax.plot(dense[against], dense[shown], "*", color="black", markersize=13)[0]
    for number, point in enumerate(points):
        ax.annotate(str(number), point, xytext=(5, -12), textcoords="offset points", fontsize=9, color=BLUE)
    ax.margins(0.06, 0.12)
    ax.set(xlabel=_COSTS[against], ylabel="metric" if shown == "metric" else "agreement with the dense model")
    if against != "latency_ms":
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    if shown == "agreement":
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    legend_above(ax, [(line, "pruned, by its number in the sweep"), (star, "dense")])
    return ax
