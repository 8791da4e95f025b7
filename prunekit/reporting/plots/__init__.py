"""The figures of `prunekit.plots`."""

from ...runtime import require

require("matplotlib", "plots")
