"""The pickled form of a `Pruner`: its state dict, beside the arguments that a state dict cannot hold.

No private class enters the file. An unpickled pruner analyses its model again when it is first used, and not while it
is unpickled, because a model that holds its own pruner is only half built then.
"""

import inspect
from typing import Any

import torch

from ..errors import PruneError
from ..graph.example import Example
from ..planning.settings import Settings
from .engine import Engine
from .ranker import LastRanking
from .schedule import Phase, Schedule
from .setup import build_engine
from .state import load_state, save_state

VERSION = 3


def to_pickled(engine: Engine, schedule: Schedule, is_copy: bool = False) -> dict[str, Any]:
    """The scope is not open in it, and the scores of an unfinished window are left out."""
    example = engine.example
    if example and example.forward and not is_copy and not _is_importable(example.forward):
        example = None
    if example and engine.submodel.done:
        example = example.mapped(torch.zeros_like)  # a finished model is handed on, and must not carry the user's data
    return {
        "_version": VERSION,
        "model": engine.model,
        "optimizers": list(engine.optimizers),
        "followers": list(engine.followers.values()),
        "scaler": engine.calibrator.scaler,
        "example": None if example is None else (example.as_given(), example.forward),
        "settings": vars(engine.settings) | {"min_channels": 1},  # the state has them, by the dense model's group names
        "compiled": engine.wrappers.compiled,
        "closed": schedule.phase is Phase.CLOSED,
        "last_ranking": (last := engine.last_ranking) and (*last[:3], last.explained()),
        "refinement_steps": engine.refinement_steps,
        "state": save_state(engine, schedule, with_scores=False) | {"open": False},
    }


def from_pickled(pickled: dict[str, Any]) -> tuple[Engine, Schedule]:
    if pickled["example"] is None:
        raise PruneError(
            "This pruner was pickled without its example or its `forward`, so only its `history` and `state_dict()` "
            "work. Make a new Pruner, and load that state into it."
        )
    model, example, settings = pickled["model"], Example(*pickled["example"]), Settings(**pickled["settings"])
    options = {name: pickled[name] for name in ("followers", "scaler")}
    engine = build_engine(model, pickled["optimizers"] or None, example.beside(model), settings, **options)
    engine.wrappers.compiled |= pickled["compiled"]
    schedule = load_state(engine, pickled["state"])
    engine.last_ranking = pickled["last_ranking"] and LastRanking(*pickled["last_ranking"])
    engine.refinement_steps = pickled["refinement_steps"]
    return engine, schedule.closed() if pickled["closed"] else schedule


def _is_importable(function: Any) -> bool:
    """Pickle stores a function by its name, which a lambda or a nested function lacks."""
    return inspect.isfunction(function) and "<" not in function.__qualname__
