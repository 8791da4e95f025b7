"""Rotates attention heads so that their weakest directions can go, with no change in what the model computes.

Q.K and V.O are products, so one factor can be multiplied by any invertible matrix T if the other is multiplied by its
inverse. Let A and B be the second moments of the two factors. T is chosen to make both diagonal, with the largest
products first. The directions are then uncorrelated, and to drop the last ones loses the least that any choice of so
many can, if the factors are independent.

For Q.K the factors are the queries and their gradients. Such a gradient is a sum of the keys that the query attends to,
with weights that add up to zero, so it ignores the keys' mean as the softmax does. For V.O they are the heads' results,
less the mean that a bias can take over, and the weights of the output projection.
"""

from collections.abc import Callable, Collection, Container, Iterable
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..graph.attention import Attention, Projection
from ..graph.graph import Graph
from ..runtime import full_precision, get_attribute, join, widened
from ..runtime.modules import without_autocast
from ..runtime.ranks import Ranks
from ..scoring.head_scores import HeadScores
from ..scoring.head_taps import tap
from ..surgery.journal import Journal

RIDGE = 0.01  # as a share of a moment's mean eigenvalue; it bounds how much a rotation can magnify rounding errors


class _Moments:
    """Three sums of outer products for each key-value head: of values, of weighted values, and of gradients."""

    def __init__(self, like: Tensor, heads: int, size: int) -> None:
        # The values get a 1 appended, so that their matrices also hold their sum and their total weight.
        self.sums = widened(like.new_zeros(3, heads, size + 1, size + 1))

    def add(self, x: Tensor, gradient: Tensor) -> None:
        x, gradient = (part.movedim(-3, 0).flatten(1, -2) for part in (x, gradient))
        weights = gradient.norm(dim=2, keepdim=True)
        x, gradient = F.pad(x, (0, 1), value=1), F.pad(gradient, (0, 1))
        with without_autocast([x.device]):
            sums = torch.stack([x.mT @ x, (x * weights).mT @ x, gradient.mT @ gradient]).to(self.sums)
        self.sums += torch.where(sums.isfinite().all(), sums, 0)

    def read(self, ranks: Ranks, centred: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Give the moments of the values and of the gradients, and the values' mean, in float64 on the host."""
        sums = ranks.sum(self.sums).cpu().double()
        plain, weighted = (sums[:2] / sums[:2, :, -1:, -1:]).nan_to_num(0)
        # Weights favour the rows that matter, such as a class token's, but those alone are too few for an estimate.
        values = (plain + weighted) / 2
        centre = values[:, :-1, -1:] * centred
        return values[:, :-1, :-1] - centre @ centre.mT, sums[2, :, :-1, :-1], plain[:, :-1, -1:] * centred


def rotate_heads(
    model: nn.Module,
    graph: Graph,
    groups: Collection[int],
    run: Callable[[], object],
    journal: Journal,
    protected: Container[str],
    ranks: Ranks,
    followers: Iterable[nn.Module] = (),
) -> HeadScores:
    """Rotate, in place, the heads whose size is among the open `groups`. Returns what will score their directions.

    The model must still have its traced widths. `run` takes some batches forward and backward, and is not called if
    there is nothing to rotate. Every rank calls this. The undo is exact, and holds the old weights in host memory.
    """
    attentions = {
        n: x for n, x in graph.attentions.items() if n in groups and not any(key in protected for key in x.keys)
    }
    moments, means, models = {}, {}, [model, *followers]
    with ExitStack() as stack:
        for number, attention in attentions.items():
            for projection, is_input in ((attention.query, False), (attention.output, True)):
                own = _Moments(get_attribute(model, projection.weight), len(projection.channels), attention.size)
                stack.enter_context(tap(model, projection, is_input, own.add))
                moments[number, is_input] = own
        if attentions:
            run()

    with torch.no_grad(), full_precision(model):
        for number, attention in attentions.items():
            output, like = attention.output, moments[number, True].sums
            bias = join(output.layer, "bias")
            has_bias = get_attribute(model, bias) is not None and bias not in protected
            queries, keys, _ = moments[number, False].read(ranks, centred=False)
            results, gradients, mean = moments[number, True].read(ranks, centred=has_bias)
            if not gradients.any():  # the attention did not run, or the loss does not depend on it
                continue
            matrices = _matrices(attention, queries, keys, results, _weight_moment(model, output)).to(like)
            ranks.broadcast([matrices])  # an eigenvector's sign may differ between machines
            for each in models:
                _rotate(journal, each, attention, matrices)
            means[number] = like.new_zeros(output.channels.size)
            means[number][torch.as_tensor(output.channels, device=like.device)] = (matrices[2] @ mean.to(like)).mT
    return HeadScores(model, graph, means)


def _weight_moment(model: nn.Module, projection: Projection) -> Tensor:
    weight = get_attribute(model, projection.weight).movedim(projection.dim, 0)
    rows = widened(weight[torch.as_tensor(projection.channels, device=weight.device)])
    return (rows @ rows.mT).sum(1).cpu().double()


def _matrices(attention: Attention, queries: Tensor, keys: Tensor, results: Tensor, weights: Tensor) -> Tensor:
    """From the four moments, give the matrix for each projection's channels, as [4, key-value heads, size, size]."""
    free, identity = torch.from_numpy(attention.free), torch.eye(attention.size, dtype=torch.float64, device="cpu")
    logits = identity.repeat(len(queries), 1, 1)
    logits[:, free[:, None], free] = _basis(queries[:, free[:, None], free], keys[:, free[:, None], free])
    # All the values can be rotated. The strongest go to the directions that cannot be removed.
    is_free = np.isin(np.arange(attention.size), attention.free)
    values = _basis(results, weights)[:, np.argsort(np.argsort(is_free, kind="stable")).tolist()]
    return torch.stack([logits, torch.linalg.inv(logits).mT, values, torch.linalg.inv(values).mT])


def _basis(first: Tensor, second: Tensor) -> Tensor:
    """Give the T that diagonalises T A T' and inv(T)' B inv(T), with the largest product of the two first."""

    def root(matrix: Tensor) -> Tensor:
        values, vectors = torch.linalg.eigh(matrix)
        values = values.clamp(min=0)
        shares = (values / values.mean(1, keepdim=True)).nan_to_num(0) + RIDGE
        return vectors * shares.sqrt()[:, None] @ vectors.mT

    first, second = root(first), root(second)
    basis = torch.linalg.svd(first @ second)[0].mT @ torch.linalg.inv(first)
    # A direction's length is free. This one keeps the weights on both sides near their old magnitudes.
    return basis * (torch.linalg.inv(basis).norm(dim=1) / basis.norm(dim=2)).sqrt()[..., None]


def _rotate(journal: Journal, model: nn.Module, attention: Attention, matrices: Tensor) -> None:
    for tensor in (get_attribute(model, key) for key in attention.keys):
        journal.on_undo(partial(tensor.copy_, tensor.to("cpu", copy=True)))
    for projection, matrix in zip(attention.projections, matrices, strict=True):
        _multiply(model, projection, matrix)


def _multiply(model: nn.Module, projection: Projection, matrix: Tensor) -> None:
    for key, dim in projection.places:
        tensor = get_attribute(model, key)
        rows = tensor.movedim(dim, 0) if tensor.dim() > 1 else tensor[:, None]
        channels = torch.as_tensor(projection.channels, device=rows.device)
        old = widened(rows[channels])
        rows[channels] = (matrix.to(old)[:, None] @ old).to(rows.dtype)
