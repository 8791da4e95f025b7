"""Prune under Hugging Face's Trainer."""

from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from torch import nn

from ..errors import positive_integer
from ..pruner import Pruner
from ..runtime.wrappers import Wrappers
from ..surgery.checkpoints import read_weights
from ..surgery.folders import holds_adapters_alone
from ..surgery.journal import transaction
from ..surgery.loading import load_state_dict
from ..utils import map_tensors, require
from ..utils.files import write_atomically

_Callback: Any = require("transformers", "huggingface").TrainerCallback
_KEY = "prunekit"


class PruningCallback(_Callback):
    """Prunes under Hugging Face's Trainer, and logs each event. The pruner is `.pruner` once training starts.

    Args:
        trainer: The trainer, since callbacks are shown neither its wrapped model nor its scaler.
        example: A batch as the model takes it. It is moved to the model's device.
        every: How many optimizer steps lie between two prunes.
        **options: Those of `pk.Pruner`. With `distill=True`, the distillation loss is added to the model's.

    Raises:
        PruneError: If `every` is no positive whole number. The options are checked when training starts.

    Examples:
        >>> from prunekit.integrations.huggingface import PruningCallback
        >>> def prune_under(trainer):
        ...     trainer.add_callback(PruningCallback(trainer, x, every=30, keep=pk.Macs(0.5)))
    """

    def __init__(self, trainer: Any, example: Any, every: int, **options: Any) -> None:
        self.pruner: Pruner | None = None
        self._trainer, self._example, self._options = trainer, example, options
        self._every = positive_integer("every", every)
        # The Trainer loads weights outside any event, and takes their shapes and names to be those of its model.
        trainer._load_from_checkpoint = partial(_load_checkpoint, trainer)
        trainer._load_best_model = partial(_load_best, trainer)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = self._trainer
        if emptied := [p for p in trainer.model.parameters() if p.requires_grad and not p.numel()]:
            with transaction(Wrappers(trainer.model_wrapped)) as journal:
                for parameter in emptied:
                    journal.assign(parameter, "requires_grad", False)
        example = map_tensors(lambda tensor: tensor.to(args.device), self._example)
        options = {"scaler": trainer.accelerator.scaler, **self._options}
        self.pruner = Pruner(trainer.model_wrapped, trainer.optimizer, example, **options)
        self._teacher_file: Path | None = None
        if saved := state.stateful_callbacks.get(_KEY):
            if path := saved.get("distillation", {}).get("teacher"):
                if (here := Path(args.output_dir, Path(path).name).absolute()).exists():  # the folder may have moved
                    path = self._teacher_file = here
                saved = saved | {"distillation": saved["distillation"] | {"teacher": read_weights(path)}}
            self.pruner.load_state_dict(saved)
        self.pruner.__enter__()
        if self.pruner._distiller:
            self._compute_loss = getattr(trainer.compute_loss, "plain", trainer.compute_loss)
            trainer.compute_loss = partial(self._taught_loss)
            trainer.compute_loss.plain = self._compute_loss

    def _taught_loss(self, model: nn.Module, inputs: Any, return_outputs: bool = False, **options: Any) -> Any:
        result, trainer = self._compute_loss(model, inputs, return_outputs=return_outputs, **options), self._trainer
        if return_outputs or not model.training or not self.pruner:
            return result
        with trainer.accelerator.autocast():
            term = self.pruner.distillation_loss(None)
        # Given the number of items, the loss is already a share of the accumulated step's, and is not divided again.
        counted = options.get("num_items_in_batch") is not None
        shared = (trainer.model_accepts_loss_kwargs and counted) or trainer.compute_loss_func
        return result + term / (trainer.current_gradient_accumulation_steps if shared else 1)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        event = self.pruner and self.pruner.prune_every(self._every)
        if event or (self.pruner and self.pruner._submodel.settings.keep and not self.pruner.done):
            # A larger model is no candidate for the best one, and no reason to stop early.
            state.best_metric = state.best_model_checkpoint = state.best_global_step = None
        if event:
            should_log = control.should_log  # logging clears it, and the loss is still to be logged
            self._trainer.log(event.metrics())
            control.should_log = should_log
        self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """A checkpoint may follow, and takes trainer_state.json with it."""
        if self.pruner and (control.should_save or control.should_evaluate):
            self.pruner._calibrator.share_inputs()  # every rank comes here, and one of them saves
            saved = state.stateful_callbacks[_KEY] = self.pruner.state_dict()
            if teacher := saved.get("distillation", {}).get("teacher"):  # too large for JSON, and never changes
                if self._teacher_file is None:
                    # Checkpoints of an earlier run in this folder keep their own teacher.
                    self._teacher_file = Path(args.output_dir, f"prunekit-teacher-{uuid4().hex[:8]}.pt").absolute()
                    if args.should_save:
                        self._teacher_file.parent.mkdir(parents=True, exist_ok=True)
                        write_atomically(self._teacher_file, partial(torch.save, teacher))
                saved["distillation"]["teacher"] = str(self._teacher_file)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.pruner:
            self.pruner.close()
        if hasattr(self._trainer.compute_loss, "plain"):
            self._trainer.compute_loss = self._compute_loss


def _is_own_to_load(trainer: Any, folder: str) -> bool:
    """Adapters alone are from before the first prune."""
    return not trainer.is_fsdp_enabled and not holds_adapters_alone(Path(folder))


def _load_checkpoint(trainer: Any, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
    if _is_own_to_load(trainer, resume_from_checkpoint):
        model = trainer.model if model is None else model
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        load_state_dict(model, resume_from_checkpoint)
        for parameter in trainable:  # those of removed blocks keep their places in the optimizer that is built next
            parameter.requires_grad_()
    else:
        type(trainer)._load_from_checkpoint(trainer, resume_from_checkpoint, model)


def _load_best(trainer: Any) -> None:
    if _is_own_to_load(trainer, folder := trainer.state.best_model_checkpoint):
        load_state_dict(trainer.model, folder)
    else:
        type(trainer)._load_best_model(trainer)
