"""Find the mixtures of experts, and give each a group whose units are whole experts.

A mixture is a module inside which `topk` or the like ran. It holds some experts, stacked in weights of three dimensions
or as modules in a list, and a router with as many outputs. This is a guess, which `surgery/proof/mixtures.py` checks.
"""

import re
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor, nn

from ...layers.experts import EXPERT_MARKER
from ...layers.removed import marker_of
from ...layers.rules import LayerAxis
from ...runtime import enclosing_paths, is_torchs, join, plain_name, stored_tensors
from ..graph import Graph
from ..parts import Block, ChannelGroup, Mixture
from ..tracing.recording import Usage
from .flow import Flow
from .grouping import with_crossing

# An integer with such a name may equal the number of experts by chance.
_OTHER_SIZES = re.compile(r"idx|index|dim|size|width|feature|channel|layer|top|\bk\b|capacity|head|shared|group|tok")
_SETS = re.compile(r"(n|num)_(expert_)?groups?")  # the number of sets that a router picks among first


def with_mixtures(
    model: nn.Module, graph: Graph, flow: Flow, usage: Usage, macs: Mapping[str, float], refuted: Container[str]
) -> tuple[Graph, np.ndarray]:
    """Return the graph, and the new number of each of its units. `macs` has those of each weight, by key.

    The `refuted` modules are known to be no mixtures.
    """
    added, taken = [], set[str]()
    for path in sorted(usage.routers, key=len, reverse=True):  # the innermost first
        if path in taken or path in refuted or not (found := _mixture(model, graph, flow, path, macs)):
            continue
        mixture, axes = found
        count, taken = len(mixture.weights), taken.union(enclosing_paths(path))
        integers = dict(_integers(model, mixture))
        sets = next((x for key, x in integers.items() if _SETS.fullmatch(_name(key)) and 0 < x < count), 1)
        sizes = [key for key, x in integers.items() if x == count and not _OTHER_SIZES.search(_name(key))]
        axes += [LayerAxis.of_size(key, count) for key in sizes]
        if count % sets == 0:
            name = f"{plain_name(path)} (experts)".lstrip()
            group = ChannelGroup(name, 0, count // sets, sets, False, None, (), ())
            added.append((group, dict.fromkeys(axes, np.arange(count) % group.width), mixture))
    order = {name: position for position, (name, _) in enumerate(model.named_modules())}
    added.sort(key=lambda each: order[each[2].module])
    graph, renumbered = _without_groups_of(graph, {axis for _, axes, _ in added for axis in axes})
    mixtures = {number: mixture for number, (*_, mixture) in enumerate(added, len(graph.groups))}
    lists = ({member.module for member in mixture.members} for mixture in mixtures.values())
    routed = set().union(*(members for members in lists if members & graph.routed))  # also those that got no token
    graph = with_crossing(graph, [(group, axes) for group, axes, _ in added])
    return replace(graph, mixtures=mixtures, routed=graph.routed | routed), renumbered


def _without_groups_of(graph: Graph, routers: set[LayerAxis]) -> tuple[Graph, np.ndarray]:
    """Drop the locked groups that the routers produce, whose place the groups of experts take."""
    kept = [n for n, x in enumerate(graph.groups) if not {axis for axis in x.axes if axis.spec.filters} <= routers]
    stays = np.isin(graph.group_of, kept)
    renumbered = np.where(stays, stays.cumsum() - 1, -1)
    groups = tuple(replace(graph.groups[n], start=int(renumbered[graph.groups[n].start])) for n in kept)
    units, numbers = {axis: renumbered[own] for axis, own in graph.units.items()}, {n: i for i, n in enumerate(kept)}
    watched = {name: {numbers[n] for n in own if n in numbers} for name, own in graph.watched.items()}
    return replace(graph, groups=groups, units=units, watched=watched), renumbered


def _mixture(
    model: nn.Module, graph: Graph, flow: Flow, path: str, macs: Mapping[str, float]
) -> tuple[Mixture, list[LayerAxis]] | None:
    """Describe the mixture in this module, with the axes of the tensors that have an entry for each expert."""
    tensors = {key: x for key, x in flow.tensors.items() if path in enclosing_paths(key)}
    stacks = [key for key, x in tensors.items() if x.dim() == 3 and (key, 0) in flow.weight_labels]
    stacks = [key for key in stacks if isinstance(tensors[key], nn.Parameter) and 0 not in graph.layouts.get(key, {})]
    candidates = [([stacks] * len(tensors[stacks[0]]), list[Block]())] if stacks else []
    for members in _lists(model, path, flow):
        candidates.append(([[key for key in x.tensors if tensors[key].dim() > 1] for x in members], members))
    for weights, members in candidates:
        count, own = len(weights), {key for keys in weights for key in keys}.union(*(x.tensors for x in members))
        routers = [axis for axis in graph.units if axis.spec.size == count and _is_router(graph, axis, tensors, own)]
        if not routers or not weights[0] or (not members and any(len(tensors[key]) != count for key in stacks)):
            continue
        places = [(span.key, span.dim) for axis in routers for span in axis.spans_of("filter")]
        held = {span.key for axis in routers for span in axis.spans}.union(*(x.tensors for x in members))
        logits = np.concatenate([graph.units[axis] for axis in routers])
        axes = [*routers, *_per_expert(graph, flow, {k: x for k, x in tensors.items() if k not in held}, count, logits)]
        # Each token passes the router. If each also passes every expert, their weights are used equally often.
        uses = [sum(macs.get(key, 0) / tensors[key].numel() for key in keys) for keys in ([places[0][0]], own)]
        matrices = len({key for keys in weights for key in keys})
        return Mixture(path, places, weights, members, uses[1] < 0.999 * matrices * uses[0]), axes
    return None


def _lists(model: nn.Module, path: str, flow: Flow) -> Iterator[list[Block]]:
    """Yield the members of each list whose modules are all built alike, and share no tensor."""
    shared = {key for pair in flow.canonical.items() if pair[0] != pair[1] for key in pair}
    for name, holder in model.get_submodule(path).named_modules(prefix=path):
        if not isinstance(holder, nn.ModuleList | nn.ModuleDict):
            continue
        members = {join(name, key): x for key, x in holder._modules.items() if x is not None and not marker_of(x)}
        held = {key: stored_tensors(x) for key, x in members.items()}
        layouts = {key: {join(key, k): (tuple(x.shape), x.dim_order()) for k, x in held[key].items()} for key in held}
        kinds = {(type(members[key]), *(k for k, x in held[key].items() if x.numel())) for key in members}
        if len(members) > 1 and len(kinds) == 1 and all(shared.isdisjoint(own) for own in layouts.values()):
            filled = {key: {k: x for k, x in own.items() if all(x[0])} for key, own in layouts.items()}
            yield [Block(key, {key: EXPERT_MARKER}, own, ()) for key, own in filled.items()]


def _is_router(graph: Graph, axis: LayerAxis, tensors: Mapping[str, Tensor], experts: set[str]) -> bool:
    """The choice among a router's outputs has locked them."""
    keys = [span.key for span in axis.spans_of("filter")]
    is_locked = all(graph.groups[number].locked for number in set(graph.group_of[graph.units[axis]]) - {-1})
    return bool(keys) and is_locked and all(key in tensors and key not in experts for key in keys)


def _per_expert(
    graph: Graph, flow: Flow, tensors: Mapping[str, Tensor], count: int, logits: np.ndarray
) -> Iterator[LayerAxis]:
    """Yield an axis for each further tensor with a dimension as long as the router's, and no other channels there."""
    for key in sorted(tensors.keys() - flow.owned):
        layout = graph.layouts.get(key, {})
        dims = [dim for dim, size in enumerate(tensors[key].shape) if size == count]
        for dim in [dim for dim in dims if dim not in layout or np.isin(layout[dim], logits).all()][:1]:
            known = (x for x in graph.units if x.layer == key and x.is_tensor and x.spans[0].dim == dim)
            yield next(known, None) or LayerAxis.of_tensor(key, dim, count)


def _integers(model: nn.Module, mixture: Mixture) -> Iterator[tuple[str, int]]:
    """Yield the integer attributes in a mixture, apart from those of its listed experts and of torch's layers."""
    members: Sequence[str] = [member.module for member in mixture.members]
    for path, module in model.get_submodule(mixture.module).named_modules(prefix=mixture.module):
        if not is_torchs(module) and not marker_of(module) and set(members).isdisjoint(enclosing_paths(path)):
            yield from ((join(path, name), value) for name, value in vars(module).items() if type(value) is int)


def _name(path: str) -> str:
    return path.rpartition(".")[2]
