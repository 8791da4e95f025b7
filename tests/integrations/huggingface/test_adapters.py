"""PEFT's adapters shrink with their layers, and are saved with their base."""

import copy
import pickle

import peft
import pytest
import small_transformers
import torch
import transformers
from small_transformers import TOKENS, assert_same_logits, auto, cut
from support import assert_same, chain, images

import prunekit as pk

pytestmark = pytest.mark.filterwarnings("ignore")


def build(family="llama"):
    return small_transformers.build(family, num_hidden_layers=1)


def lora(**options):
    return peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options)


def adapted(family="llama", **options):
    return peft.get_peft_model(build(family), lora(**options)).eval()


def ranks(model):
    return {len(x) for key, x in model.named_parameters() if "lora_A" in key or "lora_embedding_A" in key}


CASES = {
    "llama": ("llama", {}),
    "transposed": ("gpt2", {}),
    "embedding": ("llama", {"target_modules": ["embed_tokens", "q_proj"]}),
    "head": ("bert", {"task_type": "SEQ_CLS", "target_modules": ["query", "value"], "lora_bias": True}),
    "dora": ("llama", {"use_dora": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_adapters_keep_their_rank_merge_and_load(case, tmp_path):
    family, options = CASES[case]
    model = cut(adapted(family, **options))
    assert ranks(model) == {4}
    model.save_pretrained(tmp_path)
    assert_same_logits(pk.from_pretrained(auto(family), tmp_path), model)
    assert_same_logits(pk.load_state_dict(adapted(family, **options), tmp_path), model)
    assert_same_logits(copy.deepcopy(model).merge_and_unload(), model, 1e-4)


@pytest.mark.parametrize(
    ("family", "choices"),
    [("llama", ["all-linear", ["q_proj", "v_proj"]]), ("bert", [["query"]]), ("gpt2", [["c_attn"]])],
)
def test_the_same_groups_are_open_as_without_adapters(family, choices):
    def open_widths(model):
        groups = pk.Pruner(model, None, TOKENS, blocks=True).groups
        return sorted((group.width, group.is_block) for group in groups if not group.locked)

    expected = open_widths(build(family))
    for targets in choices:
        assert open_widths(adapted(family, target_modules=targets)) == expected


@pytest.mark.parametrize("idle", ["merged", "inactive"])
def test_adapters_that_do_not_run_shrink_too(idle, tmp_path):
    model = adapted()
    if idle == "merged":
        model.merge_adapter()
    else:
        model.add_adapter("other", lora(r=2))
        model.set_adapter("other")
    before = copy.deepcopy(cut(model))
    if idle == "merged":
        with pytest.raises(pk.PruneError, match="unmerge_adapter"):
            model.save_pretrained(tmp_path)
        model.unmerge_adapter()
        assert_same_logits(model, before, 1e-4)
    else:
        model.save_pretrained(tmp_path)
        assert_same_logits(loaded := pk.from_pretrained(auto("llama"), tmp_path), model)
        for each in (loaded, model):
            each.set_adapter("default")
        assert_same_logits(loaded, model)


@pytest.mark.parametrize("config", [peft.LoHaConfig, peft.AdaLoraConfig, peft.IA3Config])
def test_other_adapters_keep_their_rank(config):
    options = {peft.AdaLoraConfig: {"init_r": 3, "total_step": 9}, peft.LoHaConfig: {"r": 3}}.get(config, {})
    model = peft.get_peft_model(build(), config(target_modules=["q_proj", "down_proj"], **options)).eval()
    ranked = {key: x.shape.count(3) for key, x in model.named_parameters()}
    cut(model, 0.7)
    assert all(x.shape.count(3) >= ranked[key] for key, x in model.named_parameters())
    assert_same_logits(copy.deepcopy(model).merge_and_unload(), model, 1e-4)


def test_plain_peft_refuses_a_folder_whose_adapters_would_still_fit_the_dense_base(tmp_path):
    model = adapted(target_modules=["q_proj"])
    model.save_pretrained(tmp_path)
    with pytest.raises(pk.PruneError, match="holds adapters alone"):
        pk.load_state_dict(adapted(target_modules=["q_proj"]), tmp_path)
    pk.Pruner(model, None, TOKENS).remove("base_model.model.model.layers.0.mlp.gate_proj", [0, 1])
    with pytest.raises(pk.PruneError, match="holds adapters alone"):
        pk.load_state_dict(adapted(target_modules=["q_proj"]), peft.get_peft_model_state_dict(model))
    model.save_pretrained(tmp_path)
    with pytest.raises(Exception, match=r"prunekit\.from_pretrained"):
        peft.PeftModel.from_pretrained(build(), tmp_path)


def test_an_adapter_that_transformers_added_is_saved_with_its_base(tmp_path):
    model = build()
    model.add_adapter(lora())
    cut(model.eval()).save_pretrained(tmp_path)
    assert_same_logits(pk.from_pretrained(auto("llama"), tmp_path), model)


def test_adapters_on_convs(tmp_path):
    def fresh():
        return peft.get_peft_model(chain(8, 8), lora(target_modules=["0", "2"])).eval()

    model, x = fresh(), images()
    pk.Pruner(model, None, x, keep=pk.Params(0.5), rounds=1, score="l2").prune()
    model.save_pretrained(tmp_path)
    assert ranks(model) == {4}
    assert_same(pk.load_state_dict(fresh(), tmp_path)(x), model(x))


def test_a_fitted_config_gives_an_ordinary_model_once_merged(tmp_path):
    model = cut(adapted(), fit_config=True)
    copy.deepcopy(model).merge_and_unload().save_pretrained(tmp_path)
    assert_same_logits(auto("llama").from_pretrained(tmp_path), model, 1e-4)
    assert torch.is_tensor(model.generate(TOKENS[:1], max_new_tokens=2))


@pytest.fixture(scope="module")
def pruned(tmp_path_factory):
    """Adapters on `q_proj` would still fit the dense model in the folder that it was loaded from."""
    build().save_pretrained(folder := tmp_path_factory.mktemp("dense"))
    model = auto("llama").from_pretrained(folder)
    pk.Pruner(model, None, TOKENS).remove("model.layers.0.mlp.gate_proj", range(32))
    return model


@pytest.mark.parametrize("route", ["get_peft_model", "add_adapter", "load_adapter", "reloaded", "prompt"])
def test_adapters_that_come_after_the_prune_are_saved_with_their_base(pruned, route, tmp_path):
    model, config = copy.deepcopy(pruned), lora(target_modules=["q_proj"])
    if route == "reloaded":
        model = pk.load_state_dict(auto("llama").from_pretrained(pruned.name_or_path), model.state_dict())
    if route == "add_adapter":
        model.add_adapter(config)
    elif route == "load_adapter":
        peft.get_peft_model(build(), config).save_pretrained(tmp_path / "adapters")
        model.load_adapter(tmp_path / "adapters")
    else:
        prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        model = peft.get_peft_model(model, prompt if route == "prompt" else config)
    model.save_pretrained(folder := tmp_path / "saved")
    assert_same_logits(pk.from_pretrained(auto("llama"), folder), model)
    for load in (peft.AutoPeftModelForCausalLM.from_pretrained, lambda x: peft.PeftModel.from_pretrained(build(), x)):
        with pytest.raises(Exception, match=r"prunekit\.from_pretrained"):
            load(folder)
    if route == "get_peft_model":
        assert b"save_with_base" not in pickle.dumps(model.merge_and_unload())


def test_new_adapters_of_a_model_from_its_pruned_folder_are_saved_alone(pruned, tmp_path):
    pk.save_pretrained(pruned, tmp_path / "small")
    model = peft.get_peft_model(pk.from_pretrained(auto("llama"), tmp_path / "small"), lora())
    model.save_pretrained(tmp_path / "adapters")
    assert not (tmp_path / "adapters/model.safetensors").exists()
    base = pk.from_pretrained(auto("llama"), tmp_path / "small")
    assert_same_logits(peft.PeftModel.from_pretrained(base, tmp_path / "adapters"), model)


def test_a_plain_trainer_saves_resumes_and_picks_the_best_of_such_adapters(pruned, tmp_path):
    def train(folder, resume=None):
        model = peft.get_peft_model(copy.deepcopy(pruned), lora(target_modules=["q_proj"], task_type="CAUSAL_LM"))
        best = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
        options = {"max_steps": 2, "learning_rate": 0.01, "use_cpu": True, "report_to": [], "greater_is_better": True}
        arguments = transformers.TrainingArguments(tmp_path / folder, **best, **options)
        transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows).train(resume)
        return model

    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    model, first = train("run"), tmp_path / "run/checkpoint-1"
    assert_same_logits(pk.from_pretrained(auto("llama"), first), model)  # it has the higher loss
    train("again", str(first))
    assert_same_logits(
        *(pk.from_pretrained(auto("llama"), tmp_path / x / "checkpoint-2") for x in ("run", "again")), 1e-4
    )
