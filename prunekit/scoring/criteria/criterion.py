"""The interface of a criterion, and the registry of the names that `score=` takes.

A criterion is a function `(inputs, number)`. It returns an array with one score for each present unit of the group
with that number, or a string that says why it cannot score that group. Low scores go first. Planning compares them
across groups, so they must share one scale. To add a criterion, put a file with these imports into this folder:

    import numpy as np
    import torch

    from ..gradients import Statistic
    from .criterion import ScoreInputs, criterion

    @criterion("taylor_abs", statistic=Statistic(torch.abs))
    def _taylor_abs(inputs: ScoreInputs, number: int) -> np.ndarray | str:
        return inputs.unscored.get(number) or inputs.means[inputs.units(number)]

The name then works as `score=`, as `--score` and in a saved state. `planning/ranking.py` calls the function.
"""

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
    graph: Graph  # `graph.groups[number].axes` lists a group's layers and their tensors
    mask: np.ndarray  # over all units of the traced model: true for those that are present
    view: Callable[[int], Group]  # gives a group's name and present width, by its number
    means: np.ndarray | None  # indexed like `mask`: the mean of the criterion's statistic, if it has one
    unscored: Mapping[int, str]  # the groups with a consumer that the hooks could not read, and why
    seed: tuple[int, int]  # for random scores; it changes with each prune

    def units(self, number: int) -> np.ndarray:
        """Give the positions in `mask` and `means` of a group's present units."""
        group = self.graph.groups[number]
        return group.start + np.flatnonzero(self.mask[group.units])


class Move(NamedTuple):
    """A step that planning may take: removing a group's lowest-scored units, down to its next allowed width."""

    group: int
    width: int  # before the move
    units: int  # how many it removes
    score: float  # the sum of their scores
    saving: float  # in the target's cost


Priority = Callable[[Move], float]  # the lowest goes first; a move's priority may only rise as other groups shrink
Score = Callable[[ScoreInputs, int], np.ndarray | str]


class Criterion(NamedTuple):
    score: Score
    statistic: Statistic | None = None  # what the hooks must gather from backward passes; None if it needs none
    priority: Callable[[Graph, Sequence[int]], Priority] | None = None  # from the widths; the default is score / saving
    discounted: bool = False  # whether planning subtracts what repair will restore
    scores_blocks: bool = False  # if false, a residual block gets the sum of the scores inside it
    needs_layers: bool = False  # whether it skips groups that lack certain layers; it is then tried before training


CRITERIA: dict[str, Criterion] = {}


def criterion(name: str, **options: Any) -> Callable[[Score], Score]:
    """Register a function as `score=name`. The options are the other fields of `Criterion`."""

    def register(score: Score) -> Score:
        CRITERIA[name] = Criterion(score, **options)
        return score

    return register


def score_with_callable(score: Callable[[Group], Any], inputs: ScoreInputs, number: int) -> np.ndarray:
    """Call the function that the user passed as `score`, and check its result."""
    group = inputs.view(number)
    result = score(group)
    try:
        scores = torch.as_tensor(result, device="cpu").detach().cpu().double().numpy()
    except (TypeError, ValueError, RuntimeError) as error:
        raise PruneError(f"score must return a tensor, but for `{group.name}` did not: {brief(error)}.") from error
    if scores.shape != (group.width,):
        raise PruneError(f"score gave shape {scores.shape} for `{group.name}`. Return one a unit: ({group.width},).")
    return scores
