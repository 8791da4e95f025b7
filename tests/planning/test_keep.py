"""Several budgets at once, their text form, and glob patterns, against counts of the pruned model."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Residual, assert_same, chain, images, network, sgd, train_step, widths

import prunekit as pk

pytestmark = pytest.mark.filterwarnings("ignore::prunekit.PruneWarning")


def finished(model, **options):
    pruner = pk.Pruner(model, None, images(), score="l2", **options)
    while not pruner.done:
        pruner.prune()
    return pruner


@settings(max_examples=15)
@given(st.floats(0.2, 0.95), st.floats(0.2, 0.95), st.sampled_from([1, 3]), st.sampled_from([Residual, network]))
def test_every_budget_is_met_and_one_is_nearly_used_up(macs, params, rounds, build):
    model = build()
    dense = pk.count(model, images())
    pruner = finished(model, keep=[pk.Params(params), pk.Macs(macs)], rounds=rounds, blocks=build is network)
    after = pk.count(model, images())
    assert 0.6 < max(after.macs / dense.macs / macs, after.params / dense.params / params) <= 1
    assert len(pruner.history) <= rounds


def test_text_means_the_same_as_targets():
    forms = "MACs=50%, params=0.4", ["macs=0.5", pk.Params(0.4)], (pk.Params(0.4), pk.Macs(0.5))
    dense = Residual()
    assert len({str(widths(finished(copy.deepcopy(dense), keep=keep))) for keep in forms}) == 1


def test_a_run_with_several_budgets_resumes():
    def run(model, state=None, steps=range(6)):
        optimizer = sgd(model)
        pruner = pk.Pruner(model, optimizer, images(), keep="macs=0.6,memory=0.7,channels=0.6", rounds=3, window=1)
        if state:
            optimizer.load_state_dict(state[0])
            pruner.load_state_dict(state[1])
        for step in steps:
            train_step(model, optimizer, step)
            pruner.prune_every(2)
        return optimizer.state_dict(), pruner.state_dict()

    whole = Residual()
    stopped = copy.deepcopy(whole)
    run(whole)
    run(stopped, run(stopped, steps=range(2)), range(2, 6))
    assert_same(stopped.state_dict(), whole.state_dict())


@pytest.mark.parametrize(
    ("keep", "words"),
    [
        ([], "empty list"),
        ([0.5], "does not say what to measure"),
        ("macs=0,5", "Cannot read"),
        ([pk.Macs(0.5), pk.Params(1e-6)], r"keep=Params.*least that can be reached"),
        ([pk.Latency(0.5), pk.Latency(0.5, runtime="onnxruntime")], "several runtimes"),
        (pk.Quality(len), "Stop at an accuracy floor"),
        ([pk.Quality(len), pk.Macs(0.5)], "Pass it alone"),
    ],
)
def test_bad_targets(keep, words):
    with pytest.raises(pk.PruneError, match=words):
        finished(Residual(), keep=keep)


def test_a_pattern_in_ignore_equals_the_list_of_its_modules():
    dense = network()
    listed = [f"{number}.conv1" for number in (1, 2, 3)]
    found = [widths(finished(copy.deepcopy(dense), ignore=ignore)) for ignore in (["*.conv1"], "[1-3].conv1", listed)]
    assert found[0] == found[1] == found[2] and [found[0][name] for name in listed] == [6] * 3


def test_a_name_in_min_channels_counts_before_a_pattern():
    pruner = finished(chain(16, 16, 16), min_channels={"2": 3, "*": 5, "[4]": 0.5})
    assert widths(pruner) == {"0": 5, "2": 3, "4": 8}


@pytest.mark.parametrize("options", [{"ignore": ["layer*"]}, {"min_channels": {"layer*": 4}}])
def test_a_pattern_that_matches_nothing_is_refused(options):
    with pytest.raises(pk.PruneError, match=r"pattern.*matches no group.*such as 'stem\.0'"):
        finished(Residual(), **options)
