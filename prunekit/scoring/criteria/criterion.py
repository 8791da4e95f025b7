"""What a criterion is given and what it gives, and the registry of criteria."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ...errors import PruneError, brief
from ...graph.graph import Graph
from ...records import Group
from ..gradients import Statistic


class ScoreInputs(NamedTuple):
    model: nn.Module
    graph: Graph
    mask: np.ndarray  # the units that are present
    view: Callable[[int], Group]
    means: np.ndarray | None  # of the criterion's statistic, for every unit
    unscored: Mapping[int, str]  # groups with a consumer that the hooks could not read, and why
    seed: tuple[int, int]


class Move(NamedTuple):
    """A group's next step."""

    group: int
    width: int
    units: int
    score: float
    saving: float


Priority = Callable[[Move], float]  # the lowest goes first; it may only rise as other groups shrink
Score = Callable[[ScoreInputs, int], np.ndarray | str]  # of a group's present units, or why there are none


def score_for_cost(move: Move) -> float:
    return move.score / move.saving


class Criterion(NamedTuple):
    score: Score
    statistic: Statistic | None = None  # what it needs from backward passes
    priority: Callable[[Graph, Sequence[int]], Priority] | None = None  # at given widths, instead of score for cost
    discounted: bool = False  # whether planning takes off what repair will restore
    scores_blocks: bool = False  # otherwise a block gets the sum of the scores inside it
    needs_layers: bool = False  # whether it skips groups by their layers, which can be checked before training


CRITERIA: dict[str, Criterion] = {}


def criterion(name: str, **options: Any) -> Callable[[Score], Score]:
    """Register a function as `score=name`. The options are the other fields of `Criterion`."""

    def register(score: Score) -> Score:
        CRITERIA[name] = Criterion(score, **options)
        return score

    return register


def ask(score: Callable[[Group], Any], inputs: ScoreInputs, number: int) -> np.ndarray:
    group = inputs.view(number)
    result = score(group)
    try:
        scores = torch.as_tensor(result, device="cpu").detach().cpu().double().numpy()
    except (TypeError, ValueError, RuntimeError) as error:
        raise PruneError(f"score must return a tensor, but for `{group.name}` did not: {brief(error)}.") from error
    if scores.shape != (group.width,):
        raise PruneError(f"score gave shape {scores.shape} for `{group.name}`. Return one a unit: ({group.width},).")
    return scores
