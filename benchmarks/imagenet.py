"""ImageNet models from timm at 70% of their MACs with no training, pruned by prunekit and by torch-pruning.

python benchmarks/imagenet.py FOLDER    # one image of each class, in order, as in EliSchwartz/imagenet-sample-images

The even classes calibrate, without their labels for prunekit, and the odd classes test. torch-pruning's setting is
chosen on a part of the even ones.
"""

import argparse
import copy
import itertools
import time
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
import torch_pruning as tp
from PIL import Image
from torch import nn
from torch.optim.swa_utils import update_bn

import prunekit as pk

KEEP, BATCH = 0.7, 25
MODELS = ["deit_tiny_patch16_224.fb_in1k", "mobilenetv3_large_100.ra_in1k"]


@torch.no_grad()
def accuracy(model, x, y):
    return 100 * (torch.cat([model.eval()(part) for part in x.split(BATCH)]).argmax(1) == y).float().mean().item()


def with_gradients(dense, x, y):
    model = copy.deepcopy(dense)
    for images, labels in zip(x.split(BATCH), y.split(BATCH), strict=True):
        F.cross_entropy(model(images), labels).backward()
    return model


def peer_cut(scored, example, importance, is_global, inner_only, ratio):
    """Attention stays whole, since torch-pruning cannot cut timm's without replacing its forward pass."""
    model = copy.deepcopy(scored)
    for parameter, source in zip(model.parameters(), scored.parameters(), strict=True):
        parameter.grad = source.grad.clone()
    ends = ("qkv", "proj", "fc2") + (("conv_pwl", "conv_stem", "0.0.conv_pw") if inner_only else ())
    whole = [model.get_classifier(), *(m for name, m in model.named_modules() if name.endswith(ends))]
    options = {"pruning_ratio": ratio, "global_pruning": is_global, "ignored_layers": whole, "max_pruning_ratio": 0.9}
    tp.pruner.BasePruner(model, example, importance, **options).step()
    return model


def peer(scored, x, *setting):
    """Find the ratio that just meets the target, and then estimate BatchNorm's statistics again."""
    low, high, budget = 0.0, 0.9, KEEP * pk.count(scored, x[:1]).macs
    for _ in range(7):
        middle = (low + high) / 2
        is_met = pk.count(peer_cut(scored, x[:1], *setting, middle), x[:1]).macs <= budget
        low, high = (low, middle) if is_met else (middle, high)
    model = peer_cut(scored, x[:1], *setting, high)
    update_bn(x.split(BATCH), model)
    return model


def best_setting(dense, x, y):
    is_held_out = torch.arange(len(x)) % 4 == 0
    scored = with_gradients(dense, x[~is_held_out], y[~is_held_out])
    importances = tp.importance.GroupMagnitudeImportance(), tp.importance.GroupTaylorImportance()
    is_cnn = any(isinstance(module, nn.BatchNorm2d) for module in dense.modules())
    settings = itertools.product(importances, (False, True), (False, True) if is_cnn else (True,))
    return max(settings, key=lambda s: accuracy(peer(scored, x[~is_held_out], *s), x[is_held_out], y[is_held_out]))


def ours(dense, x, **options):
    pk.prune_once(model := copy.deepcopy(dense), x[:2], x.split(BATCH), keep=pk.Macs(KEEP), **options)
    return model


def load(name, folder):
    dense = timm.create_model(name, pretrained=True).eval().to(memory_format=torch.channels_last)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(dense))
    x = torch.stack([transform(Image.open(file).convert("RGB")) for file in sorted(folder.glob("*.JPEG"))])
    return dense, x, torch.arange(len(x))


def compare(name, folder, rows):
    (dense, x, y), start = load(name, folder), time.process_time()
    print(f"{name}, dense: {accuracy(dense, x[1::2], y[1::2]):.1f}", flush=True)
    one_pass = time.process_time() - start
    ways = {
        "torch-pruning": lambda: peer(with_gradients(dense, x[::2], y[::2]), x[::2], *setting),
        "fit-alone": lambda: ours(dense, x[::2], refine=0),
        "prunekit": lambda: ours(dense, x[::2]),
    }
    if "torch-pruning" in rows:
        setting = best_setting(dense, x[::2], y[::2])
        print(f"  torch-pruning's best: {type(setting[0]).__name__}, global={setting[1]}, inner_only={setting[2]}")
    for row in rows:
        torch.manual_seed(0)
        start = time.process_time()
        model = ways[row]()
        seconds, share = time.process_time() - start, pk.count(model, x[:1]).macs / pk.count(dense, x[:1]).macs
        found = f"{accuracy(model, x[1::2], y[1::2]):.1f} at {share:.1%}"
        print(f"  {row}: {found}, {seconds:.0f} s ({seconds / one_pass:.0f} forward passes)", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    rows = ["torch-pruning", "fit-alone", "prunekit"]
    parser.add_argument("--rows", nargs="+", default=rows, choices=rows)
    given = parser.parse_args()
    for name in given.models:
        compare(name, given.folder, given.rows)
