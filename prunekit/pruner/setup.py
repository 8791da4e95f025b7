"""Build an engine for a model: check the options, trace and prove the groups, and work out their costs."""

from collections.abc import Sequence
from functools import partial
from pkgutil import resolve_name
from typing import Any

import torch
from torch import nn

from ..errors import PruneError
from ..graph.example import Example
from ..graph.graph import Graph
from ..graph.tracing.snapshots import guarded
from ..planning.colours import mark_colours
from ..planning.ignoring import open_groups, protected_keys, read_ignored
from ..planning.limits import lock_unsuited
from ..planning.reach import warn_if_no_blocks
from ..planning.settings import Settings
from ..planning.submodel import SubModel
from ..planning.targets.cost import CostContext
from ..recovery.distiller import Distiller
from ..recovery.features import find_features
from ..runtime import leave_inference_mode
from ..runtime.compiling import require_scorable
from ..runtime.devices import raise_if_out_of_memory
from ..runtime.ranks import Ranks
from ..runtime.wrappers import Wrappers
from ..scoring.calibrator import Calibrator
from ..scoring.input_layout import warn_of_unrepaired
from ..surgery.followers import unwrap_followers
from ..surgery.optimizers import gather_optimizers
from ..surgery.proof.changes import members_of
from ..surgery.proof.groups import analyse
from .engine import Engine

# The function that gives a model its `Constraint`. It is only named here, so that the core imports no integration.
CONSTRAINT_FACTORY = "prunekit.integrations.huggingface.constraints:constraint_for"


def build_engine(
    model: nn.Module,
    optimizer: Any,
    example: Example,
    settings: Settings,
    ignore: Any = (),
    followers: Sequence[Any] = (),
    scaler: Any = None,
    distill: bool = False,
    at_once: bool = False,
    device: torch.device | None = None,
) -> Engine:
    """The arguments are those of `Pruner`. The model is left as it was.

    `at_once` says that `prune_at_once` will drive it. Only that rotates heads, and so can use groups of head sizes.
    `device` is that of `prune_once`.
    """
    if scaler is not None and not hasattr(scaler, "scale"):
        raise PruneError(f"scaler must be the loop's torch.amp.GradScaler, not {type(scaler).__name__}.")
    if not isinstance(distill, bool):
        kind = type(distill).__name__
        raise PruneError(f"distill must be True or False, not {kind}. The teacher is the dense model itself.")
    wrappers = Wrappers(model)
    _require_supported(wrappers, settings, distill)
    model, ranks = wrappers.model, wrappers.ranks
    copies, optimizers = unwrap_followers(model, followers), gather_optimizers(optimizer, model)
    models = [model, *copies.values()]
    constraint = resolve_name(CONSTRAINT_FACTORY)(models, optimizers, example, settings.fit_config)
    for each in models:
        leave_inference_mode(each)

    def build() -> Engine:
        ignored = read_ignored(model, ignore)
        paths = {entry.module for entry in ignored if entry.module is not None}
        head_sizes = at_once and _suits_head_sizes(settings)
        protected = protected_keys(model, paths) if head_sizes else ()
        graph, recheck = analyse(model, example, paths, ranks, settings.blocks, head_sizes, protected)
        measures = [keep.measure for keep in settings.targets]
        graph = lock_unsuited(mark_colours(model, graph), measures, settings.fit_config and not at_once)
        if settings.blocks:
            warn_if_no_blocks(graph)
        graph = constraint.analyse(graph, open_groups(graph, ignored, settings.min_channels))
        context = CostContext(model, example, graph, optimizers, ranks)
        groups = open_groups(graph, ignored, settings.min_channels)
        submodel = SubModel.whole(context, settings, groups, constraint, device)
        if settings.repair:
            warn_of_unrepaired(model, graph, set(submodel.limits), at_once and not wrappers.sharded)
        calibrator = new_calibrator(model, graph, settings, scaler, ranks)
        kept = example.mapped(torch.Tensor.detach) if settings.keep and settings.keep.per_batch else recheck.example
        seed = ranks.first(torch.initial_seed())
        engine = Engine(wrappers, optimizers, copies, submodel, calibrator, recheck, kept, seed, paths)
        engine.members = members_of(model)
        if distill:
            engine.distiller = Distiller(
                model, graph, find_features(model, graph, partial(example.run, training=False))
            )
        return engine

    try:
        return guarded(model, build)
    except Exception as error:
        raise_if_out_of_memory(error)
        raise


def new_calibrator(model: nn.Module, graph: Graph, settings: Settings, scaler: Any, ranks: Ranks) -> Calibrator:
    parts = model, graph, settings.statistic, settings.repair, bool(settings.rounds), scaler, ranks
    return Calibrator(*parts, settings.input_limit, refines=settings.refine is not None)


def _suits_head_sizes(settings: Settings) -> bool:
    """Directions have only Taylor scores, need a refit, and are weighed against other units by a counted cost."""
    is_counted = all(keep.measure in ("macs", "params") for keep in settings.targets) and not settings.units
    return is_counted and bool(settings.repair) and settings.score == "taylor" and settings.allocation == "global"


def _require_supported(wrappers: Wrappers, settings: Settings, distill: bool) -> None:
    if wrappers.compiled and settings.statistic:
        require_scorable()
    if distill and wrappers.sharded:
        raise PruneError("distill=True cannot copy a sharded model. Make a pk.distill.Teacher before fully_shard.")
    if settings.blocks and wrappers.sharded:
        raise PruneError("blocks=True cannot prove or remove the blocks of a sharded model. Prune before fully_shard.")
    if settings.refine is not None and wrappers.sharded:
        raise PruneError("refine cannot reconstruct a sharded model. Leave it out, or prune before fully_shard.")
    if settings.fit_config and wrappers.sharded:
        raise PruneError("fit_config=True cannot rebuild a sharded model. Prune before fully_shard.")
