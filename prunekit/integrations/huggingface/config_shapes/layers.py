"""Find the fields that count layers, and the layers that can go without changing what the others are."""

import inspect
import itertools
import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from ....graph.graph import Graph
from ....layers.removed import marker
from ....runtime import join, stored_tensors
from ..configs import fields_of, is_about_tokens
from .probing import Outline, size_fields
from .space import ConfigSpace, Stack

MAX_LISTS = 3  # of those with one entry for each layer


def find_stacks(model: nn.Module, space: ConfigSpace, graph: Graph, dense: Outline) -> tuple[list[Stack], Graph]:
    """In the graph that it returns, the last block of each layer takes that layer's remaining norms with it."""
    stacks, inner = [], model.get_submodule(space.path)
    for path, count in size_fields(space.shell.config).items():
        if count not in dense.lengths.values():
            continue
        if not (stack := max(_candidates(space, dense, path, count), key=lambda each: len(each.layers), default=None)):
            continue
        layers, absent = {}, []
        for index in range(count):
            paths = [f"{holder}.{index}" for holder in stack.lists]
            if not any(x.numel() for each in paths for x in inner.get_submodule(each).parameters()):
                absent.append(index)
            elif index in stack.layers and (found := _whole_layer(model, graph, [join(space.path, x) for x in paths])):
                layers[index], graph = found
        stacks.append(stack._replace(layers=layers, absent=absent))
    return stacks, graph


def _candidates(space: ConfigSpace, dense: Outline, path: str, count: int) -> Iterator[Stack]:
    """One for each choice of the lists that lose an entry too, with the fewest first."""
    config, built = space.shell.config, dict[str, Outline | None]()
    lists = [name for name, x in fields_of(config).items() if isinstance(x, list | tuple) and len(x) == count]
    lists = [name for name in lists if not is_about_tokens(name) and not path.startswith(f"{name}.")]

    def without(stack: Stack, index: int) -> Outline | None:
        if (key := repr(fields := stack.fields_without(config, [index]))) not in built:
            built[key] = Outline.built(space.shell, fields)
        return built[key]

    for chosen in (each for size in range(MAX_LISTS + 1) for each in itertools.combinations(lists, size)):
        stack = Stack(path, (), chosen, {})
        lengths = other.lengths if (other := without(stack, count - 1)) else {}
        if holders := [name for name, n in lengths.items() if n == count - 1 and dense.lengths.get(name) == count]:
            stack = stack._replace(lists=holders)
            alike = [index for index in range(count) if _only_loses(dense, without(stack, index), holders, index)]
            yield stack._replace(layers=dict.fromkeys(alike, ()))
            if len(alike) == count:
                return


def _only_loses(dense: Outline, other: Outline | None, lists: list[str], index: int) -> bool:
    """Whether each later layer moves up and stays what it was, apart from its index."""
    pattern = re.compile(rf"({'|'.join(map(re.escape, lists))})\.(\d+)(\..*)")

    def moved(values: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
        for path, value in values.items():
            if not (match := pattern.fullmatch(path)):
                continue
            if (old := int(match[2])) != index:
                new = old - (old > index)
                yield f"{match[1]}.{new}{match[3]}", value, new if type(value) is int and value == old else value

    if other is None:
        return False
    shapes = {key: shape for key, shape, _ in moved(dense.shapes)}
    shapes |= {key: shape for key, shape in dense.shapes.items() if not pattern.fullmatch(key)}
    settings = ((path, values) for path, *values in moved(dense.attributes) if "drop" not in path.rpartition(".")[2])
    return shapes == other.shapes and all(other.attributes.get(path) in values for path, values in settings)


def _whole_layer(model: nn.Module, graph: Graph, paths: list[str]) -> tuple[list[int], Graph] | None:
    """Its blocks, if nothing but norms is left of it without them."""
    inside = tuple(f"{path}." for path in paths)
    blocks = [n for n, block in graph.blocks.items() if all(key.startswith(inside) for key in block.tensors)]
    blocks = [number for number in blocks if set(blocks).isdisjoint(graph.around.get(number, ()))]
    if not blocks or any(graph.groups[number].locked for number in blocks):
        return None
    covered = {key for number in blocks for key in graph.blocks[number].tensors}
    rest = {k: x for k, x in stored_tensors(model).items() if k.startswith(inside) and k not in covered and x.numel()}
    rest = {key: x for key, x in rest.items() if isinstance(x, nn.Parameter)}
    norms = {owner: model.get_submodule(owner) for owner in (key.rpartition(".")[0] for key in rest)}
    if any(x.dim() > 1 for x in rest.values()) or any(norm._modules or norm._buffers for norm in norms.values()):
        return None
    arguments = {path: next(iter(inspect.signature(norm.forward).parameters)) for path, norm in norms.items()}
    last = graph.blocks[blocks[-1]]
    skips = {path: marker([name], False, False, False) for path, name in arguments.items()}
    tensors = {key: (tuple(x.shape), x.dim_order()) for key, x in rest.items()}
    last = last._replace(skips={**last.skips, **skips}, tensors={**last.tensors, **tensors})
    return blocks, graph.with_groups({blocks[-1]: {"block": last}})
