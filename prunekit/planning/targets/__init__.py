"""One file a cost: a `Target` for `keep`, and the `Cost` that says what any widths come to."""

from ...runtime import import_submodules
from .counts import Channels, Macs, Params
from .latency import Latency
from .training_memory import TrainingMemory

__all__ = ["Channels", "Latency", "Macs", "Params", "TrainingMemory"]

import_submodules(__name__)
