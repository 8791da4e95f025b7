"""Find the fields that count layers, and the layers that can be deleted without changing the others.

A family may build a layer differently by its index, as Gemma 2 does with its sliding windows. So each layer is left out
of the config in turn, and the model that this builds is compared with the dense one.
"""

import inspect
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from ....graph.graph import Graph
from ....layers.removed import marker
from ....runtime import join
from ..config_fields import fields_of, is_about_tokens
from ..meta_models import Outline
from .probing import size_fields
from .space import ConfigSpace, Stack

MAX_LISTS = 3  # list fields that lose an entry with a layer; every combination of that many is tried


def find_stacks(model: nn.Module, space: ConfigSpace, graph: Graph, dense: Outline) -> tuple[list[Stack], Graph]:
    """Return the stacks, and a graph in which removing the blocks of a layer also removes the layer's norms."""
    stacks = []
    for field, count in size_fields(space.shell.config).items():
        if count not in dense.lengths.values() or not (candidates := list(_candidates(space, dense, field, count))):
            continue
        stack = max(candidates, key=lambda candidate: len(candidate.layers))
        layers, absent = {}, []
        for index in range(count):
            paths = [join(space.path, f"{holder}.{index}") for holder in stack.lists]
            if not any(x.numel() for path in paths for x in model.get_submodule(path).parameters()):
                absent.append(index)
            elif index in stack.layers and (found := _blocks_of_layer(model, graph, paths)):
                layers[index], graph = found
        stacks.append(stack._replace(layers=layers, absent=absent))
    return stacks, graph


def _candidates(space: ConfigSpace, dense: Outline, field: str, count: int) -> Iterator[Stack]:
    """Yield a stack for each choice of list fields that lose an entry with the layer, fewest first."""
    config, built = space.shell.config, dict[str, Outline | None]()
    lists = [name for name, x in fields_of(config).items() if isinstance(x, list | tuple) and len(x) == count]
    lists = [name for name in lists if not is_about_tokens(name) and not field.startswith(f"{name}.")]

    def without(stack: Stack, index: int) -> Outline | None:
        fields = stack.fields_without(config, [index])
        if repr(fields) not in built:
            built[repr(fields)] = Outline.with_fields(space.shell, fields)
        return built[repr(fields)]

    for per_layer in (each for size in range(MAX_LISTS + 1) for each in itertools.combinations(lists, size)):
        stack = Stack(field, (), per_layer, {})
        lengths = shorter.lengths if (shorter := without(stack, count - 1)) else {}
        if holders := [name for name, n in lengths.items() if n == count - 1 and dense.lengths.get(name) == count]:
            removable = [i for i in range(count) if _differs_only_by_layer(dense, without(stack, i), holders, i)]
            yield Stack(field, holders, per_layer, dict.fromkeys(removable, ()))
            if len(removable) == count:
                return


def _differs_only_by_layer(dense: Outline, other: Outline | None, lists: Sequence[str], index: int) -> bool:
    """Whether `other` lacks that layer, and each later layer has moved up with no change but to its own index."""
    if other is None:
        return False
    pattern = re.compile(rf"({'|'.join(map(re.escape, lists))})\.(\d+)(\..*)")

    def moved(values: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
        """Yield each entry of a remaining layer: its new path, its value, and its value if that is the index."""
        for path, value in values.items():
            if (match := pattern.fullmatch(path)) and (old := int(match[2])) != index:
                new = old - (old > index)
                yield f"{match[1]}.{new}{match[3]}", value, new if type(value) is int and value == old else value

    shapes = {key: shape for key, shape, _ in moved(dense.shapes)}
    shapes |= {key: shape for key, shape in dense.shapes.items() if not pattern.fullmatch(key)}
    return shapes == other.shapes and all(
        other.attributes.get(path) in allowed or "drop" in path.rpartition(".")[2]  # drop rates often grow with depth
        for path, *allowed in moved(dense.attributes)
    )


def _blocks_of_layer(model: nn.Module, graph: Graph, paths: list[str]) -> tuple[list[int], Graph] | None:
    """Return a layer's outermost blocks, and a graph in which the last of them owns the layer's remaining norms.

    The result is None if a block is locked, or if the layer holds more than its blocks and norms.
    """
    inside = tuple(f"{path}." for path in paths)
    blocks = [n for n, block in graph.blocks.items() if all(key.startswith(inside) for key in block.tensors)]
    blocks = [number for number in blocks if set(blocks).isdisjoint(graph.around.get(number, ()))]
    if not blocks or any(graph.groups[number].locked for number in blocks):
        return None
    covered = {key for number in blocks for key in graph.blocks[number].tensors}
    parameters = model.named_parameters(remove_duplicate=False)
    rest = {key: x for key, x in parameters if key.startswith(inside) and key not in covered and x.numel()}
    norms = {owner: model.get_submodule(owner) for owner in (key.rpartition(".")[0] for key in rest)}
    if any(x.dim() > 1 for x in rest.values()) or any(norm._modules or norm._buffers for norm in norms.values()):
        return None
    # A removed norm hands back its first argument.
    arguments = {path: next(iter(inspect.signature(norm.forward).parameters)) for path, norm in norms.items()}
    skips = {path: marker([name], False, False, False) for path, name in arguments.items()}
    tensors = {key: (tuple(x.shape), x.dim_order()) for key, x in rest.items()}
    last = graph.blocks[blocks[-1]]
    last = last._replace(skips={**last.skips, **skips}, tensors={**last.tensors, **tensors})
    return blocks, graph.with_groups({blocks[-1]: {"block": last}})
