"""Turns a model into a `Graph` in which every group is either proven or locked. A new pruner calls `analyse`.

All groups are probed at once, with several patterns of removed units. If a probe fails, bisection finds which did.
"""

from collections.abc import Callable, Collection, Container
from dataclasses import replace

import numpy as np
from torch import nn

from ...errors import PruneError, brief, some
from ...graph.analysis import trace_model
from ...graph.example import Example
from ...graph.graph import Graph
from ...graph.parts import ChannelGroup
from ...graph.terms import terms_from_lists
from ...layers.rules import is_built_in, rule_for
from ...runtime import get_attribute
from ...runtime.autograd import unscored
from ...runtime.devices import raise_if_out_of_memory
from ...runtime.ranks import Ranks
from .blocks import prove_blocks
from .hazards import raise_floors
from .head_sizes import add_head_sizes
from .mixtures import prove_mixtures
from .probe import Probe, precise_probe
from .recheck import Recheck

# Bisection may run this many layers in all, so that the analysis ends however many groups fail.
MAX_LAYER_RUNS = 400_000

Removal = Callable[[int, ChannelGroup], np.ndarray]  # picks the units that a probe removes from a group


@unscored
def analyse(
    model: nn.Module,
    example: Example,
    watched: Collection[str],
    ranks: Ranks,
    blocks: bool = False,
    head_sizes: bool = False,
    protected: Container[str] = (),
) -> tuple[Graph, Recheck]:
    """Trace and prove the model. Returns its graph, and the `Recheck` for later cuts.

    With `head_sizes`, an attention that has no `protected` tensor also gets a group for the size of its heads.
    """
    graph, small, usage = trace_model(model, example, watched, blocks)
    modes = [False, True] if any(usage.trains) else [False]
    proven = prove_mixtures(model, small, _prove_groups(model, small, graph, modes), modes)
    if misfits := _misfits(model, graph, proven):
        graph, small, usage = trace_model(model, example, watched, blocks, misfits)
        proven = prove_mixtures(model, small, _prove_groups(model, small, graph, modes), modes)
    graph = prove_blocks(model, small, proven, modes)
    graph = raise_floors(model, example, graph)
    if not ranks.agree([(group.name, group.width, bool(group.locked), group.least) for group in graph.groups]):
        raise PruneError("The ranks found different groups. Give each the same model, and an example that runs alike.")
    # Ranks may hold examples of different sizes, and so count different MACs.
    macs, *own_macs = map(terms_from_lists, ranks.first([graph.macs, *graph.own_macs]))
    reads_sizes = usage.reads_sizes or any(axis.is_size_attribute for axis in graph.units.keys() - graph.unreached)
    graph = replace(graph, macs=macs, own_macs=own_macs)
    if head_sizes:
        graph = add_head_sizes(model, small, graph, modes, protected, ranks)
    return graph, Recheck(model, small, modes, ranks.first(reads_sizes) or bool(graph.attentions), graph)


def _misfits(model: nn.Module, traced: Graph, proven: Graph) -> set[str]:
    """The modules that were taken for a known attention, or for a mixture on little evidence, and failed the proof."""
    failed = [new for old, new in zip(traced.groups, proven.groups, strict=True) if new.locked and not old.locked]
    failed = [group for group in failed if traced.numbers[group.name] not in traced.query_heads]
    names = {axis.layer for group in failed for axis in group.axes if axis.spec.sealed}
    names = {name for name in names if is_built_in(rule_for(get_attribute(model, name).__class__))}
    lists = (x for number, x in proven.mixtures.items() if x.members and proven.groups[number].locked)
    return names | {mixture.module for mixture in lists if mixture.members[0].module not in proven.routed}


def _one_end(first: bool) -> Removal:
    # Neighbouring groups lose opposite ends, so that two wrongs do not line up.
    return lambda number, group: np.array([0 if number % 2 == first else group.width - 1])


def _random_subset(number: int, group: ChannelGroup) -> np.ndarray:
    generator = np.random.default_rng(number)
    return generator.permutation(group.width)[: generator.integers(1, max(group.width - 1, 2))]


def _all_but_minimum(number: int, group: ChannelGroup) -> np.ndarray:
    return np.random.default_rng([number, 1]).permutation(group.width)[group.least :]


def _prove_groups(model: nn.Module, example: Example, graph: Graph, modes: list[bool]) -> Graph:
    """Lock each group that fails a probe, or give it a minimum width. `modes` holds the values of `training` to try."""
    search = _Search(graph)
    for training in modes:
        if not search.unlocked():
            break
        try:
            probe = precise_probe(model, example, graph, training, Probe)
        except Exception as error:
            raise_if_out_of_memory(error)
            reason = f"the proof cannot run the model on random values: {brief(error)}"
            search.lock(dict.fromkeys(search.unlocked(), reason))
            break
        for removal in (_random_subset, _one_end(True), _one_end(False)):
            search.lock(search.faults(probe, removal, search.unlocked()))
        # Code such as squeeze() fails only at the last channel, so those groups get a floor of two.
        narrow = search.faults(probe, _all_but_minimum, search.unlocked())
        search.graph = search.graph.with_groups({number: {"least": 2} for number in narrow})
        search.lock(search.faults(probe, _all_but_minimum, list(narrow)))
    return search.graph


class _Search:
    """The search for the groups that fail. `graph` gathers the locks."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.runs_left = max(MAX_LAYER_RUNS // max(len(graph.layers), 1), 40)

    def unlocked(self) -> list[int]:
        """Blocks and experts have proofs of their own."""
        numbers = (number for number, group in enumerate(self.graph.groups) if not group.locked and not group.block)
        return [number for number in numbers if number not in self.graph.mixtures]

    def lock(self, faults: dict[int, str]) -> None:
        self.graph = self.graph.with_groups({number: {"locked": reason} for number, reason in faults.items()})

    def faults(self, probe: Probe, removal: Removal, numbers: list[int]) -> dict[int, str]:
        """Probe the groups at once, and bisect on failure. Groups that passed stay sliced for the later probes."""
        groups = self.graph.groups
        passed = self.graph.whole()
        faults: dict[int, str] = {}
        pending = [numbers] if numbers else []
        while pending:
            batch = pending.pop()
            if batch is not numbers:
                self.runs_left -= 1
                if self.runs_left < 0:
                    reason = "too many groups failed the proof to reach this one; mend those, or pass them in `ignore`"
                    faults |= dict.fromkeys(batch, reason)
                    continue
            mask = passed.copy()
            for number in batch:
                mask[groups[number].start + removal(number, groups[number])] = False
            fault = probe.fault(mask, thorough=removal is _random_subset)
            if fault is None:
                passed = mask
            elif batch is numbers and probe.fault(passed, thorough=False):
                return dict.fromkeys(numbers, "the forward pass is not repeatable; keep its state in buffers")
            elif len(batch) == 1:
                faults[batch[0]] = _reason(groups[batch[0]], fault)
            else:
                pending += [batch[len(batch) // 2 :], batch[: len(batch) // 2]]
        return faults


def _reason(group: ChannelGroup, fault: str) -> str:
    if group.fixed_by:
        return f"{group.fixed_by}. With fewer channels, {fault}"
    where = f"Look at {some(group.suspects, 2)}: take" if group.suspects else "Take"
    return (
        f"with fewer channels, {fault}. {where} sizes from the tensor's shape instead of fixed numbers, "
        "or describe the block with pk.register"
    )
