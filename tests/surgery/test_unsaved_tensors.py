"""Plain tensors on `self` and non-persistent buffers: once they are cut, the state dict holds them."""

import copy

import pytest
import torch
from support import Wired, assert_same, conv, images, locks

import prunekit as pk
from prunekit.integrations.loading import resize_on_load

pytestmark = pytest.mark.parametrize("plain", [True, False])


def moved(m, x):
    m.scale = m.scale.to(x.device)
    return m.scale


def build(plain):
    model = Wired(lambda m, x: m.out(m.a(x) * moved(m, x)), a=conv(3, 8), out=conv(8, 2))
    scale = torch.arange(1.0, 9).view(8, 1, 1)
    model.scale = scale if plain else torch.nn.Buffer(scale, persistent=False)
    return model


def test_it_is_cut_and_comes_back_from_the_state_dict(plain):
    model, x = build(plain), images()
    dense, follower, keys = copy.deepcopy(model), copy.deepcopy(model), list(model.state_dict())
    pruner = pk.Pruner(model, None, x, followers=[follower])
    assert list(model.state_dict()) == keys
    pruner.remove("a", [1, 5])
    pruner.remove("a", [0])
    dense.out.weight.data[:, [0, 1, 5]] = 0
    model(x)
    hooked = build(plain)
    with resize_on_load(hooked):
        hooked.load_state_dict(model.state_dict())
    for each in (model, follower, hooked, pk.load_state_dict(build(plain), model.state_dict())):
        assert_same(each(x), dense(x), 1e-5)


def test_a_load_that_fails_leaves_it_unsaved(plain):
    model, fresh = build(plain), build(plain)
    pk.Pruner(model, None, images()).remove("a", [1])
    with pytest.raises(pk.PruneError, match="unknown keys"):
        pk.load_state_dict(fresh, model.state_dict() | {"other": torch.ones(1)})
    assert "scale" not in fresh.state_dict() and len(fresh.scale) == 8


def test_a_resumed_run_has_the_dense_teacher(plain):
    model, x = build(plain), images()
    pruner = pk.Pruner(model, None, x, distill=True)
    pruner.remove("a", [1])
    model(x)
    want, state = pruner.distillation_loss(x), pruner.state_dict()
    model = pk.load_state_dict(build(plain), model.state_dict())
    pruner = pk.Pruner(model, None, x, distill=True)
    pruner.load_state_dict(state)
    model(x)
    assert_same(pruner.distillation_loss(x), want)


def test_such_a_model_is_timed_and_reconstructed(plain):
    model, x = build(plain), images()
    pk.Pruner(model, None, x, keep=pk.Latency(0.9))
    pk.prune_once(model, x, [images(64)], keep=pk.Macs(0.5), refine=2)
    assert len(model.scale) == model.a.out_channels < 8


def test_one_that_two_modules_share_is_cut_once_or_locks(plain):
    model, x = build(plain), images()
    model.out.alias = model.scale
    pruner = pk.Pruner(model, None, x)
    if plain:
        assert "register_buffer" in locks(pruner)["a"]
    else:
        pruner.remove("a", [0])
        assert model.out.alias is model.scale and len(model.scale) == 7


def test_a_checkpoint_of_parameters_alone_is_refused(plain):
    pk.Pruner(model := build(plain), None, images()).remove("a", [1])
    with pytest.raises(pk.PruneError, match="`scale`"):
        pk.load_state_dict(build(plain), dict(model.named_parameters()))
