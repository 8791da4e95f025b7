"""Keep the import paths of earlier releases working, for programs and for pickles."""

import importlib
import sys
from functools import cache
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

# Modules and packages that moved whole. The first that fits counts.
_MOVED = {
    **{"recipe.cli": "cli.main", "recipe.page": "reporting.page", "recipe": "cli", "nested": "utils.tensors"},
    **{"layers.rule": "rules.rule", "state.records": "records", "state.settings": "planning.settings"},
    **{"graph.survey": "graph.profiling", "views.summary": "state.summary", "integrations.ranks": "runtime.ranks"},
    **{"memory.counting": "reporting.memory", "plots.": "reporting.plots.", "planning.targets": "costs.cost"},
}
# Modules that only a pickled pruner names, and the successors of their classes. The others unpickle as plain objects.
_PICKLED = "graph.structure integrations.stack layers.layer memory.gauges planning.costs scoring scoring.window"
_PICKLED += " state.inventory state.progress timing timing.stopwatch timing.timer views"
_SUCCESSORS = {
    **{"Term": "graph.graph:Term", "Extent": "graph.graph:Extent", "Stack": "runtime.wrappers:Wrappers"},
    **{"Span": "rules.layer:Span", "Track": "rules.layer:LayerAxis", "Layer": "rules.layer:Layer"},
    **{"Coupled": "graph.graph:ChannelGroup", "Reading": "graph.graph:ConsumerInput", "Peak": "reporting.memory:Peak"},
    **{"Consumer": "graph.graph:Consumer", "Stopwatch": "costs.stopwatch:Stopwatch", "peak": "reporting.memory:peak"},
}
_FIELDS = {"track": "axis", "tracks": "axes", "axis": "spec", "alive": "mask", "structure": "graph", "core": "model"}


class Finder(Loader):
    """For `sys.meta_path`."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        old = name.removeprefix("prunekit.")
        known = old != name and (_moved_to(old) or old in _PICKLED.split())
        return ModuleSpec(name, self, is_package=True) if known else None

    def exec_module(self, module: ModuleType) -> None:
        if new := _moved_to(module.__name__.removeprefix("prunekit.")):
            sys.modules[module.__name__] = importlib.import_module(f"prunekit.{new}")
        else:
            vars(module)["__getattr__"] = _pickled_class


def _moved_to(old: str) -> str | None:
    fitting = (start for start in _MOVED if old == start or old.startswith(start.rstrip(".") + "."))
    return next((_MOVED[start] + old[len(start) :] for start in fitting), None)


@cache
def _pickled_class(name: str) -> Any:
    if not name[0].isupper() and name not in _SUCCESSORS:
        raise AttributeError(name)
    successor = resolve_name(f"prunekit.{_SUCCESSORS[name]}") if name in _SUCCESSORS else None

    def restore(self: Any, state: dict[str, Any]) -> None:
        vars(self).update({_FIELDS.get(field, field): value for field, value in state.items()})
        self.__class__ = successor or type(self)

    as_it_is = successor and (not isinstance(successor, type) or issubclass(successor, tuple) or name == "Peak")
    return successor if as_it_is else type(name, (), {"__setstate__": restore})
