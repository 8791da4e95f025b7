"""A pruned state dict loads into a fresh dense model, or changes nothing."""

import argparse
import copy

import pytest
import safetensors.torch
import torch
from support import Residual, Wired, assert_same, images
from torch import nn

import prunekit as pk


@pytest.fixture(scope="module")
def pruned():
    model = Residual().eval()
    pk.Pruner(model, None, images(), keep=pk.Channels(0.5), rounds=1, score="l1", allocation="uniform").prune()
    return model


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "_orig_mod.module.", "module._orig_mod."])
def test_prefixes(pruned, prefix):
    fresh, x = Residual().eval(), images()
    parameters = list(fresh.parameters())
    assert (
        pk.load_state_dict(fresh, {prefix + key: value for key, value in pruned.state_dict().items()}, example=x)
        is fresh
    )
    assert_same(fresh(x), pruned(x))
    assert repr(fresh) == repr(pruned)
    assert all(p is q for p, q in zip(fresh.parameters(), parameters, strict=True))


def test_a_child_that_is_really_called_module(pruned):
    state = nn.ModuleDict({"module": pruned}).state_dict()
    assert repr(pk.load_state_dict(nn.ModuleDict({"module": Residual()}), state)["module"]) == repr(pruned)


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_files_and_the_models_own_type(pruned, save, tmp_path):
    save(pruned.state_dict(), tmp_path / "weights")
    fresh = pk.load_state_dict(Residual().double().to(memory_format=torch.channels_last), tmp_path / "weights")
    assert_same(fresh.wide[0].weight, pruned.wide[0].weight.double())
    assert fresh.wide[0].weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("entry", ["state_dict", "model_state_dict", "model"])
def test_a_training_checkpoint(pruned, entry, tmp_path):
    weights = {f"module.{key}": value for key, value in pruned.state_dict().items()}
    optimizer = torch.optim.Adam(pruned.parameters()).state_dict()
    torch.save(
        {"epoch": 3, "args": argparse.Namespace(lr=1), "optimizer": optimizer, entry: weights}, tmp_path / "last"
    )
    assert_same(pk.load_state_dict(Residual(), tmp_path / "last").state_dict(), pruned.state_dict())


def test_a_key_chooses_between_two_models(pruned):
    checkpoint = {"model": Residual().state_dict(), "ema": pruned.state_dict()}
    assert_same(pk.load_state_dict(Residual(), checkpoint, key="ema").state_dict(), pruned.state_dict())
    with pytest.raises(pk.PruneError, match=r"no state dict under 'average'\. Its keys are model, ema"):
        pk.load_state_dict(Residual(), checkpoint, key="average")


def test_a_tie_that_safetensors_stored_once(tmp_path):
    def build():
        model = Wired(lambda m, x: m.out(m.table(x)), table=nn.Embedding(9, 6), out=nn.Linear(6, 9))
        model.out.weight = model.table.weight
        return model

    model, x = build(), torch.tensor([[1, 2]])
    pk.Pruner(model, None, x).remove("table", [0])
    safetensors.torch.save_model(model, str(tmp_path / "tied"))
    assert_same(pk.load_state_dict(build(), tmp_path / "tied")(x), model(x))


def narrower_head(state):
    return state | {"head.weight": state["head.weight"][:3], "head.bias": state["head.bias"][:3]}


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda s: s | {"head.bias": torch.ones(9)}, r"head\.bias.*\(9,\).*\(5,\)"),
        (lambda s: s | {"back.bias": torch.ones(2)}, r"back\.bias.*\(2,\).*\(8,\)"),
        (lambda s: s | {"back.weight": torch.ones(4, 3, 1, 1)}, r"back\.weight.*\(4, 3, 1, 1\).*\(8, 6, 3, 3\)"),
        (lambda s: s | {"back.weight": torch.ones(4, 2, 3, 3)}, r"fails on the example.*back\.weight.*\(4, 2, 3, 3\)"),
        (lambda s: s | {"back.weight": "text"}, "no tensor"),
        (narrower_head, r"outputs go from.*head\.weight"),
        (lambda s: {key: value for key, value in s.items() if key != "back.bias"}, r"lacks back\.bias"),
        (lambda s: s | {"extra": torch.ones(1)}, "unknown keys extra"),
        (lambda s: {"model": s, "ema": s, "epoch": 3}, "under 'model' and 'ema'.*key='model'"),
        (lambda s: "absent.pt", "Cannot read absent.pt"),
        (lambda s: None, "state dict"),
    ],
)
def test_a_mismatch_is_named_and_changes_nothing(pruned, spoil, words):
    fresh = Residual()
    before = copy.deepcopy(fresh.state_dict())
    with pytest.raises(pk.PruneError, match=words):
        pk.load_state_dict(fresh, spoil(dict(pruned.state_dict())), example=images())
    assert_same(fresh.state_dict(), before)
    assert repr(fresh) == repr(Residual())


def test_a_pickled_model_is_not_loaded(tmp_path):
    torch.save(nn.Linear(2, 2), tmp_path / "whole.pt")
    with pytest.raises(pk.PruneError, match=r"no plain weights.*state_dict"):
        pk.load_state_dict(nn.Linear(2, 2), tmp_path / "whole.pt")
