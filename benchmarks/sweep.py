"""Prune every model family with prunekit and with torch-pruning, and write the verdicts to sweep.csv.

    python benchmarks/sweep.py [--no-peer] [part of a name ...]

Each tool first halves the exact groups, which must equal zeroing.
It then prunes on, with all groups, to half the MACs, and the result must train.
The comparison is meant for torchvision and timm: pass --no-peer for the families of library_families.py.
The rows and the column that a run leaves out stay in the file as they were.
"""

import argparse
import copy
import csv
import multiprocessing
import signal
import warnings
from pathlib import Path

import torch
import torch_pruning as tp
from families import FAMILIES as VISION_FAMILIES
from library_families import LIBRARY_FAMILIES
from oracle import equals_zeroed, prepare, same_outputs, train_once
from torch import nn

import prunekit as pk
from prunekit.runtime import tensors_in

FAMILIES = VISION_FAMILIES | LIBRARY_FAMILIES
PEER_SECONDS = 30  # of processor time, for one analysis and cut
GOOD = "ok"
COLUMNS = "model", "open groups", "groups", "prunekit", "torch-pruning"


def with_prunekit(build, dense, inputs):
    model = pk.adapt(copy.deepcopy(dense))
    macs = pk.count(model, inputs).macs
    groups, options = pk.Pruner(model, None, inputs).groups, {"rounds": 1, "score": "random", "allocation": "uniform"}
    whole = [group.name for group in groups if not group.exact or group.locked]
    if len(whole) < len(groups):
        pk.Pruner(model, None, inputs, keep=pk.Channels(0.5), round_to=1, ignore=whole, **options).prune()
    if not equals_zeroed(model, dense, inputs):
        return "WRONG", groups
    verdict = GOOD
    if pk.count(model, inputs).macs > macs / 2:
        pruner = pk.Pruner(model, None, inputs, keep=pk.Macs(count=macs // 2), **options)
        try:
            pruner.prune()
            verdict = GOOD if pk.count(model, inputs).macs <= macs / 2 else "WRONG count"
        except pk.PruneError:
            verdict = f"refuses: least {int(pruner.summary().splitlines()[-1].split()[2].replace(',', '')) / macs:.1%}"
    # Experts save no MACs, so they go by hand.
    if experts := [group.name for group in groups if group.name.endswith("(experts)") and not group.locked]:
        pruner = pk.Pruner(model, None, inputs, score="random")
        for name in experts:
            pruner.remove(name, [0])
    train_once(model, inputs)
    fresh = pk.load_state_dict(build()[0].double(), model.state_dict())
    return verdict if same_outputs(fresh, model, inputs) else "WRONG after reloading", groups


def peer_prune(dense, inputs, whole):
    """Half of every group but those of the `whole` layers, with the repairs that the peer's examples make."""
    model = copy.deepcopy(dense)
    modules = dict(model.named_modules())
    blocks = {m.qkv: m for m in modules.values() if hasattr(m, "qkv") and hasattr(m, "num_heads")}
    blocks |= {m: m for m in modules.values() if isinstance(m, nn.MultiheadAttention)}
    pruner = tp.pruner.BasePruner(
        model,
        inputs,
        tp.importance.MagnitudeImportance(),
        pruning_ratio=0.5,
        ignored_layers=[modules[name] for name in whole],
        num_heads={layer: block.num_heads for layer, block in blocks.items()},
        prune_num_heads=True,
        prune_head_dims=False,
        head_pruning_ratio=0.5,
        output_transform=lambda output: [x for x in tensors_in(output) if x.grad_fn],
    )
    pruner.step()
    for layer, block in blocks.items():
        block.num_heads = pruner.num_heads[layer]
        if hasattr(block, "attn_dim"):
            block.attn_dim = layer.out_features // 3
    if hasattr(model, "conv_proj"):
        model.hidden_dim = model.conv_proj.out_channels
    return model


def peer_attempt(dense, inputs, whole, inexact):
    def give_up(*_):
        raise TimeoutError  # again every second, since a bare except may swallow it

    def bounded(whole):
        signal.setitimer(signal.ITIMER_PROF, PEER_SECONDS, 1)
        try:
            return peer_prune(dense, inputs, whole)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    signal.signal(signal.SIGPROF, give_up)
    half = pk.count(dense, inputs).macs / 2
    try:
        model = bounded(whole | inexact)
        if not equals_zeroed(model, dense, inputs):
            return "wrong"
        if inexact and pk.count(model, inputs).macs > half:
            model = bounded(whole)
        train_once(model, inputs)
        return GOOD if pk.count(model, inputs).macs <= half else "short"
    except TimeoutError:
        return "hangs"
    except Exception:
        return "crashes"


def with_peer(dense, inputs, groups):
    """Told the output layers, or every layer that prunekit locked, or those and the attention too. The best counts."""

    def layers(chosen):
        return {group.name.partition("#")[0] for group in groups if chosen(group)}

    outputs, locked = layers(lambda g: "output" in (g.locked or "")), layers(lambda g: g.locked)
    heads = layers(lambda g: g.locked or g.name.endswith(("qkv", "attention")))
    verdicts = []
    for whole in dict.fromkeys(map(frozenset, (outputs, locked, heads))):
        if not {GOOD, "hangs"} & set(verdicts):
            verdicts.append(peer_attempt(dense, inputs, whole, layers(lambda g: not g.exact)))
    return min(verdicts, key=[GOOD, "short", "crashes", "hangs", "wrong"].index)


def judge(task):
    name, peer = task
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        dense, inputs = prepare(*FAMILIES[name]())
        ours, groups = with_prunekit(FAMILIES[name], dense, inputs)
    except Exception as error:
        return {"model": name, "prunekit": f"CRASHES: {error!r}"[:200]}
    row = dict(zip(COLUMNS, (name, sum(not group.locked for group in groups), len(groups), ours), strict=False))
    return row | ({"torch-pruning": with_peer(dense, inputs, groups)} if peer else {})


def record(row, path):
    """Replace one model's entries in the file, and return all its rows."""
    with path.open(newline="") as file:
        rows = {each["model"]: each for each in csv.DictReader(file)}
    rows[row["model"]] = rows.get(row["model"], {}) | row
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows[name] for name in FAMILIES if name in rows)
    return list(rows.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--csv", type=Path, default=Path(__file__).with_suffix(".csv"))
    arguments = parser.parse_args()
    tasks = [(name, not arguments.no_peer) for name in FAMILIES if any(part in name for part in arguments.names)]
    with multiprocessing.get_context("spawn").Pool(arguments.jobs) as pool:
        for row in pool.imap(judge, tasks):
            print(*row.values(), sep=", ", flush=True)
            rows = record(row, arguments.csv)
    for tool in COLUMNS[-2:]:
        verdicts = [row[tool] for row in rows if row.get(tool)]
        print(f"{tool} is right, at half the MACs, on {verdicts.count(GOOD)} of {len(verdicts)}")
