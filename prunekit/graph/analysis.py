"""Trace a model, group its channels and count their work."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import nn

from ..errors import PruneError, brief
from ..layers.head_sizes import free_blocks
from ..layers.rules import At, Layer, LayerAxis, layers_of
from ..runtime import stored_tensors
from ..runtime.devices import raise_if_out_of_memory, unless_it_fails
from .branches import find_branches
from .channels.flow import Flow
from .channels.grouping import find_groups, with_blocks
from .channels.standardised import with_standardised
from .example import Example
from .graph import Consumer, ConsumerInput, Graph, Term, factors
from .labels import FREE, is_channel
from .operators import Product
from .sizes.size_uses import SizeWatcher
from .tracing.plain_tensors import plain_constants
from .tracing.profiling import Profile, profile, profile_example
from .tracing.recording import Recorder, Usage
from .tracing.sandbox import sandbox
from .tracing.trace import Step


def trace_model(
    model: nn.Module,
    example: Example,
    watched: Collection[str] = (),
    blocks: bool = False,
    unruled: Collection[str] = (),
) -> tuple[Graph, Example, Usage]:
    """The graph, not yet proven; a small batch to prove it with; and how the layers were called.

    `watched` names the modules whose results should be told apart by group, and `unruled` those to trace without
    their rules.
    """
    layers = {name: layer for name, layer in layers_of(model).items() if name not in unruled}
    profiled = [profile_example(model, layers, call) for call in example.calls]
    batches = [_two_batch_sizes(model, layers, call, found) for found, call in profiled]
    (given, example), small = profiled[0], Example.of([batch.small for batch in batches])

    layers = with_standardised(model, layers, small)
    flow = Flow(layers, stored_tensors(model))
    steps, usage = _record(model, layers, watched, flow.owned, small)
    small = Example.of([replace(call, trains=trains) for call, trains in zip(small.calls, usage.trains, strict=True)])
    flow.follow(steps)
    del steps
    graph, unit_of = find_groups(model, layers, flow, usage)
    if blocks:
        graph = with_blocks(graph, find_branches(model, small))
        given = profile(
            model, layers, example, inside={path for b in graph.blocks.values() for path in (*b.skips, *b.hosts)}
        )
    consumers = (*_consumers(graph, usage, batches), *_weight_consumers(graph, flow, usage))
    products = [
        Product(amount / size, tuple(unit_of[np.where(is_channel(x), x, FREE)] for x in labels), path)
        for found, size in ((flow.products, small.size), (flow.weight_uses.products, example.size))
        for amount, labels, path in found
    ]
    macs, own_macs = _macs(graph, {source: macs / example.size for source, macs in given.macs.items()}, products)
    for path, amount in given.unowned.items():
        macs += [Term(amount / example.size, graph.present_with(path)), Term(-amount / example.size, ())]
    weight_macs = {key: amount / example.size for key, amount in given.macs.items() if isinstance(key, str)}
    graph = replace(graph, macs=macs, own_macs=own_macs, weight_macs=weight_macs)
    norm_after = _norms_after([found for found, _ in profiled])
    return replace(graph, consumers=consumers, norm_after=norm_after, uncounted=sorted(given.uncounted)), small, usage


def _norms_after(profiles: list[Profile]) -> dict[str, str]:
    """The BatchNorm that takes each layer's result. One that serves other layers too has no mean of this one's."""
    takers: dict[str, list[str | None]] = defaultdict(list)
    for name, norms in (item for found in profiles for item in found.norms.items()):
        takers[name] += norms
    return {
        name: norms[0]
        for name, norms in takers.items()
        if norms[0] and len(set(norms)) == 1 and len(takers[norms[0]]) == len(norms)
    }


def _record(
    model: nn.Module, layers: dict[str, Layer], watched: Collection[str], owned: set[str], example: Example
) -> tuple[list[Step], Usage]:
    constants = plain_constants(model)
    try:
        with sandbox(model):
            free_blocks(model)
            recorder = Recorder(model, layers, watched, owned, constants)
            with SizeWatcher(recorder, layers.values(), example.size) as sizes:
                steps = recorder.record(example)
            recorder.usage.barred = sizes.barred()
        return steps, replace(recorder.usage, reads_sizes=sizes.reads.widths, used_sizes=sizes.reads.paths)
    except PruneError:
        raise
    except Exception as error:
        raise_if_out_of_memory(error)
        fault = error
    # Some code insists on a plain int, or on its config's own class.
    with sandbox(model), unless_it_fails():
        recorder = Recorder(model, layers, watched, owned, constants)
        return recorder.record(example), replace(recorder.usage, reads_sizes=True, used_sizes=None)
    raise PruneError(
        f"The model runs, but cannot be traced: {brief(fault)}. "
        "Describe the block that fails with pk.register, or leave it out with `forward`."
    ) from fault


class _Batches(NamedTuple):
    """A small batch to analyse, and a profile at another size, which shows where each layer keeps the examples."""

    small: Example
    other: Profile
    other_size: int


def _two_batch_sizes(model: nn.Module, layers: dict[str, Layer], example: Example, given: Profile) -> _Batches:
    resized, as_given = example.resized(2 if example.size > 2 else 3), _Batches(example, given, example.size)
    with unless_it_fails():  # the model may insist on its batch size
        found = profile(model, layers, resized)
        if found.macs.total() * example.size != given.macs.total() * resized.size and found.shapes == given.shapes:
            return as_given
        return as_given._replace(small=resized) if example.size > 2 else _Batches(example, found, resized.size)
    return as_given


def _consumers(graph: Graph, usage: Usage, batches: list[_Batches]) -> tuple[Consumer, ...]:
    def reading(axis: LayerAxis, port: At) -> ConsumerInput:
        shape = usage.shapes[axis.layer, port]
        channels = (graph.port_dims.get(axis, -1) if port.dim is None else port.dim) % len(shape)
        small, other, other_size = next((x for x in batches if (axis.layer, port) in x.other.shapes), batches[0])
        dims = [dim for dim, length in enumerate(shape) if length == small.size and dim != channels]
        if second := other.shapes.get((axis.layer, port)):
            dims = [dim for dim in dims if second[dim : dim + 1] == (other_size,)]
        return ConsumerInput(axis, replace(port, dim=channels - len(shape)), next(iter(dims), None), len(shape))

    consumers = []
    for name, calls in usage.calls.items():
        layer = graph.layers[name]
        readings, weights = [], []
        for axis in layer.axes:
            if axis not in graph.units:
                continue
            # Columns that belong to a child layer which runs are scored there.
            own = [span for span in axis.spans_of("column") if span.owner == name or span.owner not in usage.calls]
            if own and axis.spec.inputs and not axis.spec.filters:
                readings += [reading(axis, port) for port in axis.spec.inputs if (name, port) in usage.shapes]
            else:
                weights += [(axis, span) for span in own]
        if readings or weights:
            consumers.append(Consumer(layer, tuple(readings), tuple(weights), name not in usage.unhooked, calls > 1))
    return tuple(consumers)


def _weight_consumers(graph: Graph, flow: Flow, usage: Usage) -> Iterator[Consumer]:
    """A weight that the model's own code multiplies by is scored from the innermost running module that holds it."""
    weights = defaultdict(list)
    for axis, span in ((x, span) for x in graph.units if x.is_tensor for span in x.spans_of("column")):
        running = flow.weight_uses.roles[span.key, span.dim, "column"]
        weights[next((name for name in reversed(running) if span.key.startswith(f"{name}.")), "")].append((axis, span))
    for name, own in weights.items():
        yield Consumer(Layer(name, (), ()), (), tuple(own), name not in usage.unhooked, True)


def _macs(
    graph: Graph, macs: dict[str | LayerAxis | None, float], products: list[Product]
) -> tuple[list[Term], list[list[Term]]]:
    """Those of the model, and those of each group's producers."""
    terms, by_weight, widths = [], defaultdict(list), graph.traced_widths
    for source, amount in macs.items():
        if isinstance(source, str):
            terms.append(graph.tensor_term(amount, source))
            by_weight[graph.canonical[source]].append(terms[-1])
        else:
            heads = (graph.extent(graph.units[source]),) if source and source in graph.units else ()
            keys = [span.key for span in source.spans_of("filter")] if source else []
            terms.append(Term.scaled_to(amount, heads + factors(graph.blocks_of(keys[0]) if keys else ()), widths))
    for amount, units, path in products:  # the profile counted these as constant
        present = graph.present_with(path)
        terms += [Term.scaled_to(amount, (*map(graph.extent, units), *present), widths), Term(-amount, present)]
        by_weight[path].append(terms[-2])
    filters = ([graph.canonical[s.key] for axis in g.axes for s in axis.spans_of("filter")] for g in graph.groups)
    return terms, [[term for key in dict.fromkeys(keys) for term in by_weight[key]] for keys in filters]
