"""What a release offers its users, as plain data, and the small models that its sample files belong to.

To write a release's samples, copy this file into its tests folder and run: python tests/released.py FOLDER
"""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import json
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from support import Residual, batch, images, sgd, train_step
from torch import nn
from torchvision.models.swin_transformer import ShiftedWindowAttention

import prunekit as pk

MODULES = ["prunekit", "prunekit.distill", "prunekit.memory", "prunekit.plots"]
OTHER_NAMES = [
    "prunekit.__main__:main",
    "prunekit.integrations.huggingface:PruningCallback",
    "prunekit.integrations.lightning:PruningCallback",
    "prunekit.cli.networks:build",
]
OPTIONS = {"keep": pk.Macs(0.3), "rounds": 3, "window": 2}
RUN = "run --model vgg11 --width 0.01 --epochs 0.2 --prune-epochs 0.4 --finetune-epochs 0.1 --keep 80% --device cpu"


class OwnAttention(nn.Module):
    """Release 1 locked its queries, keys and values, in three groups, and could shrink only `embed`."""

    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Linear(4, 8), nn.Linear(8, 2)
        self.q, self.k, self.v = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        x = self.embed(x)
        q, k, v = (layer(x).unflatten(-1, (-1, 2)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        return self.out(((q @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2))


def write_regrouped(folder):
    torch.manual_seed(0)
    model = OwnAttention()
    pruner = pk.Pruner(model, None, torch.randn(2, 3, 4), score="l2")
    pruner.prune()
    torch.save({"model": model.state_dict(), "pruner": pruner.state_dict()}, folder / "regrouped.pt")


class Masking(nn.Module):
    """Release 1 left its unused token as it was."""

    def __init__(self):
        super().__init__()
        self.embed, self.token, self.out = nn.Linear(4, 8), nn.Parameter(torch.ones(8)), nn.Linear(8, 2)

    def forward(self, x, masked=False):
        return self.out(self.token if masked else self.embed(x))


def write_stale(folder):
    torch.manual_seed(0)
    model = Masking()
    pruner = pk.Pruner(model, None, torch.randn(2, 4), score="l2")
    pruner.prune()
    torch.save({"model": model.state_dict(), "pruner": pruner.state_dict()}, folder / "stale.pt")


def resolve(path):
    module, _, name = path.partition(":")
    found = importlib.import_module(module)
    for step in name.split("."):
        found = getattr(found, step)
    return found


def signature(function):
    """Each parameter's name, kind and default."""
    parameters = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters]


def public_names():
    """Every public function, class, method and property, by path."""
    paths = [f"{module}:{name}" for module in MODULES for name in importlib.import_module(module).__all__]
    for path in paths + OTHER_NAMES:
        value = resolve(path)
        if callable(value):
            yield path, value
        for base in value.__mro__ if inspect.isclass(value) else ():
            for name, member in vars(base).items() if base.__module__.startswith("prunekit") else ():
                public = not name.startswith("_") or name in ("__call__", "__enter__", "__exit__", "__sub__")
                if public and (inspect.isfunction(member) or isinstance(member, property)):
                    yield f"{path}.{name}", getattr(value, name)


def signatures():
    return {
        path: None if isinstance(value, property) or path.endswith(("Error", "Warning")) else signature(value)
        for path, value in public_names()
    }


def flags():
    """By command and flag: how many values it takes, its default and its choices."""
    parsers = []

    def default(action):
        """argparse reads a default that is a string as if the user had typed it."""
        return action.type(action.default) if action.type and isinstance(action.default, str) else action.default

    def note(parser, *_):
        parsers.append(parser)
        raise SystemExit

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(SystemExit):
        patch.setattr(argparse.ArgumentParser, "parse_args", note)
        resolve("prunekit.__main__:main")([])
    commands = {"": parsers[0], **parsers[0]._subparsers._group_actions[0].choices}
    return {
        f"{command} {flag}".strip(): [action.nargs, repr(default(action)), sorted(action.choices or ())]
        for command, parser in commands.items()
        for action in parser._actions
        for flag in action.option_strings or [action.dest]
    }


class Attending(nn.Module):
    """Both kinds of block that pk.adapt swaps."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(3, 8), nn.Linear(8, 2)
        self.window = ShiftedWindowAttention(8, [2, 2], [0, 0], 2)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True)

    def forward(self, x):
        return self.head(self.encoder(self.window(self.embed(x.movedim(1, -1))).flatten(1, 2)))


class PartlyLocked(Residual):
    """The literal size locks `wide.0`."""

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.wide(x + self.back(self.inner(x))).view(-1, 108))


def train(model, optimizer, pruner, steps):
    for step in steps:
        train_step(model, optimizer, step)
        pruner.prune_every(4)


def write_samples(folder):
    def write_json(name, value):
        lines = (f"{json.dumps(key)}: {json.dumps(entry)}" for key, entry in value.items())
        (folder / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")

    write_json("signatures.json", signatures())
    write_json("flags.json", flags())
    x = batch(99)[0]

    torch.manual_seed(0)
    model = PartlyLocked()
    optimizer = sgd(model)
    with pk.Pruner(model, optimizer, images(), **OPTIONS) as model.pruner:
        train(model, optimizer, model.pruner, range(7))
        states = {"model": model, "optimizer": optimizer, "pruner": model.pruner}
        torch.save({name: owner.state_dict() for name, owner in states.items()}, folder / "mid-schedule.pt")
        torch.save(model, folder / "model-with-pruner.pickle")
        train(model, optimizer, model.pruner, range(7, 12))
    torch.save(model.state_dict(), folder / "pruned.pt")
    expected = {"pruned": model.eval()(x).tolist(), "history": [dataclasses.asdict(e) for e in model.pruner.history]}

    timed = pk.Pruner(Residual(), None, x, keep=pk.Latency(0.99), score="l2")
    torch.save(timed, folder / "latency-pruner.pickle")

    adapted = pk.adapt(Attending())
    pruner = pk.Pruner(adapted, None, x, keep=pk.Channels(0.5), rounds=1, score="l2", allocation="uniform")
    pruner.prune()
    torch.save(adapted, folder / "adapted.pickle")
    write_json("expected.json", expected | {"adapted": adapted.eval()(x).tolist()})

    targets = [pk.Macs(0.5), pk.Params(count=9), pk.Channels(0.5), pk.Latency(0.5), pk.TrainingMemory(0.5)]
    records = [pruner.history, pruner.groups, pruner.summary(), pk.count(adapted, x), pk.Axis(2, [pk.At(0, 1)])]
    records += [pk.memory.Census((pk.memory.Holding("cpu", "other", "x", 4, 1),), 0), pk.distill.Teacher(Residual())]
    torch.save([*targets, *records], folder / "records.pickle")


def write_run(folder):
    """The last checkpoint before the second prune, and the report."""
    saver = resolve("prunekit.recipe.checkpoints:Saver")

    def save(self, save_now=saver.__call__):
        self.due = 0
        save_now(self)
        if len(self.job.pruner.history) == 1:
            shutil.copy(self.path, folder)

    with tempfile.TemporaryDirectory() as out, pytest.MonkeyPatch.context() as patch:
        patch.setattr(saver, "__call__", save)
        resolve("prunekit.__main__:main")([*RUN.split(), "--out", out])
        (folder / "report.json").write_text(json.dumps(json.loads(Path(out, "report.json").read_text())))


if __name__ == "__main__":
    import released  # so that pickles name the classes by this module

    released.write_samples(Path(sys.argv[1]))
    released.write_run(Path(sys.argv[1]))
    released.write_regrouped(Path(sys.argv[1]))
    released.write_stale(Path(sys.argv[1]))
