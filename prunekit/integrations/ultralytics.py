"""Prune under Ultralytics' trainer. ultralytics is under the AGPL, and only this module imports it.

`attach` replaces `yolo.train` with a function that mixes `_PruningMixin` into the task's trainer. The mixin runs the
`Pruner`, and keeps the trainer from rebuilding a pruned model at the dense widths of its YAML.
"""

import copy
import json
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import PruneError, positive_integer
from ..layers.removed import running_modules
from ..planning.settings import read_options
from ..pruner import Pruner
from ..runtime import find_attribute, require
from ..runtime.files import tensors_from_text, tensors_to_text
from ..surgery.followers import as_list
from .best_model import is_short_of_target

_engine, _utils, _callbacks, _files = (
    require(f"ultralytics.{name}", "ultralytics")
    for name in ("engine.model", "utils", "utils.callbacks", "utils.files")
)

# A checkpoint is the pickled EMA model. prunekit adds only plain data to it, so that it loads without prunekit.
STATE = "prunekit_state"  # the attribute that holds the pruner's state, as JSON
FIRST_LAYER = "prunekit_first_layer"  # the key in the model's YAML that holds the real type of its first layer
# This replaces that type. Plain Ultralytics then fails and quotes it, where it would rebuild and train a dense model.
GUARD = "This model is pruned. Call prunekit.integrations.ultralytics.attach(yolo) before yolo.train()."


def attach(yolo: Any, every: int | None = None, **options: Any) -> None:
    """Make the next `yolo.train(...)` prune. Its pruner is `yolo.trainer.pruner`.

    The model, its EMA and its optimizer shrink together, and `best.pt` is the best model that meets the target.

    Args:
        yolo: An `ultralytics.YOLO`.
        every: How many optimizer steps lie between two prunes. Without it, a pruned checkpoint is trained at its
            present widths, and `resume=True` goes on with the saved settings.
        **options: Those of `pk.Pruner`.

    Raises:
        PruneError: If `yolo` holds no PyTorch model, or an option is invalid. Names of groups, and whether the run is
            long enough for its prunes, are checked when training starts.

    Examples:
        >>> def prune(yolo):
        ...     attach(yolo, every=100, keep=pk.Macs(0.5))
        ...     yolo.train(data="data.yaml", epochs=30)
    """
    if not isinstance(yolo, _engine.Model) or not isinstance(yolo.model, nn.Module):
        given = getattr(yolo, "model_name", type(yolo).__name__)
        raise PruneError(f"attach takes a YOLO that was made from a .pt or .yaml file, not {given}.")
    if every is None and options:
        raise PruneError("attach needs `every`, the number of optimizer steps between two prunes, to use its options.")
    read_options(Pruner, options)
    if options.get("distill") or options.keys() & {"followers", "scaler"}:
        raise PruneError(
            "attach takes no distill, followers or scaler: Ultralytics' trainer has its own. Leave it out."
        )
    ignore = options.get("ignore")
    if not all(isinstance(name, str) for name in (ignore if isinstance(ignore, set) else as_list(ignore))):
        raise PruneError("Ultralytics builds its model anew to train, so `ignore` takes names, such as 'model.0'.")
    yolo.train = partial(_train, yolo, None if every is None else positive_integer("every", every), options)


def _train(yolo: Any, every: int | None, options: dict[str, Any], /, trainer: Any = None, **arguments: Any) -> Any:
    """Stands in for `yolo.train`. Afterwards it leaves `yolo` attached with no options."""
    base, model = trainer or yolo.task_map[yolo.task]["trainer"], yolo.model
    kind = type(base.__name__, (_PruningMixin, base), {"every": every, "options": options, "attached": True})
    loaded = (yolo.ckpt or {}).get("ema") or (yolo.ckpt or {}).get("model")
    if FIRST_LAYER in getattr(loaded, "yaml", ()) and FIRST_LAYER not in model.yaml:
        arguments.setdefault("pretrained", yolo.ckpt_path)  # `YOLO(yaml).load(file)` took only the weights that fit
    try:
        result = type(yolo).train(yolo, trainer=kind, **arguments)
    except PruneError:
        yolo.model = model
        raise
    attach(yolo)
    return result


class _PruningMixin:
    """Overrides methods of any task's trainer. Its options are class attributes, which reach other GPUs by pickle."""

    every: int | None = None
    options: Mapping[str, Any] = {}
    attached = False
    pruner: Pruner | None = None
    _state_to_resume: dict[str, Any] | None = None
    _was_pruning = False  # whether prunes remained when this epoch began and last.pt was written
    _best_is_from_earlier_run = False  # whether an existing best.pt can only be an earlier run's

    def get_model(self: Any, cfg: Any = None, weights: Any = None, verbose: bool = True) -> nn.Module:
        build, source = super().get_model, getattr(weights, "yaml", {})  # type: ignore[misc]
        if self.resume:
            self._state_to_resume = _state_in(weights)
        if FIRST_LAYER in source or (self.attached and source and _is_narrower(weights)):
            return _with_layers_of(weights, build(cfg=_without_guard(source), weights=None, verbose=False), verbose)
        return build(cfg=_without_guard(cfg), weights=weights, verbose=verbose)

    def run_callbacks(self: Any, event: str) -> None:
        if event == "on_train_start":
            self._open_pruner()
        elif event == "on_train_epoch_start":
            self._was_pruning = bool(self.pruner and not self.pruner.done)
        elif event == "on_train_epoch_end" and self.pruner:
            self.pruner.engine.calibrator.share_for_saving()  # every rank comes here, and one of them saves
            setattr(self.ema.ema, STATE, _as_json(self.pruner.state_dict()))
            _leave_removed_unfused(self.ema.ema)
            if is_short_of_target(self.pruner):
                self._forget_best()
        elif event == "on_train_end" and self.pruner:
            self.pruner.close()
        elif event == "teardown" and self.pruner:
            self.pruner.__exit__(Exception)
        super().run_callbacks(event)  # type: ignore[misc]

    def optimizer_step(self: Any) -> None:
        super().optimizer_step()  # type: ignore[misc]
        if not self.pruner or self.pruner.done:
            return
        model = self.pruner.engine.model
        if not nn.utils.get_total_norm(model.parameters()).isfinite():  # the epoch will be repeated from last.pt
            return
        if event := self.pruner.prune_every(self.every):
            self.ema._pairs = None  # the EMA caches views of the old tensors
            model.yaml = _with_guard(model.yaml)
            self._forget_best()
            _utils.LOGGER.info(f"\nprunekit: {event.params:,} parameters and {event.macs:,} MACs remain")

    def save_model(self: Any) -> Any:
        if self._best_is_from_earlier_run and self.best.exists():  # it misses the target, but may be the only copy
            self.best.rename(_files.increment_path(self.best.with_stem("best-before-pruning")))
        self._best_is_from_earlier_run = False
        if is_short_of_target(self.pruner):
            self._forget_best()
        return super().save_model()  # type: ignore[misc]

    def _build_train_pipeline(self: Any) -> None:
        if self.pruner:  # a batch ran out of memory, and its unfinished pass must not count
            self.pruner.engine.calibrator.flush(stepped=False)
        super()._build_train_pipeline()  # type: ignore[misc]

    def _handle_nan_recovery(self: Any, epoch: int) -> bool:
        """Skip Ultralytics' loading of last.pt, which may be wider than the model. The next method does that."""
        if not self._was_pruning:
            return super()._handle_nan_recovery(epoch)  # type: ignore[misc]
        attributes = vars(self.pruner.engine.model)
        attributes["load_state_dict"] = lambda state: attributes.pop("load_state_dict")  # a no-op, for one call
        try:
            return super()._handle_nan_recovery(epoch)  # type: ignore[misc]
        finally:
            attributes.pop("load_state_dict", None)

    def _load_checkpoint_state(self: Any, ckpt: dict[str, Any]) -> None:
        """After a NaN the model and the pruner go back to last.pt too, so the repeated epoch prunes again."""
        if self._was_pruning:
            self.pruner.__exit__(Exception)
            _restore_layers(self.pruner.engine.model, self.optimizer, ckpt["ema"])
            self.pruner.engine.wrappers.rebuild()
        super()._load_checkpoint_state(ckpt)  # type: ignore[misc]
        if self._was_pruning:
            self._state_to_resume = _state_in(ckpt["ema"])
            self._open_pruner()

    def _open_pruner(self: Any) -> None:
        saved = self._state_to_resume
        if self.every is None and saved is None:
            return
        if self.args.get("distill_model") or self.args.get("quantize") == 8:
            raise PruneError("A run that prunes cannot also use distill_model or quantize=8. Do that in a later run.")
        if self.every is None:
            self.every, self.options = saved["progress"]["period"], {"blocks": saved["settings"].get("blocks", False)}
        shape = 1, self.data.get("channels", 3), self.args.imgsz, self.args.imgsz
        example = torch.rand(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(self.device)
        options = {"forward": _predictions, "scaler": self.scaler, "followers": [self.ema.ema], **self.options}
        pruner = Pruner(self.model, self.optimizer, example, **options)
        if saved:
            pruner.load_state_dict(saved)
        self._require_enough_steps(pruner)
        self.pruner, self._best_is_from_earlier_run = pruner.__enter__(), is_short_of_target(pruner)

    def _require_enough_steps(self: Any, pruner: Pruner) -> None:
        """Refuse a run that is too short for its prunes, even if every batch of the warm-up is a step."""
        batches = len(self.train_loader) * (self.epochs - self.start_epoch)
        warming = min(math.ceil(self.args.warmup_epochs * len(self.train_loader)), batches)
        steps = warming + math.ceil((batches - warming) / self.accumulate)
        needed = (pruner.engine.settings.rounds or 1) * self.every - pruner.schedule.step
        if steps < needed and not pruner.done and not self.args.time:
            raise PruneError(
                f"This run takes at most {steps} optimizer steps, and its prunes need {needed}. A step takes "
                f"{self.accumulate} batches, as nbs={self.args.nbs} asks. Lower `every` or `rounds`, or train longer."
            )

    def _forget_best(self: Any) -> None:
        """A larger model is no candidate for best.pt, and no reason to stop early."""
        self.best_fitness = -math.inf
        self.stopper.best_fitness, self.stopper.best_epoch = 0.0, self.epoch


def _state_in(model: nn.Module | None) -> dict[str, Any] | None:
    state = json.loads(getattr(model, STATE, "null"))
    if state and "refinement" in state:
        state["refinement"]["tensors"] = tensors_from_text(state["refinement"]["tensors"])
    return state


def _as_json(state: dict[str, Any]) -> str:
    if "refinement" in state:
        state["refinement"]["tensors"] = tensors_to_text(state["refinement"]["tensors"])
    return json.dumps(state)


def _restore_layers(model: Any, optimizer: torch.optim.Optimizer, saved: Any) -> None:
    """Give the model copies of a checkpoint's layers, and the optimizer their parameters, with no state."""
    old, layers = dict(model.named_parameters()), dict(model.model.named_modules())
    is_channels_last = not all(parameter.is_contiguous() for parameter in old.values())
    model.model, model.yaml = copy.deepcopy(saved.model).float().train(), saved.yaml
    _copy_size_buffers(saved, model)
    # A loss may hold a layer, as that of pose holds its flow model.
    replaced = {id(layers[path]): layer for path, layer in model.model.named_modules()}
    model.criterion = copy.deepcopy(model.criterion, replaced)
    layout = torch.channels_last if is_channels_last else torch.preserve_format
    model.to(next(iter(old.values())).device, memory_format=layout)
    new = {old[key]: parameter for key, parameter in model.named_parameters()}
    for before, parameter in new.items():  # removing a block freezes it, and that may now be undone
        parameter.requires_grad_(bool(parameter.numel()) and (before.requires_grad or not before.numel()))
    for group in optimizer.param_groups:
        group["params"] = [new[parameter] for parameter in group["params"]]
    optimizer.state.clear()


def _copy_size_buffers(source: nn.Module, model: nn.Module) -> None:
    """Copy the buffers in which a prune records sizes on the model itself, since Ultralytics loads strictly."""
    model._buffers = copy.deepcopy(source._buffers)
    vars(model).pop("_version", None)
    if "_version" in vars(source):  # it says that there are such buffers
        model._version = source._version


def _predictions(model: nn.Module, images: Tensor) -> Any:
    """Run the model, and drop the head's "feats". The loss reads only their height and width, so they may shrink."""

    def without_features(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: without_features(item) for key, item in value.items() if key != "feats"}
        return [without_features(item) for item in value] if isinstance(value, list | tuple) else value

    return without_features(model(images))


def _leave_removed_unfused(model: nn.Module) -> None:
    """Ultralytics merges parallel convs before it predicts, which fails on the empty weights of a removed block."""
    for module in set(model.modules()) - running_modules(model).keys():
        vars(module).update({name: tuple for name in ("fuse", "fuse_convs") if hasattr(module, name)})  # a no-op


def _with_guard(yaml: dict[str, Any]) -> dict[str, Any]:
    yaml = copy.deepcopy(yaml)
    yaml.setdefault(FIRST_LAYER, yaml["backbone"][0][2])
    yaml["backbone"][0][2] = GUARD
    return yaml


def _without_guard(yaml: Any) -> Any:
    if isinstance(yaml, dict) and FIRST_LAYER in yaml:
        yaml = copy.deepcopy(yaml)
        yaml["backbone"][0][2] = yaml.pop(FIRST_LAYER)
    return yaml


def _is_narrower(model: Any) -> bool:
    """Whether a model is narrower than its YAML, as after pk.prune_once. The class branch may be so without pruning."""
    with torch.random.fork_rng([]):
        dense = type(model)(copy.deepcopy(model.yaml), verbose=False).state_dict()
    head = f"model.{len(model.model) - 1}."
    own = ((key, x) for key, x in model.state_dict().items() if not (key.startswith(head) and "cv3." in key))
    return any(key in dense and x.numel() < dense[key].numel() for key, x in own)


def _with_layers_of(pruned: Any, fresh: Any, verbose: bool) -> nn.Module:
    """Put copies of the pruned layers into the model that the trainer built, adapted to its number of classes."""
    if fresh.yaml.get("channels", 3) != pruned.yaml.get("channels", 3) or pruned.is_fused():
        raise PruneError(
            "This pruned checkpoint is fused, or takes images with other channels than this data set's. "
            "Load the checkpoint again, or prune the dense model on this data."
        )
    layers, trainable = copy.deepcopy(pruned.model), dict(fresh.model.named_parameters())
    head = layers[-1]
    if pruned.yaml["nc"] != fresh.yaml["nc"]:
        _replace_class_layers(head, fresh.model[-1], pruned.yaml["nc"], fresh.yaml["nc"])
    for name in ("nc", "no"):
        if hasattr(head, name):
            setattr(head, name, getattr(fresh.model[-1], name))
    for key, parameter in layers.named_parameters():
        parameter.requires_grad_(key not in trainable or trainable[key].requires_grad)
    fresh.model, fresh.yaml = layers.train(), _with_guard(fresh.yaml)
    _copy_size_buffers(pruned, fresh)
    fresh.load(pruned, verbose=verbose)  # it matches the classes by name
    return fresh


def _replace_class_layers(head: nn.Module, fresh_head: nn.Module, old: int, new: int) -> None:
    """Give each layer that outputs `old` classes the fresh head's weights for `new` classes, at its pruned width."""
    for path, layer in head.named_modules():
        other = find_attribute(fresh_head, path)
        if not isinstance(layer, nn.Conv2d | nn.Linear) or layer.bias is None or other is None:
            continue
        if (len(layer.weight), len(other.weight)) == (old, new):
            inputs = layer.weight.shape[1]
            if inputs > other.weight.shape[1]:
                other.weight.data = nn.init.kaiming_uniform_(torch.empty(new, *layer.weight.shape[1:]), math.sqrt(5))
            layer.weight.data, layer.bias.data = other.weight.data[:, :inputs].clone(), other.bias.data
            setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", new)


def _keep_widths(trainer: Any) -> None:
    if not isinstance(trainer, _PruningMixin):
        trainer.__class__ = type(type(trainer).__name__, (_PruningMixin, type(trainer)), {})


# Once this module is imported, a pruned checkpoint trains at its own widths even without `attach`.
_callbacks.default_callbacks["on_pretrain_routine_start"].append(_keep_widths)
