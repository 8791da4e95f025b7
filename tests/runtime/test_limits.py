"""What is guessed about an input, and what is too large to be one."""

import argparse
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from support import Wired, assert_same, chain, images
from torch import nn

import prunekit as pk


def own_attention(m, x):
    """Sequence first, with no layer that says so."""
    q = m.a(x).transpose(0, 1)
    return m.b(((q @ q.mT).softmax(-1) @ q).transpose(0, 1))


def own_recurrence(m, x):
    state = 0
    for row in x:
        state = (m.a(row) + state).tanh()
    return m.b(state)


def linears():
    return {"a": nn.Linear(4, 6), "b": nn.Linear(6, 2)}


def tokens(*shape):
    return torch.randint(9, shape)


# Each gives a model, and an input of 5 positions for a number of examples.
BATCHES = {
    "own attention": lambda n: (Wired(own_attention, **linears()), torch.randn(5, n, 4)),
    "own recurrence": lambda n: (Wired(own_recurrence, **linears()), torch.randn(5, n, 4)),
    "tokens": lambda n: (Wired(own_attention, a=nn.Embedding(9, 6), b=nn.Linear(6, 2)), tokens(5, n)),
    "LSTM": lambda n: (nn.LSTM(4, 6), torch.randn(5, n, 4)),
    "transposed first": lambda n: (Wired(lambda m, x: m.a(x.transpose(0, 1))[0], a=nn.GRU(4, 6)), torch.randn(n, 5, 4)),
    "batch first": lambda n: (
        Wired(lambda m, x: own_attention(m, x.transpose(0, 1)), **linears()),
        torch.randn(n, 5, 4),
    ),
    "a graph first": lambda n: (Wired(lambda m, a, x: a @ m.a(x), **linears()), (torch.eye(5), torch.randn(n, 5, 4))),
    "a step first": lambda n: (Wired(lambda m, t, x: m.a(x) * t, **linears()), (torch.ones(1), torch.randn(n, 5, 4))),
}


@pytest.mark.parametrize("name", BATCHES)
def test_macs_are_those_of_one_example(name):
    assert len({pk.count(*BATCHES[name](n)).macs for n in (1, 3, 5)}) == 1


def test_one_sequence_is_one_example():
    assert pk.count(nn.GRU(4, 6), torch.randn(5, 4)) == pk.count(nn.GRU(4, 6), torch.randn(5, 3, 4))


def test_a_checkpoint_may_hold_paths_and_numpy_values(tmp_path):
    pk.Pruner(model := chain(4, 4), None, images()).remove("0", [0])
    beside = {
        "args": argparse.Namespace(data=Path("photos")),
        "torch": torch.__version__,
        "best": np.float32(0.9),
        "rng": np.random.get_state(),
    }
    torch.save({"model_state_dict": model.state_dict(), "options": SimpleNamespace(a=1), **beside}, tmp_path / "a.pt")
    assert_same(pk.load_state_dict(chain(4, 4), tmp_path / "a.pt").state_dict(), model.state_dict())


def prefixed(state, prefix):
    return {prefix + key: x for key, x in state.items()}


LAYOUTS = {
    "a list": lambda state: [state, {"state": {}, "param_groups": []}],
    "two models": lambda state: {"models": {"G": state, "D": {"weight": torch.ones(1)}}},
    "an inner network": lambda state: {"state_dict": prefixed(state, "net.") | {"loss.weight": torch.ones(1)}},
    "an average": lambda state: prefixed(state, "module.") | {"n_averaged": torch.ones(())},
    "an epoch": lambda state: {**state, "epoch": 3},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_weights_are_found_in_a_checkpoint(layout):
    pk.Pruner(model := chain(4, 4), None, images()).remove("0", [0])
    assert_same(pk.load_state_dict(chain(4, 4), LAYOUTS[layout](model.state_dict())).state_dict(), model.state_dict())


def test_two_networks_that_fit_are_both_named():
    first, second = chain(4).state_dict(), chain(4).state_dict()
    both = {"state_dict": prefixed(first, "net.") | prefixed(second, "ema.")}
    with pytest.raises(pk.PruneError, match=r"under 'state_dict\.net' and 'state_dict\.ema'"):
        pk.load_state_dict(chain(4), both)
    assert_same(pk.load_state_dict(chain(4), both, key="state_dict.ema").state_dict(), second)


def nested(depth, wrap, inner):
    for _ in range(depth):
        inner = wrap(inner)
    return inner


def test_modules_nest_64_deep_and_no_deeper():
    class Outer(nn.Sequential):
        def forward(self, x):
            return self[0](x)

    assert pk.Pruner(nested(63, Outer, chain(4, 4)), None, images(), score="l2").prune().removed
    for depth in (64, 5000):
        for call in (pk.count, lambda model, x: pk.Pruner(model, None, x)):
            with pytest.raises(pk.PruneError, match="nested more than 64 deep"):
                call(nested(depth, Outer, chain(4, 4)), images())


def test_an_example_that_nests_too_deep_is_refused():
    endless = [images()]
    endless.append(endless)
    for example in (nested(33, lambda x: [x], images()), endless):
        with pytest.raises(pk.PruneError, match="nested more than 32 deep, or holds itself"):
            pk.Pruner(chain(4), None, example)


def test_a_checkpoint_larger_than_the_memory_is_refused_unread(tmp_path, monkeypatch):
    (tmp_path / "large.pt").write_bytes(bytes(2000))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=1000))
    with pytest.raises(pk.PruneError, match=r"large\.pt holds .* of memory"):
        pk.load_state_dict(chain(4), tmp_path / "large.pt")
