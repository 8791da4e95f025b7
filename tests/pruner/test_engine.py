"""The seams between the parts: one apply, the plan as data, phases, registries and forward-only calibration."""

import copy
import json

import numpy as np
import pytest
import torch
from support import (
    Residual,
    Wired,
    assert_equals_zeroed,
    assert_same,
    chain,
    images,
    locks,
    prune_and_check,
    sgd,
    tagged,
    train_step,
)
from torch import nn

import prunekit as pk
from prunekit.graph.terms import Extent, Term
from prunekit.planning.targets import cost
from prunekit.runtime import map_tensors, tensors_in
from prunekit.scoring.criteria import criterion
from prunekit.surgery import journal
from prunekit.surgery.apply import apply
from prunekit.surgery.plan import Plan


def test_a_plan_survives_json_and_cuts_another_copy():
    layers = nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 8), nn.LayerNorm(8), nn.Linear(8, 2)
    model, x = tagged(nn.Sequential(*layers)), torch.randn(4, 3).double()
    dense, twin, pruner = copy.deepcopy(model), copy.deepcopy(model), pk.Pruner(model, None, x)
    for number, name in enumerate(["0", "2"]):
        apply(Plan(*json.loads(json.dumps(pruner.engine.submodel.plan({number: [1, 4]})))), twin)
        pruner.remove(name, [1, 4])
        if name == "0":
            assert_equals_zeroed(twin, dense, (x,))
    assert_same(twin.state_dict(), model.state_dict())
    assert repr(twin) == repr(model) and twin[3].normalized_shape == (6,)


def test_the_proof_catches_a_fault_in_the_code_that_really_cuts(monkeypatch):
    select = journal._select
    monkeypatch.setattr(journal, "_select", lambda x, order, dim, kept: select(x, order, dim, kept.flip(0)))
    assert locks(pk.Pruner(chain(4, 4), None, images())).keys() == {"0", "2", "6"}


def test_the_phases_of_a_run():
    model = Residual()
    optimizer = sgd(model)
    pruner = pk.Pruner(model, optimizer, images(), keep=pk.Macs(0.5), window=1)
    phases = [pruner.schedule.phase.name]
    with pruner:
        for step in range(7):
            phases.append(pruner.schedule.phase.name)
            train_step(model, optimizer, step)
            pruner.prune_every(3)
    phases.append(pruner.schedule.phase.name)
    assert phases == "CREATED STARTING EARLY SCORING TRAINING TRAINING SCORING DONE CLOSED".split()


def test_a_new_criterion_needs_only_to_register(monkeypatch):
    monkeypatch.setitem(criterion.CRITERIA, "last_first", None)  # so that it goes afterwards

    @criterion.criterion("last_first")
    def last_first(inputs, number):
        return -np.arange(inputs.view(number).width, dtype=float)

    first = pk.Pruner(chain(6), None, images(), units=2, score="last_first")
    second = pk.Pruner(chain(6), None, images())
    second.load_state_dict(first.state_dict())
    assert first.prune().removed == second.prune().removed == {"0": [4, 5]}


@pytest.mark.parametrize(
    ("result", "words"),
    [
        (np.ones(5), r"shape \(5,\)"),
        (np.ones(7), r"shape \(7,\)"),
        (np.ones((6, 1)), r"shape \(6, 1\)"),
        (np.ones(6, complex), "an array of complex128"),
        (torch.ones(6), "a Tensor"),
        (None, "a NoneType"),
    ],
)
def test_a_criterion_must_give_one_number_for_each_unit(result, words, monkeypatch):
    monkeypatch.setitem(criterion.CRITERIA, "wrong", criterion.Criterion(lambda inputs, number: result))
    model = chain(6)
    with pytest.raises(pk.PruneError, match=rf"gave {words} for `0`. Return a NumPy array of shape \(6,\)"):
        pk.Pruner(model, None, images(), score="wrong").prune()
    assert model[0].out_channels == 6


def test_a_new_cost_needs_only_to_subclass(monkeypatch):
    monkeypatch.setitem(cost.TARGETS, "squares", None)

    class Squares(cost.Target):
        measure, noun = "squares", "squared widths"

        @staticmethod
        def _cost(context):
            return cost.Cost(Term(1, (Extent(0, ((n, 1),)),) * 2) for n in range(len(context.graph.groups)))

    pruner = pk.Pruner(chain(8, 16), None, images(), keep=Squares(0.5), rounds=1, score="l2")
    pruner.load_state_dict(pruner.state_dict())
    squares = sum(width**2 for width in pruner.prune().widths.values())
    assert pruner.done and 0.4 < squares / (8**2 + 16**2 + 5**2) <= 0.5


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_forward_passes_alone_calibrate_a_repair(context):
    def run(backward):
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(4, 12), nn.Tanh(), nn.Linear(12, 2)), torch.randn(256, 4)
        options = {"score": "l2", "units": 4, "repair": True}
        first, second = (pk.Pruner(model, None, x, **options) for _ in range(2))
        with first.scoring(), torch.enable_grad() if backward else context():
            pk.count(model, 100 * x)  # a pass on stand-in weights is not data
            result = model(x).sum()
            if backward:
                result.backward()
        second.load_state_dict(first.state_dict())
        second.prune()
        return model.state_dict()

    assert_same(run(backward=False), run(backward=True))


def test_forward_passes_do_not_stand_in_for_gradients():
    model = chain(4)
    pruner = pk.Pruner(model, None, images(), repair=True)
    with pruner.scoring(), torch.no_grad():
        model(images())
    with pytest.raises(pk.PruneError, match="no finite backward pass"):
        pruner.prune()
    assert pruner.remove("0", [0]).widths["0"] == 3


def test_a_bug_in_a_built_in_rule_is_raised(monkeypatch):
    monkeypatch.setattr("prunekit.layers.rules.linear.shape_of", lambda *_: 1 / 0)
    with pytest.raises(pk.PruneError, match=r"The rule linear .*ZeroDivisionError"):
        pk.Pruner(chain(4), None, images())


def test_a_variant_of_a_stock_layer_is_traced_like_an_unknown_block():
    class Ensemble(nn.Linear):
        def __init__(self):
            super().__init__(4, 4, bias=False)
            self.weight = nn.Parameter(torch.randn(2, 4, 4))

        def forward(self, x):
            return (x @ self.weight).mean(0)

    def build():
        return nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 4), Ensemble(), nn.Linear(4, 2))

    assert prune_and_check(build, torch.randn(2, 3))[1][2].weight.shape == (2, 2, 2)


def test_containers_that_are_no_pytree_nodes_keep_their_kind():
    class Row(list):
        pass

    value = {"row": Row([torch.ones(1)]), "size": torch.Size([2]), "text": "ab", "model": Wired(None, a=torch.ones(1))}
    doubled = map_tensors(lambda x: 2 * x, value)
    assert type(doubled["row"]) is Row and doubled["size"] is value["size"]
    assert [x.item() for x in tensors_in([value, doubled])] == [1, 2]


def test_a_pruner_pickled_by_a_later_release_is_refused():
    state = pk.Pruner(chain(4), None, images()).__getstate__()
    with pytest.raises(pk.PruneError, match="Upgrade"):
        object.__new__(pk.Pruner).__setstate__(state | {"_version": 99})
