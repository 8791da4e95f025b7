"""A pruned state dict loads into a fresh dense model, or changes nothing."""

import argparse
import collections
import copy
import dataclasses
import datetime
import decimal
import enum
import pathlib
import random
import re
import uuid

import numpy as np
import pytest
import safetensors.torch
import torch
from support import Residual, Wired, assert_same, images
from torch import nn
from torch.ao import quantization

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


def test_parameters_alone_are_told_to_save_the_buffers(pruned):
    with pytest.raises(pk.PruneError, match=r"lacks stem\.1\.running_mean.*Save the buffers too"):
        pk.load_state_dict(Residual(), dict(pruned.named_parameters()))


@dataclasses.dataclass
class Config:
    heads: int = 4
    scale: float = 0.5


def test_a_size_in_doubt_is_named_by_its_field_in_the_config():
    def wiring(m, x):
        return m.out(m.config.scale * m.a(x).unflatten(1, (m.config.heads, -1)).softmax(2).flatten(1))

    def build():
        model = Wired(wiring, a=nn.Linear(3, 16), out=nn.Linear(16, 2))
        model.config = Config()
        return model

    pk.Pruner(model := build(), None, torch.randn(2, 3)).remove("a", [0])
    with pytest.raises(pk.PruneError, match="whether the field `heads` of `config` changed"):
        pk.load_state_dict(build(), dict(model.named_parameters()))


def test_a_pickled_model_is_not_loaded(tmp_path):
    torch.save(nn.Linear(2, 2), tmp_path / "whole.pt")
    with pytest.raises(pk.PruneError, match=r"no plain weights.*state_dict"):
        pk.load_state_dict(nn.Linear(2, 2), tmp_path / "whole.pt")


@dataclasses.dataclass
class Options:
    path: pathlib.Path

    def __setstate__(self, state):
        raise AssertionError("The file's own classes must not run.")


Phase, Score = enum.Enum("Phase", "TRAIN"), collections.namedtuple("Score", "loss")


@pytest.mark.parametrize("is_zip", [True, False])
def test_plain_data_may_lie_beside_the_weights(pruned, tmp_path, is_zip):
    data = [collections.defaultdict(list, loss=[0.5]), collections.defaultdict(int, a=1), collections.deque([1, 2], 5)]
    data += [datetime.timedelta(hours=1), datetime.datetime.now(datetime.timezone.utc), datetime.date(2020, 1, 1)]
    data += [np.array(["cat"]), np.str_("a"), np.array([b"a"]), np.array([None, {}]), np.datetime64("2020")]
    data += [np.zeros(1, "i4,f4"), range(3), frozenset("a"), decimal.Decimal(1), b"", b"a", {1}, tmp_path]
    if is_zip:
        data += [Options(tmp_path), Phase.TRAIN, Score(1), uuid.uuid4(), re.compile("a"), random.Random(0), np.float32]
        data += [np.random.default_rng(0), np.random.RandomState(0), pathlib.PurePosixPath("a")]
    allowed = set(torch.serialization.get_safe_globals())
    for saved in ({"model": pruned.state_dict(), "data": data}, pruned.state_dict() | {"log": data[0], "best": None}):
        torch.save(saved, tmp_path / "last", _use_new_zipfile_serialization=is_zip)
        assert_same(pk.load_state_dict(Residual(), tmp_path / "last").state_dict(), pruned.state_dict())
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_a_models_extra_state_is_loaded_whole_or_refused(tmp_path):
    class Stateful(nn.Linear):
        def get_extra_state(self):
            return vars(self).get("extra")

        def set_extra_state(self, state):
            self.extra = state

    model = Stateful(2, 2)
    model.extra = {"age": datetime.timedelta(1)}
    torch.save(model.state_dict(), tmp_path / "last")
    assert pk.load_state_dict(Stateful(2, 2), tmp_path / "last").extra == model.extra
    torch.save(model.state_dict() | {"_extra_state": [Score(1)]}, tmp_path / "last")
    with pytest.raises(pk.PruneError, match="add_safe_globals"):
        pk.load_state_dict(Stateful(2, 2), tmp_path / "last")
    with torch.serialization.safe_globals([Score]):
        assert pk.load_state_dict(Stateful(2, 2), tmp_path / "last").extra == [Score(1)]


def test_a_call_in_a_checkpoint_is_refused_and_not_made(pruned, tmp_path):
    class Opening:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    torch.save({"model": pruned.state_dict(), "other": Opening()}, tmp_path / "last")
    with pytest.raises(pk.PruneError, match="open, which could run code"):
        pk.load_state_dict(Residual(), tmp_path / "last")
    assert not (tmp_path / "made").exists()


def save_in_the_older_format(state, path):
    torch.save(state, path, _use_new_zipfile_serialization=False)


@pytest.mark.parametrize("save", [torch.save, save_in_the_older_format, safetensors.torch.save_file])
def test_a_file_that_is_not_whole_gets_its_true_cause(pruned, tmp_path, save):
    save(pruned.state_dict(), file := tmp_path / "weights")
    whole = file.read_bytes()
    contents = {whole[:end]: "cut off" for end in (0, 5, 100, len(whole) // 2, -1)}
    contents |= {b"version https://git-lfs.github.com/spec/v1\n": "Git LFS pointer", b"<!DOCTYPE html>": "starts with"}
    for content, cause in contents.items():
        file.write_bytes(content)
        with pytest.raises(pk.PruneError, match=cause):
            pk.load_state_dict(Residual(), file)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("has_run", [False, True])
def test_a_checkpoint_of_quantisation_aware_training_loads(has_run):
    def build():
        return nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(256, 4))

    def prepared(model):
        model = quantization.fuse_modules_qat(model, [["0", "1", "2"]])
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        return quantization.prepare_qat(model)

    model, fresh, x = build(), prepared(build()), images()
    pk.Pruner(model, None, x, keep=pk.Macs(0.5), rounds=1, score="l2").prune()
    (model := prepared(model))(x)
    if has_run:
        fresh(x)
    pk.load_state_dict(fresh, copy.deepcopy(model.state_dict()))
    assert_same(fresh(x), model(x))
    assert str(quantization.convert(fresh.eval())) == str(quantization.convert(model.eval()))
