"""The flags of `prunekit run`, and the `Config` that holds their values for every later step."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import PruneError
from ..planning.settings import DEFAULT_ROUNDS
from ..planning.targets.latency import STOPWATCHES
from ..scoring.criteria.criterion import CRITERIA
from . import networks
from .data import datasets
from .flags import SWITCH, Keep, add_keep, at_least, numbers, path, share_or_count

CALIBRATION_IMAGES = 1024  # the default of --calibration
# These flags have no bearing on the result, so a resumed run may change them.
_INCIDENTAL = ("out", "resume", "overwrite", "device", "onnx", "workers", "config")
# The defaults of these flags depend on whether the model is trained.
_SCHEDULE = ("epochs", "prune_epochs", "finetune_epochs", "lr", "finetune_lr", "distill")


class Config(argparse.Namespace):
    """The settings of a run, with one attribute for each flag of `add_arguments`."""

    @classmethod
    def from_arguments(cls, given: dict[str, Any]) -> "Config":
        """Check the flags against one another. Those of the schedule stay None until `fill_schedule`."""
        if given["pretrained"] is None:  # a timm tag names its weights
            given["pretrained"] = "." in given["model"] and ":" not in given["model"] and not given["weights"]
        if given["weights_key"] and not given["weights"]:
            raise PruneError("--weights-key names an entry of a checkpoint, so pass that as --weights FILE.")
        if (given["mean"] is None) != (given["std"] is None):
            raise PruneError("Pass both --mean and --std, or neither.")
        if max(given["mean"] or [0]) > 1:
            raise PruneError("--mean and --std are for pixels from 0 to 1. Divide both by 255.")
        if given["pretrained"] and given["weights"]:
            raise PruneError("Pass either --pretrained or --weights, not both.")
        if given["refine"] and given["repair"] is False:
            raise PruneError("--refine goes on from the repair, so leave out either it or --no-repair.")
        if given["resume"] and (given["overwrite"] or not given["out"]):
            raise PruneError("--resume goes on with the run in a folder, so pass --out DIR and leave out --overwrite.")
        given["keep"] = given["keep"].completed(given["minimise"], "macs", given["runtime"])
        if given["keep"].max_drop is not None and given["prune_epochs"]:
            raise PruneError("--keep quality tries several sizes at once, so leave out --prune-epochs.")
        return cls(**given)

    def keep_schedule(self, saved: Mapping[str, Any]) -> None:
        """A resumed run keeps its schedule, whatever the defaults are now."""
        for name in _SCHEDULE:
            self._default(name, saved.get(name))

    def fill_schedule(self, trained: bool) -> None:
        """Fill in the defaults. For a trained model `distill` stays None, and a trial in `Job` decides it."""
        scale = 4 if self.data == "digits" else 1
        at_once = self.refine is not None or self.calibration is not None or self.keep.max_drop is not None
        self._default("epochs", 0 if trained else scale * (2 if self.pretrained else 6))
        self._default("prune_epochs", 0 if trained or at_once else scale)
        self._default("finetune_epochs", scale * 3)
        self._default("lr", 1e-3 if self.optimizer == "adamw" else 0.02 if trained or self.pretrained else 0.1)
        self._default("finetune_lr", self.lr * 0.3)
        self._default("distill", None if trained and self.prune_epochs + self.finetune_epochs else False)
        if self.calibration is not None and self.prune_epochs:
            raise PruneError("--calibration needs --prune-epochs 0. Pass that, or leave it out.")

    def _default(self, name: str, value: Any) -> None:
        if getattr(self, name) is None:
            setattr(self, name, value)

    def plain(self) -> dict[str, Any]:
        settings = {name: value for name, value in vars(self).items() if name not in _INCIDENTAL}
        return {name: str(value) if isinstance(value, Path | Keep) else value for name, value in settings.items()}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    positive, count = at_least(0, strictly=True), at_least(1, int)
    add = parser.add_argument_group("model").add_argument
    names = ", ".join([*networks.NAMES, "a torchvision or timm name"])
    add("--model", default="resnet20", help=f"{names}, module:factory or file.py:factory (resnet20)")
    add("--width", type=positive, default=1.0, help="width multiplier of the small-image models (1)")
    add("--pretrained", action=argparse.BooleanOptionalAction, help="start from published weights (for a timm tag)")
    add("--weights", type=path, metavar="FILE", help="start from a checkpoint, from torch.save or safetensors")
    add("--weights-key", metavar="KEY", help="which entry of the checkpoint, if it holds several models")
    add("--trained", action=argparse.BooleanOptionalAction, help="it knows your classes (if its weights are loaded)")
    add(
        "--logits",
        type=lambda text: text.split(","),
        metavar="NAME[,AUX]",
        help="the key or position of the logits among several outputs, then those of auxiliary classifiers",
    )

    add = parser.add_argument_group("data").add_argument
    add("--data", default="digits", help=f"{', '.join(datasets.NAMES)}, or a folder of class folders (digits)")
    add("--data-dir", type=path, metavar="DIR", help="where the files of a named set are (download them)")
    add("--splits", metavar="TRAIN[,TEST]", help="folders in --data to train and evaluate on, or none (by their names)")
    add("--class-level", type=int, choices=[1, 2], help="2 if the class folders lie in others, as in batch1/cats (1)")
    add("--white", type=positive, metavar="VALUE", help="in files of over 8 bits, such as 4095 for 12 bits (65535)")
    add("--mirror", action=argparse.BooleanOptionalAction, help="flip training images (for CIFAR and Fashion-MNIST)")
    add("--workers", type=at_least(0, int), help="processes that decode a folder's images (one a core, up to 8)")
    add("--size", type=count, help="resize images to this many pixels a side")
    add("--mean", type=numbers(at_least(0)), metavar="R,G,B", help="of pixels from 0 to 1 (the model's or the data's)")
    add("--std", type=numbers(positive), metavar="R,G,B", help="what they are then divided by")
    add("--validation", **SWITCH, help="evaluate on a tenth of the training data, to tune settings")

    add = parser.add_argument_group("pruning").add_argument
    add_keep(add, "macs=0.5", "the accuracy that may be lost")
    add("--rounds", type=count, default=DEFAULT_ROUNDS, help="prunes that reach --keep (%(default)s)")
    add("--score", choices=list(CRITERIA), default="taylor", help="how units are ranked (taylor)")
    add(
        "--allocation",
        choices=["global", "uniform"],
        default="global",
        help="rank all units together, or keep the same share of each group (global)",
    )
    add("--round-to", type=count, help="make widths a multiple of this (by each group's width)")
    add(
        "--min-channels",
        type=share_or_count,
        default=1,
        help="the narrowest width, in channels or as a share (up to 8)",
    )
    add("--ignore", nargs="+", default=[], metavar="NAME", help="groups, modules, globs or types to leave whole")
    add("--blocks", **SWITCH, help="whole residual blocks may go too, which saves the most time")
    add("--runtime", choices=list(STOPWATCHES), default="torch", help="where --keep latency=... is measured (torch)")
    add("--repair", action=argparse.BooleanOptionalAction, help="refit after each cut: fully, or not at all (cheaply)")
    add("--calibration", type=count, metavar="N", help=f"images to prune at once from ({CALIBRATION_IMAGES})")
    add("--refine", type=at_least(0, int), metavar="STEPS", help="of reconstruction (up to 300; none in a loop)")

    training = parser.add_argument_group("training")
    add = training.add_argument
    add("--epochs", type=at_least(0), help="before pruning (0 if trained; 2 if pretrained; else 6; all x4 for digits)")
    add("--prune-epochs", type=at_least(0), help="while pruning, or 0 to prune at once (0 if trained, else 1)")
    add("--finetune-epochs", type=at_least(0), help="after pruning (3)")
    add("--batch-size", type=at_least(2, int), default=64, help="(64)")
    add("--optimizer", choices=["sgd", "adamw"], default="sgd", help="(sgd)")
    add("--lr", type=positive, help="peak rate before pruning (0.1; 0.02 if trained or pretrained; 0.001 for adamw)")
    add("--finetune-lr", type=positive, help="peak rate while and after pruning (0.3 x --lr)")
    add("--weight-decay", type=at_least(0), default=5e-4, help="(0.0005)")
    either = training.add_mutually_exclusive_group().add_argument
    either("--distill", action="store_const", const=True, help="learn from the dense model too (if a trial favours it)")
    either("--no-distill", action="store_const", const=False, dest="distill", help="learn from the labels alone")
    precisions = ["float32", "bfloat16", "float16"]
    add("--precision", choices=precisions, help="of training, by autocast (half precision on CUDA, else float32)")
    add("--seed", type=at_least(0, int), default=0, help="(0)")
    add("--device", help="such as cpu or cuda:1 (the accelerator, if there is one)")

    add = parser.add_argument_group("output").add_argument
    add("--out", type=path, metavar="DIR", help="for the weights and report.json (a new folder under runs/)")
    add("--overwrite", action="store_true", help="replace an earlier run in DIR")
    add("--resume", action="store_true", help="go on with the run in DIR; repeat its other settings")
    add("--onnx", **SWITCH, help="also write model.onnx, checked in ONNX Runtime")
