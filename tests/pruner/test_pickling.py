"""A pruner pickles through its state dict. The oracle is a run that was never pickled."""

import copy
import pickle
import pickletools

import pytest
from support import Residual, assert_same, images, sgd, train_step

import prunekit as pk
from prunekit.pruner.inspection import Inspection

OPTIONS = {"keep": pk.Macs(0.3), "rounds": 3, "window": 2}


def train(model, steps):
    for step in steps:
        train_step(model, model.optimizer, step)
        model.pruner.prune_every(4)


def started(**options):
    model = Residual()
    model.optimizer = sgd(model)
    model.pruner = pk.Pruner(model, model.optimizer, images(), **OPTIONS | options)
    train(model, range(5))
    return model


def pickled(value):
    return pickle.loads(pickle.dumps(value))


def call(model, x):
    return model(x)


@pytest.mark.filterwarnings("ignore:Nothing was distilled", "ignore:These groups end very thin")
@pytest.mark.parametrize("copied", [pickled, copy.deepcopy])
@pytest.mark.parametrize(
    "options", [{}, {"ignore": ["wide.0"], "keep": pk.Macs(0.7)}, {"min_channels": {"stem.0": 5}}, {"forward": call}]
)
def test_a_model_that_holds_its_pruner_goes_on_as_if_it_was_never_copied(copied, options):
    model = started(**options)
    twin = copied(model)
    assert twin.pruner.history == model.pruner.history and len(twin.pruner.history) == 1
    for each in (model, twin):
        train(each, range(5, 12))
    assert twin.pruner.done and twin.pruner.history == model.pruner.history
    assert_same(twin.state_dict(), model.state_dict())


@pytest.mark.filterwarnings("ignore:Nothing was distilled", "ignore:The pruner closed")
@pytest.mark.parametrize("options", [{}, {"distill": True, "blocks": True}])
def test_a_pickle_names_only_public_classes(options):
    operations = pickletools.genops(pickle.dumps(started(**options), protocol=2))
    names = {name.split()[1] for code, name, _ in operations if code.name == "GLOBAL" and name.startswith("prunekit")}
    assert "Pruner" in names and names - {"Skip", "described"} <= set(pk.__all__)


def test_a_finished_pruner_carries_none_of_the_users_data():
    model, x = Residual(), images()
    pruner = pk.Pruner(model, None, x, keep=pk.Macs(0.7), rounds=1, score="l2")
    assert x[0].numpy().tobytes() in pickle.dumps(pruner)
    pruner.prune()
    assert x[0].numpy().tobytes() not in pickle.dumps(pruner)
    assert pickled(pruner).groups == pruner.groups
    assert Inspection(pickled(pruner)).ranking() == Inspection(pruner).ranking()


def test_a_forward_that_cannot_be_pickled_leaves_the_history_and_the_state():
    model = Residual()
    pruner = pk.Pruner(model, None, images(), forward=lambda model, x: model(x), score="l2")
    pruner.prune()
    model, twin = pickled((model, pruner))
    with pytest.raises(pk.PruneError, match=r"`forward`.*new Pruner"):
        twin.prune()
    fresh = pk.Pruner(model, None, images(), score="l2")
    fresh.load_state_dict(twin.state_dict())
    assert twin.history == pruner.history and fresh.prune() == copy.deepcopy(pruner).prune()
