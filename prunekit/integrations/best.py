"""Which models a trainer may call its best, or stop early on."""

from ..pruner import Pruner


def is_short_of_target(pruner: Pruner | None) -> bool:
    """Until `keep` is met, a good metric only shows that the model is still large."""
    return bool(pruner and pruner.engine.settings.keep and not pruner.done)
