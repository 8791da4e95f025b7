"""Mixed precision, accumulation, checkpointing, several optimizers, followers, export and logging."""

import copy
import logging
import subprocess
import sys

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from support import Residual, Wired, assert_same, backward, batch, chain, images, sgd, train_step
from timm.utils import ModelEmaV3
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint

import prunekit as pk

pytestmark = pytest.mark.filterwarnings("ignore:The pruner closed")


def scores_after(model, run, **options):
    with pk.Pruner(model, None, images(), **options) as pruner:
        run(pruner)
        return pruner.scores()


def assert_near(got, want, tolerance):
    assert got.keys() == want.keys()
    assert all((got[name] - want[name]).norm() <= tolerance * want[name].norm() for name in want)


def test_autocast_keeps_gradients_and_nearly_the_scores():
    model = Residual()
    plain, want = copy.deepcopy(model), scores_after(copy.deepcopy(model), lambda p: backward(p.engine.model))
    with torch.autocast("cpu"):
        backward(plain)
        with pk.Pruner(model, None, images()) as pruner:
            backward(model)
            assert_same([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])
            assert_near(pruner.scores(), want, 0.1)
            pruner.remove("stem.0", [0])
            backward(model)  # the autocast cache held the old weights


def test_autocast_with_an_input_that_is_later_overwritten():
    def wiring(m, x):
        h = m.a(x.flatten(1)).float()
        h += m.b(h)
        return m.out(h)

    model = Wired(wiring, a=nn.Linear(108, 8), b=nn.Linear(8, 8), out=nn.Linear(8, 5))
    with torch.autocast("cpu"):
        assert scores_after(model, lambda _: backward(model))["a"].min() > 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_weights(dtype):
    model = Residual().to(dtype)
    optimizer = sgd(model)
    with pk.Pruner(model, optimizer, images().to(dtype), keep=pk.Macs(0.5), rounds=2) as pruner:
        for step in range(3):
            loss = train_step(model, optimizer, step)
            pruner.prune_every(1)
    assert pruner.done and loss.isfinite() and {p.dtype for p in model.parameters()} == {dtype}


def test_scores_ignore_the_loss_scale_and_skipped_steps():
    model = Residual()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=1)

    def scaled(pruner):
        for step in range(4):
            optimizer.zero_grad()
            x, y = batch(step)
            scaler.scale(F.cross_entropy(model(x), y)).backward()
            if step == 2:  # an overflow that no activation's gradient shows
                model.stem[0].weight.grad.fill_(torch.inf)
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            scaler.step(optimizer)
            scaler.update()
            pruner.prune_every(5)

    want = scores_after(model, lambda _: [backward(model, step) for step in (0, 1, 3)])
    assert_near(scores_after(model, scaled, scaler=scaler), want, 1e-5)


def test_accumulation_scores_as_one_large_batch_and_a_bad_part_voids_its_step():
    model, (x, y) = chain(6, 6), batch(0, 8)

    def accumulate(pruner):
        pruner.prune_every(5)
        for poison in (1, torch.nan):
            for part, factor in ((slice(4), 1), (slice(4, 8), poison)):
                (F.cross_entropy(model(x[part] if poison == 1 else -x[part]), y[part]) / 2 * factor).backward()
            pruner.prune_every(5)

    assert_near(
        scores_after(model, accumulate), scores_after(model, lambda _: F.cross_entropy(model(x), y).backward()), 1e-5
    )


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing(reentrant):
    class Checkpointed(Residual):
        def forward(self, x):
            x = self.stem(x)
            x = x + checkpoint(lambda x: self.back(self.inner(x)), x, use_reentrant=reentrant)
            return self.head(checkpoint(self.wide, x, use_reentrant=reentrant).flatten(1))

    plain, model = Residual(), Checkpointed()
    model.load_state_dict(plain.state_dict())
    want = scores_after(plain, lambda _: [backward(plain, step) for step in range(2)])
    assert_near(scores_after(model, lambda _: [backward(model, step) for step in range(2)]), want, 1e-5)


def test_two_optimizers_match_one():
    def run(split):
        torch.manual_seed(0)
        model = Residual()
        parameters = list(model.parameters())
        optimizers = [torch.optim.Adam(part) for part in ([parameters[:5], parameters[5:]] if split else [parameters])]
        with pk.Pruner(model, optimizers, images(), units=4) as pruner:
            for step in range(4):
                model.zero_grad()
                backward(model, step)
                for optimizer in optimizers:
                    optimizer.step()
                pruner.prune_every(1)
        return model.state_dict()

    assert_same(run(True), run(False))


@pytest.mark.parametrize("kind", ["torch", "timm"])
def test_an_average_shrinks_in_step(kind):
    model = Residual()
    optimizer = sgd(model)
    average = ModelEmaV3(model, 0.5) if kind == "timm" else AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    update = average.update if kind == "timm" else average.update_parameters
    for step in range(3):
        train_step(model, optimizer, step)
        update(model)
    before = average.module.wide[0].weight.clone()
    pk.Pruner(model, optimizer, images(), followers=[average]).remove("stem.0", [0, 1])
    assert_same(average.module.wide[0].weight, before[:, 2:])
    update(model)
    assert_same(average.module.wide[0].weight, (before[:, 2:] + model.wide[0].weight) / 2, 1e-6)
    assert repr(average.module) == repr(model)


def test_a_follower_that_does_not_fit_is_refused():
    with pytest.raises(pk.PruneError, match=r"follower 0.*not a copy"):
        pk.Pruner(Residual(), None, images(), followers=[chain(4)])
    model = chain(4)
    with pytest.raises(pk.PruneError, match=r"0\.weight.*follower 0.*\(6, 3, 3, 3\)"):
        pk.Pruner(model, None, images(), followers=[chain(6)]).remove("0", [0])
    assert model[0].out_channels == 4


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_exports_run_without_prunekit(tmp_path):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = Wired(lambda m, x: m.out(m.b(m.a(x).flatten(2).mT)), a=nn.Conv2d(3, 8, 3), b=layer, out=nn.Linear(8, 5))
    pk.adapt(model).eval()
    x = images()
    with pk.Pruner(model, None, x, keep=pk.Channels(0.5), rounds=2, allocation="uniform") as pruner:
        for _ in range(2):
            torch.export.save(torch.export.export(model, (x,)), tmp_path / "while_scoring.pt2")
            model(x).square().sum().backward()
            pruner.prune()
    want = model(x).detach()
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    torch.save((x, want), tmp_path / "case.pt")
    code = """
import sys, torch
sys.modules["prunekit"] = None
x, want = torch.load("case.pt", weights_only=True)
torch.export.load("while_scoring.pt2").module()(x)
torch.testing.assert_close(torch.export.load("model.pt2").module()(x), want)
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    torch.onnx.export(model, (x,), tmp_path / "model.onnx", dynamo=True, verbose=False, input_names=["x"])
    got = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy()})[0]
    assert_same(torch.tensor(got), want, 1e-4)


def test_events_flatten_and_are_logged(caplog):
    with caplog.at_level(logging.INFO, "prunekit"):
        event = pk.Pruner(chain(4), None, images()).remove("0", [1, 2])
    metrics = event.metrics()
    assert (metrics["prune/macs"], metrics["prune/removed"], metrics["prune/width/0"]) == (36 * 27 * 2 + 10, 2, 2)
    assert all(type(value) in (int, float) for value in metrics.values())
    assert [(record.name, record.metrics) for record in caplog.records] == [("prunekit", metrics)]
