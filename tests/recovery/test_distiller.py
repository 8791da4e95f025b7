"""distill=True, against a teacher and hooks that are wired up by hand."""

import copy
import gc
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from support import Residual, assert_same, batch, hook_count, images, sgd

import prunekit as pk
from prunekit.recovery.distances import EARLIER_FEATURE_WEIGHT
from prunekit.recovery.distiller import FEATURE_SCALE, FEATURE_WEIGHT, OUTPUT_WEIGHT

OPTIONS = {"keep": pk.Macs(0.3), "rounds": 2, "window": 2, "distill": True}


def train(model, optimizer, pruner, steps):
    for step in steps:
        x, y = batch(step, 16)
        optimizer.zero_grad()
        (F.cross_entropy(model(x), y) + pruner.distillation_loss(x)).backward()
        optimizer.step()
        pruner.prune_every(3)


@pytest.mark.parametrize("blocks", [False, True])
def test_the_loss_compares_outputs_and_the_kept_channels_of_each_stage(blocks):
    model, x = Residual().eval(), images()
    dense = copy.deepcopy(model)
    with pk.Pruner(model, None, x, distill=True, blocks=blocks) as pruner:
        model(x)
        assert pruner.distillation_loss(x) == 0
        for name, indices in (("stem.0", [1, 2]), ("wide.0", [0, 7]), ("stem.0", [3])):
            pruner.remove(name, indices)
        result, got = model(x), pruner.distillation_loss(x)
    kept = {group.name: group.original_indices for group in pruner.groups}

    def stages(net):
        stem = net.stem(x)
        branch = net.back(net.inner(stem))
        return stem if blocks else branch, net.wide(stem + branch)

    def relative(ours, theirs):
        return F.mse_loss(ours, theirs) / theirs.var(correction=0)

    (early, late), (dense_early, dense_late) = stages(model), stages(dense)
    inner = EARLIER_FEATURE_WEIGHT * relative(early, dense_early[:, kept["stem.0"]])
    inner += relative(late, dense_late[:, kept["wide.0"]])
    assert_same(
        got, OUTPUT_WEIGHT * relative(result, dense(x)).log1p() + FEATURE_WEIGHT * (FEATURE_SCALE * inner).log1p(), 1e-5
    )


@pytest.mark.parametrize(
    ("stop", "resize_first"), [(0, False), (2, False), (4, False), (4, True), (7, False), (7, True)]
)
@pytest.mark.filterwarnings("ignore:The pruner closed")
def test_a_resumed_run_has_the_same_teacher(stop, resize_first):
    model, file = Residual(), io.BytesIO()
    optimizer = torch.optim.Adam(model.parameters())
    with pk.Pruner(model, optimizer, images(), **OPTIONS) as pruner:
        train(model, optimizer, pruner, range(stop))
        torch.save([model.state_dict(), optimizer.state_dict(), pruner.state_dict()], file)
        train(model, optimizer, pruner, range(stop, 9))
    assert pruner.done

    weights, moments, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed = pk.load_state_dict(Residual(), weights) if resize_first else Residual()
    optimizer = torch.optim.Adam(resumed.parameters())
    pruner = pk.Pruner(resumed, optimizer, images(), **OPTIONS)
    pk.load_state_dict(resumed, weights), optimizer.load_state_dict(moments), pruner.load_state_dict(state)
    train(resumed, optimizer, pruner, range(stop, 9))
    assert_same(resumed.state_dict(), model.state_dict())


def test_the_teacher_is_the_model_as_the_scope_opens():
    model, x = Residual().eval(), images()
    pruner = pk.Pruner(model, None, x, distill=True)
    model.load_state_dict(Residual().state_dict())
    with pruner:
        model(x)
        assert pruner.distillation_loss(x) == 0


def test_nothing_is_left_behind():
    model = Residual()
    optimizer = sgd(model)
    gc.collect()
    before = pk.memory.census().bytes("parameters")
    with pk.Pruner(model, optimizer, images(), **OPTIONS) as pruner:
        assert pk.memory.census().bytes("parameters") == before + 4 * pk.count(model, images()).params
        train(model, optimizer, pruner, range(8))
        assert b"prunekit" not in pickle.dumps(model) and hook_count(copy.deepcopy(model)) == 0
    assert hook_count(model) == 0
    pk.Pruner(model, None, images(), distill=True)
    assert hook_count(model) == 0


def test_it_works_on_a_compiled_model():
    def run(wrap):
        torch.manual_seed(0)
        model = Residual()
        wrapped, optimizer = wrap(model), sgd(model)
        with pk.Pruner(wrapped, optimizer, images(), **OPTIONS | {"rounds": 1}) as pruner:
            train(wrapped, optimizer, pruner, range(5))
        assert pruner.done
        return model.state_dict()

    assert_same(run(lambda model: torch.compile(model, backend="aot_eager")), run(lambda model: model), 1e-3)


def test_a_pass_for_a_metric_does_not_replace_the_one_that_trains():
    model, x = Residual().eval(), images()
    with pk.Pruner(model, None, x, distill=True) as pruner:
        pruner.remove(pruner.groups[0].name, [0])
        model(x)
        wanted = torch.autograd.grad(pruner.distillation_loss(x), model.head.weight)
        model(x)
        with torch.no_grad():
            model(2 * x)
        assert_same(torch.autograd.grad(pruner.distillation_loss(x.clone()), model.head.weight), wanted)
        with torch.no_grad():
            model(2 * x)
            assert pruner.distillation_loss(2 * x) > 0
            model(x)
        with pytest.raises(pk.PruneError, match="without gradients"):
            pruner.distillation_loss(x)


def test_a_teacher_that_is_never_asked_or_not_dense_is_reported():
    model = Residual()
    pruner = pk.Pruner(model, None, images(), score="l2", distill=True)
    with pytest.warns(pk.PruneWarning, match="Nothing was distilled"), pruner:
        pruner.prune_every(1)
    state = {key: value for key, value in pruner.state_dict().items() if key != "distillation"}
    with pytest.warns(pk.PruneWarning, match="its own teacher"):
        pk.Pruner(model, None, images(), distill=True).load_state_dict(state)


def test_misuse_is_named():
    model, x = Residual(), images()
    with pytest.raises(pk.PruneError, match="distill=True"):
        pk.Pruner(model, None, x).distillation_loss(x)
    with pytest.raises(pk.PruneError, match="True or False"):
        pk.Pruner(model, None, x, distill=Residual())
    with pk.Pruner(model, None, x, distill=True) as pruner:
        with pytest.raises(pk.PruneError, match="forward pass"):
            pruner.distillation_loss(x)
        model(x)
        with pytest.raises(pk.PruneError, match="the x that the model got"):
            pruner.distillation_loss(x[:2])
        model(x)
        with pytest.raises(pk.PruneError, match="the x that the model got"):
            pruner.distillation_loss((x, x))
        model(x.flip(3))
        with pytest.raises(pk.PruneError, match="not what the model got"):
            pruner.distillation_loss(x)
    model(x)
    with pytest.raises(pk.PruneError, match="not closed"):
        pruner.distillation_loss(x)


def fine_tuned(teacher_steps, distill):
    """The labels come from a linear map, which a teacher that has taken few steps has not learnt."""

    def train(steps, pruner=None):
        for _ in range(steps):
            x = torch.randn(64, 8)
            loss = F.cross_entropy(model(x), (x @ truth).argmax(1))
            optimizer.zero_grad()
            (1024 * (loss + pruner.distillation_loss(x) if pruner and distill else loss)).backward()
            optimizer.step()
            if pruner:
                pruner.prune_every(4)

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.ReLU(), torch.nn.Linear(64, 5))
    optimizer, truth, x = torch.optim.Adam(model.parameters(), 0.01), torch.randn(8, 5), torch.randn(2000, 8)
    train(teacher_steps)
    with pk.Pruner(model, optimizer, x[:2], keep=pk.Macs(0.5), distill=distill) as pruner:
        train(200, pruner)
    return F.cross_entropy(model(x), (x @ truth).argmax(1)), pruner.state_dict().get("distillation", {}).get("weight")


def test_a_weak_teacher_does_not_hold_the_model_back():
    (taught, weight), (alone, _) = fine_tuned(5, True), fine_tuned(5, False)
    assert weight < 0.01 and taught < 1.3 * alone


def test_the_weight_stays_while_the_teacher_is_ahead():
    model, (x, _) = Residual().eval(), batch(0, 64)
    labels, optimizer = model(x).argmax(1), torch.optim.SGD(model.parameters(), 0.0)
    with pk.Pruner(model, optimizer, x, distill=True) as pruner:
        pruner.remove("wide.0", range(8))
        for _ in range(10):
            (F.cross_entropy(model(x), labels) + pruner.distillation_loss(x)).backward()
        assert pruner.state_dict()["distillation"]["weight"] == 1
