"""Find the query heads that can go while their keys and values stay, in attention with grouped keys.

The first pass of the labels couples a key-value head to all the query heads that share it. A second pass over the same
steps leaves the keys alone, and couples the query heads that have the same place in their sets, since the sets must
stay equally large. The groups that this gives cut across those of the first pass.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from torch import nn

from ...layers.rules import LayerAxis, is_built_in, rule_for
from ...runtime import enclosing_paths, get_attribute, join, plain_name
from ..graph import Graph
from ..tracing.recording import Usage
from ..tracing.trace import Step
from .flow import Flow
from .grouping import find_groups, with_crossing

_SHARERS = re.compile(r"group|rep|per_(kv|key)|shar|ratio")  # in the name of the number of queries that share a key


def with_query_heads(model: nn.Module, graph: Graph, first: Flow, steps: Sequence[Step], usage: Usage) -> Graph:
    # A rule for a whole attention hides its products from the first pass. Its queries are then longer than its keys.
    ruled = {x.layer: x for x in graph.units if x.spec.sealed and len({span.inner for span in x.spans}) > 1}
    ruled = {name: axis for name, axis in ruled.items() if is_built_in(rule_for(get_attribute(model, name).__class__))}
    if not first.couplings.shared_keys and not ruled:
        return graph
    layers = {name: layer for name, layer in first.layers.items() if name not in ruled or layer.opaque}
    flow = Flow(layers, first.tensors, keeps_keys=True)
    flow.follow(steps)
    second, unit_of = find_groups(
        model, flow, replace(usage, calls={x: usage.calls[x] for x in usage.calls if x in layers})
    )
    # With a single key, the first pass has found the query heads already, unless a rule hid them.
    sharing = (x for x in flow.couplings.shared_keys if len(x.keys) > 1 or x.module in ruled)
    modules = {int(second.group_of[unit_of[x.queries[0, 0]]]): x.module for x in sharing}
    modules = {number: module for number, module in modules.items() if number >= 0 and not second.groups[number].locked}
    found = []
    for number, module in modules.items():
        group = second.groups[number]
        if module in ruled:
            graph = _with_size_axes(graph, ruled[module])
        crossing = _crossing(graph, second, number)
        following = {path for axis in (*graph.units, *crossing) for path in axis.attributes}
        for path in sorted(set(_sharer_counts(model, module, list(crossing), group.width)) - following):
            crossing[LayerAxis.of_size(path, group.width)] = np.arange(group.width)
        for axis in (x for x in graph.units if module in ruled and x.layer in ruled[module].attributes):
            counts_queries = axis.spec.size >= ruled[module].spec.size * group.width
            crossing[axis] = np.where(counts_queries, np.arange(axis.spec.size) % group.width, -1)
        found.append((replace(group, name=f"{plain_name(module)} (query heads)".lstrip()), crossing))
    by_number = dict(enumerate(modules.values(), len(graph.groups)))
    graph = with_crossing(graph, found)
    only_crossed = {axis: np.full(len(own), -1) for axis, own in graph.crossing.items() if axis not in graph.units}
    return replace(graph, units={**graph.units, **only_crossed}, query_heads=by_number)


def _crossing(graph: Graph, second: Graph, number: int) -> dict[LayerAxis, np.ndarray]:
    """Lay a group of the second pass over the axes of the first. Its units are counted from 0."""
    known, group, crossing = {_identity(axis): axis for axis in graph.units}, second.groups[number], {}
    for axis in group.axes:
        own, twin = second.units[axis], known.get(_identity(axis), axis)
        crossing[twin] = np.where(second.group_of[own] == number, own - group.start, -1)
        if axis.is_size_attribute and twin in graph.units and crossing[twin].min() >= 0:
            # It only counts, so its indices have no order. Each key-value head must get all the places.
            crossing[twin][np.argsort(graph.units[twin], kind="stable")] = np.arange(len(own)) % group.width
    return crossing


def _with_size_axes(graph: Graph, heads: LayerAxis) -> Graph:
    """Give each of a rule's head counts an axis of its own, since the weights alone will no longer tell them."""
    own = graph.units[heads]
    counts = {LayerAxis.of_size(path, size): own.repeat(size // len(own)) for path, size in heads.attributes.items()}
    changes = {n: {"axes": (*graph.groups[n].axes, *counts)} for n in set(graph.group_of[own].tolist())}
    return replace(graph.with_groups(changes), units={**graph.units, **counts})


def _identity(axis: LayerAxis) -> tuple:
    """Each pass makes its own axes for the tensors and attributes that no rule describes."""
    return axis.layer, axis.spans, tuple(axis.attributes)


def _sharer_counts(model: nn.Module, module: str, axes: Sequence[LayerAxis], sharers: int) -> Iterator[str]:
    """Go by the name, since a fused kernel needs no such attribute, while the code for a masked batch does."""
    owners = {module, *(enclosing_paths(axis.layer)[-2:][0] for axis in axes if axis.spec.inputs or axis.spec.outputs)}
    for owner in sorted(owners):
        for name, value in vars(model.get_submodule(owner)).items():
            if type(value) is int and value == sharers and _SHARERS.search(name):
                yield join(owner, name)
