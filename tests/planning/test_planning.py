"""Targets, allocations, floors and rounding, against counts of the real model."""

import copy
import json
from dataclasses import asdict

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Residual, Wired, assert_same, backward, block, chain, conv, hook_count, images, widths
from torch import nn

import prunekit as pk


def finish(pruner):
    while not pruner.done:
        pruner.prune()
    return pruner


def measure(target, model):
    if target is pk.Channels:
        return sum(part[0].out_channels for part in (model.stem, model.inner, model.wide))
    count = pk.count(model, images())
    return count.macs if target is pk.Macs else count.params


def residual_at(widths):
    model, stem, inner, wide = Residual(), widths["stem.0"], widths["inner.0"], widths["wide.0"]
    model.stem, model.inner, model.back = block(3, stem), block(stem, inner), conv(inner, stem)
    model.wide, model.head = block(stem, wide, stride=2), nn.Linear(wide * 3 * 3, 5)
    return model


@settings(max_examples=20)
@given(
    st.sampled_from([pk.Macs, pk.Params, pk.Channels]),
    st.floats(0.15, 0.95),
    st.sampled_from(["global", "uniform"]),
    st.integers(1, 5),
)
def test_a_target_is_met_and_not_overshot(target, share, allocation, rounds):
    torch.manual_seed(0)
    model = Residual()
    options = {"keep": target(share), "score": "l2", "allocation": allocation}
    pruner = pk.Pruner(model, None, images(), rounds=rounds, **options)
    budget = share * measure(target, model)
    finish(pruner)
    assert measure(target, model) <= budget + 1e-6
    assert len(pruner.history) <= rounds

    # Giving back one unit of some group of the last round must break the budget.
    left = widths(pruner)
    wider = (residual_at(left | {name: left[name] + 1}) for name in pruner.history[-1].removed)
    assert any(measure(target, twin) > budget for twin in wider)


def test_rounds_are_geometric_and_events_are_true():
    model = chain(48, 48, 48)
    dense = pk.count(model, images()).macs
    pruner = pk.Pruner(model, None, images(), keep=pk.Macs(0.25), rounds=4, score="l1", round_to=1)
    for number in range(1, 5):
        event = pruner.prune()
        assert 0.9 < event.macs / (dense * 0.25 ** (number / 4)) <= 1
        assert (event.macs, event.params) == pk.count(model, images())
        assert event.bytes == sum(x.nbytes for x in model.state_dict().values())
        assert event.seconds > 0 and json.dumps(asdict(event))
    with pytest.raises(pk.PruneError, match="done"):
        pruner.prune()


def test_the_cheapest_loss_for_each_mac_goes_first():
    scores = {"0": [5.0, 3.0, 9.0, 9.0], "2": [1.0, 9.0, 9.0, 9.0]}
    options = {"score": lambda group: torch.tensor(scores[group.name]), "units": 1}
    # A unit of "0" saves 36 * 9 * (3 + 4) MACs, and one of "2" saves 36 * 9 * 4 + 5.
    assert pk.Pruner(chain(4, 4), None, images(), keep=pk.Macs(0.5), **options).plan().removed == {"2": [0]}
    scores["2"][0] = 2.0
    assert pk.Pruner(chain(4, 4), None, images(), keep=pk.Macs(0.5), **options).plan().removed == {"0": [1]}
    event = pk.Pruner(chain(4, 4), None, images(), **options).plan()
    assert (event.removed, event.scores) == ({"2": [0]}, {"2": [2.0]})


def test_uniform_keeps_the_same_share_everywhere():
    pruner = pk.Pruner(chain(8, 16, 32), None, images(), keep=pk.Channels(0.5), score="l1", allocation="uniform")
    assert widths(finish(pruner)) == {"0": 4, "2": 8, "4": 16}


def test_units_with_a_budget():
    pruner = finish(pk.Pruner(chain(8, 8), None, images(), keep=pk.Channels(count=9), units=3, score="l1"))
    assert [sum(map(len, event.removed.values())) for event in pruner.history] == [3, 3, 1]


def test_floors_and_multiples():
    options = {"score": "random", "round_to": 4, "min_channels": {"0": 9}}
    pruner = pk.Pruner(chain(22, 18, 3), None, images(), **options)
    assert widths(finish(pruner)) == {"0": 12, "2": 4, "4": 3}
    assert all(event.widths[name] % 4 == 0 for event in pruner.history for name in event.removed)
    grouped = nn.Sequential(nn.Conv2d(3, 24, 1), nn.Conv2d(24, 4, 1, groups=2))
    finish(pk.Pruner(grouped, None, images(), score="l1", round_to=4, min_channels=5))
    assert grouped[0].out_channels == 8


def test_ignore_takes_modules_containers_and_names():
    for ignore, whole in [
        (lambda m: [m.back], ["stem.0"]),
        (lambda m: [m.inner[2]], ["inner.0"]),
        (lambda m: m.wide, ["wide.0"]),
        (lambda m: ["inner.0", m.head], ["inner.0"]),
    ]:
        model = Residual()
        pruner = finish(pk.Pruner(model, None, images(), score="l1", units=50, ignore=ignore(model)))
        assert [name for name, width in widths(pruner).items() if width > 1] == whole


def test_an_unreachable_target_is_refused_when_the_scope_opens():
    model = chain(8, 8)
    pruner = pk.Pruner(model, None, images(), keep=pk.Macs(0.1), ignore=["0"], min_channels=2)
    least = 36 * 9 * (3 * 8 + 8 * 2) + 10
    for attempt in (pruner.__enter__, lambda: pruner.prune_every(30)):
        with pytest.raises(pk.PruneError, match=rf"least.*{least:,}.*`0`: it is in `ignore`.*min_channels"):
            attempt()
    assert hook_count(model) == 0
    with pytest.raises(pk.PruneError, match=r"Nothing can be pruned.*output"):
        pk.Pruner(nn.Linear(3, 3), None, torch.ones(2, 3)).__enter__()


def test_falling_short_or_having_nothing_to_do_warns():
    with (
        pytest.warns(pk.PruneWarning, match="before it reached"),
        pk.Pruner(chain(4), None, images(), keep=pk.Macs(0.5)),
    ):
        pass
    with (
        pytest.warns(pk.PruneWarning, match="already"),
        pk.Pruner(chain(4), None, images(), keep=pk.Params(count=1e9)),
    ):
        pass


@pytest.mark.parametrize(
    "check", [lambda model, pruner: pruner.plan(), lambda model, _: pk.Pruner(model, None, images())]
)
def test_a_proof_within_a_window_leaves_the_scores_alone(check):
    model = Residual()
    with pk.Pruner(model, None, images()) as pruner:
        backward(model)
        scores = pruner.scores()
        check(model, pruner)
        assert_same(pruner.scores(), scores)
        pruner.prune()


def test_plan_previews_and_changes_nothing():
    model = Residual()
    with pk.Pruner(model, None, images(), units=6) as pruner:
        backward(model)
        state = copy.deepcopy(model.state_dict())
        plan = pruner.plan()
        assert_same(model.state_dict(), state)
        assert not pruner.history
        assert pruner.prune() == plan


def test_remove_uses_present_indices_and_reports_original_ones():
    pruner = pk.Pruner(chain(6), None, images())
    assert pruner.remove("0", torch.tensor([4, 0])).removed == {"0": [0, 4]}
    assert pruner.remove("0", np.array([0])).removed == {"0": [1]}
    assert pruner.groups[0].original_indices == [2, 3, 5]
    for name, indices, words in [
        ("O", [0], "not a group"),
        ("4", [0], "locked"),
        ("0", [3], "from 0 to 2"),
        ("0", [-1], "from 0 to 2"),
        ("0", [1, 1], "distinct"),
        ("0", [], "one or more"),
        ("0", [0.5], "whole numbers"),
        ("0", [True, False], "whole numbers"),
        ("0", [0, 1, 2], "must keep 1"),
    ]:
        with pytest.raises(pk.PruneError, match=words):
            pruner.remove(name, indices)
    assert len(pruner.history) == 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (lambda: {"keep": 0.5}, r"pk\.Macs"),
        (lambda: {"keep": pk.Macs(50)}, "count=50"),
        (lambda: {"keep": pk.Macs(0)}, "positive"),
        (lambda: {"keep": pk.Macs(float("nan"))}, "positive"),
        (lambda: {"keep": pk.Params(0.5, count=3)}, "either"),
        (lambda: {"rounds": 3}, "keep"),
        (lambda: {"units": 0}, "units"),
        (lambda: {"window": 1.5}, "window"),
        (lambda: {"score": "Taylor"}, "Did you mean 'taylor'"),
        (lambda: {"allocation": "local"}, "uniform"),
        (lambda: {"min_channels": {"stem": 2}}, "stem.0"),
        (lambda: {"ignore": ["stem.9"]}, "not a group"),
        (lambda: {"ignore": [nn.ReLU()]}, "not part of this model"),
        (lambda: {"repair": 1}, "repair"),
    ],
)
def test_bad_options_are_named(options, words):
    with pytest.raises(pk.PruneError, match=words):
        pk.Pruner(Residual(), None, images(), **options())


def test_default_widths_are_multiples_of_8_where_those_are_small_steps():
    def pruned(depth, share):
        model = chain(*[32] * depth)
        dense = pk.count(model, images(2, size=3)).macs
        pruner = finish(pk.Pruner(model, None, images(2, size=3), keep=pk.Macs(share), score="l2"))
        return list(widths(pruner).values()), pruner.history[-1].macs / dense

    deep, shallow, harsh = pruned(30, 0.5), pruned(2, 0.5), pruned(30, 0.01)
    assert all(width % 8 == 0 or width in (1, 2, 4) for width in deep[0])
    assert any(width % 8 for width in shallow[0])
    assert min(deep[1], shallow[1]) >= 0.475 and max(deep[1], shallow[1]) <= 0.5 and 0.009 < harsh[1] <= 0.01


def test_default_widths_favour_the_layers_that_wait_for_memory():
    def removed(**options):
        def forward(self, x):
            return self.thin_out(self.thin(x).relu()).mean((2, 3)) + self.wide_out(self.wide(x.flatten(1)).relu())

        parts = {"thin": nn.Conv2d(4, 32, 1), "thin_out": nn.Conv2d(32, 4, 1)}
        model = Wired(forward, **parts, wide=nn.Linear(1024, 256), wide_out=nn.Linear(256, 4))
        # By MACs alone a unit of "thin" saves 2 times what one of "wide" does, which its score of 3 outweighs.
        options |= {"score": lambda group: torch.full([group.width], 3.0 if group.name == "thin" else 1.0)}
        return list(pk.Pruner(model, None, images(2, 4, 16), keep=pk.Macs(0.95), rounds=1, **options).plan().removed)

    assert removed() == ["thin"] and removed(round_to=1) == ["wide"]


def test_a_costly_last_unit_gives_back_the_cheap_ones_that_it_made_needless():
    model = nn.Sequential(nn.Linear(100, 4, bias=False), nn.Linear(4, 20, bias=False), nn.Linear(20, 1, bias=False))
    scores = {"0": torch.ones(4), "1": torch.tensor([1e-3] * 3 + [9.0] * 17)}
    options = {"rounds": 1, "round_to": 1, "repair": False, "score": lambda group: scores[group.name]}
    event = pk.Pruner(model, None, torch.randn(2, 100), keep=pk.Macs(0.78), **options).prune()
    assert (event.widths["0"], event.widths["1"], event.macs) == (3, 20, 380)
