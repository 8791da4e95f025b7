"""Turn coupled labels into units and groups, for `grouping` to name and describe.

Units that touch the same axes equally often, and are all locked or all open, form a group. Some couplings show only
once there are groups: those of idle experts, and of widths that share a size attribute. The split is then made again.
"""

import numpy as np
from torch import nn

from ...layers.head_sizes import PERMIT
from ...layers.rules import Layer, LayerAxis
from ...layers.rules.layer import Role
from ..labels import FREE, compact
from ..parts import ChannelGroup
from ..sizes.size_attributes import AxisRoots, RootMap, SizeAttributes
from ..tracing.plain_tensors import plain_tensor_lock
from ..tracing.recording import Usage
from .experts import idle_experts
from .flow import Flow

MAX_TIE_ROUNDS = 4  # tying two widths may call for another tie; the proof locks any that are still missing


class Partition:
    """The groups of a traced model. Each is named after its first producer, and has no axes yet."""

    groups: list[ChannelGroup]
    unit_of: np.ndarray  # by root; -1 for a root that is no unit
    root_map: RootMap
    axis_roots: AxisRoots

    def __init__(self, model: nn.Module, flow: Flow, usage: Usage) -> None:
        for (key, _), own in (*flow.standalone.items(), *flow.weight_labels.items()):
            if key in usage.rewritten:
                flow.couplings.lock(own, plain_tensor_lock(key))
        self._flow, self._labels = flow, flow.labels | _weight_axes(flow)
        self.producers = _producers(flow.layers, usage) + [x for x in self._labels if x.is_tensor and x.spec.filters]
        self._split({})

        twins = dict(idle_experts(model, flow.layers, usage.calls, usage.routers, self.axis_roots))
        self.idle_experts = list(twins)  # the axes of the experts that got no token
        if twins:
            for axis, twin in twins.items():
                flow.couplings.join(self._labels[axis], self._labels[twin])
            self._split({})

        is_adapted = any(getattr(module, PERMIT, False) for module in model.modules())
        uses = [use for use in flow.sizes if not use.in_other_forward]
        self.size_attributes = SizeAttributes(uses, self.root_map, usage.barred)
        for _ in range(MAX_TIE_ROUNDS):
            if not self._tie_widths(is_adapted):
                break
            self._split({})
            self.size_attributes = SizeAttributes(uses, self.root_map, usage.barred)
        if follows := self.size_attributes.follows:
            self._split({LayerAxis.of_size(path, len(roots)): roots for path, roots in follows.items()})

    def _split(self, size_axes: AxisRoots) -> None:
        """Solve the couplings so far, and number the units group after group."""
        roots, locks = self._flow.couplings.roots(), self._flow.couplings.locks
        is_unit = np.zeros(len(roots), dtype=bool)
        for axis in self.producers:
            is_unit[roots[self._labels[axis]]] = True
        unit_roots = np.where(is_unit[roots], roots, FREE)
        self.axis_roots = {axis: roots[own] for axis, own in self._labels.items()}
        self.axis_roots |= _standalone_axes(self._flow, unit_roots) | size_axes

        first_lock = np.full(len(roots), -1)
        for number in reversed(range(len(locks))):
            first_lock[roots[locks[number][0]]] = number

        # Each axis adds a random number to its roots, so roots with equal sums touch the same axes equally often.
        signature = (first_lock >= 0).astype(np.int64)
        draws = np.random.default_rng(0).integers(1, 1 << 62, len(self.axis_roots))
        for own, draw in zip(self.axis_roots.values(), draws, strict=True):
            np.add.at(signature, own, draw)

        self.groups, self.unit_of, group_of = [], np.full(len(roots), -1), np.full(len(roots), -1)
        for axis in self.producers:
            fresh = _in_order(self.axis_roots[axis][self.unit_of[self.axis_roots[axis]] < 0])
            for value in _in_order(signature[fresh]):
                own = fresh[signature[fresh] == value]
                start = self.groups[-1].units.stop if self.groups else 0
                self.unit_of[own], group_of[own] = np.arange(start, start + len(own)), len(self.groups)
                locked = locks[first_lock[own[0]]][1] if first_lock[own[0]] >= 0 else None
                self.groups.append(ChannelGroup(axis.layer, start, len(own), 1, True, locked, (), ()))
        self.root_map = RootMap(unit_roots, group_of)

    def _tie_widths(self, is_adapted: bool) -> bool:
        """Couple the widths that are given one size, or lock one if the other is locked. Return whether any were."""
        changed, flow = False, self._flow
        keys = [self.root_map.roots[x.keys] for x in flow.couplings.shared_keys if flow.keeps_keys]
        for first, second, place in self.size_attributes.ties:
            if any(np.isin(own, [*first, *second]).any() for own in keys):  # `heads // key_heads` is meant to change
                continue
            short, long = sorted((first, second), key=len)
            is_open = [not any(self.groups[n].locked for n in self.root_map.groups(x)) for x in (first, second)]
            are_apart = set(self.root_map.group_of[first].tolist()).isdisjoint(self.root_map.group_of[second].tolist())
            if all(is_open) and len(long) % len(short) == 0:
                self._flow.couplings.join(short.repeat(len(long) // len(short)), long)
                changed = True
            elif is_open[0] != is_open[1] and are_apart:
                remedy = "write -1 there, or store the size in an attribute of its own"
                reason = f"{place} gives it the width of other channels, which are locked; {remedy}"
                reason += "" if is_adapted else ", or call pk.adapt"
                self._flow.couplings.lock(first if is_open[0] else second, reason)
                changed = True
        return changed


def _weight_axes(flow: Flow) -> AxisRoots:
    """Make an axis of each dimension of the weights that the model's own code multiplies by, and give its labels."""
    axes: AxisRoots = {}
    for (key, dim), labels in flow.weight_labels.items():
        roles: list[Role] = [role for role in ("filter", "column") if (key, dim, role) in flow.weight_uses.roles]
        if roles and not isinstance(flow.tensors.get(key), nn.Parameter):
            reason = f"it is mixed by `{key}`, which is not a Parameter; make it one if it may be pruned"
            flow.couplings.lock(labels, reason)
            roles = []
        axes |= {LayerAxis.of_tensor(key, dim, len(labels), role): labels for role in roles or ["other"]}
    return axes


def _in_order(values: np.ndarray) -> np.ndarray:
    """Return the distinct values, in the order of their first appearance."""
    return values[np.sort(np.unique(values, return_index=True)[1])]


def _producers(layers: dict[str, Layer], usage: Usage) -> list[LayerAxis]:
    """Return the axes with filters, in the order in which they ran. Layers come before the blocks around them."""
    names = dict.fromkeys([*usage.calls, *layers])
    axes = [axis for name in names for axis in layers[name].axes if axis.spec.filters]
    return sorted(axes, key=lambda axis: not layers[axis.layer].opaque)


def _standalone_axes(flow: Flow, roots: np.ndarray) -> AxisRoots:
    """Make an axis for each parameter or buffer with no rule whose elements met channels, such as a layer scale."""
    axes = {}
    for (key, shape), labels in flow.standalone.items():
        met = compact(roots[labels])
        dims = [dim for dim, size in enumerate(met.shape) if size > 1]
        if len(dims) > 1:
            flow.couplings.lock(labels, f"`{key}` holds its channels along several dimensions; store them along one")
        elif dims:
            axes[LayerAxis.of_tensor(key, dims[0], shape[dims[0]])] = met.ravel()
    return axes
