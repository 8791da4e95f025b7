"""Prune under Hugging Face's Trainer."""

from typing import Any

from ..errors import positive_integer
from ..pruner import Pruner
from ..surgery.loading import resize_on_load
from ..utils import map_tensors, require

_Callback: Any = require("transformers", "huggingface").TrainerCallback
_KEY = "prunekit"


class PruningCallback(_Callback):
    """Prunes under Hugging Face's Trainer, and logs each event. The pruner is `.pruner` once training starts.

    Args:
        trainer: The trainer, since callbacks are shown neither its wrapped model nor its scaler.
        example: A batch as the model takes it. It is moved to the model's device.
        every: How many optimizer steps lie between two prunes.
        **options: Those of `pk.Pruner`.

    Raises:
        PruneError: If `every` is no positive whole number. The options are checked when training starts.

    Example:
        >>> from prunekit.integrations.huggingface import PruningCallback
        >>> def prune_under(trainer):
        ...     trainer.add_callback(PruningCallback(trainer, x, every=30, keep=pk.Macs(0.5)))
    """

    def __init__(self, trainer: Any, example: Any, every: int, **options: Any) -> None:
        self.pruner: Pruner | None = None
        self._trainer, self._example, self._options = trainer, example, options
        self._every = positive_integer("every", every)
        self._resizing = resize_on_load(trainer.model)  # resuming loads the weights before any event

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = self._trainer
        self._resizing.remove()
        example = map_tensors(lambda tensor: tensor.to(args.device), self._example)
        options = {"scaler": trainer.accelerator.scaler, **self._options}
        self.pruner = Pruner(trainer.model_wrapped, trainer.optimizer, example, **options)
        if _KEY in state.stateful_callbacks:
            self.pruner.load_state_dict(state.stateful_callbacks[_KEY])
        self.pruner.__enter__()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.pruner and (event := self.pruner.prune_every(self._every)):
            should_log = control.should_log  # logging clears it, and the loss is still to be logged
            self._trainer.log(event.metrics())
            control.should_log = should_log
        self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """A checkpoint may follow, and takes trainer_state.json with it."""
        if self.pruner and (control.should_save or control.should_evaluate):
            state.stateful_callbacks[_KEY] = self.pruner.state_dict()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.pruner:
            self.pruner.close()
