"""The Taylor criteria, of which "taylor" is the default.

To first order, removing a unit changes the loss by input x gradient, summed over the layers that read it. The hooks
have averaged the square or the absolute value of that, so little is left to do here.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch

from ...graph.graph import Graph
from ..gradients import Statistic
from .criterion import Priority, ScoreInputs, criterion

# Molchanov et al. (2017) subtract this much for each million FLOPs that a filter costs its own layer.
FLOPS_PENALTY = 1e-3


@criterion("taylor", statistic=Statistic(torch.square), discounted=True, scores_blocks=True)
@criterion("molchanov2019", statistic=Statistic(torch.square, per_example=False), scores_blocks=True)
def _gradient_means(inputs: ScoreInputs, number: int) -> np.ndarray | str:
    assert inputs.means is not None
    means = inputs.means[inputs.units(number)]
    if number in inputs.unscored or not means.any():
        why = inputs.unscored.get(number, "the loss does not depend on it")
        return f"no gradient reached it: {why}. Use score='l2' for such groups, or pass them in `ignore`"
    return means


def _score_less_penalty(graph: Graph, widths: Sequence[int]) -> Priority:
    macs = []  # of one unit of each group, in the layers that produce it
    for number, terms in enumerate(graph.own_macs):
        narrower = [width - (n == number) for n, width in enumerate(widths)]
        macs.append(math.fsum(term.at(widths) - term.at(narrower) for term in terms))
    return lambda move: move.score / move.units - FLOPS_PENALTY * 2 * macs[move.group] / 1e6


@criterion("molchanov2017", statistic=Statistic(torch.abs), priority=_score_less_penalty)
def _normalised_means(inputs: ScoreInputs, number: int) -> np.ndarray | str:
    means = _gradient_means(inputs, number)
    return means if isinstance(means, str) else means / np.linalg.norm(means)
