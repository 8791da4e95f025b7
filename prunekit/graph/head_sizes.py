"""Find the attention whose heads can get narrower, and give each a group of directions.

The model is traced once more, with no rule for any block, and each channel of a linear layer keeps its own label. The
labels that meet in a batched product are queries and keys, those in the next one are values, and the layer that reads
those is the output projection. This is a guess, and `surgery/proof/head_sizes.py` drops what it gets wrong.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from ..layers.own_sizes import AT, is_scale
from ..layers.rules import At, Layer, LayerAxis
from ..runtime import enclosing_paths, get_attribute, is_stock, join, plain_name, stored_tensors
from .analysis import record_steps
from .attention import Attention, Projection
from .channels.flow import Flow
from .channels.grouping import unique_names
from .example import Example
from .graph import Graph
from .labels import FREE, is_channel
from .operators import Operand, Operation, apply_rule, is_elementwise
from .parts import ChannelGroup
from .sizes.size_attributes import RootMap, SizeAttributes
from .terms import Term, factors
from .tracing.mac_formulas import attention_macs, product_macs
from .tracing.recording import Usage
from .tracing.trace import StepKind

KERNEL_MULTIPLE = 8  # fused attention kernels ask for head sizes that are multiples of this
MIN_DIRECTIONS = 2  # a dimension of length 1 would trace as no dimension at all
_HEAD_SIZE = re.compile(r"\w*head_(dim|size)|(d|dim|size)_(per_)?head")


class _HeadFlow(Flow):
    """Carries labels through attention unchanged, where `Flow` would couple all those of one head."""

    def __init__(self, layers: dict[str, Layer], model: nn.Module) -> None:
        super().__init__(layers, stored_tensors(model))
        self.calls: list[tuple[np.ndarray, float]] = []  # labels as [heads, query or key or value, size], and MACs
        self.turned: set[int] = set()  # the labels that are multiplied by a table, as rotary positions do
        self.arrived: dict[str, np.ndarray] = {}  # by layer: the label at each of its input channels
        self._logits: tuple[np.ndarray, np.ndarray, float] | None = None  # a product of queries and keys that waits

    def apply_operator(self, operation: Operation) -> list[np.ndarray]:
        step, inputs = operation.step, operation.inputs
        if operation.name.startswith("_scaled_dot_product"):
            query, key, value = (ref.shape for ref in step.inputs[:3])
            queries, keys, values = (_by_matrix(operand, -1, query[:-2]) for operand in inputs[:3])
            return self._attend(operation, queries, keys, values, attention_macs(query, key, value))
        if operation.name in ("bmm", "baddbmm"):
            left, right = (ref.shape for ref in step.inputs[-2:])
            queries, keys = _by_matrix(inputs[-2], -1, left[:1]), _by_matrix(inputs[-1], -2, left[:1])
            waiting, self._logits, macs = self._logits, None, product_macs(left, right, None, None)
            if queries is not None and keys is not None:
                self._logits = queries, keys, macs
            elif waiting:
                return self._attend(operation, *waiting[:2], _by_matrix(inputs[-1], -1, left[:1]), waiting[2] + macs)
            return []
        carrier = next((operand for operand in operation.operands if is_channel(operand.labels).any()), None)
        if not carrier or not is_elementwise(step.action) or len(carrier.shape) > len(step.shapes[0]):
            return apply_rule(operation)
        if operation.name == "mul" and sum(ref.shape[-1:] > (1,) for ref in step.inputs) > 1:
            self.turned.update(np.unique(carrier.labels).tolist())
        return [carrier.aligned(len(step.shapes[0])).labels]

    def _attend(
        self,
        operation: Operation,
        query: np.ndarray | None,
        key: np.ndarray | None,
        value: np.ndarray | None,
        macs: float,
    ) -> list[np.ndarray]:
        """Note one call of an attention. Its result has the labels of its values."""
        if query is None or key is None or value is None or not query.shape == key.shape == value.shape:
            return []
        if operation.step.kind is StepKind.MAIN:
            heads = np.stack([query, key, value], -2).reshape(-1, 3, query.shape[-1])
            self.calls.append((np.unique(heads, axis=0), macs * operation.step.is_counted))
        return [value[..., None, :]]

    def _read(self, layer: Layer, operand: Operand, axis: LayerAxis | None, port: At | None) -> None:
        if operand.labels.shape[-1:] == (operand.labels.size,):
            self.arrived.setdefault(layer.name, operand.labels.ravel())


def _by_matrix(operand: Operand | None, dim: int, batch: tuple[int, ...]) -> np.ndarray | None:
    """Give the labels along `dim` of each matrix in a batch, or None unless they are channels and vary only there."""
    if operand is None or len(operand.shape) != len(batch) + 2 or not is_channel(operand.labels).all():
        return None
    labels = np.moveaxis(operand.labels, dim, -1)
    if labels.shape[-2] > 1 or labels.shape[-1] < 2:
        return None
    if 1 < labels.shape[-3] < batch[-1]:  # grouped keys
        labels = labels.repeat(batch[-1] // labels.shape[-3], -3)
    return np.broadcast_to(labels[..., 0, :], (*batch, labels.shape[-1]))


def find_attentions(model: nn.Module, example: Example, graph: Graph) -> list[Attention]:
    """Guess where the model's heads lie. `example` is the small batch that `graph` was traced on."""
    if not graph.has_attention:
        return []
    layers = {name: layer for name, layer in graph.layers.items() if layer.opaque}
    flow = _HeadFlow(layers, model)
    steps, usage = record_steps(model, layers, (), flow.owned, example)
    flow.follow(steps)
    calls, macs = {}, defaultdict[bytes, float](float)
    for heads, amount in flow.calls:  # an attention may run several times
        calls[heads.tobytes()] = heads
        macs[heads.tobytes()] += amount / example.size
    linear = {name: layer for name, layer in layers.items() if _is_plain_linear(model, name, flow)}
    guesses = (_attention(flow, linear, heads, macs[call]) for call, heads in calls.items())
    found = [each for each in guesses if each and _is_separable(model, graph, usage, each)]
    users = Counter(place for each in found for place in {x.places[0] for x in each.projections})
    found = [each for each in found if all(users[x.places[0]] == 1 for x in each.projections)]
    found = list(_with_sizes(model, graph, flow, usage, found))
    owners = Counter(path for each in found for path in (*each.sizes, *each.scales))
    return [each for each in found if all(owners[path] == 1 for path in (*each.sizes, *each.scales))]


def _is_plain_linear(model: nn.Module, name: str, flow: Flow) -> bool:
    """Whether the layer multiplies by a weight of its own that nothing else reads, so that a rotation can change it."""
    module, own = model.get_submodule(name), {join(name, "weight"), join(name, "bias")}
    if not ((isinstance(module, nn.Linear) and is_stock(module)) or type(module).__name__ == "Conv1D"):
        return False
    keys = {span.key for axis in flow.layers[name].axes for span in axis.spans}
    if not keys <= own or not keys.isdisjoint(flow.touched) or any(x.spec.locked for x in flow.layers[name].axes):
        return False
    is_tied = any((key in keys) != (first in keys) for key, first in flow.canonical.items())
    return not is_tied and all(type(x) is nn.Parameter and x.is_floating_point() for x in module.parameters())


def _attention(flow: _HeadFlow, linear: Mapping[str, Layer], heads: np.ndarray, macs: float) -> Attention | None:
    """Turn the labels of one call into a record, if each of the four roles belongs to one linear layer."""
    shared, counts = np.unique(heads[:, 1:], axis=0, return_counts=True)
    if len(set(counts)) > 1:
        return None
    queries = np.stack([heads[(heads[:, 1:] == pair).all((1, 2)), 0] for pair in shared])
    keys, values = shared[:, :1], shared[:, 1:]
    query, key, value = (_producer(flow, linear, labels) for labels in (queries, keys, values))
    output = _reader(flow, linear, values, queries.shape[1])
    is_turned = np.isin(np.concatenate([queries, keys], 1), list(flow.turned)).any((0, 1))
    if not (query and key and value and output) or (~is_turned).sum() <= MIN_DIRECTIONS:
        return None
    projections = query, key, value, output
    channels, attributes = defaultdict[LayerAxis, list[int]](list), dict[str, int]()
    for projection in projections:
        channels[_axis_of(linear[projection.layer], projection)] += projection.channels.ravel().tolist()
    for axis, own in channels.items():
        if sorted(own) != list(range(axis.spec.size)):  # a layer that also feeds an MLP is not cut by a share
            return None
        attributes |= axis.attributes
    module = max(set.intersection(*(set(enclosing_paths(x.layer)) for x in projections)), key=len)
    return Attention(module, *projections, np.flatnonzero(~is_turned), macs, attributes, ())


def _axis_of(layer: Layer, projection: Projection) -> LayerAxis:
    return next(x for x in layer.axes if (x.spans[0].key, x.spans[0].dim) == projection.places[0])


def _producer(flow: Flow, linear: Mapping[str, Layer], labels: np.ndarray) -> Projection | None:
    for name, layer in linear.items():
        axis = next(axis for axis in layer.axes if axis.spec.outputs)
        own = flow.labels[axis]
        if own[0] <= labels.min() and labels.max() <= own[-1]:
            weight, *bias = axis.spans
            return Projection(name, weight.key, weight.dim, bias[0].key if bias else None, labels - own[0])
    return None


def _reader(flow: _HeadFlow, linear: Mapping[str, Layer], values: np.ndarray, sharers: int) -> Projection | None:
    """Find the layer whose inputs are these values, each once for every head that shares it."""
    wanted = np.sort(values.ravel())
    for name, labels in flow.arrived.items():
        if name in linear and np.array_equal(np.sort(labels), wanted.repeat(sharers)):
            columns = np.argsort(labels, kind="stable").reshape(-1, sharers)[np.searchsorted(wanted, values[:, 0])]
            weight = next(axis for axis in linear[name].axes if axis.spec.inputs).spans[0]
            return Projection(name, weight.key, weight.dim, None, columns.swapaxes(1, 2))
    return None


def _is_separable(model: nn.Module, graph: Graph, usage: Usage, attention: Attention) -> bool:
    """Whether the example ran all of the attention's module, and every other cut takes its heads whole."""
    parameters = model.get_submodule(attention.module).named_parameters(attention.module)
    if any(x.numel() and key not in usage.reached for key, x in parameters):
        return False
    for projection in attention.projections:
        units = graph.layouts.get(projection.weight, {}).get(projection.dim)
        if units is not None and any(not graph.groups[n].locked for n in set(graph.group_of[units]) - {-1}):
            by_head = units[projection.channels]
            # The queries of a single key go one by one, and otherwise with their key.
            if (by_head != (by_head[..., :1] if len(by_head) == 1 else by_head[:, :1, :1])).any():
                return False
    return True


def _with_sizes(
    model: nn.Module, graph: Graph, flow: Flow, usage: Usage, found: Sequence[Attention]
) -> Iterator[Attention]:
    """Add the attributes that follow each head size. An attention that shares one with another is left out."""
    roots, group_of = np.full(flow.couplings.size, FREE), [-1]
    for number, attention in enumerate(found):
        for projection in attention.projections[:3]:
            labels = flow.labels[_axis_of(flow.layers[projection.layer], projection)]
            roots[labels[projection.channels]] = len(group_of) + np.arange(attention.size)
        group_of += [number] * attention.size
    root_map = RootMap(roots, np.array(group_of))
    attributes = SizeAttributes([use for use in flow.sizes if not use.in_other_forward], root_map, usage.barred)
    tied = {number for first, second, _ in attributes.ties for x in (first, second) for number in root_map.groups(x)}
    for number, attention in enumerate(found):
        if number in tied:
            continue
        # An attribute that counts only some directions, such as the rotary ones, stays as it is.
        directions = set(np.flatnonzero(root_map.group_of == number).tolist())
        traced = {path: len(own) for path, own in attributes.follows.items() if set(own.tolist()) == directions}
        stored = dict(_attributes(model, attention, traced))
        # Code that the example did not reach, as that for a cache, may read a head size which no other code does.
        traced |= {
            path: x
            for path, x in stored.items()
            if type(x) is int and x == attention.size and _HEAD_SIZE.fullmatch(path.rpartition(".")[2])
        }
        # A block's rule takes the number of heads from the weights, which is wrong once the heads are narrower.
        blocks = (graph.layers.get(path) for path in enclosing_paths(attention.module))
        sealed = (axis for block in blocks if block for axis in block.axes if axis.spec.sealed)
        ruled = {path: x for axis in sealed for path, x in axis.attributes.items() if isinstance(x, int)}
        widths = {path: x for path, x in ruled.items() if x == attention.query.channels.size}
        yield attention._replace(
            sizes={**attention.sizes, **widths, **traced},
            recorded=sorted({*traced, *ruled}),
            scales=[path for path, x in stored.items() if _is_scale_of(attention, path, x)],
        )


def _attributes(model: nn.Module, attention: Attention, sizes: Mapping[str, int]) -> Iterator[tuple[str, Any]]:
    """Yield the path and value of each attribute in the modules that hold the attention's layers or its sizes."""
    owners = {attention.module, *(path.partition(AT)[0].rpartition(".")[0] for path in sizes)}
    owners |= {projection.layer.rpartition(".")[0] for projection in attention.projections}
    for owner in sorted(owners):
        yield from ((join(owner, name), value) for name, value in vars(get_attribute(model, owner)).items())


def _is_scale_of(attention: Attention, path: str, value: Any) -> bool:
    """The name counts too, since a dropout rate may equal the scale by chance."""
    is_named_so = "scal" in path.rpartition(".")[2]
    return is_named_so and is_scale(value) and any(math.isclose(value, attention.size**x) for x in (-0.5, 0.5))


def with_head_sizes(graph: Graph, attentions: Sequence[Attention]) -> Graph:
    """Add a group for each attention after all the others, and make the MACs depend on its width."""
    names = unique_names([f"{plain_name(attention.module)} (head size)".lstrip() for attention in attentions])
    groups, start = list(graph.groups), len(graph.group_of) - 1
    for name, attention in zip(names, attentions, strict=True):
        width = len(attention.free)
        multiple = KERNEL_MULTIPLE if width >= 2 * KERNEL_MULTIPLE else 1
        because = f"a head keeps {MIN_DIRECTIONS} directions"
        groups.append(
            ChannelGroup(name, start, width, 1, True, None, (), (), MIN_DIRECTIONS, because, multiple=multiple)
        )
        start += width
    for number in graph.query_heads:  # a rotation needs the heads as they were traced
        if any(span.key in x.keys for axis in groups[number].axes for span in axis.spans for x in attentions):
            groups[number] = replace(groups[number], locked="these heads get narrower instead")
    own_macs = [*graph.own_macs, *([] for _ in attentions)]
    new = replace(
        graph, groups=tuple(groups), own_macs=own_macs, attentions=dict(enumerate(attentions, len(graph.groups)))
    )

    # Each term with the new factor comes with one that takes the old term back.
    terms = list(graph.macs)
    for attention in attentions:
        for key in {projection.weight: None for projection in attention.projections}:
            amount = graph.weight_macs.get(key, 0)
            terms += [new.tensor_term(amount, key), graph.tensor_term(-amount, key)]
        key, dim = attention.output.places[0]
        for each, sign in ((new, 1), (graph, -1)):
            extents = *each.extents(key, dim), *factors(graph.blocks_of(key))
            terms.append(Term.scaled_to(sign * attention.macs, extents, each.traced_widths))
    return replace(new, macs=terms)
