"""Proves a real cut at its own widths, where the first proof does not cover it. Planning asks before each cut.

The first proof tries a few widths, on the path that the forward pass took then. Code that reads a width, as in
`y + x if y.shape == x.shape else y`, may take another path at any other width. So may a model whose flags or hooks
have changed since.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import nn

from ...errors import brief
from ...graph.example import Example
from ...graph.graph import Graph
from ...graph.parts import Block
from ...graph.tracing.snapshots import guarded
from ...runtime import find_attribute
from ...runtime.autograd import unscored
from ...runtime.devices import raise_if_out_of_memory
from .blocks import removal_fault
from .fingerprint import carried_state, fingerprint
from .head_sizes import Narrowing, head_fault
from .probe import Probe, precise_probe

_T = TypeVar("_T")


class Fault(NamedTuple):
    group: int | None  # the group whose new width is to blame, or None if no other width would pass
    what: str


class Recheck:
    """Keeps a copy of the small batch that the model was proven on. The defaults below serve old pickles."""

    each_cut = True  # whether the model's code reads a width
    _fingerprint: str | None = None  # of the path that was proven
    _blocks: Mapping[int, Block] = {}  # as they were proven; `fit_config` later adds a layer's norms to its last block
    _carried: Sequence[str] = ()  # state from the user's last batch, which need not fit the example

    def __init__(self, model: nn.Module, example: Example, modes: Sequence[bool], each_cut: bool, graph: Graph) -> None:
        self._blocks = graph.blocks
        self._model, self._modes, self._device, self.each_cut = model, modes, _device(model), each_cut
        self.example: Example | None = example.mapped(lambda x: x.detach().clone())
        self._carried = carried_state(model, example)
        self._fingerprint = None if each_cut else fingerprint(model, example, modes)
        self.each_cut = self._fingerprint is None

    def is_due(self) -> bool:
        """Whether the next cut needs a proof of its own."""
        if self._fingerprint is None:
            return self.each_cut
        if self.example is None:
            return True
        return self._fingerprint != self._as_proven(
            partial(fingerprint, self._model, self._moved_example(), self._modes)
        )

    def fault(self, graph: Graph, before: np.ndarray, after: np.ndarray) -> Fault | None:
        """Prove the cut between two masks of the units. Returns None if it passes, and a fault if it fails to run."""
        if self.example is None:
            return Fault(None, "an earlier release pickled this pruner without its example")
        try:
            checks = self._channel_fault, self._head_fault, self._block_fault
            return self._as_proven(lambda: next(filter(None, (check(graph, before, after) for check in checks)), None))
        except Exception as error:
            raise_if_out_of_memory(error)
            return Fault(None, f"the model fails on the example with {brief(error)}")

    @unscored
    def _as_proven(self, work: Callable[[], _T]) -> _T:
        """Call `work` with the state that the model carries between batches reset to None, as in the first proof."""

        def run() -> _T:
            with ExitStack() as stack:
                for owner, _, name in (path.rpartition(".") for path in self._carried):
                    if (module := find_attribute(self._model, owner)) is not None:
                        stack.callback(setattr, module, name, getattr(module, name, None))
                        setattr(module, name, None)
                return work()

        return guarded(self._model, run)

    def _channel_fault(self, graph: Graph, before: np.ndarray, after: np.ndarray) -> Fault | None:
        """Probe the groups that get narrower. Those that go whole, with a block, are left to `_block_fault`."""
        going = before & ~after & np.append(graph.widths(after), 0)[graph.group_of].astype(bool)
        going &= ~np.isin(graph.group_of, [*graph.attentions, *graph.mixtures])
        if not going.any():
            return None
        graph = graph.resized(before)
        probes = (precise_probe(self._model, self._moved_example(), graph, training, Probe) for training in self._modes)
        return next(filter(None, (_first_fault(probe, going) for probe in probes)), None)

    def _head_fault(self, graph: Graph, before: np.ndarray, after: np.ndarray) -> Fault | None:
        old, new = graph.widths(before), graph.widths(after)
        narrowings = {n: Narrowing.of(graph, n, before, after) for n in graph.attentions if 0 < new[n] < old[n]}
        if not narrowings:
            return None
        found = head_fault(self._model, self._moved_example(), graph.at(before), self._modes, narrowings)
        return Fault(*found) if found else None

    def _block_fault(self, graph: Graph, before: np.ndarray, after: np.ndarray) -> Fault | None:
        going = sorted(set(graph.absent_blocks(after)) - set(graph.absent_blocks(before)))
        if not going:
            return None
        graph = graph.with_groups({n: {"block": self._blocks[n]} for n in going if n in self._blocks})
        what = removal_fault(self._model, self._moved_example(), graph, before, going, self._modes)
        return Fault(None, f"without `{graph.groups[going[0]].name}`, {what}") if what else None

    def _moved_example(self) -> Example:
        assert self.example
        return self.example if _device(self._model) == self._device else self.example.beside(self._model)


def _first_fault(probe: Probe, going: np.ndarray) -> Fault | None:
    """Find by bisection a group whose cut fails where the cuts of the groups before it pass."""
    numbers = np.unique(probe.graph.group_of[going]).tolist()

    def fault(count: int) -> str | None:
        return probe.fault(~(going & np.isin(probe.graph.group_of, numbers[:count])), thorough=False)

    if fault(len(numbers)) is None:
        return None
    count = bisect_left(range(len(numbers)), True, key=lambda count: fault(count) is not None)
    if not count:
        return Fault(None, "the forward pass is not repeatable")
    return Fault(numbers[count - 1], str(fault(count)))


def _device(model: nn.Module) -> Any:
    return next((parameter.device for parameter in model.parameters()), None)
