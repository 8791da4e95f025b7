"""Helpers for tests that call `prunekit run` in the current folder."""

import json
import uuid
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn

from prunekit.cli import checkpoints, training
from prunekit.cli.main import main

MLP = (
    "build = lambda num_classes: nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, num_classes))"
)
SCALE = "--mean 0.3 --std 0.38"
SHORT = "--epochs 1 --prune-epochs 0.2 --finetune-epochs 0 --rounds 2"
AT_ONCE = "--refine 0 --rounds 2 --calibration 128"


def convnet(num_classes):
    first, second = (nn.Sequential(nn.Conv2d(n, 12, 3), nn.BatchNorm2d(12), nn.ReLU()) for n in (1, 12))
    return nn.Sequential(first, second, nn.Flatten(), nn.Linear(192, num_classes))


def quick_script(folder):
    """`python -m prunekit` for another process, with no figures in its report and a brief timing."""
    path = Path(folder, "quick_prunekit.py")
    path.write_text(
        "import runpy\nfrom prunekit.cli import measuring\nfrom prunekit.reporting import page\n"
        "page._figures, measuring.TIMING_SECONDS = lambda *_: (), 0\n"
        "runpy.run_module('prunekit', run_name='__main__')\n"
    )
    return path


def factory(source=MLP):
    """A model file with a name of its own, since Python imports a name once: its flag, and its `build`."""
    source, name, scope = f"import torch\nfrom torch import nn\n{source}\n", f"net_{uuid.uuid4().hex}.py", {}
    Path(name).write_text(source)
    exec(source, scope)
    return f"--model {name}:build", scope["build"]


def run(*words):
    return main(["run", "--out", "out", "--device", "cpu", "--workers", "0", *" ".join(words).split()])


def report(folder="out"):
    return json.loads(Path(folder, "report.json").read_text())


def digits():
    """As the flags in SCALE give them to a model."""
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    return (x.float().view(-1, 1, 8, 8) / 16 - 0.3) / 0.38, y


def fitted(model, steps, x=None):
    images, y = digits()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images if x is None else x), y).backward()
        optimizer.step()
    return model


def interrupt(monkeypatch, call):
    """Ctrl-C comes in that call of a training step, and there is a checkpoint after every step."""
    step, calls = training.Trainer.step, iter(range(10**6))

    def interrupted(*arguments):
        if next(calls) == call:
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(training.Trainer, "step", interrupted)
    monkeypatch.setattr(checkpoints, "MAX_SHARE_OF_TIME", 1e9)
