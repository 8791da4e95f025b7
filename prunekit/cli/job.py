"""The training loop of `prunekit run`: train the dense model, prune it, and fine-tune it.

A trained model is pruned at once and reconstructed, and any other is pruned while it trains. `run` builds a `Job` and
calls `train`. `checkpoints` saves and restores its state, and `measuring` reports on it afterwards.
"""

import copy
import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import PruneError, PruneWarning, warn
from ..pruner import Pruner
from ..pruner.oneshot import first_target, prune_at_once
from ..recovery.calibration import Calibration
from ..reporting.findings import NOTABLE_LOSS
from .config import CALIBRATION_IMAGES, Config
from .data.batches import Batches, derived_seed
from .launch import Process
from .setup import Setup
from .training import Trainer

_PRUNER_FLAGS = ("rounds", "score", "allocation", "round_to", "min_channels", "repair", "blocks")


class Diverged(PruneError):
    """Training gave numbers that are not finite. Resuming would give them again."""


class Job:
    def __init__(self, config: Config, setup: Setup, process: Process) -> None:
        self.config, self.setup, self.process = config, setup, process
        self.model, self.batches = setup.model, setup.batches
        self.dense_model = copy.deepcopy(self.model).cpu()
        self.trainer = Trainer(setup, config, process)
        self.schedule = self.trainer.schedule
        self.step = 0
        self.extra_steps = self.schedule.pruning + self.schedule.tuning  # which the dense model does not get
        self.losses: list[tuple[int, float]] = []  # by step, from when pruning began
        self.reconstruction: dict[str, float] = {}  # its images and steps, and the accuracy after it
        self.untuned: dict[str, Any] = {}  # the reconstructed weights, in case fine-tuning harms them

        self.pruner_options = {name: getattr(config, name) for name in _PRUNER_FLAGS}
        self.keep = config.keep.for_pruning(lambda model: self.accuracy(model, self._validation()))
        self.pruner_options["keep"] = first_target(self.keep)
        self.pruner_options["ignore"] = [_layer_type_or_name(self.model, name) for name in config.ignore]
        options: dict[str, Any] = self.pruner_options | {"distill": config.distill is not False}
        if config.repair is None and not self.schedule.pruning:
            options["repair"] = True
        options |= {"scaler": self.trainer.scaler, "refine": config.refine if self.schedule.pruning else None}
        example = self.batches.example(self.batches.batch_size if config.keep.targets[0].per_batch else 2)
        self.pruner = Pruner(self.trainer.wrapped, self.trainer.optimizer, example, **options)
        self.pruner.__enter__()  # refuses an unreachable target before any training
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PruneWarning)
            self.pruner.close()

    def train(self, after_step: Callable[[], None]) -> None:
        """Take the steps from `self.step` to the end."""
        schedule = self.schedule
        self._run_phase("training", range(schedule.dense), after_step)
        if self.step == schedule.dense and not self.pruner.history:
            if schedule.dense:
                self._end_training()
            self.dense_model.load_state_dict(self.model.state_dict())
            if not schedule.pruning:
                self._prune_at_once()
                after_step()
        if self.config.distill is None:
            self.config.distill = self._should_distill()
        with warnings.catch_warnings(), self.pruner:
            if not self.config.distill:  # the pruner got its teacher before the trial declined it
                warnings.filterwarnings("ignore", "Nothing was distilled", PruneWarning)
            self._run_phase("pruning", range(schedule.dense, schedule.dense + schedule.pruning), after_step)
            self._run_phase("fine-tuning", range(schedule.dense + schedule.pruning, schedule.total), after_step)
        if self.extra_steps:
            self._end_training()
        if self.untuned:
            self._undo_harmful_tuning()

    def _run_phase(self, name: str, steps: range, after_step: Callable[[], None]) -> None:
        self.trainer.wrapped.train()
        is_dense = steps.start < self.schedule.dense
        extra_loss = self.pruner.distillation_loss if self.config.distill and not is_dense else None
        bar = self.trainer.progress(name, steps, self.step)
        for step, (x, y) in bar:
            loss = self.trainer.step(step, x, y, extra_loss)
            if not is_dense:
                self.pruner.prune_every(self.schedule.period)
            if step % 20 == 0 or step == steps[-1]:  # reading the loss waits for the device
                if not math.isfinite(loss.item()):
                    raise Diverged(f"The loss is {loss.item()} at step {step}. Lower --lr or --finetune-lr.")
                if not is_dense:
                    self.losses.append((step + 1 - self.schedule.dense, loss.item()))
                size = f", {self.pruner.history[-1].macs:,} MACs" if self.pruner.history else ""
                bar.set_postfix_str(f"loss {loss.item():.3f}{size}", refresh=False)
            self.step = step + 1
            after_step()

    def _end_training(self) -> None:
        if not all(parameter.isfinite().all() for parameter in self.model.parameters()):
            raise Diverged(f"The weights are not finite after step {self.step}. Lower --lr or --finetune-lr.")
        self.trainer.update_norms()

    def _prune_at_once(self) -> None:
        source = (
            self.batches if self.config.keep.max_drop is None else self._validation()
        )  # the search judges on the rest
        batches = list(source.sample(self.config.calibration or CALIBRATION_IMAGES))
        images = sum(len(labels) for _, labels in batches)
        self.process.print(f"Pruning at once, from {images:,} training images.")
        torch.manual_seed(derived_seed(self.config.seed, self.step))
        engine, loss = self.pruner.engine, self.setup.logits.scoring_loss
        calibration = Calibration.by_loss(self.trainer.wrapped, engine.model, batches, loss)
        prune_at_once(engine, calibration, self.config.refine, None, self.keep)
        self.reconstruction = {"images": images, "steps": self.pruner.engine.refinement_steps}
        if self.schedule.tuning:
            self.reconstruction["accuracy"] = self.accuracy(self.model, self.batches)
            self.untuned = cpu_state_dict(self.model)

    def accuracy(self, model: nn.Module, batches: Batches) -> float:
        predictions, labels = self.setup.logits.predict(model, batches.held_out_batches())
        return int((predictions == labels).sum()) / len(labels)

    def _validation(self) -> Batches:
        """The run's choices are made on a tenth of the training images, so that they cannot flatter its report."""
        data = self.batches.data
        if len(data.train) == len(data.classes):  # one image of each class leaves none to spare
            return replace(self.batches, data=replace(data, held_out=data.train))
        return replace(self.batches, data=data.for_validation())

    def _should_distill(self) -> bool:
        """Distillation holds a model near its teacher. That helps, unless the labels alone lead beyond the teacher."""
        validation = self._validation()
        teacher = self.accuracy(self.dense_model.to(validation.device), validation)
        self.dense_model.cpu()
        if self.process.broadcast(teacher + NOTABLE_LOSS >= 1):  # no trial could win
            return True
        student = self.accuracy(self.trainer.finetune_copy(validation), validation)
        distills = self.process.broadcast(student <= teacher + NOTABLE_LOSS)
        self.process.print(
            f"On {len(validation.data.held_out):,} validation images, the dense model gets {teacher:.1%} and a trial "
            f"on the labels alone {student:.1%}, so the run {'distills' if distills else 'does not distill'}."
        )
        return distills

    def _undo_harmful_tuning(self) -> None:
        validation, tuned = self._validation(), cpu_state_dict(self.model)
        after = self.accuracy(self.model, validation)
        self.model.load_state_dict(self.untuned)
        before = self.accuracy(self.model, validation)
        standard_error = math.sqrt(after * (1 - after) / len(validation.data.held_out))
        tolerated = max(NOTABLE_LOSS, 2 * standard_error)
        if self.config.keep.max_drop is not None:
            dense = (self.pruner.history[-1].closeness or {})["metric"][0]
            tolerated = min(tolerated, max(before - dense + self.config.keep.max_drop, 0))
        if before - after <= tolerated:
            self.model.load_state_dict(tuned)
            return
        self.extra_steps = 0
        warn(
            f"Fine-tuning lowered the accuracy on training images from {before:.1%} to {after:.1%}, so the run keeps "
            "the weights from before it. Try a lower --finetune-lr."
        )


def cpu_state_dict(model: nn.Module) -> dict[str, Any]:
    """Copy the state dict to the CPU, with the contiguous tensors that safetensors needs."""
    state = model.state_dict()
    for key, value in state.items():
        if isinstance(value, Tensor):
            state[key] = value.to("cpu", copy=True, memory_format=torch.contiguous_format)
    return state


def _layer_type_or_name(model: nn.Module, name: str) -> Any:
    """Read a word of --ignore as a type of layer in the model, or else as the name of a group or module."""
    modules = dict(model.named_modules())
    kinds = {kind.__name__: kind for module in modules.values() for kind in type(module).__mro__}
    return name if name in modules else kinds.get(name.removeprefix("torch.").removeprefix("nn."), name)
