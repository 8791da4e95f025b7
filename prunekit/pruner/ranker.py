"""Turns the statistics that the hooks have gathered since the last prune into the ranking that planning uses."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from ..errors import PruneError
from ..planning.explanation import explain
from ..planning.ranking import Ranking, discount, rank, rescale_blocks
from ..planning.submodel import SubModel
from ..recovery.ablation import ablation_errors
from ..runtime import full_precision
from ..runtime.devices import explaining
from ..scoring.calibrator import Calibrator
from ..scoring.criteria.criterion import ScoreInputs
from ..scoring.samples import Sample
from ..surgery.plan import Plan

NO_SCORES = (
    "There are no scores: no finite backward pass was seen since the last prune. Run some inside `with pruner:` or "
    "`with pruner.scoring():`, or choose a score that needs none, such as score='l2'. "
    "If the model is compiled, pass the compiled one."
)
NOTHING_TO_FIT = (
    "repair=True fits from the model's inputs, and no finite ones were seen since the last prune. Run the model inside "
    "`with pruner.scoring():` first (with backward passes, if it is compiled), or pass repair=False."
)

Discount = Callable[[Ranking], Ranking]


class LastRanking(NamedTuple):
    """The scores that a round used, which the plots show."""

    prune: int  # its place in the history, from 1
    scores: dict[str, np.ndarray]
    origins: dict[str, np.ndarray]  # the original index of each unit that was scored
    # What `explain` says of its plan. That takes as long as planning, so it waits until it is asked for.
    explanation: Callable[[], Mapping[str, Any]] | Mapping[str, Any] = dict

    @classmethod
    def of(cls, submodel: SubModel, ranking: Ranking, plan: Plan, prune: int, round_number: int) -> "LastRanking":
        numbers = [number for number in ranking.scores if number not in submodel.graph.attentions]
        scores = {submodel.name(number): ranking.scores[number] for number in numbers}
        origins = {submodel.name(n): submodel.origins[submodel.units(n)] for n in numbers}
        return cls(prune, scores, origins, partial(explain, submodel, ranking, submodel.removal_of(plan), round_number))

    def explained(self) -> Mapping[str, Any]:
        return self.explanation() if callable(self.explanation) else self.explanation


class Ranker(NamedTuple):
    """Reads the calibrator, applies the criterion, and adjusts its scores for what recovery will restore."""

    model: nn.Module
    submodel: SubModel
    calibrator: Calibrator
    seed: tuple[int, int]  # for random scores: the engine's own, and the number of prunes so far

    def inputs(self) -> ScoreInputs | None:
        """What a criterion gets to see, or None while it or the repair still lacks data."""
        submodel, calibrator, means = self.submodel, self.calibrator, self.calibrator.means()
        settings = submodel.settings
        if means is None and (settings.criterion.statistic or (settings.repair and not calibrator.has_inputs())):
            return None
        unscored = calibrator.gradients.unscored if calibrator.gradients else {}
        return ScoreInputs(self.model, submodel.present, submodel.mask, submodel.view, means, unscored, self.seed)

    def required_inputs(self) -> ScoreInputs:
        if (inputs := self.inputs()) is None:
            raise PruneError(NO_SCORES if self.submodel.settings.criterion.statistic else NOTHING_TO_FIT)
        return inputs

    def for_planning(self, inputs: ScoreInputs, own_discount: Discount | None = None) -> Ranking:
        """The scores, less what repair and reconstruction will restore."""
        ranking, statistics = rank(self.submodel, inputs), self.calibrator.inputs
        if not self.submodel.settings.criterion.discounted:
            return ranking
        if own_discount:
            return own_discount(ranking)
        if statistics:
            with full_precision(self.model):
                ranking = discount(self.submodel, ranking, inputs, statistics)
        return self.with_measured_blocks(ranking, self.calibrator.recent.samples() if self.calibrator.recent else [])

    def with_measured_blocks(self, ranking: Ranking, samples: Sequence[Sample]) -> Ranking:
        """Correct each block's score by how far the model moves without it."""
        graph = self.submodel.present
        if len(blocks := sorted(ranking.scores.keys() & graph.blocks)) < 2 or not samples:
            return ranking
        with explaining("Running the model without each block", "Pass repair=False to rank blocks by their scores"):
            return rescale_blocks(self.submodel, ranking, ablation_errors(self.model, graph, samples, blocks))
