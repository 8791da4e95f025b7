"""The three phases of a run, in steps."""

import math
from dataclasses import dataclass

from .config import Config


@dataclass(frozen=True)
class Schedule:
    config: Config
    dense: int
    period: int
    pruning: int
    tuning: int

    @classmethod
    def of(cls, config: Config, steps_an_epoch: int) -> "Schedule":
        period = max(round(config.prune_epochs * steps_an_epoch / config.rounds), 1)
        dense, tuning = (math.ceil(epochs * steps_an_epoch) for epochs in (config.epochs, config.finetune_epochs))
        return cls(config, dense, period, period * config.rounds, tuning)

    @property
    def phases(self) -> list[tuple[str, range]]:
        pruned = self.dense + self.pruning
        return [
            ("training", range(self.dense)),
            ("pruning", range(self.dense, pruned)),
            ("fine-tuning", range(pruned, pruned + self.tuning)),
        ]

    def rate(self, step: int) -> float:
        """Up and linearly down to train; then up, level while pruning, and linearly down again."""
        if step < self.dense:
            return self.config.lr * min((step + 1) / (0.15 * self.dense), (self.dense - step) / (0.85 * self.dense), 1)
        step -= self.dense
        left = (self.pruning + self.tuning - step) / max(self.tuning, 1)
        return self.config.finetune_lr * min((step + 1) / (0.1 * self.pruning), left, 1)
