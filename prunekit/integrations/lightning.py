"""The callback that prunes under a Lightning Trainer.

It opens a `Pruner` when training starts, and calls `prune_every` after each optimizer step. The rest lets Lightning
load pruned checkpoints, and keeps `ModelCheckpoint` and `EarlyStopping` from comparing models of different sizes.
"""

import math
import sys
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import PruneError, positive_integer
from ..pruner import Pruner
from ..runtime import is_a, map_tensors, require
from ..surgery.followers import as_list
from .best_model import is_short_of_target
from .loading import resize_on_load

# Lightning comes under two names, and a Trainer takes only callbacks of its own.
_NAMES = ["lightning.pytorch", "pytorch_lightning"]
_PACKAGES = [name for name in _NAMES if name in sys.modules] or _NAMES[:1]
_Callback: Any = type("_Callback", tuple(require(name, "lightning").Callback for name in _PACKAGES), {})


class PruningCallback(_Callback):
    """Prunes under a Lightning Trainer, and logs each event. The pruner is `.pruner` once training starts.

    `ModelCheckpoint` and `EarlyStopping` compare only models that meet the target. The copies that `WeightAveraging`
    and `StochasticWeightAveraging` keep shrink with the model.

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
        self._state_to_resume: dict[str, Any] = {}
        self._step = 0
        self._load_hooks = ExitStack()
        self._thresholds: dict[Any, float] = {}  # EarlyStopping's thresholds, set aside until the target is met
        self._stale_metrics: dict[str, Tensor] = {}  # the metrics that were logged before the last prune

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if stage == "fit" and is_a(trainer.strategy.launcher, "_MultiProcessingLauncher"):
            raise PruneError(
                "Under ddp_spawn, ddp_fork and ddp_notebook, Lightning ends by loading the weights into the dense "
                "model of the first process, where pruned ones do not fit. Use strategy='ddp' in a script."
            )
        if self.pruner and not _is_same_model(self.pruner, module):
            self.pruner, self._state_to_resume = None, {}
        # The weights are loaded before any callback sees the checkpoint. An average that a later callback makes is a
        # copy of the module, and so has the hook too.
        self._load_hooks.close()
        for model in (module, *_averaged_models(trainer)):
            self._load_hooks.enter_context(resize_on_load(model))

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self._load_hooks.close()

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._load_hooks.close()
        example = map_tensors(lambda tensor: tensor.to(module.device), self._example)
        example = map_tensors(trainer.precision_plugin.convert_input, example)
        options = {"scaler": getattr(trainer.precision_plugin, "scaler", None), **self._options}
        options["followers"] = [*as_list(options.get("followers")), *_averaged_models(trainer)]
        pruner = Pruner(trainer.strategy.model, trainer.optimizers, example, **options)
        if state := self.state_dict():
            pruner.load_state_dict(state)
        self.pruner, self._state_to_resume = pruner.__enter__(), {}
        self._step, self._stale_metrics = trainer.global_step, {}
        self._suspend_monitors(trainer)

    def on_before_backward(self, trainer: Any, module: Any, loss: Tensor) -> None:
        if self.pruner and self.pruner.engine.distiller:
            with trainer.precision_plugin.forward_context():
                term = self.pruner.distillation_loss(None) / trainer.accumulate_grad_batches
            scaler = getattr(trainer.precision_plugin, "scaler", None)  # it has scaled the loss already
            loss.add_(scaler.scale(term) if scaler else term)

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        # Gradients may still accumulate. StochasticWeightAveraging's last epoch only updates the batch norms.
        if self.pruner and trainer.global_step != self._step and not trainer.fit_loop._skip_backward:
            self._step = trainer.global_step
            if event := self.pruner.prune_every(self._every):
                for logger in trainer.loggers:
                    logger.log_metrics(event.metrics(), step=trainer.global_step)
                self._stale_metrics = dict(trainer.callback_metrics)
                for callback in _monitors(trainer):
                    _forget_scores(callback)
                    if is_a(callback, "ModelCheckpoint"):
                        callback.best_model_path = ""
        self._suspend_monitors(trainer)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        if self._is_open:
            self._suspend_monitors(trainer)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._restore_thresholds()
        if self.pruner:
            self.pruner.close()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._load_hooks.close()
        self._restore_thresholds()
        if self.pruner:
            self.pruner.__exit__(type(exception))

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        """Gather the recent inputs of all ranks. Every rank runs this hook, though only one of them saves."""
        if self.pruner and trainer.world_size > 1 and self.state_key in checkpoint.get("callbacks", ()):
            self.pruner.engine.calibrator.share_for_saving()
            checkpoint["callbacks"][self.state_key] = self.state_dict()

    def state_dict(self) -> dict[str, Any]:
        return self._state_to_resume or (self.pruner.state_dict() if self.pruner else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.pruner and self._is_open:  # a tuner has tried some steps, and takes them back
            self.pruner.load_state_dict(state)
        else:
            self._state_to_resume = state

    @property
    def _is_open(self) -> bool:
        return bool(self.pruner and self.pruner.schedule.phase.is_open)

    def _suspend_monitors(self, trainer: Any) -> None:
        """Keep the metric of a larger model from choosing the best checkpoint or stopping the run."""
        is_short = is_short_of_target(self.pruner)
        self._restore_thresholds()
        for callback in _monitors(trainer):
            stale = self._stale_metrics.get(callback.monitor)
            if is_short or (stale is not None and stale is trainer.callback_metrics.get(callback.monitor)):
                _forget_scores(callback)
            if is_short and is_a(callback, "EarlyStopping"):
                self._thresholds[callback], callback.stopping_threshold = callback.stopping_threshold, None

    def _restore_thresholds(self) -> None:
        while self._thresholds:
            callback, threshold = self._thresholds.popitem()
            callback.stopping_threshold = threshold


def _is_same_model(pruner: Pruner, module: nn.Module) -> bool:
    """Whether this is the pruner's model, or one loaded from it. A new one, as for the next fold, starts afresh."""
    shapes = [[parameter.shape for parameter in model.parameters()] for model in (pruner.engine.model, module)]
    return pruner.engine.model is module or (bool(pruner.history) and shapes[0] == shapes[1])


def _averaged_models(trainer: Any) -> list[nn.Module]:
    callbacks = [x for x in trainer.callbacks if is_a(x, "WeightAveraging") or is_a(x, "StochasticWeightAveraging")]
    return [callback._average_model for callback in callbacks if callback._average_model is not None]


def _monitors(trainer: Any) -> list[Any]:
    return [x for x in trainer.callbacks if (is_a(x, "ModelCheckpoint") or is_a(x, "EarlyStopping")) and x.monitor]


def _forget_scores(callback: Any) -> None:
    """Reset a callback's best score. Saved checkpoints get the worst score, so that later ones replace their files."""
    worst = torch.tensor(math.inf if callback.mode == "min" else -math.inf, device="cpu")
    if is_a(callback, "EarlyStopping"):
        callback.best_score, callback.wait_count = worst, 0
    else:
        callback.best_k_models = dict.fromkeys(callback.best_k_models, worst)
        callback.kth_value, callback.best_model_score = worst, None
