"""A model whose code branches on a width never takes another path because of a prune."""

import copy
import pickle

import pytest
from support import Basic, Residual, Wired, assert_equals_zeroed, assert_same, block, conv, images, tagged, widths
from torch import nn

import prunekit as pk

# Each does something else once `a` has 12 of its 40 channels, and `b` still has its 12.
BRANCHES = {
    "shape": lambda m, x, y: y + x if y.shape == x.shape else y,
    "size": lambda m, x, y: 2 * y if x.size(1) == 12 else y,
    "numel": lambda m, x, y: y * (1 + (x.numel() == y.numel())),
    "length": lambda m, x, y: y.relu() if len(x[0]) == 12 else y,
    "attribute": lambda m, x, y: y + x if m.b.in_channels == m.b.out_channels else y,
    "weight": lambda m, x, y: -y if m.a.weight.shape[0] == 12 else y,
    "in_training": lambda m, x, y: y + x if m.training and y.shape == x.shape else y,
}


def branching(name="shape"):
    def wiring(m, x):
        x = m.a(x).relu()
        return m.out(BRANCHES[name](m, x, m.b(x)))

    return tagged(Wired(wiring, a=conv(3, 40), b=conv(40, 12), out=conv(12, 2)))


@pytest.mark.parametrize("name", BRANCHES)
def test_a_removal_that_changes_the_path_is_refused(name):
    model, x = branching(name), images().double()
    dense, pruner = copy.deepcopy(model), pk.Pruner(model, None, x)
    pruner.remove("a", range(20))
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(pk.PruneError, match=r"with 12 units in `a`.*branch on a width"):
        pruner.remove("a", range(8))
    assert_same(model.state_dict(), state)
    pruner.remove("a", range(9))
    assert_equals_zeroed(model, dense, (x,))


def test_a_round_goes_around_a_width_that_changes_the_path():
    model, x = branching(), images().double()
    dense, pruner = copy.deepcopy(model), pk.Pruner(model, None, x, units=28, score="l2", ignore=["b"])
    with pytest.warns(pk.PruneWarning, match="`a` stays wider than was planned: with 12 units"):
        assert pruner.plan() == pruner.prune()
    assert widths(pruner)["a"] == 13
    assert_equals_zeroed(model, dense, (x,))


def test_a_round_that_has_no_way_around_says_so():
    model, x = branching(), images().double()
    pruner = pk.Pruner(model, None, x, score="l2", ignore=["b"])
    pruner.remove("a", range(27))
    with pytest.raises(pk.PruneError, match="Nothing more can be pruned: with 12 units in `a`"):
        pruner.prune()
    assert model.a.out_channels == 13


def test_a_branch_between_equal_results_is_no_obstacle():
    def wiring(m, x):
        x = m.a(x)
        return m.out(x + x if x.shape[1] % 2 else 2 * x)

    model, x = tagged(Wired(wiring, a=conv(3, 8), out=conv(8, 2))), images().double()
    dense = copy.deepcopy(model)
    pk.Pruner(model, None, x).remove("a", [0])
    assert_equals_zeroed(model, dense, (x,))


def test_the_check_works_beside_removed_blocks():
    tail = Wired(lambda m, x: m.out(2 * x if x.shape[1] == 14 else x), out=conv(40, 2))
    model = nn.Sequential(block(3, 40), Basic(40, 40), Basic(40, 40), tail)
    pruner = pk.Pruner(model, None, images(), blocks=True)
    pruner.remove("1 (block)", [0])
    with pytest.raises(pk.PruneError, match="with 14 units"):
        pruner.remove("0.0", range(26))
    assert pruner.remove("0.0", range(28)).widths["0.0"] == 12


@pytest.mark.parametrize(("flatten", "passes"), [(lambda x: x.view(x.size(0), -1), 2), (lambda x: x.view(x.shape), 4)])
def test_only_a_model_that_reads_a_width_is_proven_again(flatten, passes):
    model, calls = Wired(lambda m, x: flatten(m.net(x)), net=Residual()), []
    pruner = pk.Pruner(model, None, images())
    pruner.remove("net.stem.0", [0])
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    pruner.remove("net.stem.0", [0])
    assert len(calls) == passes


def _reads_a_width(m, x):
    return m.net(x.view(x.shape))


def test_a_cut_that_cannot_be_proven_is_refused():
    model = Wired(_reads_a_width, net=Residual())
    pruner = pk.Pruner(model, None, images(), forward=lambda m, x: m(x))
    with pytest.raises(pk.PruneError, match=r"pickled without its example or its `forward`.*Make a new Pruner"):
        pickle.loads(pickle.dumps(pruner)).remove("net.stem.0", [0])
    old = pk.Pruner(model, None, images())
    old.engine.recheck.example = None  # as in a pickle of release 2 whose `forward` was a lambda
    with pytest.raises(pk.PruneError, match=r"cannot be proven.*without its example"):
        old.remove("net.stem.0", [0])
    model.function = lambda m, x, needed: m.net(x)
    with pytest.raises(pk.PruneError, match=r"cannot be proven.*fails on the example with TypeError"):
        pruner.remove("net.stem.0", [0])
    assert model.net.stem[0].out_channels == 8
