"""An ordinary training loop's parts: the learning-rate schedule and the optimizer step. `Job` adds the pruning."""

import copy
import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer
from tqdm import tqdm

from .config import Config
from .data.batches import Batches, derived_seed
from .launch import Process, precision
from .setup import Setup

NORM_BATCHES = 50  # the documented sample that measures BatchNorm statistics
_OPTIMIZERS: dict[str, Any] = {"sgd": partial(SGD, momentum=0.9, nesterov=True), "adamw": AdamW}


class Schedule:
    """The number of steps in each phase of a run: dense training, pruning and fine-tuning."""

    def __init__(self, config: Config, steps_per_epoch: int) -> None:
        self.config = config
        self.period = max(round(config.prune_epochs * steps_per_epoch / config.rounds), 1)  # from prune to prune
        self.dense = math.ceil(config.epochs * steps_per_epoch)
        self.pruning = self.period * config.rounds if config.prune_epochs else 0
        self.tuning = math.ceil(config.finetune_epochs * steps_per_epoch)
        self.total = self.dense + self.pruning + self.tuning

    def lr(self, step: int) -> float:
        """The rate warms up and decays to train. Then it warms up again, stays level to prune, and decays to tune."""
        if step < self.dense:
            return self.config.lr * min((step + 1) / (0.15 * self.dense), (self.dense - step) / (0.85 * self.dense), 1)
        warm_up = (step - self.dense + 1) / (0.1 * (self.pruning or self.tuning or 1))
        return self.config.finetune_lr * min(warm_up, (self.total - step) / max(self.tuning, 1), 1)


class Trainer:
    def __init__(self, setup: Setup, config: Config, process: Process) -> None:
        self.setup, self.config, self.process = setup, config, process
        self.schedule = Schedule(config, setup.batches.steps_per_epoch)
        self.wrapped = nn.parallel.DistributedDataParallel(setup.model) if process.world_size > 1 else setup.model
        make_optimizer = _OPTIMIZERS[config.optimizer]
        self.optimizer: Optimizer = make_optimizer(setup.model.parameters(), weight_decay=config.weight_decay)
        self.dtype = precision(config.precision, process.device)
        self.scaler = torch.amp.GradScaler(process.device.type) if self.dtype == torch.float16 else None

    def progress(self, name: str, steps: range, first: int = 0) -> tqdm:
        """Return a progress bar that yields each of the steps from `first` on, with its batch."""
        left = range(max(steps.start, first), steps.stop)
        batches = self.setup.batches.training_batches(left, self.process.rank, self.process.world_size)
        items, done, hidden = zip(left, batches, strict=True), len(steps) - len(left), not left or self.process.rank > 0
        return tqdm(items, f"{name:11}", len(steps), initial=done, unit="step", disable=hidden, mininterval=1)

    def step(self, step: int, x: Tensor, y: Tensor, extra_loss: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        torch.manual_seed(derived_seed(self.config.seed, step, self.process.rank))
        self.optimizer.param_groups[0]["lr"] = self.schedule.lr(step)
        self.optimizer.zero_grad()
        with nullcontext() if self.dtype == torch.float32 else torch.autocast(x.device.type, self.dtype):
            loss = self.setup.logits.training_loss(self.wrapped(x), y)
            if extra_loss:
                loss = loss + extra_loss(x)
        if self.scaler:
            self.scaler.scale(loss).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            loss.backward()
            self.optimizer.step()
        return loss.detach()

    @torch.no_grad()
    def update_norms(self) -> None:
        """Measure the running statistics anew, since they lag hundreds of steps behind at a momentum of 0.01.

        torch's `update_bn` would reset the norms that a model keeps in eval mode, and never fill them again.
        """
        model, batches = self.setup.model, self.setup.batches
        momenta: dict[Any, Any] = {m: m.momentum for m in model.modules() if getattr(m, "track_running_stats", False)}
        if not momenta:
            return
        model.train()
        torch.manual_seed(self.config.seed)
        for count, (x, _) in enumerate(batches.training_batches(range(min(batches.steps_per_epoch, NORM_BATCHES))), 1):
            for norm in momenta:
                norm.momentum = 1 / count  # which gives the plain mean over the batches
            model(x)
        for norm, momentum in momenta.items():
            norm.momentum = momentum

    def finetune_copy(self, batches: Batches) -> nn.Module:
        """Return a copy of the model that has taken the steps after dense training on the labels of `batches`."""
        model = copy.deepcopy(self.setup.model).train()
        batches = replace(batches, batch_size=min(batches.batch_size, len(batches.data.train)))
        trainer = Trainer(self.setup._replace(model=model, batches=batches), self.config, self.process)
        trainer.schedule = self.schedule  # although its epochs are shorter
        for step, (x, y) in trainer.progress("trial", range(self.schedule.dense, self.schedule.total)):
            trainer.step(step, x, y)
        trainer.update_norms()
        return model
