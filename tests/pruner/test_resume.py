"""A run that is stopped and resumed ends bit-identical to one that never stopped."""

import io
import json
from pathlib import Path

import pytest
import torch
from support import Residual, assert_same, backward, block, chain, conv, images, train_step
from torch import nn

import prunekit as pk

STEPS = 14
OPTIONS = {"keep": pk.Macs(0.3), "rounds": 3, "window": 2}
pytestmark = pytest.mark.filterwarnings("ignore:The pruner closed")


def start(build):
    torch.manual_seed(0)
    model = build()
    return model, torch.optim.AdamW(model.parameters(), 0.01)


def train(model, optimizer, pruner, steps):
    for step in steps:
        train_step(model, optimizer, step)
        pruner.prune_every(4)


def outcome(model, optimizer, pruner):
    return (
        model.state_dict(),
        optimizer.state_dict()["state"],
        pruner.history,
        pruner.groups,
    )


def assert_resumes(stop, order, build=Residual, **options):
    model, optimizer = start(build)
    with pk.Pruner(model, optimizer, images(), **options) as pruner:
        train(model, optimizer, pruner, range(stop))
        file = io.BytesIO()
        torch.save(
            {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "pruner": pruner.state_dict()}, file
        )
        train(model, optimizer, pruner, range(stop, STEPS))
    want = outcome(model, optimizer, pruner)
    assert pruner.done

    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    model, optimizer = start(build)
    torch.manual_seed(99)
    for action in order:
        if action == "construct":
            pruner = pk.Pruner(model, optimizer, images(), **options)
        elif action == "resize":
            pk.load_state_dict(model, saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
        else:
            pruner.load_state_dict(saved["pruner"])
    train(model, optimizer, pruner, range(stop, STEPS))
    got = outcome(model, optimizer, pruner)
    assert_same(got[:2], want[:2])
    assert got[2:] == want[2:]


ORDERS = [("construct", "resize", "load"), ("resize", "construct", "load"), ("construct", "load", "resize")]


@pytest.mark.parametrize("stop", range(STEPS))
def test_stopping_at_any_step(stop):
    assert_resumes(stop, ORDERS[stop % 3], **OPTIONS)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("score", ["random", "molchanov2017"])
def test_other_criteria_and_orders(order, score):
    assert_resumes(7, order, **OPTIONS, score=score, allocation="global" if order[0] == "resize" else "uniform")


def test_a_group_that_is_down_to_one_unit():
    def build():
        return nn.Sequential(block(3, 2), conv(2, 4, groups=2), block(4, 16), *chain(16)[2:])

    assert_resumes(9, ORDERS[1], build, **OPTIONS | {"keep": pk.Channels(0.2), "allocation": "uniform"})


def separable():
    """Its thin convs wait for memory, and training keeps a copy of one weight, which is not linear in the widths."""
    normed = nn.utils.parametrizations.weight_norm(conv(24, 16, 1))
    return nn.Sequential(block(3, 24), conv(24, 24, groups=24), normed, nn.ReLU(), *chain(16)[2:])


def estimates(pruner):
    submodel = pruner.engine.submodel
    costs = filter(None, (submodel.cost, submodel.cost.overhead))
    return [cost.at(widths) for cost in costs for widths in (submodel.widths(), submodel.least_widths())]


@pytest.mark.parametrize("keep", [pk.Macs(0.4), pk.TrainingMemory(0.5)], ids=repr)
def test_a_pruner_for_the_resized_model_plans_with_the_saved_estimates(keep):
    model, options = separable(), {"keep": keep, "rounds": 3, "score": "l2"}
    first = pk.Pruner(model, None, images(), **options)
    first.prune()
    state = json.loads(json.dumps(first.state_dict()))

    def resumed(state, example):
        pruner = pk.Pruner(pk.load_state_dict(separable(), model.state_dict()), None, example, **options)
        pruner.load_state_dict(state)
        return pruner

    second = resumed(state, images())
    assert estimates(second) == estimates(first) and second.plan() == first.plan()
    assert estimates(resumed(second.state_dict(), images())) == estimates(first)

    old = {key: value for key, value in state.items() if key != "costs"}
    assert estimates(resumed(old, images())) != estimates(first)
    larger = images().repeat(1, 1, 2, 2)
    assert estimates(resumed(state, larger)) == estimates(resumed(old, larger))


def test_saved_settings_win_and_say_so():
    state = pk.Pruner(
        Residual(), None, images(), keep=pk.Params(0.5), rounds=1, score="l1", ignore=["wide.0"]
    ).state_dict()
    pruner = pk.Pruner(Residual(), None, images(), keep=pk.Macs(0.9))
    with pytest.warns(pk.PruneWarning, match=r"keep=Params\(0.5\)"):
        pruner.load_state_dict(state)
    assert "wide.0" not in pruner.prune().removed and pruner.done


@pytest.mark.parametrize(
    ("other", "spoil", "words"),
    [
        (lambda: chain(4, 4, 4), dict, "another model.*groups differ"),
        (lambda: chain(4, 6), dict, r"another model.*`2`.*has 6"),
        (lambda: nn.Sequential(conv(3, 4, 1), *chain(4, 4)[1:]), dict, "another model.*parameters"),
        (lambda: chain(4, 4), lambda state: state | {"version": 2}, "version 2.*Upgrade"),
        (lambda: chain(4, 4), lambda state: state | {"progress": {}}, "damaged"),
        (lambda: chain(4, 4), lambda state: chain(4, 4).state_dict(), "not a pruner's state"),
    ],
)
def test_a_foreign_state_is_refused_by_name(other, spoil, words):
    pruner = pk.Pruner(other(), None, images())
    before = pruner.state_dict()
    with pytest.raises(pk.PruneError, match=words):
        pruner.load_state_dict(spoil(pk.Pruner(chain(4, 4), None, images()).state_dict()))
    assert pruner.state_dict() == before


def test_format_version_1_still_loads():
    """Saved within the second window of a Residual, after one prune."""
    state = json.loads((Path(__file__).parents[1] / "samples" / "pruner-v1.json").read_text())
    model = Residual()
    by_hand = pk.Pruner(model, None, images())
    for name, indices in state["progress"]["history"][0]["removed"].items():
        by_hand.remove(name, indices)
    pruner = pk.Pruner(model, None, images())
    pruner.load_state_dict(state)
    assert pruner.groups == by_hand.groups and pruner.history[0].step == 4
    sums = state["gathered"]
    assert pruner.scores()["stem.0"].tolist() == pytest.approx(
        [x / sums["counts"][0] for x in sums["sums"]["stem.0"][0]]
    )
    backward(model)
    assert pruner.prune_every(4).step == 8
