"""The figures of `prunekit.plots`."""

from ...utils import require

require("matplotlib", "plots")
