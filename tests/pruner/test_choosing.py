"""pk.Quality and pk.sweep, against separate calls of prune_once."""

import copy
import logging
import math

import pytest
import torch
from matplotlib.figure import Figure
from small_transformers import TOKENS, assert_same_logits, auto, build
from support import assert_same, chain, hook_count, images, network

import prunekit as pk

pytestmark = pytest.mark.filterwarnings("ignore::prunekit.PruneWarning")
X = torch.randn(256, 3, 6, 6, generator=torch.Generator().manual_seed(0))
BATCHES = X.split(32)
WAYS = [{"refine": 0}, {"refine": 2, "rounds": 2, "blocks": True}, {"repair": False}, {"repair": None, "rounds": 1}]


def nearness_to(dense, calls):
    want = copy.deepcopy(dense).eval()(X).detach()

    def metric(model):
        assert not model.training and not torch.is_grad_enabled()
        calls.append(
            (pk.count(model, X[:2]).macs, -(model(X) - want).norm().item() / (want - want.mean(0)).norm().item())
        )
        return calls[-1][1]

    return metric


@pytest.mark.parametrize("options", WAYS)
def test_quality_gives_the_smallest_model_that_it_measured_within_the_limit(options):
    model, calls, drop = network(), [], 1.5 if options.get("repair") is False else 0.5
    metric = nearness_to(model, calls)
    pruner = pk.prune_once(model, X[:2], BATCHES, keep=pk.Quality(metric, drop), **options)
    assert model.training and all(x.requires_grad for x in model.parameters() if x.numel())
    best = min(call for call in calls if call[1] >= -drop)
    assert 2 < len(calls) <= 8 and best[0] < calls[0][0] and pruner.done
    with torch.no_grad():
        metric(model.eval())
    assert (
        calls[-1] == best and pruner.history[-1].macs == best[0] and "metric went" in " ".join(pruner.summary().split())
    )
    assert_same(pk.load_state_dict(network(), model.state_dict()).eval()(X), model(X))


@pytest.mark.parametrize("threshold", [0.9, 0.6, 0.3, 0.12])
def test_the_search_ends_near_the_size_at_which_the_metric_falls(threshold):
    model = chain(64, 64)
    dense = pk.count(model, X).params
    keep = pk.Quality(lambda model: float(pk.count(model, X[:2]).params >= threshold * dense), 0, pk.Params)
    pk.prune_once(model, X[:2], BATCHES[:1], keep=keep, repair=False, rounds=1, round_to=1)
    assert threshold <= pk.count(model, X).params / dense < 1.1 * threshold


@pytest.mark.parametrize("options", WAYS)
@pytest.mark.parametrize("failure", [0.25, math.nan, KeyboardInterrupt])
def test_if_nothing_qualifies_the_model_stays_dense(options, failure):
    def metric(model):
        if pk.count(model, X[:2]) == size:
            return 1.0
        if failure is KeyboardInterrupt:
            raise failure
        return failure

    model = network()
    size, before = pk.count(model, X), copy.deepcopy(model.state_dict())
    with pytest.raises((pk.PruneError, KeyboardInterrupt), match=r"best that was found has (0\.25|nan), with|^$"):
        pk.prune_once(model, X[:2], BATCHES[:2], keep=pk.Quality(metric), **options)
    assert_same(model.state_dict(), before, 1e-6 if failure is KeyboardInterrupt else 0)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: pk.Quality(0.9), "must be a function"),
        (lambda: pk.Quality(lambda model, loader: 1), "missing a required argument: 'loader'.*only the model"),
        (lambda: pk.Quality(len, -1), "max_drop"),
        (lambda: pk.Quality(len, minimise="size"), "kind of target"),
        (lambda: pk.Quality(lambda model: math.nan), "dense model is nan"),
        (lambda: pk.Quality(lambda model: model(X)), "one number"),
    ],
)
def test_a_bad_quality_is_named(make, words):
    with pytest.raises(pk.PruneError, match=words):
        pk.prune_once(chain(8), X[:2], BATCHES, keep=make())


@pytest.mark.parametrize("options", WAYS)
def test_a_sweep_gives_what_separate_runs_do_and_leaves_the_model(options):
    dense, calls, targets = network(), [], [pk.Macs(0.7), "params=0.4", [pk.Macs(0.5), pk.Channels(0.5)], pk.Macs(1)]
    dense[0].requires_grad_(False)
    before = copy.deepcopy(dense.state_dict())
    sweep = pk.sweep(dense, X[:2], BATCHES, keep=targets, metric=nearness_to(dense, calls), **options)
    assert_same(dense.state_dict(), before)
    assert dense.training and not hook_count(dense) and len(calls) == 5
    for number, keep in enumerate(targets):
        pk.prune_once(alone := copy.deepcopy(dense), X[:2], BATCHES, keep=keep, **options)
        model = sweep.model(number)
        assert_same(model.state_dict(), alone.state_dict())
        assert model.training and [x.requires_grad for x in model.parameters()] == [
            x.requires_grad for x in dense.parameters()
        ]


def test_a_sweep_fits_alike_if_the_dense_results_are_too_large_to_keep(monkeypatch):
    dense, states = network(), []
    for limit in (1 << 30, 100_000, 0):
        monkeypatch.setattr("prunekit.recovery.dense_results.MAX_BYTES", limit)
        states.append(pk.sweep(dense, X[:2], BATCHES, keep=["70%", "40%"], refine=0).model(1).state_dict())
        assert_same(states[-1], states[0], 0)


def test_the_table_and_the_plot_of_a_sweep(monkeypatch):
    monkeypatch.setattr("prunekit.pruner.sweep.TIMING_SECONDS", 0)
    dense, calls = network(), []
    sweep = pk.sweep(dense, X[:2], BATCHES, keep=["70%", "30%"], metric=nearness_to(dense, calls), refine=0, rounds=2)
    frame = sweep.to_frame()
    assert list(zip(frame.macs, frame.metric, strict=True)) == calls[1:] and (frame.latency_ms > 0).all()
    assert list(frame.params) == [pk.count(sweep.model(n), X).params for n in (0, 1)]
    assert sweep.dense["macs"] == calls[0][0] and "Macs(0.3)" in str(sweep) and "<table" in sweep._repr_html_()
    _, line, star = pk.plots.sweep(sweep, ax=Figure().add_subplot()).lines
    assert [*map(tuple, line.get_xydata()), *map(tuple, star.get_xydata())] == calls[::-1]
    sweep.model(0)[0][0].weight.data.zero_()
    assert sweep.model(0)[0][0].weight.any()
    with pytest.raises(pk.PruneError, match="models 0 to 1"):
        sweep.model(2)


def test_trials_that_delete_layers_from_a_config(tmp_path):
    dense, options = build(num_hidden_layers=4), {"fit_config": True, "blocks": True, "min_channels": 0.99, "refine": 0}
    before = copy.deepcopy(dense)
    sweep = pk.sweep(dense, TOKENS, [TOKENS] * 4, keep=["params=0.85", "params=0.6"], **options)
    assert_same_logits(dense, before, 0)
    assert dense.config.to_dict() == before.config.to_dict()
    pk.prune_once(dense, TOKENS, [TOKENS] * 4, keep=pk.Quality(lambda x: len(x.model.layers), 1, pk.Params), **options)
    for model, layers in ((sweep.model(0), 3), (sweep.model(1), 2), (dense, 3)):
        model.save_pretrained(tmp_path)
        assert_same_logits(auto("llama").from_pretrained(tmp_path), model)
        assert model.config.num_hidden_layers == layers


@pytest.mark.parametrize(("share", "repair", "level"), [(0.9, True, logging.INFO), (0.05, False, logging.WARNING)])
def test_prune_once_says_how_close_it_came(caplog, share, repair, level):
    dense = chain(32, 32)
    model = copy.deepcopy(dense)
    with caplog.at_level(logging.INFO, "prunekit"):
        pruner = pk.prune_once(model, images(), BATCHES, keep=pk.Macs(share), rounds=2, repair=repair, refine=0)
    x, found = X[:32] if repair else X, pruner.history[-1].closeness
    got, want = model(x).detach(), dense(x).detach()
    assert found["errors"]["output"] == pytest.approx(
        float((got - want).norm() / (want - want.mean(0)).norm()), rel=1e-3
    )
    assert found["agreement"] == (got.argmax(1) == want.argmax(1)).float().mean()
    assert caplog.records[-1].levelno == level and caplog.messages[-1] in " ".join(pruner.summary().split())
    assert [event.step for event in pruner.history] == [1, 2] and found["held_out"] == repair


def test_a_loss_that_draws_random_numbers_gives_each_size_what_a_separate_run_does():
    def loss(model, x):
        return (model(x) @ torch.randn(5)).mean()

    dense, options = chain(32, 32), {"rounds": 3, "repair": False, "round_to": 1}
    torch.manual_seed(1)
    sweep = pk.sweep(dense, X[:2], BATCHES[:1], loss, keep=["70%", "40%"], **options)
    torch.manual_seed(1)
    pk.prune_once(dense, X[:2], BATCHES[:1], loss, keep="40%", **options)
    assert_same(sweep.model(1).state_dict(), dense.state_dict())


@pytest.mark.parametrize("metric", [lambda model: 0.9, lambda model: -pk.count(model, X[:2]).macs])
def test_a_metric_that_never_falls_is_questioned(metric):
    with pytest.warns(pk.PruneWarning, match="never fell.*negated"):
        pk.prune_once(chain(32), X[:2], BATCHES[:1], keep=pk.Quality(metric), repair=False, rounds=1)


def test_a_sweep_sends_a_quality_to_prune_once():
    with pytest.raises(pk.PruneError, match=r"pass it to pk\.prune_once"):
        pk.sweep(chain(8), X[:2], BATCHES, keep=[pk.Quality(len)])
