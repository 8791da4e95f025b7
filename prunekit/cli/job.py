"""The model, optimizer and pruner of a run, and its training loop."""

import copy
import json
import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import SGD, AdamW, lr_scheduler
from tqdm import tqdm

from ..errors import PruneError, PruneWarning, some, warn
from ..graph.profiling import count
from ..inspection import Inspection
from ..oneshot import prune_at_once
from ..pruner import Pruner
from .assessment import assess
from .batches import derived_seed
from .config import CALIBRATION_IMAGES, Config
from .data import Data
from .launch import Process
from .measuring import accuracy, heads, inspect_dense, label_loss, latencies_ms
from .schedule import Schedule
from .setup import prepare

AUXILIARY_WEIGHT = 0.3
_OPTIMIZERS: dict[str, Any] = {"sgd": partial(SGD, momentum=0.9, nesterov=True), "adamw": AdamW}


class Job:
    def __init__(self, config: Config, data: Data, process: Process) -> None:
        self.config, self.process = config, process
        self.step = 0
        self.losses: list[tuple[int, float]] = []  # by step, from when pruning began
        self.reconstruction: dict[str, float] = {}  # its images and steps, and the accuracy after it
        self.model, self.batches = prepare(config, data, process.device)
        if (size := self.batches.batch_size) < 2 * process.ranks:
            raise PruneError(f"A batch of {size} is too small for {process.ranks} processes. Use fewer.")
        trained, mirrors, note = assess(self.model, self.batches, config)
        self.batches.data = replace(data, mirrors=mirrors)
        config.complete(trained)
        self.schedule = Schedule(config, self.batches.steps_an_epoch)
        self.dense_model = copy.deepcopy(self.model).cpu()
        self.wrapped = process.wrap(self.model)
        self.optimizer = _OPTIMIZERS[config.optimizer](self.model.parameters(), weight_decay=config.weight_decay)
        names = ("keep", "rounds", "score", "allocation", "round_to", "min_channels", "repair", "blocks")
        self._options = {name: getattr(config, name) for name in names}
        self._options["ignore"] = [_ignored(self.model, name) for name in config.ignore]
        examples = size if config.keep.per_batch else 2  # as the report times it
        options = self._options | {"distill": config.distill}
        if config.repair is None and not self.schedule.pruning:
            options["repair"] = True
        self.pruner = Pruner(self.wrapped, self.optimizer, self.batches.example(examples), **options)
        self.pruner.__enter__()  # refuses an unreachable target before any training
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PruneWarning)
            self.pruner.close()
        process.say(
            f"There are {len(data.train):,} images to train on, and {len(data.held_out):,} to evaluate on "
            f"({data.held_out_from}).\nThe {len(data.classes)} classes are, in order, {some(data.classes, 12)}."
        )
        process.say(note)

    def train(self, after_step: Callable[[], None]) -> None:
        training, *later = self.schedule.phases
        self.optimizer.param_groups[0].update(lr=1.0, initial_lr=1.0)  # the schedule gives whole rates
        self.scheduler = lr_scheduler.LambdaLR(self.optimizer, self.schedule.rate, self.step - 1)
        self._phase(*training, after_step)
        if self.step == self.schedule.dense and not self.pruner.history:
            self.dense_model.load_state_dict(self.model.state_dict())
            if not self.schedule.pruning:
                self._prune_at_once()
                after_step()
        with self.pruner:
            for phase in later:
                self._phase(*phase, after_step)

    def _prune_at_once(self) -> None:
        batches = list(self.batches.sample(self.config.calibration or CALIBRATION_IMAGES, self.batches.batch_size))
        images = sum(len(labels) for _, labels in batches)
        self.process.say(f"Pruning at once, from {images:,} training images.")
        torch.manual_seed(derived_seed(self.config.seed, self.step))
        prune_at_once(self.wrapped, self.pruner, batches, label_loss, True, self.config.refine)
        self.reconstruction = {"images": images, "steps": Inspection(self.pruner).run()["refinement_steps"]}
        if self.schedule.tuning:
            self.reconstruction["accuracy"] = accuracy(self.model, self.batches)

    def _phase(self, name: str, steps: range, after_step: Callable[[], None]) -> None:
        self.wrapped.train()
        left = range(max(steps.start, self.step), steps.stop)
        hidden, done = not left or self.process.rank > 0, len(steps) - len(left)
        bar = tqdm(left, f"{name:11}", len(steps), initial=done, unit="step", disable=hidden, mininterval=1)
        batches = self.batches.training_batches(left, self.process.rank, self.process.ranks)
        for step, (x, y) in zip(bar, batches, strict=False):
            loss = self._step(step, x, y)
            if step >= self.schedule.dense:
                self.pruner.prune_every(self.schedule.period)
            if step % 20 == 0 or step == steps[-1]:
                if not math.isfinite(loss.item()):
                    raise PruneError(f"The loss is {loss.item()} at step {step}. Lower --lr or --finetune-lr.")
                if step >= self.schedule.dense:
                    self.losses.append((step + 1 - self.schedule.dense, loss.item()))
                size = f", {self.pruner.history[-1].macs:,} MACs" if self.pruner.history else ""
                bar.set_postfix_str(f"loss {loss.item():.3f}{size}", refresh=False)
            self.step = step + 1
            after_step()

    def _step(self, step: int, x: Tensor, y: Tensor) -> Tensor:
        torch.manual_seed(derived_seed(self.config.seed, step, self.process.rank))
        self.optimizer.zero_grad()
        logits = heads(self.wrapped(x))
        loss, *auxiliary = (F.cross_entropy(head, y) for head in logits)
        if self.config.distill and step >= self.schedule.dense:
            loss = loss + self.pruner.distillation_loss(x)
        (loss + AUXILIARY_WEIGHT * sum(auxiliary)).backward()
        self.optimizer.step()
        self.scheduler.step()
        return loss.detach()

    def report(self) -> dict[str, Any]:
        batches, schedule, one = self.batches, self.schedule, self.batches.example(1)
        models = {"dense": self.dense_model.to(batches.device), "pruned": self.model}
        latencies = latencies_ms(list(models.values()), batches.example(batches.batch_size))
        sizes = {
            name: {"accuracy": accuracy(model, batches), **count(model, one)._asdict(), "latency_ms": latency}
            for (name, model), latency in zip(models.items(), latencies, strict=True)
        }
        mean, deviation = batches.statistics
        run = Inspection(self.pruner).run()
        return sizes | {
            "settings": self.config.plain() | {"device": str(batches.device), "batch_size": batches.batch_size},
            "input": {"shape": list(one.shape[1:]), "mean": mean, "std": deviation},
            "data": batches.data.plain(),
            "training": {
                "dense_steps": schedule.dense,
                "extra_steps": schedule.pruning + schedule.tuning,
                "reconstruction": self.reconstruction,
            },
            "groups": run["groups"],
            "history": run["history"],
            "metrics": {"training loss": self.losses},
            "inspection": self._inspection(),
            "torch": str(torch.__version__),
        }

    def _inspection(self) -> dict[str, Any]:
        try:
            found = inspect_dense(self.dense_model, self.batches, self._options)
            json.dumps(found, allow_nan=False)
        except (PruneError, ValueError) as error:  # no reason to lose a finished run
            warn(f"The report will lack the dense model's ranking: {error}")
            return {}
        return found


def _ignored(model: nn.Module, name: str) -> Any:
    """A type of layer in the model, or else the name of a group or module."""
    modules = dict(model.named_modules())
    kinds = {kind.__name__: kind for module in modules.values() for kind in type(module).__mro__}
    return name if name in modules else kinds.get(name.removeprefix("torch.").removeprefix("nn."), name)
