"""The figures of `prunekit.plots`.

Each gets its data through `sources` and its look from `style`. The figures are in `runs`, `rankings`, `checks`
and `sweeps`.
"""

from ...runtime import require

require("matplotlib", "plots")
