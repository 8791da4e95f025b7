"""Follow channel labels through a trace, from layer to layer."""

import math
from collections import defaultdict

import numpy as np
from torch import Tensor

from ..rules import At, Layer, LayerAxis, spread
from ..runtime.distributed import is_sharded
from .graph import RETURNED
from .labels import FREE, Couplings, along, channel_dims, compact, constant
from .operators import Operand, Operation, Product, apply_rule, constrain_view, joined
from .storages import StorageLabels
from .trace import Call, Fixed, Output, SameLength, Sized, Step, Stored, Watched

LARGEST_FREE_TENSOR = 1 << 22


class Flow:
    def __init__(self, layers: dict[str, Layer], tensors: dict[str, Tensor]) -> None:
        self.couplings = Couplings()
        self.products: list[Product] = []
        axes = [axis for layer in layers.values() for axis in layer.axes]
        self.labels = {axis: self.couplings.new(axis.spec.size) for axis in axes}
        self.free: dict[tuple[str, tuple[int, ...]], np.ndarray] = {}
        self.watched: dict[str, list[np.ndarray]] = defaultdict(list)
        self.sized: dict[str, list[np.ndarray]] = defaultdict(list)  # by attribute: labels, along its dimension first
        self.same_lengths: list[tuple[np.ndarray, np.ndarray, str]] = []  # likewise, and the line that equates them
        self.port_dims: dict[LayerAxis, int] = {}
        first_keys: dict[int, str] = {}
        self.canonical = {key: first_keys.setdefault(id(tensor), key) for key, tensor in tensors.items()}

        self._sealed: set[LayerAxis] = set()
        self._owners: dict[str, list[LayerAxis]] = defaultdict(list)
        sharers = defaultdict(list)
        for axis in axes:
            if axis.spec.locked:
                self.couplings.lock(self.labels[axis], axis.spec.locked)
            for span in axis.spans:
                key = self.canonical[span.key]
                sharers[key, span.dim].append((axis, spread(self.labels[axis], span.repeat, span.inner)))
                if layers[axis.layer].opaque or axis.spec.sealed:
                    self._owners[key].append(axis)
        # Axes that slice the same dimension of one tensor are one axis: tied weights, a block and its children.
        for (first, first_labels), *others in sharers.values():
            for _, labels in others:
                self.couplings.join(first_labels, labels)
            if others and any(axis.spec.sealed for axis in (first, *(axis for axis, _ in others))):
                self._sealed.update([first, *(axis for axis, _ in others)])
        self._declared = {place: labels for place, ((_, labels), *_) in sharers.items()}
        self._lock_aliases(tensors)

    @property
    def owned(self) -> set[str]:
        """The keys of the tensors that belong to known layers."""
        return {key for key, first in self.canonical.items() if first in self._owners}

    def follow(self, steps: list[Step]) -> None:
        storages: dict[int | None, StorageLabels] = defaultdict(StorageLabels)
        last_use = {ref.storage: step for step in steps for ref in (*step.inputs, *step.outputs)}
        for step in steps:
            inputs = [
                Operand(storages[ref.storage].read(ref), ref.shape)
                if ref.storage in storages and all(ref.shape)
                else None
                for ref in step.inputs
            ]
            operation = Operation(step, inputs, self.couplings, self.products)
            if isinstance(step.action, Sized | SameLength):
                self._note_size(step.action, inputs)
            elif step.is_view:
                views = [storages[ref.storage].read(ref) for ref in step.outputs if all(ref.shape)]
                constrain_view(operation, views)
            else:
                found = iter(self._apply(operation))
                for ref in step.outputs:
                    labels = next(found, constant(FREE, len(ref.shape)))
                    if all(ref.shape):
                        is_new = ref.storage not in storages and not step.writes
                        storages[ref.storage].write(ref, labels, is_new)
            for ref in (*step.inputs, *step.outputs):
                if last_use[ref.storage] is step:
                    storages.pop(ref.storage, None)

    def _note_size(self, mark: Sized | SameLength, inputs: list[Operand | None]) -> None:
        match mark, inputs:
            case Sized(path, dim), [Operand(labels)]:
                self.sized[path].append(np.moveaxis(labels, dim, 0))
            case SameLength((dim, other_dim), place), [Operand(labels), Operand(other)] if labels.shape[dim] > 1:
                self.same_lengths.append((np.moveaxis(labels, dim, 0), np.moveaxis(other, other_dim, 0), str(place)))

    def _apply(self, operation: Operation) -> list[np.ndarray]:
        step, operands = operation.step, operation.operands
        match step.action:
            case Fixed(reason):
                return [self.couplings.fixed(reason, len(step.shapes[0]), (x.labels for x in operands))]
            case Output():
                for operand in operands:
                    self.couplings.lock_output(operand.labels, RETURNED)
                return []
            case Stored(key):
                labels = self._stored(key, step.shapes[0])
                joined(operation, [Operand(labels, step.shapes[0]), *operands], labels.ndim)
                return [labels]
            case Call(layer, reads, writes):
                for argument, (axis, port) in zip(operation.inputs, reads, strict=True):
                    if argument:
                        self._read(layer, argument, axis, port)
                return [self._write(layer, shape, *port) for shape, port in zip(step.shapes, writes, strict=True)]
            case Watched(name):
                self.watched[name] += [operand.labels for operand in operands]
                return []
        return apply_rule(operation) if all(step.shapes[0]) else []

    def _stored(self, key: str, shape: tuple[int, ...]) -> np.ndarray:
        key = self.canonical.get(key, key)
        for axis in self._owners.get(key, ()):
            if axis not in self._sealed:
                reason = f"`{key}` is used outside its layer; call the layer, or describe the block with pk.register"
                self.couplings.lock(self.labels[axis], reason)
        if key in self._owners or not 1 < math.prod(shape) <= LARGEST_FREE_TENSOR:
            return constant(FREE, len(shape))
        if (key, shape) not in self.free:
            self.free[key, shape] = self.couplings.new(math.prod(shape)).reshape(shape)
            for dim in range(len(shape)):
                if (key, dim) in self._declared:
                    self.couplings.join(self.free[key, shape], along(self._declared[key, dim], dim, len(shape)))
        return -self.free[key, shape]

    def _read(self, layer: Layer, operand: Operand, axis: LayerAxis | None, port: At | None) -> None:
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
        else:
            self.couplings.join(operand.labels, own)

    def _write(self, layer: Layer, shape: tuple[int, ...], axis: LayerAxis | None, port: At | None) -> np.ndarray:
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
        dim = self.port_dims.get(axis, -1) if port.dim is None else port.dim
        if not -len(shape) <= dim < len(shape):
            return None
        inner, rest = divmod(shape[dim], port.repeat * axis.spec.size)
        if rest or not inner:
            return None
        return compact(along(spread(self.labels[axis], port.repeat, inner), dim, len(shape)))

    def _lock_aliases(self, tensors: dict[str, Tensor]) -> None:
        """Distinct tensors over the same memory would silently come apart."""
        addresses = defaultdict(set)
        for key, tensor in tensors.items():
            if not tensor.is_sparse and not is_sharded(tensor) and tensor.numel():
                addresses[tensor.device, tensor.data_ptr()].add(self.canonical[key])
        for keys in map(sorted, addresses.values()):
            if len(keys) > 1:
                reason = f"`{keys[0]}` and `{keys[1]}` share memory; tie them by assigning one Parameter to both"
                for axis in (axis for key in keys for axis in self._owners.get(key, ())):
                    self.couplings.lock(self.labels[axis], reason)
