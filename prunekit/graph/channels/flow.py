"""Follow labels through a trace, step by step.

Every index of every axis starts with a label of its own. A layer couples the labels that arrive to those of its input
axis, and puts those of its output axis on its result. An operator passes labels on by its rule in `operators/`.
`partition` then reads the couplings.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
from torch import Tensor

from ...layers.rules import At, Layer, LayerAxis, spread
from ...runtime.distributed import is_sharded
from ..labels import FREE, Couplings, along, can_shrink, channel_dims, compact, constant
from ..operators import Operand, Operation, Product, apply_rule, constrain_view, is_repeated, joined
from ..parts import RETURNED
from ..sizes.size_attributes import SizeUse
from ..tracing import marks
from ..tracing.trace import Ref, Step, StepKind, operator_name
from .functional import Weights, WeightUses, apply_with_weights, as_operand, next_weight
from .storages import StorageLabels
from .weights import Weight, WeightDim, find_weights

MAX_LABELLED_ELEMENTS = 1 << 22  # bounds memory: a larger tensor that no rule describes is taken for a constant
_ATTENTION = ("bmm", "baddbmm", "_scaled_dot_product")


class Flow:
    """The labels of a model's axes and tensors, and all that `follow` learns about them."""

    def __init__(self, layers: dict[str, Layer], tensors: dict[str, Tensor], keeps_keys: bool = False) -> None:
        self.keeps_keys = keeps_keys  # see `query_heads.py`
        self.layers, self.tensors, self.couplings = layers, tensors, Couplings()
        first_keys: dict[int, str] = {}
        self.canonical = {key: first_keys.setdefault(id(tensor), key) for key, tensor in tensors.items()}
        self.labels = {axis: self.couplings.new(axis.spec.size) for layer in layers.values() for axis in layer.axes}
        self.standalone: dict[tuple[str, tuple[int, ...]], np.ndarray] = {}  # by key and shape, where no rule applies
        self.weight_labels: dict[tuple[str, int], np.ndarray] = {}  # by key and dimension, for functional weights
        self.weight_uses = WeightUses()
        self.products: list[Product] = []
        self.sizes: list[SizeUse] = []
        self.watched: dict[str, list[np.ndarray]] = defaultdict(list)
        self.boundaries: list[tuple[marks.Boundary, list[Operand | None]]] = []  # each with the tensors that cross it
        self.touched: set[str] = set()  # the stored tensors that traced code used
        self.within_heads: set[str] = set()  # the layers that are applied to each head by itself
        self.attention: set[str] = set()  # the modules whose own code multiplies batches of matrices
        self.port_dims: dict[LayerAxis, int] = {}

        self._storages: dict[int | None, StorageLabels] = defaultdict(StorageLabels)
        self._weights: dict[int | None, Weight] = {}  # by storage
        self._sealed: set[LayerAxis] = set()  # the axes inside a block whose rule says not to trace between its layers
        self._owners: dict[str, list[LayerAxis]] = defaultdict(list)  # by key: the axes whose rules own that tensor
        sharers = defaultdict(list)
        for axis, labels in self.labels.items():
            if axis.spec.locked:
                self.couplings.lock(labels, axis.spec.locked)
            for span in axis.spans:
                key = self.canonical[span.key]
                sharers[key, span.dim].append((axis, spread(labels, span.repeat, span.inner)))
                if layers[axis.layer].opaque or axis.spec.sealed:
                    self._owners[key].append(axis)
        # Axes that slice the same dimension of one tensor are one axis: tied weights, or a block and its children.
        for (first, first_labels), *others in sharers.values():
            for _, labels in others:
                self.couplings.join(first_labels, labels)
            axes = [first, *(axis for axis, _ in others)]
            if others and any(axis.spec.sealed for axis in axes):
                self._sealed.update(axes)
        self._declared = {place: labels for place, ((_, labels), *_) in sharers.items()}  # by key and dimension
        self._aliased: dict[str, str] = {}  # by key: why its channels are locked
        self._lock_aliases(tensors)

    @property
    def owned(self) -> set[str]:
        """The keys of the tensors that belong to layers with a rule."""
        return {key for key, first in self.canonical.items() if first in self._owners}

    def follow(self, steps: Sequence[Step]) -> None:
        """Carry the labels through the steps. A storage's labels are dropped after its last use, to save memory."""
        last_use = {ref.storage: step for step in steps for ref in (*step.inputs, *step.outputs)}
        sealed = {key for key, axes in self._owners.items() if self._sealed.intersection(axes)}
        self._holds_weight = find_weights(steps, {key for key, first in self.canonical.items() if first in sealed})
        products = (step for step in steps if step.place and operator_name(step.action).startswith(_ATTENTION))
        self.attention = {step.module for step in products if step.modules}
        for step in steps:
            keep_joins = step.kind is StepKind.INSIDE_LAYER
            with nullcontext() if step.kind is StepKind.MAIN else self.couplings.tentative(keep_joins):
                self._follow(step)
            for ref in (*step.inputs, *step.outputs):
                if last_use[ref.storage] is step:
                    self._storages.pop(ref.storage, None)
                    self._weights.pop(ref.storage, None)

    def _follow(self, step: Step) -> None:
        """Read the labels of a step's inputs, and write those of its outputs. Empty tensors have none."""
        storages = self._storages
        inputs = [
            Operand(storages[ref.storage].read(ref), ref.shape) if ref.storage in storages and all(ref.shape) else None
            for ref in step.inputs
        ]
        weights = [self._weights[x.storage].viewed(x) if x.storage in self._weights else None for x in step.inputs]
        in_attention = not self.attention.isdisjoint(step.modules)
        operation = Operation(step, inputs, self.couplings, self.products, in_attention, self.keeps_keys)
        if isinstance(step.action, marks.SizeArgument):
            self._note_size(step, inputs, weights)
        elif step.is_view:
            if not any(weights):
                constrain_view(operation, [storages[ref.storage].read(ref) for ref in step.outputs if all(ref.shape)])
        elif step.outputs and step.outputs[0].storage in self._holds_weight:
            self._weights[step.outputs[0].storage] = self._weight(operation, weights)
        else:
            if not step.place:
                results = self._apply_mark(operation, weights)
            elif not all(step.shapes[0]):
                results = []
            elif any(weights):
                results = apply_with_weights(operation, weights, self.weight_uses)
            else:
                results = self.apply_operator(operation)
            for position, ref in enumerate(step.outputs):
                if all(ref.shape):
                    labels = results[position] if position < len(results) else constant(FREE, len(ref.shape))
                    is_new = ref.storage not in storages and not step.writes
                    storages[ref.storage].write(ref, labels, is_new)

    def apply_operator(self, operation: Operation) -> list[np.ndarray]:
        """Return the labels of the results of an operator that is given no functional weight."""
        return apply_rule(operation)

    def _note_size(self, step: Step, inputs: list[Operand | None], weights: Weights) -> None:
        def labels(ref: Ref, dim: int) -> np.ndarray:
            """Return a tensor's labels, with that dimension first."""
            operand, weight = inputs[position := step.inputs.index(ref)], weights[position]
            if weight:
                return weight.dims[dim].labels
            return np.moveaxis(operand.labels, dim, 0) if operand else constant(FREE, 1)

        mark = step.action
        factors = [x for summand in mark.summands for x in summand.factors + summand.divisors]
        counted = labels(step.inputs[0], mark.dim)
        if len(counted) > 1 or any(factor.path for factor in factors):
            lengths = {factor.length: labels(*factor.length) for factor in factors if factor.length}
            counted = counted[slice(*mark.part)] if len(counted) > 1 else counted
            self.sizes.append(
                SizeUse(counted, mark.summands, lengths, str(mark.place), step.kind is StepKind.OTHER_FORWARD)
            )

    def _weight(self, operation: Operation, weights: Weights) -> Weight:
        """Label a step's result that is a functional weight, or was computed from one and is still used as a weight."""
        step = operation.step
        if not isinstance(step.action, marks.Stored):
            return next_weight(operation, weights, self.weight_uses)
        key, dims = self._touch(step), []
        for dim, size in enumerate(step.shapes[0]):
            if (key, dim) not in self.weight_labels and size > 1:
                self.weight_labels[key, dim] = self.couplings.new(size)
                self.couplings.join(self.weight_labels[key, dim], self._declared.get((key, dim), constant(FREE, 1)))
                if key in self._aliased:
                    self.couplings.lock(self.weight_labels[key, dim], self._aliased[key])
            dims.append(WeightDim(self.weight_labels[key, dim], ((key, dim),)) if size > 1 else WeightDim())
        return Weight(step.outputs[0], tuple(dims))

    def _touch(self, step: Step) -> str:
        key = self.canonical.get(step.action.key, step.action.key)
        self.touched.add(key)
        return key

    def _apply_mark(self, operation: Operation, weights: Weights) -> list[np.ndarray]:
        """Return the labels of a mark's results."""
        inputs = [as_operand(weight) if weight else x for x, weight in zip(operation.inputs, weights, strict=True)]
        operation = operation._replace(inputs=inputs)
        step, given = operation.step, [x.labels for x in operation.operands]
        match step.action:
            case marks.Fixed(reason):
                return [self.couplings.fixed(reason, len(step.shapes[0]), given)]
            case marks.Stored():
                labels = self._stored(self._touch(step), step.shapes[0])
                joined(operation, [Operand(labels, step.shapes[0]), *operation.operands], labels.ndim)
                return [labels]
            case marks.SizedConstant(dims):
                shape = [size if dim in dims else 1 for dim, size in enumerate(step.shapes[0])]
                if any(can_shrink(labels).any() for labels in given) or math.prod(shape) > MAX_LABELLED_ELEMENTS:
                    return given
                return [-self.couplings.new(math.prod(shape)).reshape(shape)]
            case marks.LayerCall(layer, [(LayerAxis(), At(dim=-1 | None))], [_]) if _has_heads(operation):
                return [self._within_heads(layer, operation)]
            case marks.LayerCall(layer, reads, writes):
                for argument, (axis, port) in zip(inputs, reads, strict=True):
                    if argument:
                        self._read(layer, argument, axis, port)
                return [self._write(layer, shape, *port) for shape, port in zip(step.shapes, writes, strict=True)]
            case marks.Boundary():
                self.boundaries.append((step.action, inputs))
            case marks.Watched(name) if step.kind is StepKind.MAIN:
                self.watched[name] += given
            case marks.Output():
                for labels in (*given, *(dim.labels for x in weights if x for dim in x.dims)):
                    self.couplings.lock_output(labels, RETURNED)
        return []

    def _within_heads(self, layer: Layer, operation: Operation) -> np.ndarray:
        """Pass the heads through a layer that is applied to each by itself, such as a norm of the queries."""
        step, reason = operation.step, f"`{layer.name}` works within each head, whose size is fixed"
        self.couplings.lock(np.concatenate([self.labels[axis] for axis in layer.axes]), reason)
        self.within_heads.add(layer.name)
        heads = self.couplings.merge(operation.operands[0].labels, [-1])
        if any(axis.spec.columns for axis in layer.axes):
            operation.note_macs(math.prod(step.shapes[0]) * step.inputs[0].shape[-1], heads, path=layer.name)
        return heads

    def _stored(self, key: str, shape: tuple[int, ...]) -> np.ndarray:
        """Return the labels of a stored tensor that traced code uses. One with no rule gets a label an element."""
        declared = [dim for dim in range(len(shape)) if (key, dim) in self._declared]
        if key in self._owners and self._sealed.isdisjoint(self._owners[key]) and len(declared) == 1:
            return compact(along(self._declared[key, declared[0]], declared[0], len(shape)))
        for axis in self._owners.get(key, ()):
            if axis not in self._sealed:
                reason = f"`{key}` is used outside its layer; call the layer, or describe the block with pk.register"
                self.couplings.lock(self.labels[axis], reason)
        if key in self._owners or not 1 < math.prod(shape) <= MAX_LABELLED_ELEMENTS:
            return constant(FREE, len(shape))
        if (key, shape) not in self.standalone:
            self.standalone[key, shape] = self.couplings.new(math.prod(shape)).reshape(shape)
            for dim in range(len(shape)):
                if (key, dim) in self._declared:
                    self.couplings.join(self.standalone[key, shape], along(self._declared[key, dim], dim, len(shape)))
        return -self.standalone[key, shape]

    def _read(self, layer: Layer, operand: Operand, axis: LayerAxis | None, port: At | None) -> None:
        """Couple an argument of a layer to the axis that it carries, or lock it if the rule does not fit it."""
        if axis in self._sealed:
            return
        if axis is None or port is None:
            reason = (
                f"`{layer.name}` takes it in an argument that its rule leaves out; extend the rule with pk.register"
            )
            self.couplings.lock(operand.labels, reason)
            return
        dims = channel_dims(operand.labels)
        if port.dim is None:
            fitting = [dim for dim, size in enumerate(operand.shape) if size == axis.spec.size * port.repeat]
            best = max(fitting, key=lambda dim: (dim in dims, dim), default=len(operand.shape) - 1)
            self.port_dims.setdefault(axis, best - len(operand.shape))
        own = self._port_labels(axis, port, operand.shape)
        if own is None or (dims and own.size > 1 and not dims & channel_dims(own)) or (dims and axis.spec.size == 1):
            reason = f"`{layer.name}` works along another dimension than the channels; a rule for its block can say how"
            self.couplings.lock(operand.labels, reason)
            self.couplings.lock(self.labels[axis], reason)
        elif not is_repeated(operand, channel_dims(own)):
            self.couplings.join(operand.labels, own)

    def _write(self, layer: Layer, shape: tuple[int, ...], axis: LayerAxis | None, port: At | None) -> np.ndarray:
        """Return the labels of a layer's result."""
        if axis in self._sealed:
            return constant(FREE, len(shape))
        labels = self._port_labels(axis, port, shape) if axis and port else None
        if labels is not None and labels.size > 1:
            return labels
        reason = f"it is tied to a result of `{layer.name}` that cannot shrink"
        if axis and labels is None:
            reason = f"`{layer.name}` returns another shape than its rule expects; correct that with pk.register"
            self.couplings.lock(self.labels[axis], reason)
        return self.couplings.fixed(reason, len(shape))

    def _port_labels(self, axis: LayerAxis, port: At, shape: tuple[int, ...]) -> np.ndarray | None:
        """Lay an axis's labels out as they lie in a tensor at this port. Return None if its shape does not fit."""
        dim = self.port_dims.get(axis, -1) if port.dim is None else port.dim
        if not -len(shape) <= dim < len(shape):
            return None
        inner, rest = divmod(shape[dim], port.repeat * axis.spec.size)
        if rest or not inner:
            return None
        return compact(along(spread(self.labels[axis], port.repeat, inner), dim, len(shape)))

    def _lock_aliases(self, tensors: dict[str, Tensor]) -> None:
        """Lock distinct tensors that share memory, since a cut would silently separate them."""
        addresses = defaultdict(set)
        for key, tensor in tensors.items():
            if not tensor.is_sparse and not is_sharded(tensor) and tensor.numel():
                addresses[tensor.device, tensor.data_ptr()].add(self.canonical[key])
        for keys in map(sorted, addresses.values()):
            if len(keys) > 1:
                reason = f"`{keys[0]}` and `{keys[1]}` share memory; tie them by assigning one Parameter to both"
                self._aliased |= dict.fromkeys(keys, reason)
                for axis in (axis for key in keys for axis in self._owners.get(key, ())):
                    self.couplings.lock(self.labels[axis], reason)


def _has_heads(operation: Operation) -> bool:
    """Return whether a layer's one argument has channels along its last dimension and another, as heads do."""
    found = [x.labels for x in operation.operands]
    return operation.in_attention and len(found) == 1 and {found[0].ndim - 1} < channel_dims(found[0])
