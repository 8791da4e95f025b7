"""The first step of a prune: a score for every unit that may go.

`rank` asks the criterion. For a criterion that is `discounted`, `discount` then subtracts what repair will restore, and
`rescale_blocks` corrects the residual blocks by measurement. `pruner/ranker.py` calls the three in that order, and
`rounds.py` plans from the result.
"""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..errors import PruneError, some
from ..graph.graph import Graph
from ..runtime.ranks import Ranks
from ..scoring.criteria.criterion import CRITERIA, ScoreInputs
from ..scoring.discount import discounted
from ..scoring.input_statistics import InputStatistics
from ..scoring.residual import residual_errors
from .submodel import Removal, SubModel


class Ranking(NamedTuple):
    scores: dict[int, np.ndarray]  # by group number: the criterion's score of each present unit
    skipped: dict[str, str]  # by group name: why it has no scores
    discounted: dict[int, np.ndarray]  # the scores less what repair restores; planning uses these
    estimated: Sequence[int] = ()  # the groups whose discount is an estimate
    exact: Sequence[int] = ()  # the groups whose discounted scores are the error that repair leaves

    def describe_skipped(self) -> str:
        return some((f"`{name}`: {why}" for name, why in self.skipped.items()), 3, "; ")

    def of_channels(self, graph: Graph) -> dict[int, np.ndarray]:
        """Give the scores of the groups whose discount follows from the inputs of the layers that read them."""
        return {n: x for n, x in self.scores.items() if n not in graph.blocks and n not in graph.crossing_groups}

    def with_crossing(self, graph: Graph) -> "Ranking":
        """Discount query heads by as much as the whole heads that they cut across. Nothing restores an expert."""
        discounted, numbers = dict(self.discounted), sorted(self.scores.keys() & graph.crossing_groups)
        for number in numbers:
            heads = graph.crossed_by(number) & self.scores.keys()
            before, after = (sum(part[n].sum() for n in heads) for part in (self.scores, self.discounted))
            discounted[number] = self.scores[number] * (after / before if before else 1)
        return self._replace(discounted=discounted, estimated=[*self.estimated, *numbers])

    def after(self, removal: Removal, left: Container[int]) -> "Ranking":
        """Drop the scores of some removed units, and those of the groups that are not `left`."""
        scores, discounted = (
            {n: np.delete(values, removal.get(n, [])) for n, values in part.items() if n in left}
            for part in (self.scores, self.discounted)
        )
        return self._replace(scores=scores, discounted=discounted)

    def shared(self, ranks: Ranks) -> "Ranking":
        """Give every process the ranking of the first, so that all make the same plan."""
        if ranks.count == 1:
            return self
        both = [[(n, values.tolist()) for n, values in part.items()] for part in (self.scores, self.discounted)]
        scores, discounted = ({n: np.array(values) for n, values in part} for part in ranks.first(both))
        return Ranking(scores, ranks.first(self.skipped), discounted, *ranks.first([self.estimated, self.exact]))


def rank(submodel: SubModel, inputs: ScoreInputs) -> Ranking:
    ranking, widths, criterion = Ranking({}, {}, {}), submodel.widths(), submodel.settings.criterion
    for number, limits in submodel.limits.items():
        if number in submodel.graph.attentions:  # `HeadScores` scores these
            continue
        if number in submodel.graph.blocks and not criterion.scores_blocks:
            scores = _sum_inside(submodel, ranking, number)
        else:
            scores = _checked(criterion.score(inputs, number), submodel.name(number), widths[number])
        if isinstance(scores, str):
            if limits.step(widths[number]):  # a group at its floor needs no scores, and under BatchNorm has none
                ranking.skipped[submodel.name(number)] = scores
        elif np.isfinite(scores).all():
            ranking.scores[number] = ranking.discounted[number] = scores
        else:
            raise PruneError(f"The scores of `{submodel.name(number)}` are not finite. Check its weights, or `score`.")
    for block in ranking.scores.keys() & submodel.graph.blocks:
        # The channels' effects on the loss may cancel in a block's own score, but each still disturbs the later layers.
        if not isinstance(inside := _sum_inside(submodel, ranking, block), str):
            ranking.discounted[block] = np.maximum(ranking.scores[block], inside)
    return ranking


def _checked(scores: object, name: str, width: int) -> np.ndarray | str:
    """Refuse a criterion's result unless it fits the group. Planning would take its positions for units."""
    if isinstance(scores, str):
        return scores
    if not isinstance(scores, np.ndarray):
        found = f"a {type(scores).__name__}"
    elif scores.dtype.kind not in "biuf":
        found = f"an array of {scores.dtype}"
    elif scores.shape != (width,):
        found = f"shape {scores.shape}"
    else:
        return scores
    raise PruneError(
        f"The criterion in `score` gave {found} for `{name}`. Return a NumPy array of shape ({width},), with a real "
        "number for each unit in `inputs.units(number)`, or a string that says why the group has no scores."
    )


def _sum_inside(submodel: SubModel, ranking: Ranking, block: int) -> np.ndarray | str:
    """Sum the scores inside a block. Blocks are numbered after their inner groups, so those are already scored."""
    inner = sorted(set(submodel.graph.inner[block]) - submodel.graph.crossing_groups)  # those would count twice
    sums = [ranking.scores[number].sum() for number in inner if number in ranking.scores]
    return np.sum(sums, keepdims=True) if sums else "it has no channels of its own to score. Use score='taylor'"


def discount(submodel: SubModel, ranking: Ranking, inputs: ScoreInputs, statistics: InputStatistics) -> Ranking:
    """Compute the error that repair leaves where the statistics are detailed enough, and estimate it elsewhere."""
    correlations = statistics.correlations()
    channels = ranking.of_channels(submodel.graph)
    exact = residual_errors(inputs, channels, correlations) if statistics.detailed else {}
    by_unit = np.full(len(submodel.mask), np.inf)
    for number, scores in channels.items():
        by_unit[submodel.units(number)] = scores
    estimated = [number for number in channels if number not in exact]
    if estimated:
        by_unit = discounted(by_unit, submodel.present, correlations)
    by_group = ranking.discounted | exact | {number: by_unit[submodel.units(number)] for number in estimated}
    return ranking._replace(discounted=by_group, estimated=estimated, exact=list(exact)).with_crossing(submodel.graph)


def rescale_blocks(submodel: SubModel, ranking: Ranking, errors: Mapping[int, float]) -> Ranking:
    """Scale each block's score, and those inside it, in proportion to the error measured without that block.

    The median block keeps its score, so that the groups outside any block can still be compared with them.
    """
    ratios = {block: error / score for block, error in errors.items() if (score := ranking.discounted[block][0]) > 0}
    if not ratios:
        return ranking
    factors, median, inner = dict[int, float](), np.median(list(ratios.values())), submodel.graph.inner
    for block in sorted(ratios, key=lambda block: -len(inner[block])):  # the innermost block comes last, and counts
        factors |= dict.fromkeys([block, *inner[block]], ratios[block] / median)
    return ranking._replace(discounted={n: scores * factors.get(n, 1) for n, scores in ranking.discounted.items()})


def with_borrowed_scores(submodel: SubModel, ranking: Ranking, inputs: ScoreInputs) -> Ranking:
    """A group without scores must not hold back those tied to it. It gets their scores, in the order of its weights."""
    scores, discounted, skipped = dict(ranking.scores), dict(ranking.discounted), dict(ranking.skipped)
    for name in ranking.skipped:
        number = submodel.graph.numbers[name]
        if others := [n for n in submodel.constraint.tied_to(number) if n in ranking.scores]:
            order = np.argsort(np.argsort(CRITERIA["l2"].score(inputs, number), kind="stable"))
            places = (order + 0.5) / len(order)
            for part in (scores, discounted):
                part[number] = np.mean([np.quantile(part[n], places) for n in others], 0)
            del skipped[name]
    return ranking._replace(scores=scores, discounted=discounted, skipped=skipped)
