"""`trace_model`, which takes a model through the stages that the package's docstring lists.

The helpers below it add what scoring and planning need to the groups: the layers that consume them, and their MACs.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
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
from .channels.mixtures import with_mixtures
from .channels.query_heads import with_query_heads
from .channels.standardised import mark_standardised
from .example import Example
from .graph import Graph
from .labels import FREE, can_shrink
from .operators import Product
from .parts import Consumer, ConsumerInput
from .sizes.size_uses import SizeWatcher
from .terms import Extent, Term, factors
from .tracing.plain_tensors import plain_constants
from .tracing.profiling import Profile, profile, profile_example
from .tracing.quantisers import require_sized_quantisers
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
    """Return the unproven graph, a small batch to prove it with, and what the traced passes used.

    `Graph.watched` will list the groups in the results of the `watched` modules. The `unruled` layers are traced as if
    they had no rule, and are not taken for mixtures of experts.
    """
    require_sized_quantisers(model)
    layers = {name: layer for name, layer in layers_of(model).items() if name not in unruled}
    profiled = [profile_example(model, layers, call) for call in example.calls]
    batches = [_two_batch_sizes(model, layers, call, found) for found, call in profiled]
    small = Example.of([batch.small for batch in batches])
    layers = mark_standardised(model, layers, small)

    flow = Flow(layers, stored_tensors(model))
    steps, usage = record_steps(model, layers, watched, flow.owned, small)
    small = Example.of([replace(call, trains=trains) for call, trains in zip(small.calls, usage.trains, strict=True)])
    flow.follow(steps)
    graph, unit_of = find_groups(model, flow, usage)

    counted, example = profiled[0]  # only the first call's MACs count
    by_weight = defaultdict[str, float](float, {x: n / example.size for x, n in counted.macs.items() if type(x) is str})
    for product in flow.products:
        by_weight[product.path] += product.macs / small.size
    graph, renumbered = with_mixtures(model, graph, flow, usage, by_weight, unruled)
    graph, unit_of = with_query_heads(model, graph, flow, steps, usage), renumbered[unit_of]
    del steps
    if blocks:
        graph = with_blocks(graph, find_branches(model, small))
        inside = {path for block in graph.blocks.values() for path in (*block.skips, *block.hosts)}
        counted = profile(model, layers, example, inside=inside)
    products = [
        Product(amount / size, tuple(unit_of[np.where(can_shrink(x), np.abs(x), FREE)] for x in labels), path)
        for found, size in ((flow.products, small.size), (flow.weight_uses.products, example.size))
        for amount, labels, path in found
    ]
    graph = _with_macs(graph, counted, example.size, products)
    consumers = (*_layer_consumers(graph, usage, batches), *_functional_consumers(graph, flow, usage))
    return replace(graph, consumers=consumers, norm_after=_norms_after([found for found, _ in profiled])), small, usage


def _norms_after(profiles: list[Profile]) -> dict[str, str]:
    """Return the BatchNorm that takes each layer's result in every call, and takes nothing else."""
    takers: dict[str, list[str | None]] = defaultdict(list)
    for found in profiles:
        for name, norms in found.norms.items():
            takers[name] += norms
    return {
        name: norms[0]
        for name, norms in takers.items()
        if norms[0] and len(set(norms)) == 1 and len(takers[norms[0]]) == len(norms)
    }


def record_steps(
    model: nn.Module, layers: dict[str, Layer], watched: Collection[str], owned: set[str], example: Example
) -> tuple[list[Step], Usage]:
    """Record the model's steps and its uses of sizes. If watching the sizes breaks it, record only the steps."""
    constants = plain_constants(model)
    try:
        with sandbox(model):
            free_blocks(model)
            recorder = Recorder(model, layers, watched, owned, constants)
            with SizeWatcher(recorder, layers.values(), example.size) as sizes:
                steps = recorder.record(example)
            recorder.usage.barred = sizes.barred()
        return steps, replace(recorder.usage, reads_sizes=sizes.log.read_a_width, used_sizes=sizes.log.paths)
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
    """A small batch to trace, and a profile at another batch size. Comparing the two shows each batch dimension."""

    small: Example
    other: Profile
    other_size: int


def _two_batch_sizes(model: nn.Module, layers: dict[str, Layer], example: Example, given: Profile) -> _Batches:
    resized, as_given = example.resized(2 if example.size > 2 else 3), _Batches(example, given, example.size)
    with unless_it_fails():  # the model may insist on its batch size
        found = profile(model, layers, resized)
        if found.macs.total() * example.size != given.macs.total() * resized.size and found.shapes == given.shapes:
            return as_given  # nothing grew with the batch, so the guess resized the wrong dimension
        return as_given._replace(small=resized) if example.size > 2 else _Batches(example, found, resized.size)
    return as_given


def _layer_consumers(graph: Graph, usage: Usage, batches: list[_Batches]) -> Iterator[Consumer]:
    """Yield each layer with a rule that ran and that mixes the channels of some group."""

    def reading(axis: LayerAxis, port: At) -> ConsumerInput:
        shape = usage.shapes[axis.layer, port]
        channels = (graph.port_dims.get(axis, -1) if port.dim is None else port.dim) % len(shape)
        small, other, other_size = next((x for x in batches if (axis.layer, port) in x.other.shapes), batches[0])
        dims = [dim for dim, length in enumerate(shape) if length == small.size and dim != channels]
        if second := other.shapes.get((axis.layer, port)):
            dims = [dim for dim in dims if second[dim : dim + 1] == (other_size,)]
        return ConsumerInput(axis, replace(port, dim=channels - len(shape)), next(iter(dims), None), len(shape))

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
            yield Consumer(layer, tuple(readings), tuple(weights), name not in usage.unhooked, calls > 1)


def _functional_consumers(graph: Graph, flow: Flow, usage: Usage) -> Iterator[Consumer]:
    """Yield a consumer for each module that multiplies by its weights in its own code, as with `F.linear`."""
    weights = defaultdict(list)
    for axis in filter(lambda axis: axis.is_tensor, graph.units):
        for span in axis.spans_of("column"):
            running = flow.weight_uses.roles[span.key, span.dim, "column"]
            innermost_holder = next((name for name in reversed(running) if span.key.startswith(f"{name}.")), "")
            weights[innermost_holder].append((axis, span))
    for name, own in weights.items():
        yield Consumer(Layer(name, (), ()), (), tuple(own), name not in usage.unhooked, True)


def _with_macs(graph: Graph, counted: Profile, batch_size: int, products: list[Product]) -> Graph:
    """Express the profiled MACs of one example as a function of the widths. `products` hold units, not labels."""
    terms, by_weight, weight_macs, widths = [], defaultdict(list), {}, graph.traced_widths
    for source, total in counted.macs.items():
        amount = total / batch_size
        if isinstance(source, str):
            weight_macs[source] = amount
            terms.append(graph.tensor_term(amount, source))
            by_weight[graph.canonical[source]].append(terms[-1])
        else:
            heads = _crossing_extents(graph, source.layer) if source else ()
            heads += (graph.extent(graph.units[source]),) if source and source in graph.units else ()
            keys = [span.key for span in source.spans_of("filter")] if source else []
            terms.append(Term.scaled_to(amount, heads + factors(graph.blocks_of(keys[0]) if keys else ()), widths))
    # The rest was counted as constant above, so each term that shrinks comes with one that takes the constant back.
    for amount, units, path in products:
        present = graph.present_with(path)
        extents = *map(graph.extent, units), *_crossing_extents(graph, path), *present
        terms += [Term.scaled_to(amount, extents, widths), Term(-amount, present)]
        by_weight[path].append(terms[-2])
    terms += _rerouted(graph, weight_macs)
    for path, total in counted.unowned.items():
        terms += [Term(total / batch_size, graph.present_with(path)), Term(-total / batch_size, ())]
    filters = ([graph.canonical[s.key] for axis in g.axes for s in axis.spans_of("filter")] for g in graph.groups)
    own_macs = [[term for key in dict.fromkeys(keys) for term in by_weight[key]] for keys in filters]
    return replace(graph, macs=terms, own_macs=own_macs, weight_macs=weight_macs, uncounted=sorted(counted.uncounted))


def _crossing_extents(graph: Graph, path: str) -> tuple[Extent, ...]:
    """Return how a product shrinks with query heads and experts. `path` is its weight's key, or else its module."""
    if any(mixture.is_sparse and path in mixture.weights[0] for mixture in graph.mixtures.values()):
        return ()
    heads = [number for number, module in graph.query_heads.items() if module == path]
    return *map(graph.extent, graph.crossed.get(path, {}).values()), *factors(heads[:1])


def _rerouted(graph: Graph, weight_macs: Mapping[str, float]) -> Iterator[Term]:
    """Estimate the MACs of the tokens that go to other experts once a share u of a list has been removed.

    Those that stay then do 1 / (1 - u) times their work. A cost must be a polynomial, so this adds u times that work,
    and u squared times the work of all the experts at their dense inner widths. That is exact until those shrink.
    """
    for number, inner in graph.in_experts.items():
        mixture, own = graph.mixtures[number], {number}.union(*inner)
        gone = Extent(1, ((number, -1 / graph.groups[number].width),))
        for key in (key for keys in mixture.weights for key in keys if mixture.is_sparse and key in weight_macs):
            work = graph.tensor_term(weight_macs[key], key)
            outer = tuple(extent for extent in work.extents if own.isdisjoint(dict(extent.slopes)))
            whole = Term.scaled_to(weight_macs[key], outer, graph.traced_widths)
            yield from (Term(work.scale, (*work.extents, gone)), Term(whole.scale, (*outer, gone, gone)))
