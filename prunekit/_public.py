"""The attributes of `prunekit`, which loads this file on first use."""

import torch

from . import distill, memory
from .costs.counts import Channels, Macs, Params
from .costs.latency import Latency
from .costs.training_memory import TrainingMemory
from .errors import PruneError, PruneWarning
from .graph.example import Calls
from .graph.profiling import count
from .integrations.pretrained import from_pretrained
from .layers.adapting import adapt
from .oneshot import prune_once
from .pretrained.saving import save_pretrained
from .pruner import Pruner
from .records import Group, PruneEvent
from .reporting.report import write_report
from .rules.rule import At, Axis, register
from .surgery.loading import load_state_dict

__all__ = ["At", "Axis", "Channels", "Group", "Latency", "Macs", "Params", "PruneError", "PruneEvent", "PruneWarning"]
__all__ += ["Pruner", "TrainingMemory", "adapt", "count", "distill", "load_state_dict", "memory", "prune_once"]
__all__ += ["Calls", "from_pretrained", "register", "save_pretrained", "write_report"]

# A program that allows these plain records for `weights_only` gives today's paths, and an old file has the old ones.
_OLD_PATHS = {x: f"prunekit.planning.targets.{x.__name__}" for x in (Channels, Latency, Macs, Params, TrainingMemory)}
_OLD_PATHS |= {x: f"prunekit.state.records.{x.__name__}" for x in (Group, PruneEvent)}  # type: ignore[misc]
torch.serialization.add_safe_globals(list(_OLD_PATHS.items()))
