"""Resolves the names and glob patterns in `ignore` and `min_channels` to groups, when a pruner is made.

`read_ignored` runs before tracing, which has to watch the ignored modules, and `open_groups` runs on the traced graph.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..errors import PruneError, some
from ..graph.graph import Graph
from ..runtime import enclosing_paths, plain_name, stored_tensors


class Ignored(NamedTuple):
    """An entry of `ignore`. A name may fit both a group and a module; then it means the group."""

    name: str | None
    module: str | None  # its path in the model
    label: str | None = None  # set for a class or a pattern, which has one entry for each module that it covers


def read_ignored(model: nn.Module, ignore: Any) -> list[Ignored]:
    if isinstance(ignore, str | nn.Module) or not isinstance(ignore, Iterable):
        ignore = [] if ignore is None else [ignore]
    paths: dict[Any, str] = {module: path for path, module in model.named_modules()}
    paths |= {plain_name(path): path for path in paths.values()}
    entries = []
    for item in ignore:
        if isinstance(item, type):
            if not (found := [path for path, module in model.named_modules() if isinstance(module, item)]):
                raise PruneError(f"ignore lists {item.__name__}, but the model has no such module. Leave it out.")
            entries += [Ignored(None, path, item.__name__) for path in found]
        elif not isinstance(item, str | nn.Module):
            raise PruneError(f"ignore takes modules, their classes and group names, not {type(item).__name__}.")
        elif isinstance(item, nn.Module) and item not in paths:
            raise PruneError(f"ignore lists a {type(item).__name__} that is not part of this model. Pass one that is.")
        elif isinstance(item, str) and item not in paths and is_pattern(item):
            # Which groups it matches is known only after tracing.
            entries.append(Ignored(item, None, f"`{item}`"))
            matches = (path for path, _ in model.named_modules() if path and fnmatchcase(plain_name(path), item))
            entries += [Ignored(None, path, f"`{item}`") for path in matches]
        else:
            entries.append(Ignored(item if isinstance(item, str) else None, paths.get(item)))
    return entries


def protected_keys(model: nn.Module, ignored: Collection[str]) -> set[str]:
    """The keys of the tensors whose values must stay: those in ignored modules, and frozen ones unless all are."""
    modules = [inner for path in ignored for inner in model.get_submodule(path).modules()]
    tensors: set[Tensor] = set()
    if any(parameter.requires_grad for parameter in model.parameters()):
        tensors = {parameter for parameter in model.parameters() if not parameter.requires_grad}
        modules += [m for m in model.modules() if set() < set(m.parameters(recurse=False)) <= tensors]
    tensors |= {x for module in modules for x in (*module.parameters(recurse=False), *module.buffers(recurse=False))}
    return {key for key, tensor in stored_tensors(model).items() if tensor in tensors}


def open_groups(graph: Graph, ignored: Collection[Ignored], floors: float | Mapping[str, float]) -> list[int]:
    """List the groups that are neither locked nor ignored. A block stays if a group in it is to keep channels."""
    meant: dict[str, set[int]] = defaultdict(set)
    for name, path, label in ignored:
        is_glob = label and name and name not in graph.numbers
        numbers = set(matching_groups(graph, name or "")) if is_glob else _meant_by(graph, name, path)
        meant[label or f"`{name or path}`"] |= numbers
    for label, numbers in meant.items():
        if not numbers and is_pattern(label):
            raise PruneError(
                f"ignore has the pattern {label}, which matches no group, and no module that starts or returns one. "
                f"The groups have names such as {some(map(repr, graph.numbers), 4)}."
            )
        if not numbers:
            raise PruneError(f"ignore lists {label}, which neither starts nor returns a group. Leave it out.")
    whole = set[int]().union(*meant.values())
    named = list(floors_by_group(graph, floors)) if isinstance(floors, Mapping) else []
    whole |= {block for number in (*whole, *named) for block in graph.around.get(number, ())}
    whole |= graph.blocks.keys() & named
    for number in (*graph.query_heads, *graph.attentions):  # whoever keeps heads means all their channels
        if not graph.crossed_by(number).isdisjoint([*whole, *named]):
            whole.add(number)
    modules = {entry.module for entry in ignored if entry.name not in graph.numbers}
    for number, mixture in graph.mixtures.items():  # and whoever ignores an expert means it to stay
        experts = [member.module for member in mixture.members] or mixture.weights[0]
        if any(modules.intersection(enclosing_paths(path)) for path in experts):
            whole.add(number)
    return [number for number, group in enumerate(graph.groups) if not group.locked and number not in whole]


def floors_by_group(graph: Graph, floors: Mapping[str, float]) -> dict[int, float]:
    """Resolve the keys of `min_channels`. A name counts before a pattern, and of several patterns the last does."""
    found, named = dict[int, float](), {}
    for key, floor in floors.items():
        if key in graph.numbers or not is_pattern(key):
            named[graph.number(key, "min_channels")] = floor
        elif numbers := [n for n in matching_groups(graph, key) if n not in graph.blocks and n not in graph.attentions]:
            found |= dict.fromkeys(numbers, floor)
        else:
            raise PruneError(
                f"min_channels has the pattern {key!r}, which matches no group of channels. "
                f"The groups have names such as {some(map(repr, graph.numbers), 4)}."
            )
    return found | named


def is_pattern(name: Any) -> bool:
    return isinstance(name, str) and any(sign in name for sign in "*?[")


def matching_groups(graph: Graph, pattern: str) -> list[int]:
    return [number for name, number in graph.numbers.items() if fnmatchcase(name, pattern)]


def _meant_by(graph: Graph, name: str | None, path: str | None) -> set[int]:
    """Find the group of this name, or else the groups that the module returns or that start inside it."""
    module, _, kind = (name or "").rpartition("(")
    if name not in graph.numbers and kind == "query heads)" and any(x.startswith(module.strip()) for x in graph.layers):
        return {-1}  # an earlier prune has left one query head for each key
    if path is None or name in graph.numbers:
        return {graph.number(name or "", "ignore")}
    found = {*graph.watched.get(path, ()), *graph.blocks_of(path)}
    for number, group in enumerate(graph.groups):
        layers = group.block.skips if group.block else [axis.layer for axis in group.axes if axis.spec.filters]
        if any(not path or layer == path or layer.startswith(f"{path}.") for layer in layers):
            found.add(number)
    return found
