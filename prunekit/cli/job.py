"""The model, optimizer and pruner of a run, and its training loop."""

import copy
import json
import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from ..errors import PruneError, PruneWarning, some, warn
from ..graph.tracing.profiling import count
from ..pruner import Pruner
from ..pruner.inspection import Inspection
from ..pruner.oneshot import prune_at_once
from ..reporting.comparison import NOTABLE_LOSS
from ..runtime import map_tensors
from .assessment import assess
from .batches import Batches, derived_seed
from .config import CALIBRATION_IMAGES, Config
from .launch import Process
from .measuring import accuracy, inspect_dense, latencies_ms
from .schedule import Schedule
from .setup import Start
from .training import Trainer


class Diverged(PruneError):
    """Training gave numbers that are not finite. Resuming would give them again."""


class Job:
    def __init__(self, config: Config, start: Start, process: Process, resumes: bool) -> None:
        self.config, self.process = config, process
        self.model, self.batches, self.digest, data = start.model, start.batches, start.digest, start.batches.data
        self.step = 0
        self.losses: list[tuple[int, float]] = []  # by step, from when pruning began
        self.reconstruction: dict[str, float] = {}  # its images and steps, and the accuracy after it
        self.untuned: dict[str, Any] = {}  # the reconstructed weights, in case fine-tuning harms them
        if (size := self.batches.batch_size) < 2 * process.ranks:
            raise PruneError(f"A batch of {size} is too small for {process.ranks} processes. Use fewer.")
        note = assess(self.model, self.batches, config) if start.trained and not resumes else ""
        if ":" in config.model and config.trained is None and not start.trained:
            note = f"{config.model} starts with random weights, so it is taken for untrained."
        config.complete(start.trained)
        self.schedule = Schedule(config, self.batches.steps_an_epoch)
        self.extra_steps = self.schedule.pruning + self.schedule.tuning
        self.dense_model = copy.deepcopy(self.model).cpu()
        self.trainer = Trainer(self.model, self.batches, config, self.schedule, process)
        self.wrapped, self.optimizer = self.trainer.wrapped, self.trainer.optimizer
        names = ("keep", "rounds", "score", "allocation", "round_to", "min_channels", "repair", "blocks")
        self._options = {name: getattr(config, name) for name in names}
        self._options["ignore"] = [_ignored(self.model, name) for name in config.ignore]
        examples = size if config.keep.per_batch else 2  # as the report times it
        options: dict[str, Any] = self._options | {"distill": config.distill is not False}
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
        self._phase(*training, after_step)
        if self.step == self.schedule.dense and not self.pruner.history:
            if self.schedule.dense:
                self._end_training()
            self.dense_model.load_state_dict(self.model.state_dict())
            if not self.schedule.pruning:
                self._prune_at_once()
                after_step()
        if self.config.distill is None:
            self.config.distill = self._teacher_leads()
        with warnings.catch_warnings(), self.pruner:
            if not self.config.distill:  # the pruner got its teacher before the trial declined it
                warnings.filterwarnings("ignore", "Nothing was distilled", PruneWarning)
            for phase in later:
                self._phase(*phase, after_step)
        if self.extra_steps:
            self._end_training()
        if self.untuned:
            self._undo_harmful_tuning()

    def _end_training(self) -> None:
        if not all(parameter.isfinite().all() for parameter in self.model.parameters()):
            raise Diverged(f"The weights are not finite after step {self.step}. Lower --lr or --finetune-lr.")
        self.trainer.measure_norms()

    def _prune_at_once(self) -> None:
        batches = list(self.batches.sample(self.config.calibration or CALIBRATION_IMAGES))
        images = sum(len(labels) for _, labels in batches)
        self.process.say(f"Pruning at once, from {images:,} training images.")
        torch.manual_seed(derived_seed(self.config.seed, self.step))
        loss = self.batches.logits.label_loss
        prune_at_once(self.wrapped, self.pruner.engine, batches, loss, True, self.config.refine)
        self.reconstruction = {"images": images, "steps": self.pruner.engine.refinement_steps}
        if self.schedule.tuning:
            self.reconstruction["accuracy"] = accuracy(self.model, self.batches)
            self.untuned = _on_host(self.model)

    def _validation(self) -> Batches:
        """The run's choices are made on a tenth of the training images, so that they cannot flatter its report."""
        data = self.batches.data
        if len(data.train) == len(data.classes):  # one image of each class leaves none to spare
            return replace(self.batches, data=replace(data, held_out=data.train))
        return replace(self.batches, data=data.for_validation())

    def _teacher_leads(self) -> bool:
        """Distillation holds a model near its teacher. That helps, unless the labels alone lead beyond the teacher."""
        validation = self._validation()
        teacher = accuracy(self.dense_model.to(validation.device), validation)
        self.dense_model.cpu()
        if self.process.agree(teacher + NOTABLE_LOSS >= 1):  # no trial could win
            return True
        steps = range(self.schedule.dense, self.schedule.dense + self.extra_steps)
        student = accuracy(self.trainer.trial(validation, steps), validation)
        leads = self.process.agree(student <= teacher + NOTABLE_LOSS)
        self.process.say(
            f"On {len(validation.data.held_out):,} validation images, the dense model gets {teacher:.1%} and a trial "
            f"on the labels alone {student:.1%}, so the run {'distills' if leads else 'does not distill'}."
        )
        return leads

    def _undo_harmful_tuning(self) -> None:
        validation, tuned = self._validation(), _on_host(self.model)
        after = accuracy(self.model, validation)
        self.model.load_state_dict(self.untuned)
        before = accuracy(self.model, validation)
        if before - after <= max(NOTABLE_LOSS, 2 * math.sqrt(after * (1 - after) / len(validation.data.held_out))):
            self.model.load_state_dict(tuned)
            return
        self.extra_steps = 0
        warn(
            f"Fine-tuning lowered the accuracy on training images from {before:.1%} to {after:.1%}, so the run keeps "
            "the weights from before it. Try a lower --finetune-lr."
        )

    def _phase(self, name: str, steps: range, after_step: Callable[[], None]) -> None:
        self.wrapped.train()
        left = range(max(steps.start, self.step), steps.stop)
        hidden, done = not left or self.process.rank > 0, len(steps) - len(left)
        bar = tqdm(left, f"{name:11}", len(steps), initial=done, unit="step", disable=hidden, mininterval=1)
        distills = self.config.distill and steps.start >= self.schedule.dense
        for step, (x, y) in zip(bar, self.trainer.batches_of(left), strict=True):
            loss = self.trainer.step(step, x, y, self.pruner.distillation_loss if distills else None)
            if step >= self.schedule.dense:
                self.pruner.prune_every(self.schedule.period)
            if step % 20 == 0 or step == steps[-1]:
                if not math.isfinite(loss.item()):
                    raise Diverged(f"The loss is {loss.item()} at step {step}. Lower --lr or --finetune-lr.")
                if step >= self.schedule.dense:
                    self.losses.append((step + 1 - self.schedule.dense, loss.item()))
                size = f", {self.pruner.history[-1].macs:,} MACs" if self.pruner.history else ""
                bar.set_postfix_str(f"loss {loss.item():.3f}{size}", refresh=False)
            self.step = step + 1
            after_step()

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
            "weights_digest": self.digest,
            "training": {
                "dense_steps": schedule.dense,
                "extra_steps": self.extra_steps,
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


def _on_host(model: nn.Module) -> dict[str, Any]:
    return map_tensors(lambda tensor: tensor.to("cpu", copy=True), model.state_dict())


def _ignored(model: nn.Module, name: str) -> Any:
    """A type of layer in the model, or else the name of a group or module."""
    modules = dict(model.named_modules())
    kinds = {kind.__name__: kind for module in modules.values() for kind in type(module).__mro__}
    return name if name in modules else kinds.get(name.removeprefix("torch.").removeprefix("nn."), name)
