"""The rule that all three trainer integrations share: only a model that meets the target can be the best one."""

from ..pruner import Pruner


def is_short_of_target(pruner: Pruner | None) -> bool:
    """Whether the model is still above `keep`. Its metric must then neither make it the best nor stop the run."""
    return bool(pruner and pruner.engine.settings.keep and not pruner.done)
