"""From coupled labels to groups.

A unit is a class of coupled labels that some layer produces. Units that touch the same axes equally
often, and share a fate, form a group.
"""

from typing import NamedTuple

import numpy as np
from torch import nn

from ...layers.head_sizes import PERMIT
from ...layers.rules import Layer, LayerAxis
from ...layers.rules.layer import Role
from ..graph import ChannelGroup
from ..labels import FREE, compact
from ..sizes.size_attributes import Classes, Members, SizeAttributes
from ..tracing.plain_tensors import unfit_plain_tensor
from ..tracing.recording import Usage
from .experts import idle_experts
from .flow import Flow

MAX_ROUNDS = 4  # of tying widths, since one tie may call for another


class Partition(NamedTuple):
    groups: list[ChannelGroup]  # each named after its first producer, and not yet described
    unit_of: np.ndarray  # by root
    classes: Classes
    members: Members


class Settled(NamedTuple):
    partition: Partition
    producers: list[LayerAxis]
    stated: SizeAttributes
    idle: list[LayerAxis]  # of the experts that did not run


def settle(model: nn.Module, layers: dict[str, Layer], flow: Flow, usage: Usage) -> Settled:
    """Some couplings show only once there are groups, so the labels are grouped until nothing new is found."""
    for (key, _), own in (*flow.free.items(), *flow.weight_labels.items()):
        if key in usage.rewritten:
            flow.couplings.lock(own, unfit_plain_tensor(key))
    labels = flow.labels | _weight_axes(flow)
    producers = _producers(layers, usage) + [axis for axis in labels if axis.is_tensor and axis.spec.filters]
    found = _partition(flow, labels, producers, {})
    if idle := dict(idle_experts(model, layers, usage.calls, usage.routers, found.members)):
        for axis, twin in idle.items():
            flow.couplings.join(labels[axis], labels[twin])
        found = _partition(flow, labels, producers, {})
    is_adapted = any(getattr(module, PERMIT, False) for module in model.modules())
    uses = [use for use in flow.sizes if not use.is_aside]
    stated = SizeAttributes(uses, found.classes, usage.barred)
    for _ in range(MAX_ROUNDS):
        if not _tie(flow, stated, found, is_adapted):
            break
        found = _partition(flow, labels, producers, {})
        stated = SizeAttributes(uses, found.classes, usage.barred)
    sizes = {LayerAxis.of_size(path, len(roots)): roots for path, roots in stated.follows.items()}
    return Settled(_partition(flow, labels, producers, sizes) if sizes else found, producers, stated, list(idle))


def _partition(flow: Flow, labels: Members, producers: list[LayerAxis], sizes: Members) -> Partition:
    roots = flow.couplings.roots()
    produced = np.zeros(len(roots), dtype=bool)
    for axis in producers:
        produced[roots[labels[axis]]] = True
    units_or_free = np.where(produced[roots], roots, FREE)
    members = {axis: roots[own] for axis, own in labels.items()} | _free_axes(flow, units_or_free) | sizes

    reasons: list[str | None] = [reason for _, reason in flow.couplings.locks]
    lock_of = np.full(len(roots), -1)
    numbers = {reason: number for number, reason in reversed(list(enumerate(reasons)))}
    for own, reason in reversed(flow.couplings.locks):
        lock_of[roots[own]] = numbers[reason]
    reasons.append(None)

    # Equal sums of random numbers stand in for equal multisets of axes.
    signature = (lock_of >= 0).astype(np.int64)
    draws = np.random.default_rng(0).integers(1, 1 << 62, len(members))
    for own, draw in zip(members.values(), draws, strict=True):
        np.add.at(signature, own, draw)

    unit_of, group_of = np.full(len(roots), -1), np.full(len(roots), -1)
    groups: list[ChannelGroup] = []
    for axis in producers:
        fresh = _in_order(members[axis][unit_of[members[axis]] < 0])
        for value in _in_order(signature[fresh]):
            own = fresh[signature[fresh] == value]
            start = groups[-1].units.stop if groups else 0
            unit_of[own], group_of[own] = np.arange(start, start + len(own)), len(groups)
            groups.append(ChannelGroup(axis.layer, start, len(own), 1, True, reasons[lock_of[own[0]]], (), ()))
    return Partition(groups, unit_of, Classes(units_or_free, group_of), members)


def _tie(flow: Flow, stated: SizeAttributes, found: Partition, is_adapted: bool) -> bool:
    """Make the widths that are given one size shrink together. Returns whether there was anything new."""
    changed = False
    for first, second, place in stated.ties:
        short, long = sorted((first, second), key=len)
        numbers = [found.classes.group_of[roots] for roots in (first, second)]
        is_open = [not any(found.groups[n].locked for n in set(own.tolist()) - {-1}) for own in numbers]
        if all(is_open) and len(long) % len(short) == 0:
            flow.couplings.join(short.repeat(len(long) // len(short)), long)
            changed = True
        elif is_open[0] != is_open[1] and set(numbers[0].tolist()).isdisjoint(numbers[1].tolist()):
            remedy = "write -1 there, or store the size in an attribute of its own"
            reason = f"{place} gives it the width of other channels, which are locked; {remedy}"
            reason += "" if is_adapted else ", or call pk.adapt"
            flow.couplings.lock(first if is_open[0] else second, reason)
            changed = True
    return changed


def _weight_axes(flow: Flow) -> Members:
    """The dimensions of the weights that the model's own code multiplies by."""
    axes: Members = {}
    for (key, dim), labels in flow.weight_labels.items():
        roles: list[Role] = [role for role in ("filter", "column") if (key, dim, role) in flow.weight_uses.roles]
        if roles and not isinstance(flow.tensors.get(key), nn.Parameter):
            flow.couplings.lock(
                labels, f"it is mixed by `{key}`, which is not a Parameter; make it one if it may be pruned"
            )
            roles = []
        axes |= {LayerAxis.of_tensor(key, dim, len(labels), role): labels for role in roles or ["other"]}
    return axes


def _in_order(values: np.ndarray) -> np.ndarray:
    """The distinct values, by first appearance."""
    return values[np.sort(np.unique(values, return_index=True)[1])]


def _producers(layers: dict[str, Layer], usage: Usage) -> list[LayerAxis]:
    """In the order in which they ran. A group is named after a layer rather than the block around it."""
    names = dict.fromkeys([*usage.calls, *layers])
    axes = [axis for name in names for axis in layers[name].axes if axis.spec.filters]
    return sorted(axes, key=lambda axis: not layers[axis.layer].opaque)


def _free_axes(flow: Flow, roots: np.ndarray) -> dict[LayerAxis, np.ndarray]:
    """An axis for each free-standing parameter or buffer whose elements met channels."""
    axes = {}
    for (key, shape), labels in flow.free.items():
        met = compact(roots[labels])
        dims = [dim for dim, size in enumerate(met.shape) if size > 1]
        if len(dims) > 1:
            flow.couplings.lock(labels, f"`{key}` holds its channels along several dimensions; store them along one")
        elif dims:
            axes[LayerAxis.of_tensor(key, dims[0], shape[dims[0]])] = met.ravel()
    return axes
