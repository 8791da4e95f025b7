"""Searches for the smallest model that meets a `pk.Quality`, by bisection on the logarithm of its size.

Every trial is a whole prune with its recovery, from one scoring of the dense model. The best one's weights wait off the
device, and are put back in the end, so the result is exactly a model that the metric has seen.
"""

import logging
import math
import warnings
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from torch import Tensor

from ..errors import PruneError, PruneWarning, warn
from ..planning.keep import Quality
from ..planning.reach import least_size
from ..planning.targets.cost import Target
from ..records import PruneEvent
from ..runtime import stored_tensors
from ..runtime.offloading import Offloaded
from ..surgery.apply import set_values
from .at_once import Run
from .engine import Prune

_log = logging.getLogger("prunekit")

MAX_TRIALS = 7
CLOSE_ENOUGH = 1.03  # the search ends once the sizes that passed and failed are within this factor
FIRST_STEP = 0.5  # the share of the first trial, which is squared until one fails
LARGEST = 0.999  # the share for which a pruner is built before the search, so that it is refused if nothing can go


class _Trial(NamedTuple):
    share: float  # of the dense model's cost, as it came out
    metric: float


class _Result(NamedTuple):
    """What it takes to make a trial's model again."""

    target: Target
    prunes: list[Prune]
    values: list[Mapping[str, Tensor]]  # of the model and its followers
    history: tuple[PruneEvent, ...]
    refinement_steps: int
    warnings: list[str]


def search(quality: Quality, run: Run) -> None:
    engine = run.engine
    dense, size = run.measure(quality.metric), engine.submodel.dense[engine.settings.measure]
    if not math.isfinite(dense):
        raise PruneError(f"The metric of the dense model is {dense}. Make metric(model) return a finite number.")
    floor = dense - quality.max_drop - 1e-7 * abs(dense)  # a float32 metric must not miss its limit by rounding
    least = (least_size(engine.submodel) + 1) / size
    failed, passed, best, trials = 0.0, 1.0, None, dict[tuple[int, ...] | int, _Trial]()
    for _ in range(MAX_TRIALS):
        if passed <= CLOSE_ENOUGH * max(failed, least) and trials:
            break
        share = max(math.sqrt(failed * passed) if failed else min(passed**2, FIRST_STEP), least)
        trial, result = _try(run, quality, min(math.ceil(share * 1e4) / 1e4, LARGEST), floor, trials)
        if result and trial.share < passed:
            passed, best = trial.share, (trial, result)
        else:
            failed = share
    if not best:
        nearest = max(trials.values(), key=lambda trial: -math.inf if math.isnan(trial.metric) else trial.metric)
        raise PruneError(
            f"No smaller model stays within {quality.max_drop:g} of the dense model's {dense:.4g}, so the model stays "
            f"dense. The best that was found has {nearest.metric:.4g}, with {nearest.share:.1%} of the "
            f"{engine.settings.keep.noun}. Allow a larger drop, pass more batches, or prune while you train."
        )
    _restore(run, best[1])
    if all(trial.metric >= dense for trial in trials.values()) and len(trials) > 1:
        warn(
            f"The metric never fell, even with {best[0].share:.1%} of the {engine.settings.keep.noun}. Check that it "
            "measures the model that it is given, and that higher is better: a loss must be negated."
        )
    engine.amend_event(closeness={**(engine.history[-1].closeness or {}), "metric": [dense, best[0].metric]})


def _try(
    run: Run, quality: Quality, share: float, floor: float, trials: dict[tuple[int, ...] | int, _Trial]
) -> tuple[_Trial, _Result | None]:
    """The result is None if the metric is below the floor, or if these widths were tried before."""
    engine, target = run.engine, quality._at(share)
    with run.trial([target]), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", PruneWarning)  # only those of the model that is kept are passed on
        prune, submodel = run.plan(), engine.submodel
        widths = tuple(submodel.widths(submodel.without(submodel.removal_of(prune.plan))))
        if (key := widths if engine.settings.rounds == 1 else len(trials)) in trials:
            return trials[key], None
        run.carry_out(prune)
        run.prune()
        engine.finish()
        trial = trials[key] = _Trial(engine.submodel.size / submodel.dense[target.measure], run.measure(quality.metric))
        _log.info("with %.1f%% of the %s, the metric is %.4g", 100 * trial.share, target.noun, trial.metric)
        if not trial.metric >= floor:
            return trial, None
        values = [Offloaded(stored_tensors(each)) for each in (engine.model, *engine.followers.values())]
        messages = [str(each.message) for each in caught if each.category is PruneWarning]
        return trial, _Result(target, run.prunes, list(values), engine.history, engine.refinement_steps, messages)


def _restore(run: Run, result: _Result) -> None:
    engine = run.engine
    assert engine.journal
    models = engine.model, *engine.followers.values()
    for model in models[bool(run.reconstruction) :]:  # the undo of a cut restores only the removed slices
        engine.journal.on_undo(partial(set_values, model, Offloaded(stored_tensors(model))))
    engine.journal.assign(engine, "submodel", engine.submodel.aiming_at([result.target]))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PruneWarning)
        for prune in result.prunes:
            run.cut(prune)
    engine.finish()
    for model, values in zip(models, result.values, strict=True):
        set_values(model, values)
    engine.history, engine.refinement_steps = result.history, result.refinement_steps
    for message in dict.fromkeys(result.warnings):
        warn(message)
