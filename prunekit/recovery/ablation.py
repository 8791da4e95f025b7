"""Measures what each residual block is worth, by running the model without it.

The ranker corrects the blocks' Taylor scores with these errors. Those scores overrate early blocks, which later layers
can make up for. BatchNorm uses batch statistics here, which approximates the reconstruction that follows a removal.
"""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial

from torch import nn

from ..graph.graph import Graph
from ..graph.tracing.sandbox import intercept, sandbox
from ..graph.tracing.snapshots import snapshot
from ..runtime import full_precision
from ..scoring.samples import Sample, can_split
from ..surgery.proof.blocks import zeroed
from .distances import Activations, distances
from .features import find_features

# The model runs once for each block, so these limits keep the cost near that of scoring.
MAX_EXAMPLES, MAX_SHARE_OF_EXAMPLES = 64, 1 / 8
MIN_BATCH = 4  # examples that batch statistics need


def ablation_errors(
    model: nn.Module, graph: Graph, samples: Sequence[Sample], blocks: Iterable[int]
) -> dict[int, float]:
    """Return how far the last feature map and the outputs move without each block, unless they do not move."""
    errors = dict.fromkeys(blocks, 0.0)
    with sandbox(model, fused=True), full_precision(model):
        samples = _latest_samples(model.eval(), samples)
        features = find_features(model, graph, samples[0].run)[-1:]

        def run_without(block: int, sample: Sample) -> Activations:
            with ExitStack() as stack:
                for end in graph.blocks[block].ends:
                    module = model.get_submodule(end.module)
                    stack.callback(snapshot(module))
                    intercept(module, partial(zeroed, end.position))
                return Activations.capture(model, features, sample.run)

        for module in model.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm) and not isinstance(module, nn.SyncBatchNorm):
                module.training = min(sample.size for sample in samples) >= MIN_BATCH
        for sample in samples:
            whole = Activations.capture(model, features, sample.run)
            for block in errors:
                at_outputs, at_features = distances(run_without(block, sample), whole, features, {}, sample.masks)
                error = at_outputs + at_features if whole.has_logits else at_features or at_outputs
                errors[block] += sample.size * float(error)
    return {block: error for block, error in errors.items() if 0 < error < math.inf}


def _latest_samples(model: nn.Module, samples: Sequence[Sample]) -> list[Sample]:
    share = round(MAX_SHARE_OF_EXAMPLES * sum(sample.size for sample in samples))
    wanted = min(max(share, 2 * MIN_BATCH), MAX_EXAMPLES)
    if samples[-1].size > wanted and can_split(model, samples[-1]):
        return [samples[-1].part(slice(wanted))]
    latest: list[Sample] = []
    for sample in reversed(samples):
        if sum(taken.size for taken in latest) < wanted:
            latest.append(sample)
    return latest
