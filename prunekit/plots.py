"""See what the pruner sees. Each plot takes a pruner or the path of a report.json, and returns its axes."""

from .reporting.plots.checks import score_check, sensitivity
from .reporting.plots.rankings import feature_maps, kernels, layer_scores, ranking
from .reporting.plots.runs import history, removals, widths

__all__ = ["feature_maps", "history", "kernels", "layer_scores", "ranking", "removals", "score_check"]
__all__ += ["sensitivity", "widths"]
