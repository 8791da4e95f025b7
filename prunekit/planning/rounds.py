"""Plans one round, which is one of the prunes that together reach `keep`.

`plan_round` takes a `Ranking`, works out the cost to reach in this round, and has the constraint select units down to
it. A cost that must be measured, such as latency, is planned by its fitted terms and measured only in the last round.
`proven.py` then checks the plan.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..errors import PruneError
from ..runtime.ranks import Ranks
from ..scoring.criteria.criterion import Move, Priority
from ..surgery.plan import Plan, plan_between
from .floors import with_default_floors
from .ranking import Ranking
from .selection import MIN_SHARE_OF_TARGET, Request
from .submodel import Removal, SubModel
from .targets.cost import MeasuredCost

NARROWING_POWER = 2  # a score grows with this power of how much its group has narrowed
BLOCK_SHARE_POWER, MIN_BLOCK_SHARE = 3, 0.4  # scores in a block are divided by a power of the share of blocks that stay
TURNS = 4  # that each of several budgets gets in one round
MAX_MEASUREMENTS = 8  # in the last round of a measured cost
CLOSE_ENOUGH = 0.98  # a measurement between this share of the goal and the goal ends the search


class NoScoredGroups(PruneError):
    """Only groups without scores could still shrink."""


def plan_round(submodel: SubModel, ranking: Ranking, round_number: int, ranks: Ranks | None) -> Plan:
    """Plan a round, counted from 1. Without `ranks`, a measured cost is only estimated."""
    settings, start = submodel.settings, submodel
    if not settings.further:
        return submodel.plan(_removal(submodel, ranking, round_number, ranks))
    # What goes for one budget helps the others, so they take turns. A measured one comes last, and is measured once.
    counted = [keep for keep in submodel.unmet if not isinstance(submodel.costs[keep.measure], MeasuredCost)]
    parts = TURNS if len(counted) > 1 else 1
    turns = [(keep, round_number - 1 + part / parts) for part in range(1, parts + 1) for keep in counted]
    turns += [(keep, round_number) for keep in submodel.unmet if keep not in counted]
    for keep, progress in turns[: 1 if settings.units else None]:
        submodel = submodel.aiming_at([keep])
        if isinstance(submodel.cost, MeasuredCost) and submodel.mask is not start.mask:
            submodel = replace(submodel, measured=submodel.measure(submodel.widths(), ranks or Ranks(), careful=True))
        if not submodel.done and (removal := _removal(submodel, ranking, progress, ranks)):
            submodel = replace(submodel, mask=submodel.without(removal))
            ranking = ranking.after(removal, submodel.limits)
    return plan_between(start.graph, start.mask, submodel.mask)


def request_for(submodel: SubModel, ranking: Ranking, progress: float) -> Request:
    """Ask for the first budget, as it should stand after `progress` rounds."""
    settings, cost, widths = submodel.settings, submodel.cost, submodel.widths()
    dense = submodel.dense[settings.measure]
    budget = settings.keep.budget(dense) if settings.keep else 0
    goal: float = budget
    if settings.rounds and progress < settings.rounds:  # each round keeps the same share
        goal = dense * (budget / dense) ** (progress / settings.rounds)
    request = Request(
        submodel.graph,
        ranking.discounted,
        widths,
        submodel.limits,
        cost,
        _priority(submodel, ranking),
        goal,
        target=budget,
        max_units=settings.units or math.inf,
        overhead=None if settings.round_to else cost.overhead,
        is_global=settings.allocation == "global",
        dense_widths=submodel.dense_widths,
        has_default_multiples=not settings.round_to,
        in_experts=submodel.in_experts(),
    )
    if settings.keep and ranking.exact and submodel.graph.blocks:
        last = cost.at(widths) * budget / submodel.size
        final_removal = _select(submodel, request._replace(goal=last, target=last, max_units=math.inf))
        request = request._replace(scores=_raised_inside_blocks(submodel, ranking, final_removal))
    return request


def _removal(submodel: SubModel, ranking: Ranking, progress: float, ranks: Ranks | None) -> Removal:
    settings, cost, size, widths = submodel.settings, submodel.cost, submodel.size, submodel.widths()
    request = request_for(submodel, ranking, progress)
    goal, budget = request.goal, request.target

    def select_down_to(fitted: float) -> Removal:
        """`fitted` is the goal as `cost.at` counts it, which for a measured cost is not what is measured."""
        return _select(submodel, request._replace(goal=fitted, target=fitted * (budget / goal) if goal else 0))

    if not isinstance(cost, MeasuredCost):
        removal = select_down_to(goal)
    elif ranks and settings.rounds and progress >= settings.rounds:
        removal = _search_by_measuring(submodel, select_down_to, goal, ranks)
    else:
        removal = select_down_to(math.floor(cost.at(widths) * goal / size))
    if not removal and size > goal:
        if submodel.constraint.dead_end and not ranking.skipped:
            raise PruneError(submodel.constraint.dead_end)
        raise NoScoredGroups(f"No group that has scores can lose a unit. Skipped: {ranking.describe_skipped()}.")
    return removal


def _select(submodel: SubModel, request: Request) -> Removal:
    """Select within the default floors, unless they leave only a step so large that it overshoots the target."""

    def overshoots(removal: Removal) -> bool:
        return request.cost.at(submodel.widths(submodel.without(removal))) < MIN_SHARE_OF_TARGET * request.target

    limits = with_default_floors(submodel, request.scores, request.target)
    removal = submodel.constraint.select(request._replace(limits=limits))
    if overshoots(removal) and not overshoots(without_floors := submodel.constraint.select(request)):
        return without_floors
    return removal


def _priority(submodel: SubModel, ranking: Ranking) -> Priority:
    """Give the order of moves. By default that is the score per cost saved, with a penalty on narrow groups."""
    settings, graph, dense = submodel.settings, submodel.present, submodel.dense_widths
    if settings.allocation == "uniform":  # the group that has kept the largest share goes first
        return lambda move: (move.units / 2 - move.width) / dense[move.group]
    if settings.criterion.priority:
        return settings.criterion.priority(submodel.graph, submodel.widths())
    # A discount is too optimistic as a group runs out of channels: if it is only an estimate, if the errors of several
    # consumers add up along a residual stream, or if the group's block has to make up for other blocks that go.
    penalised = set(ranking.estimated)
    penalised.update(n for n in ranking.exact if graph.consumer_counts[graph.groups[n].start] > 1)
    for block in ranking.scores.keys() & graph.blocks:
        penalised.update(n for n in graph.inner[block] if n in ranking.exact)

    def priority(move: Move) -> float:
        narrowing = dense[move.group] / (move.width - move.units + 1) if move.group in penalised else 1
        return move.score / move.saving * narrowing**NARROWING_POWER

    return priority


def _raised_inside_blocks(submodel: SubModel, ranking: Ranking, final_removal: Removal) -> dict[int, np.ndarray]:
    """Raise the scores of channels inside blocks: the more blocks go in the end, the more the others need theirs."""
    graph, widths = submodel.graph, submodel.widths(submodel.without(final_removal))
    blocks = [number for number, group in enumerate(graph.groups) if group.is_block]
    share = max(sum(widths[number] > 0 for number in blocks) / len(blocks), MIN_BLOCK_SHARE)
    inside = {number for inner in graph.inner.values() for number in inner if number in ranking.exact}
    return {n: scores / share**BLOCK_SHARE_POWER if n in inside else scores for n, scores in ranking.discounted.items()}


def _search_by_measuring(
    submodel: SubModel, select_down_to: Callable[[float], Removal], goal: float, ranks: Ranks
) -> Removal:
    """Find the smallest removal that is measured to meet the goal. The fitted cost only says where to look."""
    # `slow` misses the goal and `fast` meets it. Each is a pair of a fitted cost and its measurement.
    slow, fast = (float(submodel.cost.at(submodel.widths())), submodel.size), None
    best, aim = None, goal * (1 + CLOSE_ENOUGH) / 2
    for trial in range(MAX_MEASUREMENTS):
        if fast is None:  # extrapolate further each time, and in the last trial remove all that can go
            fitted = slow[0] * (aim / slow[1]) ** (1 + trial / 2) if trial < MAX_MEASUREMENTS - 1 else 0
        else:
            part = (aim - fast[1]) / (slow[1] - fast[1])
            fitted = fast[0] + (slow[0] - fast[0]) * min(max(part, 0.25), 0.75)
        removal = select_down_to(math.floor(fitted))
        measured = submodel.measure(submodel.widths(submodel.without(removal)), ranks, careful=True)
        if measured > goal:
            slow = fitted, measured
            continue
        fast, best = (fitted, measured), removal
        if measured >= CLOSE_ENOUGH * goal:
            break
    return removal if best is None else best
