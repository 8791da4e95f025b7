"""Find what a model's config can describe, and lock the groups that it cannot."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from ....errors import PruneError, brief, some, warn
from ....graph.example import Example
from ....graph.graph import Graph
from ....graph.tracing.sandbox import sandbox
from ....runtime import plain_name
from ..configs import on_meta, shapes_of
from ..keys import is_marker
from ..models import transformers_models, without_adapters
from .layers import find_stacks
from .probing import Outline, implied_fields
from .rebuilding import rebuilt_fault
from .space import ConfigAxis, ConfigSpace, Stack
from .widths import Proof, find_axes

UNDESCRIBED = "the model's config cannot describe it"
_OTHERWISE = "Without fit_config it can shrink, and pk.save_pretrained saves the result"


def whole_space(model: nn.Module) -> ConfigSpace:
    """One in which nothing may shrink yet."""
    if len(paths := transformers_models(model)) != 1:
        raise PruneError(
            f"fit_config=True needs one model of transformers, and this {type(model).__name__} holds {len(paths)}. "
            "Leave it out, and save the result with torch.save or pk.save_pretrained."
        )
    inner: Any = model.get_submodule(path := paths[0])
    try:
        space = ConfigSpace(path, on_meta(inner, {}), {})
    except Exception as error:
        raise PruneError(
            f"fit_config=True cannot build a {type(inner).__name__} from its config alone ({brief(error)}). "
            "Leave it out, and save the result with pk.save_pretrained."
        ) from error
    with sandbox(model):
        without_adapters(model)
        own = {plain_name(key) for key in shapes_of(inner) if not is_marker(key)}
    inside = ((key, shape) for key, shape in shapes_of(model).items() if not path or key.startswith(f"{path}."))
    return replace(space, shapes={key: shape for key, shape in inside if space.name(key) in own})


def describe_config(
    model: nn.Module, example: Example, graph: Graph, numbers: Collection[int]
) -> tuple[Graph, ConfigSpace]:
    """`numbers` are the groups that may shrink. The graph that it returns has a lock on some of them."""
    space, widths = whole_space(model), graph.traced_widths
    dense = Outline.of(space.shell)
    if graph.blocks:
        stacks, graph = find_stacks(model, space, graph, dense)
        space = replace(space, stacks=stacks)
    if fault := space.misfit(graph, widths, dense.shapes) or rebuilt_fault(model, example, space, graph, widths, {}):
        return graph, replace(space, fault=fault)

    space = replace(space, implied=implied_fields(space.shell, dense))
    prove = partial(rebuilt_fault, model, example, space, graph, cuts=True)
    space = replace(space, stacks=[_proven(space, graph, stack, numbers, prove) for stack in space.stacks])
    channels = [number for number in numbers if number not in graph.blocks]
    space, faults = find_axes(space, graph, channels, dense, prove)
    outside = (ConfigAxis({}, [n], widths[n]) for n in channels if not _is_inside(graph, n, space.path))
    space = replace(space, axes=[*space.axes, *outside])

    described = {n for axis in space.axes for n in axis.groups}
    described |= {n for stack in space.stacks for blocks in stack.layers.values() for n in blocks}
    reasons = {n: f"{UNDESCRIBED}: at another width, {faults[n]}" if n in faults else UNDESCRIBED for n in numbers}
    whole = {n: {"locked": f"{reason}. {_OTHERWISE}"} for n, reason in reasons.items() if n not in described}
    if whole:
        names = some((f"`{graph.groups[number].name}`" for number in whole), 4)
        warn(f"fit_config=True leaves these groups whole, since the config cannot describe them: {names}.")
    return graph.with_groups(whole), space


def _proven(space: ConfigSpace, graph: Graph, stack: Stack, numbers: Collection[int], prove: Proof) -> Stack:
    """Without its first layer all the others move, which shows whether they compute with their index."""
    layers = {index: blocks for index, blocks in stack.layers.items() if set(blocks) <= set(numbers)}
    for blocks in list(layers.values())[:1]:
        widths = [0 if number in blocks else width for number, width in enumerate(graph.traced_widths)]
        if stack.count_in(space.shell.config) - len(stack.absent) < 2 or prove(widths, space.implied):
            layers = {}
    return stack._replace(layers=layers)


def _is_inside(graph: Graph, number: int, path: str) -> bool:
    keys = (span.key for axis in graph.groups[number].axes for span in axis.spans)
    return not path or any(key.startswith(f"{path}.") for key in keys)
