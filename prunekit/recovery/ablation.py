"""What each block is worth, measured by running the model without it.

A Taylor score overrates early blocks, whose loss the later layers can make up for, and underrates late ones. BatchNorm
uses batch statistics here, which stands in for the fit that follows a removal.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial

from torch import nn

from ..graph.graph import Graph
from ..graph.tracing.sandbox import intercept, sandbox, snapshot
from ..runtime import full_precision
from ..scoring.samples import Sample, can_split
from ..surgery.proof.blocks import zeroed
from .features import capturing, find_features
from .matching import View, distances

MAX_EXAMPLES, LARGEST_SHARE = 64, 1 / 8  # each block runs them once, so this costs about as much as scoring did
MIN_BATCH = 4  # for batch statistics


def ablation_errors(
    model: nn.Module, graph: Graph, samples: Sequence[Sample], blocks: Iterable[int]
) -> dict[int, float]:
    """How far the last feature map and the outputs move. A block that changes nothing is left out."""
    errors = dict.fromkeys(blocks, 0.0)
    with sandbox(model, fused=True), full_precision(model):
        samples = _few(model.eval(), samples)
        features = find_features(model, graph, samples[0].run)[-1:]

        def view(sample: Sample, block: int | None) -> View:
            with ExitStack() as stack:
                captured = stack.enter_context(capturing(model, features))
                for end in () if block is None else graph.blocks[block].ends:
                    module = model.get_submodule(end.module)
                    stack.callback(snapshot(module))
                    intercept(module, partial(zeroed, end.position))
                return View.of(sample.run(model), captured)

        for module in model.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm) and not isinstance(module, nn.SyncBatchNorm):
                module.training = min(sample.size for sample in samples) >= MIN_BATCH
        for sample in samples:
            whole = view(sample, None)
            for block in errors:
                outer, inner = distances(view(sample, block), whole, features, {}, sample.masks)
                errors[block] += sample.size * float(outer + inner if whole.has_logits else inner or outer)
    return {block: error for block, error in errors.items() if 0 < error < math.inf}


def _few(model: nn.Module, samples: Sequence[Sample]) -> list[Sample]:
    """The latest."""
    wanted = min(max(round(LARGEST_SHARE * sum(sample.size for sample in samples)), 2 * MIN_BATCH), MAX_EXAMPLES)
    if samples[-1].size > wanted and can_split(model, samples[-1]):
        return [samples[-1].part(slice(wanted))]
    before = itertools.accumulate((sample.size for sample in reversed(samples)), initial=0)
    return [sample for sample, count in zip(reversed(samples), before, strict=False) if count < wanted]
