"""See what the pruner sees. Most plots take a pruner or the path of a report.json, and each returns its axes."""

from .reporting.plots.checks import score_check, sensitivity
from .reporting.plots.rankings import feature_maps, kernels, layer_scores, ranking
from .reporting.plots.runs import history, removals, widths
from .reporting.plots.sweeps import sweep

__all__ = ["feature_maps", "history", "kernels", "layer_scores", "ranking", "removals", "score_check"]
__all__ += ["sensitivity", "sweep", "widths"]
