"""The three phases of a run, in steps."""

import itertools
import math

from .config import Config


class Schedule:
    def __init__(self, config: Config, steps_an_epoch: int) -> None:
        self.config, self.period = config, max(round(config.prune_epochs * steps_an_epoch / config.rounds), 1)
        self.dense, self.tuning = (math.ceil(n * steps_an_epoch) for n in (config.epochs, config.finetune_epochs))
        self.pruning = self.period * config.rounds if config.prune_epochs else 0
        ends = itertools.accumulate((0, self.dense, self.pruning, self.tuning))
        steps = itertools.starmap(range, itertools.pairwise(ends))
        self.phases = list(zip(("training", "pruning", "fine-tuning"), steps, strict=True))

    def rate(self, step: int) -> float:
        """Up and linearly down to train; then up, level while pruning, and linearly down again."""
        if step < self.dense:
            return self.config.lr * min((step + 1) / (0.15 * self.dense), (self.dense - step) / (0.85 * self.dense), 1)
        step -= self.dense
        left = (self.pruning + self.tuning - step) / max(self.tuning, 1)
        return self.config.finetune_lr * min((step + 1) / (0.1 * (self.pruning or self.tuning or 1)), left, 1)
