"""Hooks exist only while they are needed, and nothing accumulates."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from support import Residual, assert_same, backward, chain, hook_count, images, sgd, train_step
from torch import nn

import prunekit as pk


class Direct(Residual):
    def forward(self, x):
        return self.head.forward(self.wide(self.back(self.inner(self.stem(x)))).flatten(1))


@pytest.fixture
def no_collector():
    """Only reference counts free objects, and `gc.get_objects` lists only those that the test makes."""
    gc.freeze()
    gc.disable()
    yield
    gc.enable()
    gc.unfreeze()


def test_hooks_follow_the_window():
    model = Residual()
    optimizer, hooked, pruned = sgd(model), [], []
    with pk.Pruner(model, optimizer, images(), window=2) as pruner:
        for step in range(1, 11):
            hooked += [step] if hook_count(model) else []
            train_step(model, optimizer, step)
            pruned += [step] if pruner.prune_every(5) else []
    assert (hooked, pruned) == ([1, 4, 5, 9, 10], [5, 10])
    assert [event.step for event in pruner.history] == pruned


def test_without_with_a_prune_waits_for_scores_and_done_ends_the_scope():
    model = Residual()
    optimizer = sgd(model)
    pruner = pk.Pruner(model, optimizer, images(), keep=pk.Macs(0.5), rounds=2)
    events = []
    for step in range(5):
        train_step(model, optimizer, step)
        events.append(bool(pruner.prune_every(1)))
    assert events == [False, True, True, False, False]
    assert pruner.done and hook_count(model) == 0


@pytest.mark.parametrize("build", [Residual, Direct])
def test_hooks_go_on_exit_on_error_and_on_drop(build, no_collector):
    model = build()
    with pk.Pruner(model, None, images()) as pruner:
        assert hook_count(model)
    assert hook_count(model) == 0
    with pytest.raises(pk.PruneError, match="closed"):
        pruner.prune_every(1)
    for scope in (lambda: pruner, pruner.scoring):
        with pytest.raises(KeyError), scope():
            raise KeyError
        assert hook_count(model) == 0

    dropped = pk.Pruner(model, None, images())
    dropped.prune_every(2)
    loss = model(images()).sum()
    assert hook_count(model)
    del dropped
    assert hook_count(model) == 0
    loss.backward()
    assert all(not vars(module._forward_pre_hooks) for module in model.modules())


def test_criteria_without_gradients_use_no_hooks():
    model = Residual()
    with pk.Pruner(model, None, images(), score="l1"):
        assert hook_count(model) == 0


def keep_input(module, args):
    return None


@pytest.mark.parametrize("build", [Residual, Direct])
def test_copies_and_pickles_carry_nothing_of_ours(build):
    model, x = build(), images()
    model.wide[0].register_forward_pre_hook(keep_input)
    with pk.Pruner(model, None, x):
        backward(model)
        torch.save(model, io.BytesIO())
        assert b"prunekit" not in pickle.dumps(model)
        twin = copy.deepcopy(model)
    assert [list(m._forward_pre_hooks.values()) for m in twin.modules() if m._forward_pre_hooks] == [[keep_input]]
    assert_same(twin(x), model(x))
    nn.init.zeros_(twin.head.weight)
    assert not torch.equal(twin(x), model(x))


def test_a_model_that_holds_its_pruner_can_be_copied():
    model = Residual()
    with pk.Pruner(model, None, images()) as model.pruner:
        backward(model)
        torch.save(model, io.BytesIO())
        assert hook_count(copy.deepcopy(model)) == 0
        gc.collect()
        assert model.pruner.prune().removed


def test_activations_die_with_the_backward_pass(no_collector):
    model, seen = chain(4, 4), []
    model[1].register_forward_hook(lambda _, args, output: seen.append(weakref.ref(output.untyped_storage())))
    with pk.Pruner(model, None, images()):
        loss = backward(model)
        assert loss.grad_fn and seen[-1]() is None


def live_bytes():
    storages = (x.untyped_storage() for x in gc.get_objects() if type(x) in (torch.Tensor, nn.Parameter))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def test_live_tensor_bytes_never_rise(no_collector):
    model = chain(16, 16)
    optimizer, sizes = torch.optim.Adam(model.parameters()), []
    with pk.Pruner(model, optimizer, images()) as pruner:
        for step in range(24):
            train_step(model, optimizer, step)
            if pruner.prune_every(2):
                sizes.append(live_bytes())
    assert len(sizes) == 12 and sizes == sorted(set(sizes), reverse=True)
