"""The small models that the samples of release 2 belong to, and the code that wrote those.

To write them, copy this file into the tests folder of that release and run: python tests/released_2.py FOLDER
"""

import contextlib
import dataclasses
import json
import os
import shutil
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
from small_transformers import TOKENS, build, cut
from support import Basic, batch, block, chain, sgd
from torch import nn
from torchvision.models.swin_transformer import ShiftedWindowAttention, ShiftedWindowAttentionV2
from torchvision.models.video.swin_transformer import ShiftedWindowAttention3d

import prunekit as pk

X = batch(99, 2)[0]
OPTIONS = {"keep": pk.Macs(0.3), "rounds": 3, "window": 2, "blocks": True, "distill": True}
LLAMA = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 2}
FITTED = {"keep": pk.Params(0.8), "rounds": 2, "score": "l2", "fit_config": True}
LAYERS = {"backbone": [[-1, 1, "Conv", [8, 3, 4]], [-1, 1, "C2f", [8, True]], [-1, 1, "Conv", [8, 3, 2]]]}
LAYERS |= {"head": [[[2], 1, "Detect", ["nc"]]], "nc": 2}


@dataclasses.dataclass
class Config:
    heads: int = 4


class Configured(nn.Module):
    """A prune gives it a view of its config."""

    def __init__(self, config):
        super().__init__()
        self.config, self.qkv, self.project = config, nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x):
        q, k, v = self.qkv(x).view(*x.shape[:2], 3, self.config.heads, -1).permute(2, 0, 3, 1, 4)
        return self.project(F.scaled_dot_product_attention(3 * q, k, v).transpose(1, 2).flatten(2))


class Freed(nn.Module):
    """pk.adapt compiles it again. The samples name the uses of `width`, so leave its code as it is."""

    def __init__(self):
        super().__init__()
        self.heads, self.qkv, self.project = 4, nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x):
        rows, length, width = x.shape
        q, k, v = self.qkv(x).reshape(rows, length, 3, self.heads, width // self.heads).permute(2, 0, 3, 1, 4)
        return self.project(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(rows, length, width))


class EveryLayer(nn.Module):
    """Once it is pruned, its pickle names every class and function that prunekit puts into a layer."""

    def __init__(self):
        super().__init__()
        self.stem, self.gone, self.head = block(3, 8), Basic(8, 8), nn.Linear(8, 2)
        self.window, self.cosine = (x(8, [2, 2], [1, 1], 2) for x in (ShiftedWindowAttention, ShiftedWindowAttentionV2))
        self.cosine.cpb_mlp = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 2, bias=False))
        self.video = ShiftedWindowAttention3d(8, [2, 2, 2], [0, 0, 0], 2)
        self.stock, self.freed = nn.MultiheadAttention(8, 2, batch_first=True), Freed()
        self.configured = Configured(Config())

    def forward(self, x):
        x = self.gone(self.stem(x)).movedim(1, -1)
        x = x + self.window(x) + self.cosine(x)
        x = x.unflatten(1, (2, 3))
        x = (x + self.video(x)).flatten(1, 3)
        return self.head(x + self.stock(x, x, x)[0] + self.freed(x) + self.configured(x)).mean(1)


def residual():
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)
    return nn.Sequential(block(3, 8), Basic(8, 8), Basic(8, 8), *head)


def train(model, optimizer, pruner, steps):
    for x, y in map(batch, steps):
        optimizer.zero_grad()
        (F.cross_entropy(model(x), y) + pruner.distillation_loss(x)).backward()
        optimizer.step()
        pruner.prune_every(4)


def write_schedule(folder):
    """Inside the second window, after the first round and the loss of a block."""
    model = residual()
    optimizer = sgd(model)
    with pk.Pruner(model, optimizer, X, **OPTIONS) as model.pruner:
        model.pruner.remove("1 (block)", [0])
        train(model, optimizer, model.pruner, range(7))
        states = {"model": model, "optimizer": optimizer, "pruner": model.pruner}
        torch.save({name: owner.state_dict() for name, owner in states.items()}, folder / "mid-schedule.pt")
        torch.save(model, folder / "model-with-pruner.pickle")
    return {"mid-schedule": model.eval()(X)}


def write_layers(folder):
    model = pk.adapt(EveryLayer()).eval()
    pruner = pk.Pruner(model, None, X, blocks=True)
    heads = {"window.qkv": [0], "cosine.cpb_mlp.2": [1], "video.qkv": [0], "stock": [1], "freed.qkv": [2]}
    for name, units in (heads | {"configured.qkv": [0, 3], "gone (block)": [0]}).items():
        pruner.remove(name, units)
    torch.save(model, folder / "layers.pickle")
    safetensors.torch.save_file(model.state_dict(), folder / "layers.safetensors")
    return {"layers": model(X)}


def write_pruners(folder):
    targets = [pk.Latency(0.99), pk.Latency(0.99, runtime="onnxruntime"), pk.TrainingMemory(0.99)]
    pruners = [pk.Pruner(model := chain(8), sgd(model), X, keep=keep, score="l2") for keep in targets]
    torch.save(pruners, folder / "measuring-pruners.pickle")
    return {}


def write_folders(folder):
    import peft

    model = cut(build(**LLAMA), 0.8)
    pk.Pruner(model, None, TOKENS, blocks=True).remove("model.layers.1.mlp (block)", [0])
    pk.save_pretrained(model, folder / "any-widths", max_shard_size="3KB")

    lora = {"r": 2, "init_lora_weights": False}
    adapted = cut(peft.get_peft_model(build(**LLAMA), peft.LoraConfig(target_modules=["up_proj"], **lora)), 0.8).eval()
    adapted.save_pretrained(folder / "adapters")

    own = peft.get_peft_model(chain(4), peft.LoraConfig(target_modules=["0"], **lora)).eval()
    pk.Pruner(own, None, X).remove("base_model.model.0.base_layer", [1])
    torch.save(own, folder / "adapters.pickle")

    pruner = pk.Pruner(fitted := build(**LLAMA), None, TOKENS, **FITTED)
    pruner.prune()
    torch.save({"model": fitted.state_dict(), "pruner": pruner.state_dict()}, folder / "fit-config.pt")
    models = {"any-widths": model, "adapters": adapted, "fit-config": fitted}
    return {name: each(TOKENS).logits[0, -1] for name, each in models.items()} | {"own-adapters": own(X)}


def write_records(folder):
    """A pruner under fit_config between its two rounds, and every record that a user can get."""
    pruner = pk.Pruner(model := build("bert", hidden_size=8, intermediate_size=32), None, TOKENS, **FITTED)
    pruner.prune()
    torch.save([model, pruner], folder / "fit-config.pickle")
    with pk.memory.peak() as peak:
        torch.ones(4)
    targets = [pk.Params(count=9), pk.Channels(0.5)]
    records = [pruner.history, pruner.groups, pruner.summary(), pk.count(model, TOKENS), peak]
    torch.save([*targets, *records], folder / "records.pickle")
    return {}


def write_yolo(folder):
    """The checkpoint between two prunes, without the paths of the run."""
    from test_ultralytics import TRAINING, write_data
    from ultralytics import YOLO

    from prunekit.integrations.ultralytics import attach

    with tempfile.TemporaryDirectory() as root, contextlib.ExitStack() as stack:
        stack.callback(os.chdir, Path.cwd())
        os.chdir(root)
        write_data(Path(root))
        Path("tiny.yaml").write_text(json.dumps(LAYERS))
        attach(yolo := YOLO("tiny.yaml"), every=2, keep=pk.Params(0.04), rounds=2, window=1, min_channels=1)
        last = []
        yolo.add_callback("on_model_save", lambda x: last.append(shutil.copy(x.last, f"{x.epoch}.pt")))
        yolo.train(data="data.yaml", project=root, epochs=2, optimizer="SGD", **TRAINING)
        saved = YOLO(last[0]).ckpt
    for arguments in (saved["train_args"], saved["ema"].args):
        getattr(arguments, "__dict__", arguments).update(project=None, save_dir=None)
    vars(saved["ema"]).pop("pt_path", None)
    expected = saved["ema"].float().eval()(torch.ones(1, 3, 16, 16))[0]
    saved["ema"].half()
    kept = ("epoch", "best_fitness", "model", "ema", "updates", "optimizer", "scaler", "train_args", "version")
    torch.save({key: saved[key] for key in kept}, folder / "yolo.pt")
    return {"yolo": expected}


def write_samples(folder):
    expected = {}
    for write in (write_schedule, write_layers, write_pruners, write_folders, write_yolo, write_records):
        torch.manual_seed(0)
        expected |= {name: value.tolist() for name, value in write(folder).items()}
    expected["versions"] = {name: version(name) for name in ("peft", "transformers", "ultralytics")}
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in expected.items())
    (folder / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    import released_2  # so that pickles name the classes by this module

    released_2.write_samples(Path(sys.argv[1]).resolve())
