"""Hugging Face's Trainer when it saves out of turn, starts again or scales its loss."""

import json

import pytest
import torch
import transformers
from small_transformers import TOKENS, assert_same_logits, build
from support import assert_same, hook_count

import prunekit as pk
from prunekit.integrations.huggingface import PruningCallback

ROWS = [{"input_ids": row, "labels": row} for row in TOKENS]
pytestmark = pytest.mark.filterwarnings("ignore")


def make(folder, kind=transformers.Trainer, before=(), after=(), options=(), **settings):
    """Prunes at steps 2 and 4."""
    settings = {"max_steps": 6, "use_cpu": True, "report_to": [], "disable_tqdm": True} | settings
    arguments = transformers.TrainingArguments(folder, **settings)
    trainer = kind(build(num_hidden_layers=1), arguments, train_dataset=ROWS, eval_dataset=ROWS)
    trainer.pruning = PruningCallback(trainer, TOKENS, 2, **{"keep": pk.Params(0.6), **dict(options)})
    for callback in (*before, trainer.pruning, *after):
        trainer.add_callback(callback)
    return trainer


def assert_pruned_once(trainer):
    pruner, dense = trainer.pruning.pruner, build(num_hidden_layers=1).num_parameters()
    assert pruner.engine.submodel.dense["params"] == dense and [event.step for event in pruner.history] == [2, 4]
    assert 0.4 < trainer.model.num_parameters() / dense <= 0.6 and hook_count(trainer.model.model) == 0


def at(event, step, action):
    def handle(self, args, state, control, **_):
        if state.global_step == step:
            action(control)

    return type("At", (transformers.TrainerCallback,), {event: handle})()


def save_and_stop(control):
    control.should_save = control.should_training_stop = True


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    trainer = make(tmp_path_factory.mktemp("unbroken"), save_steps=3)
    trainer.train()
    return trainer


def test_a_checkpoint_that_a_later_callback_asks_for_resumes(tmp_path, unbroken):
    make(tmp_path, after=[at("on_step_end", 3, save_and_stop)]).train()
    (resumed := make(tmp_path)).train(resume_from_checkpoint=True)
    assert_same_logits(resumed.model, unbroken.model)


@pytest.mark.parametrize(("event", "step"), [("on_step_end", 2), ("on_pre_optimizer_step", 2), ("on_step_begin", 3)])
def test_a_checkpoint_that_a_signal_asks_for_resumes(tmp_path, unbroken, event, step):
    """The Trainer's handler for SIGTERM sets a flag, and its callback then saves before any other runs."""
    from transformers.trainer_jit_checkpoint import CheckpointManager, JITCheckpointCallback

    saver = JITCheckpointCallback()
    signal = at(event, step, lambda _: saver.jit_manager._enable_checkpoint())
    first = make(tmp_path, before=[signal, saver], save_strategy="no")
    saver.jit_manager = CheckpointManager(first)
    first.train()
    (resumed := make(tmp_path)).train(resume_from_checkpoint=str(tmp_path / f"checkpoint-{step}"))
    assert_same_logits(resumed.model, unbroken.model)


def test_a_model_and_state_that_are_saved_by_hand_resume(tmp_path):
    (first := make(tmp_path, max_steps=3, save_strategy="no")).train()
    first.save_model()
    first.save_state()
    (resumed := make(tmp_path / "again")).train(resume_from_checkpoint=str(tmp_path))
    assert_pruned_once(resumed)


def test_pruned_weights_with_no_state_are_refused(tmp_path, unbroken):
    unbroken.model.save_pretrained(tmp_path)
    (tmp_path / "trainer_state.json").write_text(json.dumps({"global_step": 5, "train_batch_size": 8}))
    with pytest.raises(pk.PruneError, match="would be pruned twice"):
        make(tmp_path).train(resume_from_checkpoint=str(tmp_path))


class ShortOfMemory(transformers.Trainer):
    def training_step(self, *args, **kwargs):
        loss = super().training_step(*args, **kwargs)
        if self.state.global_step == self.fails_at and self._train_batch_size == 8:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return loss


@pytest.mark.parametrize(("fails_at", "resumes"), [(3, False), (5, False), (5, True)])
def test_a_smaller_batch_size_goes_on_with_the_same_pruning(tmp_path, unbroken, fails_at, resumes):
    trainer = make(tmp_path, ShortOfMemory, options={"distill": not resumes}, auto_find_batch_size=True)
    trainer.fails_at = fails_at
    trainer.train(resume_from_checkpoint=f"{unbroken.args.output_dir}/checkpoint-3" if resumes else None)
    assert trainer._train_batch_size < 8
    assert_pruned_once(trainer)


def test_training_again_does_not_prune_again(tmp_path):
    trainer = make(tmp_path, max_steps=4)
    trainer.train()
    trainer.train()
    assert_pruned_once(trainer)


def test_fit_config_under_bf16(tmp_path):
    (trainer := make(tmp_path, options={"fit_config": True}, bf16=True, max_steps=4)).train()
    assert_pruned_once(trainer)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4")
    assert_same_logits(loaded, trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False))


class WithItsOwnMean(transformers.Trainer):
    loss_is_scaled_for_ga = False

    def compute_loss(self, model, inputs, **_):
        return model(**inputs).loss


class WithItsOwnStep(transformers.Trainer):
    def training_step(self, model, inputs, *_):
        loss = model.train()(**inputs).loss / self.current_gradient_accumulation_steps
        self.accelerator.backward(loss)
        return loss.detach()


@pytest.mark.parametrize("kind", [transformers.Trainer, WithItsOwnMean, WithItsOwnStep])
def test_accumulation_leaves_the_weight_of_distillation_alone(tmp_path, kind):
    """Each batch is the same row, so a step of two batches must equal a step of one."""
    if kind is WithItsOwnMean and not hasattr(transformers.Trainer, "loss_is_scaled_for_ga"):
        pytest.skip("this Trainer cannot be told how its loss is scaled")
    weights = []
    for parts in (1, 2):
        settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": parts, "max_grad_norm": 0}
        options = {"distill": True, "score": "l2", "rounds": 1}
        trainer = make(tmp_path, kind, options=options, max_steps=4, optim="sgd", learning_rate=0.1, **settings)
        trainer.train_dataset = ROWS[:1] * 8
        # transformers 5.3 has Accelerate divide the whole loss once more.
        trainer.args.learning_rate *= trainer.accelerator.gradient_accumulation_steps
        trainer.train()
        weights.append(trainer.model.state_dict())
    assert_same(*weights, 1e-5)
