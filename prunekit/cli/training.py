"""A step of training, and what follows the last one."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer
from tqdm import tqdm

from .batches import Batches, derived_seed
from .config import Config
from .launch import Process
from .schedule import Schedule

NORM_BATCHES = 50
_OPTIMIZERS: dict[str, Any] = {"sgd": partial(SGD, momentum=0.9, nesterov=True), "adamw": AdamW}


class Trainer:
    def __init__(
        self, model: nn.Module, batches: Batches, config: Config, schedule: Schedule, process: Process
    ) -> None:
        self.model, self.batches, self.config, self.schedule, self.process = model, batches, config, schedule, process
        self.wrapped = process.wrap(model)
        self.optimizer: Optimizer = _OPTIMIZERS[config.optimizer](model.parameters(), weight_decay=config.weight_decay)

    def batches_of(self, steps: range) -> Iterable[tuple[Tensor, Tensor]]:
        return self.batches.training_batches(steps, self.process.rank, self.process.ranks)

    def step(self, step: int, x: Tensor, y: Tensor, extra_loss: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        torch.manual_seed(derived_seed(self.config.seed, step, self.process.rank))
        self.optimizer.param_groups[0]["lr"] = self.schedule.rate(step)
        self.optimizer.zero_grad()
        loss = self.batches.logits.loss(self.wrapped(x), y)
        if extra_loss:
            loss = loss + extra_loss(x)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    @torch.no_grad()
    def measure_norms(self) -> None:
        """Running statistics lag behind the weights, by hundreds of steps at a momentum of 0.01, so measure them anew.

        torch's `update_bn` would reset the norms that a model keeps in eval mode, and never fill them again.
        """
        norms: list[Any] = [module for module in self.model.modules() if getattr(module, "track_running_stats", False)]
        if not (momenta := {norm: norm.momentum for norm in norms}):
            return
        self.model.train()
        torch.manual_seed(self.config.seed)
        steps = range(min(self.batches.steps_an_epoch, NORM_BATCHES))
        for count, (x, _) in enumerate(self.batches.training_batches(steps), 1):
            for norm in norms:
                norm.momentum = 1 / count  # which gives the plain mean over the batches
            self.model(x)
        for norm, momentum in momenta.items():
            norm.momentum = momentum

    def trial(self, batches: Batches, steps: range) -> nn.Module:
        """A copy of the model after these steps on the labels of `batches`."""
        batches = replace(batches, batch_size=min(batches.batch_size, len(batches.data.train)))
        trainer = Trainer(copy.deepcopy(self.model).train(), batches, self.config, self.schedule, self.process)
        bar = tqdm(steps, "trial      ", unit="step", disable=self.process.rank > 0, mininterval=1)
        for step, (x, y) in zip(bar, trainer.batches_of(steps), strict=True):
            trainer.step(step, x, y)
        trainer.measure_norms()
        return trainer.model
