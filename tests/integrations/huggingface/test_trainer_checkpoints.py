"""What Hugging Face's Trainer saves and loads by itself, against a run that never stopped."""

import json

import peft
import pytest
import timm.optim
import torch
import transformers
from small_transformers import TOKENS, assert_same_logits, auto, build
from support import assert_same, chain, images, train_step

import prunekit as pk
from prunekit.integrations.huggingface import PruningCallback

ROWS = [{"input_ids": row, "labels": row} for row in TOKENS]
pytestmark = pytest.mark.filterwarnings("ignore")


class InShards(transformers.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        self.model.save_pretrained(output_dir, max_shard_size="10KB")


def run(model, folder, resume=None, kind=transformers.Trainer, callbacks=(), options=(), **settings):
    settings |= {"max_steps": 8, "save_steps": 1, "use_cpu": True, "report_to": [], "disable_tqdm": True}
    trainer = kind(model, transformers.TrainingArguments(folder, **settings), train_dataset=ROWS, eval_dataset=ROWS)
    for callback in (*callbacks, PruningCallback(trainer, TOKENS, 2, keep=pk.Params(0.6), **dict(options))):
        trainer.add_callback(callback)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer


def with_lora():
    """The hidden width gets no scores, and one layer at half its widths would stay above the target."""
    config = peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(build(num_hidden_layers=2), config)


CASES = {
    "shards": (lambda: build("gpt_neox", num_hidden_layers=1), {"kind": InShards}),
    "adafactor": (lambda: build(num_hidden_layers=1), {"optim": "adafactor"}),
    "lora": (with_lora, {"options": {"allocation": "uniform", "min_channels": 0.5}}),
    "blocks": (with_lora, {"options": {"blocks": True, "min_channels": 0.99, "repair": False}}),
    "fit_config": (lambda: build("phi3", num_hidden_layers=1), {"options": {"fit_config": True}}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_run_resumes(case, tmp_path):
    fresh, settings = CASES[case]
    unbroken = run(fresh(), tmp_path, **settings).model
    for step in (1, 3, 6) if case == "lora" else (3,):
        resumed = run(fresh(), tmp_path / "again", tmp_path / f"checkpoint-{step}", save_strategy="no", **settings)
        assert_same_logits(resumed.model, unbroken)
    loader = auto("phi3") if case == "fit_config" else None
    last = tmp_path / "checkpoint-8"
    assert_same_logits(loader.from_pretrained(last) if loader else pk.from_pretrained(auto("llama"), last), unbroken)


@pytest.mark.parametrize("case", ["shards", "lora"])
def test_the_best_model_is_the_best_that_meets_the_target(case, tmp_path):
    """The loss falls, and the highest counts as best, so the dense model would win."""
    fresh, settings = CASES[case]
    settings = settings | {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    settings |= {"metric_for_best_model": "loss", "greater_is_better": True, "learning_rate": 0.01}
    trainer = run(fresh(), tmp_path, callbacks=[transformers.EarlyStoppingCallback(2)], save_total_limit=2, **settings)
    losses = {entry["step"]: entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry}
    best = max((step for step in losses if step >= 4), key=losses.get)
    assert max(losses, key=losses.get) < 4 <= best < max(losses)
    assert json.loads((tmp_path / f"checkpoint-{best}/trainer_state.json").read_text())["best_global_step"] == best
    assert trainer.evaluate()["eval_loss"] == pytest.approx(losses[best])
    assert trainer.model.num_parameters() <= 0.6 * fresh().num_parameters()


@pytest.mark.parametrize("kind", [transformers.Adafactor, timm.optim.Adafactor])
def test_factored_moments_lose_the_removed_rows_and_columns(kind):
    model = torch.nn.Sequential(torch.nn.Linear(3, 20), torch.nn.Linear(20, 20), torch.nn.Linear(20, 20))
    optimizer, x = kind(model.parameters()), torch.randn(5, 3)
    model(x).square().sum().backward()
    optimizer.step()
    state = optimizer.state[model[1].weight]
    rows, columns = state["exp_avg_sq_row"].clone(), state["exp_avg_sq_col"].clone()
    pruner = pk.Pruner(model, optimizer, x)
    pruner.remove("0", [0])
    pruner.remove("1", [18, 19])
    assert_same([state["exp_avg_sq_row"], state["exp_avg_sq_col"]], [rows[:18], columns[1:]])
    optimizer.step()


def test_state_that_cannot_shrink_is_refused_at_the_first_step():
    model = chain(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(pk.PruneError, match="cannot tell how that shrinks"), pk.Pruner(model, optimizer, images()) as p:
        train_step(model, optimizer)
        optimizer.state[model[0].weight]["sketch"] = torch.zeros(7)
        p.prune_every(1000)
