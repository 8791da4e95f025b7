"""The callback that prunes under Hugging Face's Trainer.

It opens a `Pruner` when training starts, and calls `prune_every` after each optimizer step. It also wraps the Trainer's
saving and loading, so that each checkpoint holds the pruner's state, and the model shrinks to fit one that is loaded.
"""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor, nn

from ...errors import PruneError, positive_integer
from ...pruner import Pruner
from ...runtime import map_tensors, require
from ...runtime.files import write_atomically
from ...runtime.wrappers import Wrappers
from ...surgery.journal import transaction
from ...surgery.loading.weight_files import read_weights
from ..best_model import is_short_of_target
from ..loading import load_state_dict
from .checkpoints import holds_adapters_alone

_Callback: Any = require("transformers", "huggingface").TrainerCallback
_KEY = "prunekit"  # of the pruner's state in trainer_state.json
# The places in that state that hold a dense model's tensors, by the name of the file that they go to.
_TENSORS = {"teacher": ("distillation", "teacher"), "dense": ("refinement", "tensors")}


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
        self._step, self._is_within_step = 0, False
        self._files: dict[str, Path] = {}
        self._optimizer_state: dict[Tensor, Any] = {}
        self._pruned_checkpoint: str | None = None  # the folder that the model shrank to fit, if any
        # The Trainer saves and loads outside any event, so these methods are wrapped.
        wrappers: dict[str, Callable[..., None]] = {
            "_save_checkpoint": self._save,
            "save_state": self._save,
            "_load_from_checkpoint": self._load_checkpoint,
            "_load_best_model": self._load_best,
        }
        for name, wrapper in wrappers.items():
            setattr(trainer, name, partial(wrapper, getattr(trainer, name)))

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer, saved = self._trainer, self._state_to_continue()
        self._detach()
        self._pruned_checkpoint = None
        # Freeze removed blocks again: `_load_checkpoint` left them trainable, to keep their places in the optimizer.
        if emptied := [p for p in trainer.model.parameters() if p.requires_grad and not p.numel()]:
            with transaction(Wrappers(trainer.model_wrapped)) as journal:
                for parameter in emptied:
                    journal.assign(parameter, "requires_grad", False)
        example = map_tensors(lambda tensor: tensor.to(args.device), self._example)
        options = {"scaler": trainer.accelerator.scaler, **self._options}
        pruner = Pruner(trainer.model_wrapped, trainer.optimizer, example, **options)
        if saved:
            pruner.load_state_dict(saved)
        self.pruner = pruner.__enter__()
        self._step, self._is_within_step, self._optimizer_state = state.global_step, False, trainer.optimizer.state
        if pruner.engine.distiller:
            trainer.accelerator.backward = partial(self._backward_with_distillation, trainer.accelerator.backward)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_within_step = True

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._count_step()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.pruner:
            self.pruner.close()
        self._detach()

    def _detach(self) -> None:
        """Take the hooks off with no warning. The Trainer tells no callback when an error ends its loop."""
        if self.pruner:
            self.pruner.__exit__(Exception)
        backward = self._trainer.accelerator.backward
        if isinstance(backward, partial) and backward.func == self._backward_with_distillation:
            self._trainer.accelerator.backward = backward.args[0]

    def _state_to_continue(self) -> dict[str, Any] | None:
        """The pruner's state that belongs to the model's present weights."""
        trainer = self._trainer
        saved = trainer.state.stateful_callbacks.get(_KEY)
        if self.pruner and self.pruner.engine.model is Wrappers(trainer.model).model:
            # The loop starts again with the weights as they are: auto_find_batch_size, or another call of train().
            present = self._pruner_state()
            if trainer.state.global_step and present["params"] != (saved or {}).get("params"):
                # The Trainer has reloaded its checkpoint except for the weights, which have shrunk since.
                trainer.optimizer.state.update(self._optimizer_state)
                _forget_best(trainer.state)
            return present
        self._files = {}
        if not saved and self._pruned_checkpoint:
            raise PruneError(
                f"{self._pruned_checkpoint} holds a pruned model but no pruner's state, so it would be pruned twice. "
                "Resume from another checkpoint, or leave out the callback to train it at its present widths."
            )
        for name, (section, key) in _TENSORS.items():
            if saved and (path := saved.get(section, {}).get(key)):
                here = Path(trainer.args.output_dir, Path(path).name).absolute()
                if here.exists():  # the folder may have moved
                    path = self._files[name] = here
                saved = saved | {section: saved[section] | {key: read_weights(path)}}
        return saved

    def _pruner_state(self) -> dict[str, Any]:
        """Within a step the scores are incomplete, so the state is taken from a copy of the pruner, which has none."""
        assert self.pruner
        return (copy.copy(self.pruner) if self._is_within_step else self.pruner).state_dict()

    def _backward_with_distillation(self, backward: Callable[..., None], loss: Tensor, **options: Any) -> None:
        """Add the distillation loss. The Trainer has already divided its own by the accumulated batches."""
        assert self.pruner
        with self._trainer.accelerator.autocast():
            term = self.pruner.distillation_loss(None)
        backward(loss + term / self._trainer.current_gradient_accumulation_steps, **options)

    def _count_step(self) -> None:
        """Call `prune_every` once for each optimizer step. `_save` calls this too, as it may precede `on_step_end`."""
        state, control = self._trainer.state, self._trainer.control
        if not self.pruner or not self.pruner.schedule.phase.is_open or state.global_step == self._step:
            return
        self._step, self._is_within_step = state.global_step, False
        event = self.pruner.prune_every(self._every)
        if event or is_short_of_target(self.pruner):
            _forget_best(state)
        if event:
            should_log = control.should_log  # logging clears it, and the loss is still to be logged
            self._trainer.log(event.metrics())
            control.should_log = should_log

    def _save(self, save: Callable[..., None], *arguments: Any, **options: Any) -> None:
        """Put the pruner's state into trainer_state.json, whoever asked for that to be written."""
        trainer = self._trainer
        if self.pruner:
            self._count_step()
            if trainer.control.should_save and not self._is_within_step:  # then every rank comes here
                self.pruner.engine.calibrator.share_for_saving()
            saved = trainer.state.stateful_callbacks[_KEY] = self._pruner_state()
            for name, (section, key) in _TENSORS.items():
                if tensors := saved.get(section, {}).get(key):
                    saved[section][key] = str(self._store(name, tensors))
        save(*arguments, **options)

    def _store(self, name: str, tensors: dict[str, Tensor]) -> Path:
        """Write tensors to a file that a run's checkpoints share: they are too large for JSON, and never change."""
        args = self._trainer.args
        if name not in self._files:
            path = Path(args.output_dir, f"prunekit-{name}-{uuid4().hex[:8]}.pt").absolute()
            if args.should_save:
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, partial(torch.save, tensors))
            self._files[name] = path
        return self._files[name]

    def _load_checkpoint(
        self, load: Callable[..., None], resume_from_checkpoint: str, model: nn.Module | None = None
    ) -> None:
        self._detach()
        self._pruned_checkpoint = None
        if self._may_need_resizing(resume_from_checkpoint):
            model = self._trainer.model if model is None else model
            before = {parameter: (parameter.shape, parameter.requires_grad) for parameter in model.parameters()}
            load_state_dict(model, resume_from_checkpoint)
            for parameter, (shape, was_trainable) in before.items():
                parameter.requires_grad_(was_trainable)  # the optimizer, which is built next, must hold the same ones
                if parameter.shape != shape:
                    self._pruned_checkpoint = resume_from_checkpoint
        else:
            load(resume_from_checkpoint, model)
        self.pruner = None

    def _load_best(self, load: Callable[[], None]) -> None:
        if self._may_need_resizing(folder := self._trainer.state.best_model_checkpoint):
            load_state_dict(self._trainer.model, folder)
        else:
            load()

    def _may_need_resizing(self, folder: str) -> bool:
        """Whether prunekit must load this checkpoint. One that holds only adapters is from before the first prune."""
        return not self._trainer.is_fsdp_enabled and not holds_adapters_alone(Path(folder))


def _forget_best(state: Any) -> None:
    """A larger model is no candidate for the best one, and no reason to stop early."""
    state.best_metric = state.best_model_checkpoint = state.best_global_step = None
