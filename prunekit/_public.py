"""The attributes of `prunekit`, which loads this file on first use."""

import torch

from . import distill, memory
from .errors import PruneError, PruneWarning
from .graph.example import Calls
from .graph.tracing.profiling import count
from .integrations.huggingface.from_pretrained import from_pretrained
from .integrations.huggingface.saving import save_pretrained
from .integrations.loading import load_state_dict
from .layers.adapting import adapt
from .layers.rules.rule import At, Axis, register
from .planning.keep import Quality
from .planning.targets.counts import Channels, Macs, Params
from .planning.targets.latency import Latency
from .planning.targets.training_memory import TrainingMemory
from .pruner import Pruner
from .pruner.oneshot import prune_once
from .pruner.sweep import Sweep, sweep
from .records import Group, PruneEvent
from .reporting.compare import Comparison, compare
from .reporting.report import write_report

__all__ = ["At", "Axis", "Channels", "Group", "Latency", "Macs", "Params", "PruneError", "PruneEvent", "PruneWarning"]
__all__ += ["Pruner", "TrainingMemory", "adapt", "count", "distill", "load_state_dict", "memory", "prune_once"]
__all__ += ["Calls", "from_pretrained", "register", "save_pretrained", "write_report"]
__all__ += ["Comparison", "Quality", "Sweep", "compare", "sweep"]

# A program that allows these plain records under `weights_only` names today's modules, and an old file names the old.
_OLD_MODULES = {
    "planning.targets": (Channels, Latency, Macs, Params, TrainingMemory),
    "costs.counts": (Channels, Macs, Params),
    "costs.latency": (Latency,),
    "costs.training_memory": (TrainingMemory,),
    "state.records": (Group, PruneEvent),
}
torch.serialization.add_safe_globals(
    [(kind, f"prunekit.{module}.{kind.__name__}") for module, kinds in _OLD_MODULES.items() for kind in kinds]
)
