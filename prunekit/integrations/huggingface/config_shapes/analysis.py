"""Find which shapes a model's config can describe, and lock the groups that it cannot.

`ConfigWidths` calls this once, after the graph is proven. It needs no table of model families.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from torch import nn

from ....errors import PruneError, brief
from ....graph.example import Example
from ....graph.graph import Graph
from ....graph.tracing.sandbox import sandbox
from ....runtime import plain_name
from ..key_names import is_marker
from ..meta_models import Outline, on_meta, shapes_of
from ..models import strip_adapters, transformers_models
from .axes import Proof, find_axes
from .probing import implied_fields
from .proof import rebuild_mismatch
from .space import ConfigAxis, ConfigSpace, Stack
from .stacks import find_stacks


def initial_space(model: nn.Module) -> ConfigSpace:
    """A space with no axes or stacks yet, so that nothing in it can shrink."""
    if len(paths := transformers_models(model)) != 1:
        raise PruneError(
            f"fit_config=True needs one model of transformers, and this {type(model).__name__} holds {len(paths)}. "
            "Leave it out, and save the result with torch.save or pk.save_pretrained."
        )
    path, inner = paths[0], model.get_submodule(paths[0])
    try:
        space = ConfigSpace(path, on_meta(inner, {}), {})
    except Exception as error:  # the family's own constructor
        raise PruneError(
            f"fit_config=True cannot build a {type(inner).__name__} from its config alone ({brief(error)}). "
            "Leave it out, and save the result with pk.save_pretrained."
        ) from error
    with sandbox(model):
        strip_adapters(model)
        own = {plain_name(key) for key in shapes_of(inner) if not is_marker(key)}
    shapes = {key: x for key, x in shapes_of(model).items() if _is_inside(key, path) and space.built_key(key) in own}
    return replace(space, shapes=shapes)


def analyse_config(
    model: nn.Module, example: Example, graph: Graph, open_groups: Collection[int]
) -> tuple[Graph, ConfigSpace]:
    """Return the graph, with a lock on each open group that no field describes, and the config's space."""
    space, widths = initial_space(model), graph.traced_widths
    dense = Outline.of(space.shell)
    if graph.blocks:
        stacks, graph = find_stacks(model, space, graph, dense)
        space = replace(space, stacks=stacks)
    fault = space.shape_mismatch(graph, widths, dense.shapes)
    if fault := fault or rebuild_mismatch(model, example, space, graph, widths, {}):
        return graph, replace(space, fault=fault)

    space = replace(space, implied=implied_fields(space.shell, dense))
    prove = partial(rebuild_mismatch, model, example, space, graph, cut_first=True)
    space = replace(space, stacks=[_proven_stack(space, graph, stack, open_groups, prove) for stack in space.stacks])
    channel_groups = [number for number in open_groups if number not in graph.blocks]
    space, faults = find_axes(space, graph, channel_groups, dense, prove)
    for number in channel_groups:  # a group in the user's own layers needs no field, and may take any width
        keys = [span.key for axis in graph.groups[number].axes for span in axis.spans]
        keys += graph.attentions[number].keys if number in graph.attentions else []
        if not any(_is_inside(key, space.path) for key in keys):
            space = replace(space, axes=[*space.axes, ConfigAxis({}, [number], widths[number])])

    described = {n for axis in space.axes for n in axis.groups}
    described |= {n for stack in space.stacks for blocks in stack.layers.values() for n in blocks}
    locks = {n: {"locked": _lock_reason(faults.get(n))} for n in open_groups if n not in described}
    return graph.with_groups(locks), space


def _proven_stack(space: ConfigSpace, graph: Graph, stack: Stack, open_groups: Collection[int], prove: Proof) -> Stack:
    """Try removing the first removable layer. The later ones then move, which shows whether they use their index."""
    layers = {index: blocks for index, blocks in stack.layers.items() if set(blocks) <= set(open_groups)}
    if layers:
        first = next(iter(layers.values()))
        widths = [0 if number in first else width for number, width in enumerate(graph.traced_widths)]
        if not space.can_lose_layer(stack, graph.traced_widths) or prove(widths, space.implied):
            layers = {}
    return stack._replace(layers=layers)


def _lock_reason(fault: str | None) -> str:
    detail = f": at another width, {fault}" if fault else ""
    remedy = "Without fit_config it can shrink, and pk.save_pretrained saves the result"
    return f"the model's config cannot describe it{detail}. {remedy}"


def _is_inside(key: str, path: str) -> bool:
    return not path or key.startswith(f"{path}.")
