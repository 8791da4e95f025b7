"""The figures of `prunekit.plots`."""

from ...utils.extras import require

require("matplotlib", "plots")
