"""Iterative structured pruning inside your own PyTorch training loop."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from .moved import Finder as _Finder

if TYPE_CHECKING:
    from . import distill, memory, plots
    from .costs.channels import Channels
    from .costs.latency import Latency
    from .costs.macs import Macs
    from .costs.params import Params
    from .costs.training_memory import TrainingMemory
    from .errors import PruneError, PruneWarning
    from .graph.profiling import count
    from .layers.adapting import adapt
    from .oneshot import prune_once
    from .pruner import Pruner
    from .records import Group, PruneEvent
    from .rules.rule import At, Axis, register
    from .surgery.loading import load_state_dict

__all__ = ["At", "Axis", "Channels", "Group", "Latency", "Macs", "Params", "PruneError", "PruneEvent", "PruneWarning"]
__all__ += ["Pruner", "TrainingMemory", "adapt", "count", "distill", "load_state_dict", "memory", "prune_once"]
__all__ += ["register"]

# Imported on first use, so that the command line can set oneDNN's limits before torch loads.
_HOMES = {
    **{"At": "rules.rule", "Axis": "rules.rule", "register": "rules.rule", "adapt": "layers.adapting"},
    **dict.fromkeys(["Channels", "Latency", "Macs", "Params", "TrainingMemory"], "costs.target"),
    **{"Group": "records", "PruneEvent": "records", "PruneError": "errors", "PruneWarning": "errors"},
    **{"count": "graph.profiling", "load_state_dict": "surgery.loading", "prune_once": "oneshot", "Pruner": "pruner"},
}
_PICKLED_AS = {"costs.target": "planning.targets", "records": "state.records", "rules.rule": "layers.rule"}

sys.meta_path.insert(0, _Finder())

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in (*__all__, "plots"):  # `import *` must not need an extra
            raise AttributeError(f"module 'prunekit' has no attribute {name!r}")
        module = importlib.import_module(f".{_HOMES.get(name, name)}", __name__)
        value = globals()[name] = getattr(module, name) if name in _HOMES else module
        if isinstance(value, type) and (old := _PICKLED_AS.get(_HOMES[name])):
            # A program that allows these plain records for `weights_only` names them by today's path.
            importlib.import_module("torch").serialization.add_safe_globals([(value, f"prunekit.{old}.{name}")])
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
