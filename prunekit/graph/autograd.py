"""The seam to torch-pruning: its DependencyGraph of a recorded run, as a list of steps.

torch-pruning finds the nodes, what feeds each, and which of them rearrange their input. Its index
maps are not used: it guesses them from the widths of nearby layers, which is wrong for chunks,
shuffles and raw inputs and does not end on Swin. operations.py derives them from the real shapes.
"""

import re
from functools import partial
from typing import Any

import torch
import torch_pruning as tp
from torch import nn
from torch.autograd.function import BackwardCFunction

from .example import Example
from .recording import Recorder, Step

_TYPES = tp.ops.OPTYPE
_REARRANGING = {_TYPES.CONCAT, _TYPES.SPLIT, _TYPES.RESHAPE, _TYPES.UNBIND, _TYPES.SLICE}


class _Wiring(tp.DependencyGraph):
    def _detect_unwrapped_parameters(self, unwrapped_parameters: Any) -> tuple[dict, list]:
        return {}, []  # the recording marks free-standing parameters

    def _build_dependency(self, module2node: dict) -> None:
        self.nodes = list(module2node.values())
        module2node.clear()  # leaves nothing to guess index maps for


def trace(recorder: Recorder, example: Example) -> list[Step]:
    """The steps in the order in which they ran."""
    with torch.enable_grad():
        results = recorder.record(example)  # held, or torch 2.9 frees the custom nodes that only they refer to
        # An empty root: torch-pruning would merge the calls of a layer into one node, and each has its own shapes.
        graph = _Wiring().build_dependency(nn.Module(), example, forward_fn=lambda *_: results, verbose=False)
    steps: dict[Any, Step] = {}
    for node in sorted(graph.nodes, key=lambda node: node.grad_fn._sequence_nr()):
        function, number = node.grad_fn, node.grad_fn._sequence_nr()
        custom = isinstance(function, BackwardCFunction)
        feeds = {source.grad_fn for source in node.inputs}
        steps[function] = Step(
            name="" if custom else re.sub(r"^.*::|Backward.*$", "", function.name()),
            inputs=[(steps[f], slot) if f in feeds and f in steps else None for f, slot in function.next_functions],
            shapes=[tuple(result.shape) for result in function._input_metadata],
            rearranges=node.type in _REARRANGING and not custom,
            mark=getattr(function, "mark", None),
            node=function,
            in_eval=number < recorder.eval_end,
            place=partial(recorder.place, number),
        )
    for node in graph.nodes:  # its edges run both ways, and the cycles would keep the recording alive
        node.inputs, node.outputs = [], []
    return list(steps.values())
