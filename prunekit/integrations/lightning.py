"""Prune under a Lightning Trainer."""

import sys
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from ..errors import positive_integer
from ..pruner import Pruner
from ..surgery.loading import resize_on_load
from ..utils import map_tensors, require

# Lightning comes under two names, and a Trainer takes only callbacks of its own.
_NAMES = ["lightning.pytorch", "pytorch_lightning"]
_PACKAGES = [name for name in _NAMES if name in sys.modules] or _NAMES[:1]
_Callback: Any = type("_Callback", tuple(require(name, "lightning").Callback for name in _PACKAGES), {})


class PruningCallback(_Callback):
    """Prunes under a Lightning Trainer, and logs each event. The pruner is `.pruner` once training starts.

    Args:
        example: A batch as the model takes it. It is moved to the model's device.
        every: How many optimizer steps lie between two prunes.
        **options: Those of `pk.Pruner`. With `distill=True`, the distillation loss is added to yours.

    Raises:
        PruneError: If `every` is no positive whole number. The options are checked when training starts.

    Examples:
        >>> from prunekit.integrations.lightning import PruningCallback
        >>> callbacks = [PruningCallback(x, every=30, keep=pk.Macs(0.5))]
    """

    def __init__(self, example: Any, every: int, **options: Any) -> None:
        self.pruner: Pruner | None = None
        self._example, self._every, self._options = example, positive_integer("every", every), options
        self._saved: dict[str, Any] = {}
        self._step = 0
        self._resizing = ExitStack()

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        # The weights are loaded before any callback sees the checkpoint.
        self._resizing.close()
        self._resizing.enter_context(resize_on_load(module))

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self._resizing.close()

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._resizing.close()
        state, self._saved = self.state_dict(), {}
        example = map_tensors(lambda tensor: tensor.to(module.device), self._example)
        example = trainer.precision_plugin.convert_input(example)
        options = {"scaler": getattr(trainer.precision_plugin, "scaler", None), **self._options}
        self.pruner = Pruner(trainer.strategy.model, trainer.optimizers, example, **options)
        if state:
            self.pruner.load_state_dict(state)
        self.pruner.__enter__()
        self._step = trainer.global_step

    def on_before_backward(self, trainer: Any, module: Any, loss: Tensor) -> None:
        if self.pruner and self.pruner._distiller:
            with trainer.precision_plugin.forward_context():
                term = self.pruner.distillation_loss(None) / trainer.accumulate_grad_batches
            scaler = getattr(trainer.precision_plugin, "scaler", None)  # it has scaled the loss already
            loss.add_(scaler.scale(term) if scaler else term)

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        if self.pruner and trainer.global_step != self._step:  # not while gradients accumulate
            self._step = trainer.global_step
            if event := self.pruner.prune_every(self._every):
                for logger in trainer.loggers:
                    logger.log_metrics(event.metrics(), step=trainer.global_step)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        if self.pruner:
            self.pruner.close()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._resizing.close()
        if self.pruner:
            self.pruner.__exit__(type(exception))

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        """Every rank comes here, and one of them saves."""
        if self.pruner and trainer.world_size > 1 and self.state_key in checkpoint.get("callbacks", ()):
            self.pruner._calibrator.share_inputs()
            checkpoint["callbacks"][self.state_key] = self.state_dict()

    def state_dict(self) -> dict[str, Any]:
        return self._saved or (self.pruner.state_dict() if self.pruner else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state
