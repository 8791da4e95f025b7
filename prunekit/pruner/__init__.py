"""The engine that scores, plans, cuts and recovers, and its drivers: `Pruner`, `prune_once` and `sweep`.

Start with `engine.py`, which `setup.py` builds. `pruner.py` drives it from a training loop, by the phases in
`schedule.py`. `at_once.py` drives it from a list of batches, for `oneshot.py`, for the search in `quality.py` and for
`sweep.py`. `ranker.py` takes the scores from the hooks to the planner. `state.py`, `saved_groups.py` and `pickling.py`
save a pruner, and `migration.py` opens what earlier releases saved. `summary.py`, `inspection.py` and `pictures.py`
describe one.
"""

from .pruner import Pruner

__all__ = ["Pruner"]
