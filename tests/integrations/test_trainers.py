"""Lightning, Accelerate and Hugging Face's Trainer, against a plain loop. As a script: on two processes."""

import gc
import sys

import lightning
import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint
from support import assert_same, batch, chain, hook_count, images, leave_together, torchrun
from torch import nn
from torch.utils.data import DataLoader, SequentialSampler

import prunekit as pk
from prunekit.integrations.huggingface import trainer as huggingface
from prunekit.integrations.lightning import PruningCallback

OPTIONS = {"keep": pk.Macs(0.3), "rounds": 3, "window": 2}
X, Y = batch(0, 16)
DATA = [{"x": x, "labels": y} for x, y in zip(X, Y, strict=True)]
EPOCHS, EVERY = 6, 3
pytestmark = pytest.mark.filterwarnings("ignore")


def network():
    torch.manual_seed(0)
    return chain(10, 8)


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01)


def plain_run():
    """Steps of 8 examples. The others reach that by accumulating, or over two processes."""
    model = network()
    optimizer = adam(model)
    with pk.Pruner(model, optimizer, images(), **OPTIONS) as pruner:
        for _ in range(EPOCHS):
            for x, y in zip(X.split(8), Y.split(8), strict=True):
                optimizer.zero_grad()
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
                pruner.prune_every(EVERY)
    assert pruner.done
    return model.state_dict()


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, x):
        return self.net(x)

    def training_step(self, examples):
        return F.cross_entropy(self(examples["x"]), examples["labels"])

    validation_step = training_step

    def configure_optimizers(self):
        return adam(self)


def lightning_run(folder, resume=None, ranks=1, kind=Lit, **options):
    model, saver = kind(), ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp" if ranks > 1 else "auto",
        max_epochs=EPOCHS,
        accumulate_grad_batches=2 // ranks,
        use_distributed_sampler=False,
        callbacks=[PruningCallback(images(), EVERY, **OPTIONS, **options), saver],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = DataLoader(DATA[trainer.global_rank :: ranks], 4)
    trainer.fit(model, loader, loader, ckpt_path=resume)
    assert hook_count(model.net) == 0
    return model.net.state_dict()


def check_lightning(folder, ranks=1):
    unbroken = lightning_run(f"{folder}/lit", ranks=ranks)
    assert_same(unbroken, plain_run(), 1e-4)
    assert_same(lightning_run(f"{folder}/again", f"{folder}/lit/epoch=3.ckpt", ranks), unbroken)  # within a window


def check_accelerate(ranks=1):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2 // ranks)
    core = network()
    model, optimizer, loader = accelerator.prepare(core, adam(core), DataLoader(DATA, 4))
    with pk.Pruner(model, optimizer, images(), scaler=accelerator.scaler, **OPTIONS) as pruner:
        for _ in range(EPOCHS):
            for examples in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(F.cross_entropy(model(examples["x"]), examples["labels"]))
                    optimizer.step()
                    optimizer.zero_grad()
                if accelerator.sync_gradients:
                    pruner.prune_every(EVERY)
    assert_same(core.state_dict(), plain_run(), 1e-4)


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, x, labels):
        return {"loss": F.cross_entropy(self.net(x), labels)}


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return SequentialSampler(self.train_dataset)


def trainer_run(folder, resume=None, ranks=1, net=None, **options):
    model = WithLoss()
    model.net = net or model.net
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2 // ranks,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_steps=4,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = InOrder(model, arguments, train_dataset=DATA, optimizers=(adam(model), None))
    trainer.add_callback(
        huggingface.PruningCallback(trainer, {"x": X[:2], "labels": Y[:2]}, EVERY, **OPTIONS, **options)
    )
    trainer.train(resume_from_checkpoint=resume)
    assert any("prune/macs" in entry for entry in trainer.state.log_history)
    return model.net.state_dict()


def check_trainer(folder, ranks=1):
    unbroken = trainer_run(f"{folder}/hf", ranks=ranks)
    assert_same(unbroken, plain_run(), 1e-4)
    assert_same(trainer_run(f"{folder}/hf2", f"{folder}/hf/checkpoint-8", ranks), unbroken)


def test_lightning_matches_a_plain_loop_and_resumes(tmp_path):
    check_lightning(tmp_path)


def test_accelerate_matches_a_plain_loop():
    check_accelerate()


def test_trainer_matches_a_plain_loop_and_resumes(tmp_path):
    check_trainer(tmp_path)


def taught_run(model, inputs, loss):
    """Steps of two parts, as the trainers take them."""
    optimizer = adam(model)
    with pk.Pruner(model, optimizer, inputs(X[:2], Y[:2]), distill=True, **OPTIONS) as pruner:
        for _ in range(EPOCHS):
            for number, (x, y) in enumerate(zip(X.split(4), Y.split(4), strict=True)):
                ((loss(x, y) + pruner.distillation_loss(inputs(x, y))) / 2).backward()
                if number % 2:
                    optimizer.step()
                    optimizer.zero_grad()
                    pruner.prune_every(EVERY)
    return model.net.state_dict()


class CallsItsNetwork(Lit):
    def training_step(self, examples):
        return F.cross_entropy(self.net(examples["x"]), examples["labels"])


@pytest.mark.parametrize("kind", [Lit, CallsItsNetwork])
def test_lightning_distills_like_a_plain_loop_and_resumes(tmp_path, kind):
    model, options = Lit(), {"kind": kind, "distill": True}
    unbroken = lightning_run(tmp_path, **options)
    assert_same(unbroken, taught_run(model, lambda x, y: x, lambda x, y: F.cross_entropy(model(x), y)), 1e-4)
    assert_same(lightning_run(tmp_path / "again", tmp_path / "epoch=3.ckpt", kind=kind), unbroken)


def test_trainer_distills_like_a_plain_loop_and_resumes(tmp_path):
    model, unbroken = WithLoss(), trainer_run(tmp_path, distill=True)
    assert_same(unbroken, taught_run(model, lambda x, y: (x, y), lambda x, y: model(x, y)["loss"]), 1e-4)
    assert_same(trainer_run(tmp_path / "again", str(tmp_path / "checkpoint-8"), distill=True), unbroken)


@pytest.mark.parametrize(("run", "checkpoint"), [(lightning_run, "epoch=3.ckpt"), (trainer_run, "checkpoint-8")])
def test_a_run_with_refinement_resumes_inside_its_last_window(tmp_path, run, checkpoint):
    unbroken = run(tmp_path, refine=2)
    assert_same(run(tmp_path / "again", str(tmp_path / checkpoint), refine=2), unbroken)
    assert not torch.allclose(unbroken["0.weight"], plain_run()["0.weight"], atol=1e-4)


def test_a_trainer_checkpoint_keeps_its_teacher_through_a_later_run_and_a_move(tmp_path):
    unbroken = trainer_run(tmp_path / "old", distill=True)
    (tmp_path / "old/checkpoint-8").rename(tmp_path / "old/kept")
    trainer_run(tmp_path / "old", str(tmp_path / "old/kept"))
    torch.manual_seed(1)
    trainer_run(tmp_path / "old", net=chain(10, 8), distill=True)
    folder = (tmp_path / "old").rename(tmp_path / "new")
    assert len(list(folder.glob("prunekit-teacher*"))) == 2
    assert_same(trainer_run(folder, str(folder / "kept")), unbroken)


def test_the_trainer_resumes_groups_whose_names_json_sorts_differently(tmp_path):
    def deep():
        torch.manual_seed(0)
        return chain(*[6] * 5)

    names = [group.name for group in pk.Pruner(deep(), None, X).groups]
    assert names != sorted(names)
    unbroken = trainer_run(tmp_path, net=deep())
    assert_same(trainer_run(tmp_path / "again", str(tmp_path / "checkpoint-8"), net=deep()), unbroken)


def test_all_three_on_two_processes(tmp_path):
    assert torchrun(__file__, tmp_path).count("all three match") == 2


if __name__ == "__main__":
    gc.freeze()  # as in conftest.py
    check_lightning(sys.argv[1], ranks=2)
    taught = [lightning_run(sys.argv[1], ranks=2, kind=kind, distill=True) for kind in (Lit, CallsItsNetwork)]
    assert_same(*taught)
    check_accelerate(ranks=2)
    check_trainer(sys.argv[1], ranks=2)
    print("all three match")
    leave_together()
