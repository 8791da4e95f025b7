"""The targets that `keep` takes, each with the `Cost` that says what the model costs at any widths.

Read `cost.py` first, for the interface. `counts.py` and `training_memory.py` compute their costs, and `latency.py`
measures its own with a stopwatch. Every file here is imported with the package, so a new target is one new file.
"""

from ...runtime import import_submodules
from .counts import Channels, Macs, Params
from .latency import Latency
from .training_memory import TrainingMemory

# The first release's pickles look the targets up here.
__all__ = ["Channels", "Latency", "Macs", "Params", "TrainingMemory"]

import_submodules(__name__)
