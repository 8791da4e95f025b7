"""Estimates each unit's score once repair is counted, for the groups that `residual.py` cannot handle.

Take a consumer's inputs from the best unit to the worst, and factor their correlation as L L^T. Column i of L is what
input i adds to those before it, and L[j, i]^2 is the share of input j that only it can supply. Repair restores the
rest, so i gets the sum of score[j] * L[j, i]^2. Of two twins the first then gets both scores, and the second 0.
"""

from collections.abc import Hashable, Mapping

import numpy as np
import torch
from torch import Tensor

from ..graph.graph import Graph
from ..runtime.batching import in_batches, to_host
from ..runtime.devices import from_host
from .input_layout import InputLayout
from .least_squares import BATCH_FLOATS, Correlation

PASSES = 2  # the second takes the units in the order that the first found


def discounted(scores: np.ndarray, graph: Graph, correlations: Mapping[InputLayout, Correlation]) -> np.ndarray:
    """Discount the scores. `scores` has an entry for every unit, and infinity for those that cannot go."""
    can_go = np.isfinite(scores)
    each = np.where(can_go, scores, 0) / np.maximum(graph.consumer_counts, 1)
    largest = each.max() or 1  # the factors may be float32
    unrepaired, places = graph.consumer_counts.copy(), {}
    for layout in correlations:
        units = layout.by_feature(layout.units % len(scores), len(scores) - 1)
        counts = np.bincount(layout.units % len(scores))
        unrepaired[np.flatnonzero(counts)] -= 1
        features = layout.span * np.append(counts, 1).take(units, mode="clip").clip(1)
        places[layout] = units, each[units] / largest / features
    batches, result = [], scores

    def kind(layout: InputLayout) -> Hashable:
        """Layers of one kind are factored together. A grouped conv stays alone."""
        matrix = correlations[layout].matrix
        return layout if layout.copies > 1 else (layout.size, matrix.dtype, matrix.device)

    for batch in in_batches(correlations, kind, lambda layout: layout.blocks * layout.size**2, BATCH_FLOATS):
        units, weights = map(np.concatenate, zip(*(places[layout] for layout in batch), strict=True))
        batches.append(([correlations[layout].matrix for layout in batch], units, weights))
    for _ in range(PASSES):
        suppliers, supplied = [np.zeros(0, dtype=int)], []
        for matrices, units, weights in batches:
            order = np.argsort(-result[units], axis=1, kind="stable")
            suppliers.append(np.take_along_axis(units, order, 1).ravel())
            supplied.append(supplied_scores(torch.cat(matrices), order, np.take_along_axis(weights, order, 1)))
        found = np.bincount(np.concatenate(suppliers), to_host(supplied), len(scores))
        result = np.where(can_go, found * largest + each * unrepaired, np.inf)
    return result


def supplied_scores(matrix: Tensor, order: np.ndarray, weights: np.ndarray) -> Tensor:
    """Give the score that each input supplies, by block and place in the order, as a mean over the conv groups."""
    blocks, size = order.shape
    index = from_host(order, matrix.device)
    rows = index + size * torch.arange(blocks, device=matrix.device)[:, None]
    matrix = matrix.view(-1, blocks * size, size).index_select(1, rows.flatten()).view(-1, blocks, size, size)
    # The matrix is symmetric, and LAPACK wants its columns dense.
    factor, failed = torch.linalg.cholesky_ex(matrix.gather(3, index[:, None].expand_as(matrix)).mT)
    scores = from_host(weights, matrix.device, matrix.dtype)[:, None]
    supplied = torch.where(failed[..., None, None] > 0, scores, scores @ factor.square_())
    return supplied.mean(0)
