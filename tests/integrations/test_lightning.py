"""The pruning callback beside Lightning's own callbacks."""

import math

import lightning
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import callbacks
from support import assert_same
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import prunekit as pk
from prunekit.integrations.lightning import PruningCallback

X = torch.randn(16, 8, generator=torch.Generator().manual_seed(0))
LOADER = DataLoader(TensorDataset(X, torch.arange(16) % 3), 8)
pytestmark = pytest.mark.filterwarnings("ignore")


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 3))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("error", float(self.current_epoch))  # the dense model is the best, and each epoch is worse

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


def pruning(**options):
    """An epoch has two steps, so it prunes in epochs 1 and 2."""
    return PruningCallback(X, 3, keep=pk.Macs(0.5), **options)


def fit(*given, model=None, resume=None, **settings):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    quiet["enable_checkpointing"] = any(isinstance(each, callbacks.ModelCheckpoint) for each in given)
    trainer = lightning.Trainer(accelerator="cpu", callbacks=list(given), **{"max_epochs": 6} | quiet | settings)
    trainer.fit(model or Classifier(), LOADER, LOADER, ckpt_path=resume)
    return trainer


def width(trainer):
    return trainer.lightning_module.net[0].out_features


@pytest.mark.parametrize("top", [1, 2, -1])
def test_the_best_checkpoint_is_the_best_that_meets_the_target(tmp_path, top):
    saver = callbacks.ModelCheckpoint(tmp_path, "{epoch}", "error", save_top_k=top)
    trainer = fit(pruning(), saver)
    assert saver.best_model_path == str(tmp_path / "epoch=2.ckpt") and saver.best_model_score == 2
    assert {int(file.stem[-1]) for file in tmp_path.iterdir()} == set(range(6) if top < 0 else range(2, 2 + top))
    trainer.validate(dataloaders=LOADER, ckpt_path="best", verbose=False)
    assert width(trainer) == 16


def test_a_pruned_checkpoint_does_not_get_the_score_of_a_larger_model(tmp_path):
    saver = callbacks.ModelCheckpoint(tmp_path, monitor="error", every_n_train_steps=1)
    fit(PruningCallback(X, 3, keep=pk.Macs(0.5), rounds=1), saver)  # it prunes in the middle of epoch 1
    assert saver.best_model_score == 1


@pytest.mark.parametrize(("settings", "last_epoch"), [({"patience": 1}, 3), ({"stopping_threshold": 10}, 2)])
@pytest.mark.parametrize("after_validation", [False, True])
def test_early_stopping_starts_at_the_target(settings, last_epoch, after_validation):
    stopper = callbacks.EarlyStopping("error", check_on_train_epoch_end=not after_validation, **settings)
    trainer = fit(stopper, pruning())
    assert width(trainer) == 16 and stopper.stopped_epoch == last_epoch


def test_a_metric_that_is_not_finite_still_stops_the_run():
    model = Classifier()
    model.validation_step = lambda batch: model.log("error", math.nan)
    assert fit(pruning(), callbacks.EarlyStopping("error"), model=model).current_epoch == 1


AVERAGES = {
    "mean": callbacks.WeightAveraging,
    "ema": lambda: callbacks.EMAWeightAveraging(decay=0.5),
    "swa": lambda: callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=1),
}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("kind", AVERAGES)
def test_an_average_shrinks_and_resumes(tmp_path, kind, order):
    saver = callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    unbroken = fit(*[pruning(), AVERAGES[kind]()][::order], saver)
    resumed = fit(*[pruning(), AVERAGES[kind]()][::order], resume=tmp_path / "epoch=1.ckpt")
    assert width(unbroken) == 16
    assert_same(resumed.lightning_module.state_dict(), unbroken.lightning_module.state_dict(), 1e-6)


def test_the_average_is_that_of_the_units_that_stay():
    seen, callback = [], pruning(repair=False)

    def note(trainer, module, *_):
        kept = callback.pruner.groups[0].original_indices
        seen.append(dict(zip(kept, module.net[0].weight.detach().clone(), strict=True)))

    trainer = fit(callback, callbacks.WeightAveraging(), callbacks.LambdaCallback(on_train_batch_end=note))
    means = [torch.stack([rows[unit] for rows in seen]).mean(0) for unit in seen[-1]]
    assert_same(trainer.lightning_module.net[0].weight.detach(), torch.stack(means), 1e-6)


class FindsTheRateLater(callbacks.LearningRateFinder):
    def on_fit_start(self, trainer, module):
        pass

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            self.lr_find(trainer, module)


@pytest.mark.parametrize("kind", [callbacks.LearningRateFinder, FindsTheRateLater])
def test_the_steps_of_a_tuner_leave_no_trace(tmp_path, kind):
    finder, saver = kind(num_training_steps=2, update_attr=False), callbacks.ModelCheckpoint(tmp_path)
    fit(finder, callback := pruning(), saver, default_root_dir=tmp_path)
    saved = torch.load(saver.best_model_path, weights_only=True)["callbacks"]["PruningCallback"]
    assert [event["step"] for event in saved["progress"]["history"]] == [3, 6] and callback.pruner.done


def test_a_callback_goes_on_with_its_model_and_starts_afresh_with_another():
    callback = pruning()
    first = fit(callback, max_epochs=2).lightning_module
    assert width(fit(callback, model=first)) == width(fit(callback)) == 16


def test_a_launcher_that_would_load_into_the_dense_model_is_refused():
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp_spawn", logger=False)
    trainer.strategy._configure_launcher()
    with pytest.raises(pk.PruneError, match="Use strategy='ddp'"):
        pruning().setup(trainer, Classifier(), "fit")
