"""The loop does something that the pruner was not told."""

import copy
import gc
import warnings
import weakref

import pytest
import torch
from support import (
    Residual,
    Wired,
    assert_equals_zeroed,
    assert_same,
    backward,
    batch,
    chain,
    conv,
    hook_count,
    images,
    network,
    sgd,
    tagged,
    train_step,
)
from torch import nn
from torch.optim import optimizer as optimizers

import prunekit as pk

pytestmark = pytest.mark.filterwarnings("ignore:The pruner closed before")


@pytest.mark.parametrize("given", ["another", "none"])
@pytest.mark.parametrize("score", ["taylor", "l2"])
def test_an_optimizer_that_was_not_given_shrinks_like_one_that_was(given, score):
    def run(tells):
        torch.manual_seed(0)
        model = Residual()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        first = optimizer if tells else sgd(model) if given == "another" else None
        with pk.Pruner(model, first, images(), units=3, score=score, window=1) as pruner:
            for step in range(7):
                train_step(model, optimizer, step)
                pruner.prune_every(3)
        return model.state_dict(), optimizer.state_dict()["state"]

    assert_same(run(False), run(True))


class Sketching(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["sketch"] = torch.zeros(7)


def test_a_new_optimizer_that_cannot_shrink_is_refused_unless_the_loop_rebuilds_its_own():
    model = Residual()
    told, untold = (pk.Pruner(model, first, images(), score="l2") for first in (sgd(model), None))
    (optimizer := Sketching(model.parameters())).step()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(pk.PruneError, match="Sketching keeps state 'sketch'"):
        told.prune()
    assert_same(model.state_dict(), before)
    assert untold.prune().removed and optimizer.state


def test_an_optimizer_that_missed_a_cut_is_stopped_before_it_steps():
    model = Residual()
    train_step(model, optimizer := torch.optim.Adam(model.parameters(), fused=True))
    pruner = pk.Pruner(model, None, images(), score="l2")
    pruner.prune()
    with pytest.raises(pk.PruneError, match="This Adam keeps 'exp_avg' of shape"):
        train_step(model, optimizer)


def test_an_earlier_state_is_stopped_too_even_once_the_target_is_met():
    model = Residual()
    train_step(model, optimizer := torch.optim.Adam(model.parameters(), fused=True))
    earlier = copy.deepcopy(optimizer.state_dict())
    with pk.Pruner(model, optimizer, images(), keep=pk.Macs(0.5), rounds=1, score="l2") as pruner:
        train_step(model, optimizer)
        pruner.prune()
        optimizer.load_state_dict(earlier)
        with pytest.raises(pk.PruneError, match="which now has shape"):
            train_step(model, optimizer)


def test_optimizers_are_watched_weakly_and_only_while_the_pruner_may_cut():
    gc.collect()
    model, before = Residual(), len(optimizers._global_optimizer_pre_hooks)
    with pk.Pruner(model, None, images(), score="l2"):
        train_step(model, optimizer := sgd(model))
        optimizer = weakref.ref(optimizer)
        assert optimizer() is None
    pk.Pruner(model, None, images())
    assert len(optimizers._global_optimizer_pre_hooks) == before


BREAKING = {
    "a norm": lambda model: model.__setitem__(1, nn.Sequential(nn.BatchNorm2d(8), nn.ReLU())),
    "a softmax": lambda model: model.__setitem__(1, nn.Softmax(1)),
    "a wrapped layer": lambda model: model.__setitem__(2, nn.Sequential(model[2])),
    "weight norm": lambda model: nn.utils.parametrizations.weight_norm(model[2]),
    "a further layer": lambda model: model.insert(2, nn.Conv2d(8, 8, 1)),
}


@pytest.mark.parametrize("change", BREAKING)
@pytest.mark.parametrize("cut", ["remove", "prune", "loop"])
def test_a_layer_that_breaks_a_group_is_refused(change, cut):
    model = chain(8, 8)
    pruner = pk.Pruner(model, None, images(), score="l2", units=6)
    BREAKING[change](model)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(pk.PruneError, match=r"(?i)make a new Pruner"):
        {"remove": lambda: pruner.remove("0", [0]), "prune": pruner.prune, "loop": lambda: pruner.prune_every(1)}[cut]()
    assert_same(model.state_dict(), before)


def test_a_replaced_layer_that_fits_is_scored_and_cut():
    model = chain(8, 8)
    pruner = pk.Pruner(model, None, images())
    with pruner.scoring():
        pass
    model[1], model[2] = nn.GELU(), nn.Conv2d(8, 8, 3, padding=1)
    fresh = pk.Pruner(twin := copy.deepcopy(model), None, images())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for each, own in ((pruner, model), (fresh, twin)):
            with each.scoring():
                backward(own)
    assert_same(pruner.scores(), fresh.scores())
    assert pruner.prune() == fresh.prune() and hook_count(model) == 0


def test_an_added_layer_that_the_target_would_not_count_is_refused():
    model = chain(8, 8)
    pruner = pk.Pruner(model, None, images(), score="l2")
    model.append(nn.Linear(5, 5))
    with pytest.raises(pk.PruneError, match=r"883 parameters, where the pruner counts 853\. Make a new"):
        pruner.prune()


def switchable():
    def wiring(m, x):
        first = m.a(x).relu()
        second = m.b(first).relu().roll(m.shift, 1) if m.shift else m.b(first).relu()
        return m.out(first + second if m.options["skip"] else second * m.gain)

    model = tagged(Wired(wiring, a=conv(3, 8), b=conv(8, 8), out=conv(8, 2)))
    model.options, model.shift, model.gain = {"skip": False}, 0, 1.0
    return model


SWITCHES = {
    "a flag": lambda m: m.options.update(skip=True),
    "a number": lambda m: setattr(m, "shift", 2),
    "a hook that mixes": lambda m: m.a.register_forward_hook(lambda _, x, y: y.softmax(1)),
    "a hook with a mask": lambda m: m.b.register_forward_pre_hook(lambda _, x: x[0] * torch.arange(8).view(8, 1, 1)),
    "a hook in training": lambda m: m.a.register_forward_hook(lambda a, x, y: y.flip(1) if a.training else y),
}


@pytest.mark.parametrize("change", SWITCHES)
@pytest.mark.parametrize("copied", [lambda x: x, copy.deepcopy])
def test_a_forward_pass_that_changed_is_refused_before_a_wrong_cut(change, copied):
    model = switchable()
    options = {"keep": pk.Channels(0.5), "score": "l2", "allocation": "uniform", "forward": lambda m, x: m(x)}
    model, pruner = copied((model, pk.Pruner(model, None, images().double(), **options)))
    assert not pruner.done  # a copy analyses its model when it is first used
    SWITCHES[change](model)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(pk.PruneError, match=r"flag or a hook has changed.*new Pruner"):
        pruner.prune()
    assert_same(model.state_dict(), before)


def test_a_change_that_leaves_the_groups_alone_is_no_obstacle():
    model, x = switchable(), images().double()
    pruner = pk.Pruner(model, None, x, keep=pk.Channels(0.5), rounds=1, score="l2")
    model.gain = 2.0
    model.a.register_forward_hook(lambda _, x, y: y.tanh())
    dense = copy.deepcopy(model)
    pruner.prune()
    assert pruner.done
    assert_equals_zeroed(model, dense, (x,))


def test_a_block_that_a_hook_has_come_to_read_is_not_removed():
    model, seen = network(), []
    pruner = pk.Pruner(model, None, images(), blocks=True)
    model[1].conv1.register_forward_hook(lambda _, x, y: seen.append(y.mean()))
    model.register_forward_hook(lambda _, x, y: y + (seen.pop() if seen else 0))
    with pytest.raises(pk.PruneError, match=r"cannot be proven.*without `1 \(block\)`"):
        pruner.remove("1 (block)", [0])


@pytest.mark.parametrize("position", [0, 1, 3])
@pytest.mark.parametrize("options", [{}, {"repair": True}, {"blocks": True, "min_channels": 6}])
def test_a_pass_with_an_infinite_loss_leaves_no_trace(position, options):
    def run(is_spoiled):
        torch.manual_seed(0)
        model = network().eval()
        pruner = pk.Pruner(model, None, images(), keep=pk.Macs(0.2), rounds=1, **options)
        with pruner.scoring():
            for step in range(4):
                if is_spoiled and step == position:
                    (model(3 * batch(9, 32)[0] + 4).square().sum() * torch.inf).backward()
                model(batch(step, 16)[0]).square().sum().backward()
        pruner.prune()
        return model.state_dict()

    assert_same(run(True), run(False), 1e-5)


def test_a_second_pruner_takes_over_from_one_that_is_still_open():
    def cell(model, optimizer):
        pruner = pk.Pruner(model, optimizer, images(), units=2, distill=False)
        for step in range(5):
            train_step(model, optimizer, step)
            pruner.prune_every(2)
        return pruner

    model = Residual()
    twin, optimizer = copy.deepcopy(model), sgd(model)
    first, second = cell(model, optimizer), cell(model, optimizer)
    cell(twin, other := sgd(twin)).close()
    cell(twin, other).close()
    assert_same(model.state_dict(), twin.state_dict())
    for ask in (lambda: first.prune_every(2), first.plan, first.scores):
        with pytest.raises(pk.PruneError, match="make a new Pruner"):
            ask()
    second.close()
    assert hook_count(model) == 0


def test_loading_a_smaller_state_under_an_open_pruner_is_named():
    small, model = Residual(), Residual()
    pk.Pruner(small, None, images()).remove("inner.0", [0])
    with pk.Pruner(model, None, images()) as pruner:
        backward(pk.load_state_dict(model, small.state_dict()))
        with pytest.raises(pk.PruneError, match="resized elsewhere"):
            pruner.prune_every(1)


@pytest.mark.parametrize("skipped", [range(2, 9), range(5)])
def test_a_prune_waits_through_steps_with_no_backward_pass(skipped):
    model = Residual()
    optimizer = sgd(model)
    with pk.Pruner(model, optimizer, images(), keep=pk.Macs(0.5), window=1) as pruner:
        for step in range(12):
            if step not in skipped:
                train_step(model, optimizer, step)
            pruner.prune_every(2)
    assert pruner.done


@pytest.mark.parametrize("repair", [False, None, True])
def test_a_nan_batch_in_each_epoch_counts_for_nothing(repair):
    def run(has_nan):
        torch.manual_seed(0)
        model = chain(8, 8)
        optimizer = sgd(model)
        with pk.Pruner(model, optimizer, images(), keep=pk.Macs(0.5), repair=repair) as pruner:
            for _ in range(2):
                for step in range(6):
                    train_step(model, optimizer, step)
                    if has_nan and step == 3:
                        model(batch(0)[0] * torch.nan).sum().backward()
                pruner.prune_every(1)
        assert pruner.done
        return model.state_dict()

    assert_same(run(True), run(False), 1e-4)


@pytest.mark.parametrize("inside", [False, True])
def test_a_model_built_in_inference_mode_prunes_loads_and_trains(inside):
    torch.manual_seed(0)
    ordinary = Residual()
    torch.manual_seed(0)
    with torch.inference_mode():
        model, fresh = Residual(), Residual()
    optimizer, x = sgd(model), images()
    with torch.inference_mode(inside):
        for each in (ordinary, model):
            pk.Pruner(each, None, x, keep=pk.Macs(0.5), rounds=1, score="l2").prune()
        pk.load_state_dict(fresh, model.state_dict())
    for each, own in ((ordinary, sgd(ordinary)), (model, optimizer), (fresh, sgd(fresh))):
        train_step(each, own)
    assert_same([model.state_dict(), fresh.state_dict()], [ordinary.state_dict()] * 2)
