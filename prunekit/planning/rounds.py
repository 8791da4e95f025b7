"""One round, up to the cut: from statistics to a ranking, a plan and its event."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ..errors import PruneError, some
from ..records import PruneEvent
from ..runtime.ranks import Ranks
from ..scoring.criteria.criterion import Priority, ScoreInputs
from ..scoring.discount import discounted
from ..scoring.input_statistics import InputStatistics
from ..scoring.residual import residual_errors
from ..surgery.plan import Plan
from .floors import protected
from .selection import MIN_SHARE_OF_TARGET, Limits, Request, largest_share, round_goal, search, wary_of_narrowing
from .submodel import Removal, SubModel
from .targets.cost import MeasuredCost

SPARING, FEWEST_BLOCKS = 3, 0.4  # the power of the share of blocks that stay, and the least share that counts


class NoScoredGroups(PruneError):
    """Only groups without scores could still shrink."""


class Ranking(NamedTuple):
    scores: dict[int, np.ndarray]
    skipped: dict[str, str]
    discounted: dict[int, np.ndarray]  # the scores less what repair restores, which is what planning goes by
    estimated: Sequence[int] = ()  # the groups in which that is an estimate
    exact: Sequence[int] = ()  # and those in which it is the error that repair leaves

    def describe_skipped(self) -> str:
        return some((f"`{name}`: {why}" for name, why in self.skipped.items()), 3, "; ")

    def shared(self, ranks: Ranks) -> "Ranking":
        """The first rank's, so that all make one plan."""
        if ranks.count == 1:
            return self
        both = [[(n, values.tolist()) for n, values in part.items()] for part in (self.scores, self.discounted)]
        scores, discounted = ({n: np.array(values) for n, values in part} for part in ranks.first(both))
        return Ranking(scores, ranks.first(self.skipped), discounted, *ranks.first([self.estimated, self.exact]))


def rank(submodel: SubModel, inputs: ScoreInputs) -> Ranking:
    ranking, widths, score = Ranking({}, {}, {}), submodel.widths(), submodel.settings.criterion.score
    for number, limits in submodel.limits.items():
        by_parts = number in submodel.graph.blocks and not submodel.settings.criterion.scores_blocks
        scores = _sum_inside(submodel, ranking, number) if by_parts else score(inputs, number)
        if isinstance(scores, str):
            if limits.step(widths[number]):  # a group at its floor needs none, and under BatchNorm has none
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


def _sum_inside(submodel: SubModel, ranking: Ranking, block: int) -> np.ndarray | str:
    """Blocks come after the groups inside them, which are scored by now."""
    sums = [ranking.scores[number].sum() for number in submodel.graph.inner[block] if number in ranking.scores]
    return np.sum(sums, keepdims=True) if sums else "it has no channels of its own to score. Use score='taylor'"


def discount(submodel: SubModel, ranking: Ranking, inputs: ScoreInputs, statistics: InputStatistics) -> Ranking:
    """Detailed statistics give the error that repair leaves, for most groups. For the rest it is estimated."""
    correlations, scores = statistics.correlations(), np.full(len(submodel.mask), np.inf)
    channels = {number: own for number, own in ranking.scores.items() if number not in submodel.graph.blocks}
    groups = channels.items() if statistics.detailed else ()
    exact = {n: errors for n, own in groups if (errors := residual_errors(inputs, n, own, correlations)) is not None}
    estimated = [number for number in channels if number not in exact]
    for number, values in channels.items():
        scores[submodel.units(number)] = values
    scores = discounted(scores, submodel.present, correlations) if estimated else scores
    by_group = ranking.discounted | {n: exact.get(n, scores[submodel.units(n)]) for n in channels}
    return ranking._replace(discounted=by_group, estimated=estimated, exact=list(exact))


def rescale_blocks(submodel: SubModel, ranking: Ranking, errors: Mapping[int, float]) -> Ranking:
    """Put the blocks in proportion to their measured errors, each with the channels inside it.

    The typical block keeps its score, so that the groups outside any block can still be compared with them.
    """
    ratios = {block: error / score for block, error in errors.items() if (score := ranking.discounted[block][0]) > 0}
    if not ratios:
        return ranking
    factors, typical, inner = dict[int, float](), np.median(list(ratios.values())), submodel.graph.inner
    for block in sorted(ratios, key=lambda block: -len(inner[block])):  # the innermost block counts
        factors |= dict.fromkeys([block, *inner[block]], ratios[block] / typical)
    return ranking._replace(discounted={n: scores * factors.get(n, 1) for n, scores in ranking.discounted.items()})


def plan_round(submodel: SubModel, ranking: Ranking, round_number: int, ranks: Ranks | None) -> Plan:
    """Without `ranks`, a measured cost is only estimated."""
    settings, cost, size, widths = submodel.settings, submodel.cost, submodel.size, submodel.widths()
    dense, priority = submodel.dense[settings.measure], _priority(submodel, ranking)
    budget = settings.keep.budget(dense) if settings.keep else 0
    goal = round_goal(dense, budget, round_number, settings.rounds) if settings.rounds else budget

    scores, inner, overhead = ranking.discounted, submodel.graph.inner, None if settings.round_to else cost.overhead

    def within(limits: Mapping[int, Limits], goal: float, target: float, most: float) -> Removal:
        is_global = settings.allocation == "global"
        parts = submodel.graph, scores, widths, limits, cost, priority
        return submodel.constraint.select(Request(*parts, goal, target, most, overhead, is_global))

    def overshoots(removal: Removal, target: float) -> bool:
        return cost.at(submodel.widths(submodel.without(removal))) < MIN_SHARE_OF_TARGET * target

    def choose(goal: float, target: float, most: float) -> Removal:
        removal = within(protected(submodel, scores, target), goal, target, most)
        if overshoots(removal, target):  # the floors may have left only a coarse unit to take
            return free if not overshoots(free := within(submodel.limits, goal, target, most), target) else removal
        return removal

    if settings.keep and ranking.exact and inner:
        last = cost.at(widths) * budget / size
        scores = _sparing(submodel, ranking, choose(last, last, math.inf))

    def down_to(fitted: float) -> Removal:
        return choose(fitted, fitted * (budget / goal) if goal else 0, settings.units or math.inf)

    def measured(ranks: Ranks, fitted: float) -> tuple[Removal, float]:
        removal = down_to(fitted)
        return removal, submodel.measure(submodel.widths(submodel.without(removal)), ranks, careful=True)

    if not isinstance(cost, MeasuredCost):
        removal = down_to(goal)
    elif ranks and round_number >= (settings.rounds or math.inf):
        removal = search(partial(measured, ranks), cost.at(widths), size, goal)
    else:
        removal = down_to(math.floor(cost.at(widths) * goal / size))
    if not removal and size > goal and submodel.constraint.dead_end and not ranking.skipped:
        raise PruneError(submodel.constraint.dead_end)
    if not removal and size > goal:
        raise NoScoredGroups(f"No group that has scores can lose a unit. Skipped: {ranking.describe_skipped()}.")
    return submodel.plan(removal)


def describe(before: SubModel, plan: Plan, after: SubModel, ranking: Ranking, step: int) -> PruneEvent:
    widths, keep = after.widths(), after.settings.keep
    removal = {before.graph.numbers[name]: indices for name, indices in plan.removed.items()}
    return PruneEvent(
        step=step,
        removed={before.name(n): before.origins[before.units(n)[picks]].tolist() for n, picks in removal.items()},
        scores={before.name(n): ranking.scores[n][removal[n]].tolist() for n in removal if n in ranking.scores},
        widths=dict(zip(after.graph.numbers, widths, strict=True)),
        macs=after.costs["macs"].at(widths),
        params=after.costs["params"].at(widths),
        bytes=after.costs["bytes"].at(widths),
        seconds=0.0,
        skipped=ranking.skipped,
        **(keep._event_fields(after.size) if keep else {}),
    )


def _sparing(submodel: SubModel, ranking: Ranking, at_last: Removal) -> dict[int, np.ndarray]:
    """The more blocks will have gone in the end, the more the others need their channels to make up for them."""
    graph, widths = submodel.graph, submodel.widths(submodel.without(at_last))
    named = [number for number, group in enumerate(graph.groups) if group.is_block]
    left = max(sum(widths[number] > 0 for number in named) / len(named), FEWEST_BLOCKS)
    spared = {number for inside in graph.inner.values() for number in inside if number in ranking.exact}
    return {n: scores / left**SPARING if n in spared else scores for n, scores in ranking.discounted.items()}


def _priority(submodel: SubModel, ranking: Ranking) -> Priority:
    settings, criterion = submodel.settings, submodel.settings.criterion
    if settings.allocation == "uniform":
        return largest_share(submodel.dense_widths)
    if criterion.priority:
        return criterion.priority(submodel.graph, submodel.widths())
    # The errors of several consumers add up along a residual stream, which the error of each alone does not show.
    graph = submodel.present
    shared = [n for n in ranking.exact if graph.consumer_counts[graph.groups[n].start] > 1]
    # The blocks that stay make up for those that go, and need their channels to do so.
    inner = [n for block in ranking.scores.keys() & graph.blocks for n in graph.inner[block] if n in ranking.exact]
    return wary_of_narrowing({n: submodel.dense_widths[n] for n in (*ranking.estimated, *shared, *inner)})
