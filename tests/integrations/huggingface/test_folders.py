"""Hugging Face folders of any widths."""

import copy
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from small_transformers import TOKENS, assert_same_logits, auto, build, cut, files_of
from support import Wired, assert_same
from torch import nn

import prunekit as pk

CAUSAL = transformers.AutoModelForCausalLM
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def pruned():
    return cut(build(tie_word_embeddings=True))


@pytest.fixture(scope="module")
def narrowed():
    """It is untied, and has lost only one unit of an MLP."""
    pk.Pruner(model := build(), None, TOKENS).remove("model.layers.0.mlp.gate_proj", [0])
    return model


@pytest.mark.parametrize("family", ["bert", "gpt_neox", "mixtral", "phi3"])
def test_both_kinds_of_folder_load(family, tmp_path):
    layers = 2 if family == "phi3" else 1
    model = cut(build(family, num_hidden_layers=layers), blocks=family == "phi3")
    model.save_pretrained(tmp_path / "own", max_shard_size="10KB")
    pk.save_pretrained(model, tmp_path / "ours", max_shard_size="10KB")
    for folder in tmp_path.iterdir():
        assert len(list(folder.glob("*.safetensors"))) > 1
        assert_same_logits(pk.from_pretrained(auto(family), folder), model)
        assert_same_logits(pk.load_state_dict(build(family, num_hidden_layers=layers), folder), model)


def test_saved_key_names_load_from_a_file_an_index_and_a_dict(tmp_path):
    model = cut(build("mixtral", num_hidden_layers=1))
    model.save_pretrained(tmp_path / "one")
    model.save_pretrained(tmp_path / "many", max_shard_size="10KB")
    saved = load_file(file := tmp_path / "one/model.safetensors")
    assert saved.keys() != model.state_dict().keys()
    for source in (file, saved, tmp_path / "many/model.safetensors.index.json"):
        assert_same_logits(pk.load_state_dict(build("mixtral", num_hidden_layers=1), source), model)


def test_ties_types_and_the_generation_config_are_kept(pruned, tmp_path):
    model = copy.deepcopy(pruned).bfloat16()
    model.model.norm.float()
    model.generation_config.max_new_tokens = 3
    pk.save_pretrained(model, tmp_path)
    state = torch.get_rng_state()
    loaded = pk.from_pretrained(transformers.LlamaForCausalLM, str(tmp_path), attn_implementation="eager")
    assert torch.equal(state, torch.get_rng_state()) and not loaded.training
    assert_same(loaded.state_dict(), model.state_dict())
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert (loaded.generation_config.max_new_tokens, loaded.config._attn_implementation) == (3, "eager")
    assert {p.dtype for p in pk.from_pretrained(CAUSAL, tmp_path, dtype="float32").parameters()} == {torch.float32}


def test_a_loaded_model_shrinks_further_and_is_saved_again(pruned, tmp_path):
    pk.save_pretrained(pruned, tmp_path, max_shard_size="10KB")
    (tmp_path / "notes.txt").write_text("mine")
    model = cut(pk.from_pretrained(CAUSAL, tmp_path), 0.8)
    pk.save_pretrained(model, tmp_path)
    names = {"config.json", "generation_config.json", "model.safetensors", "notes.txt", "prunekit.json"}
    assert files_of(tmp_path).keys() == names and len({file.stat().st_mode for file in tmp_path.iterdir()}) == 1
    assert_same_logits(pk.from_pretrained(CAUSAL, tmp_path), model)


@pytest.mark.parametrize("options", [{}, {"ignore_mismatched_sizes": True}])
def test_plain_transformers_refuses_the_folder_and_names_the_remedy(pruned, tmp_path, options):
    pk.save_pretrained(pruned, tmp_path)
    with pytest.raises(ValueError, match=r"prunekit\.from_pretrained"):
        CAUSAL.from_pretrained(tmp_path, **options)


def test_a_model_that_its_config_describes_gives_an_ordinary_folder(pruned, tmp_path):
    pk.save_pretrained(pruned, tmp_path)
    pk.save_pretrained(model := cut(build("phi3", num_hidden_layers=1), fit_config=True), tmp_path)
    assert not (tmp_path / "prunekit.json").exists()
    assert_same_logits(CAUSAL.from_pretrained(tmp_path), model)


def test_a_table_that_the_family_does_not_save_is_saved_once_it_is_cut(tmp_path):
    sizes = {"vocab_size": 50, "d_model": 16, "max_position_embeddings": 16, "pad_token_id": 0}
    sizes |= {"decoder_start_token_id": 1}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 2}
    model, x = transformers.MarianMTModel(transformers.MarianConfig(**sizes)).eval(), {"input_ids": TOKENS}
    x["decoder_input_ids"] = TOKENS
    pk.Pruner(model, None, x).remove("model.encoder.embed_tokens", [0, 3])
    model.save_pretrained(tmp_path)
    assert_same(pk.from_pretrained(transformers.MarianMTModel, tmp_path)(**x).logits, model(**x).logits)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_shard(file, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    change(tensors)
    save_file(tensors, file)


LFS = "version https://git-lfs.github.com/spec/v1\n"
KEY = "model.layers.1.mlp.up_proj.weight"
DAMAGE = {
    "missing": lambda shard: shard.unlink(),
    "truncated": lambda shard: shard.write_bytes(shard.read_bytes()[:-8]),
    "incomplete": lambda shard: edit_shard(shard, lambda tensors: tensors.pop(KEY)),
    "narrower": lambda shard: edit_shard(shard, lambda tensors: tensors.update({KEY: tensors[KEY][1:]})),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_shard_is_named_with_its_tensor_and_changes_nothing(pruned, tmp_path, damage):
    pk.save_pretrained(pruned, tmp_path, max_shard_size=1)
    name = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"][KEY]
    DAMAGE[damage](tmp_path / name)
    model = build(tie_word_embeddings=True)
    for load in (lambda: pk.from_pretrained(CAUSAL, tmp_path), lambda: pk.load_state_dict(model, tmp_path)):
        with pytest.raises(pk.PruneError) as caught:
            load()
        assert name in str(caught.value) and KEY in str(caught.value)
    assert_same(model.state_dict(), build(tie_word_embeddings=True).state_dict())


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("prunekit.json", lambda path: edit_json(path, version=2), "prunekit.json has format version 2"),
        ("prunekit.json", lambda path: path.write_text("[]"), "prunekit.json holds no JSON object"),
        ("config.json", lambda path: path.write_text("{"), "Cannot read .*config.json"),
        (
            "config.json",
            lambda path: edit_json(path, head_dim=16),
            r"model.safetensors: `.*proj.weight` was pruned from",
        ),
        (
            "config.json",
            lambda path: edit_json(path, num_hidden_layers=3),
            "model.safetensors: .* lacks model.layers.2",
        ),
        ("config.json", lambda path: edit_json(path, model_type="gpt2"), "model.safetensors: .* lacks transformer"),
        ("config.json", lambda path: path.write_text(LFS), "config.json is a Git LFS pointer"),
        ("model.safetensors", lambda path: path.write_text(LFS), "model.safetensors is a Git LFS pointer"),
        ("model.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-1]), "model.safetensors is cut off"),
        ("model.safetensors", Path.unlink, "holds neither model.safetensors"),
        ("", shutil.rmtree, "is not a folder"),
    ],
)
def test_a_folder_that_does_not_fit_is_refused(pruned, tmp_path, file, change, message):
    pk.save_pretrained(pruned, tmp_path)
    change(tmp_path / file)
    with pytest.raises(pk.PruneError, match=message):
        pk.from_pretrained(CAUSAL, tmp_path)


@pytest.mark.parametrize(
    ("fresh", "message"),
    [
        (lambda: build(tie_word_embeddings=True), "is tied to `lm_head.weight` .* saved with other values"),
        (lambda: build(num_attention_heads=8, num_key_value_heads=4, head_dim=4), "config.json has .*head"),
        (lambda: build("smollm3", tie_word_embeddings=False), "config.json has model_type='llama'"),
    ],
)
def test_a_model_that_only_has_the_same_shapes_is_refused(narrowed, tmp_path, fresh, message):
    pk.save_pretrained(narrowed, tmp_path)
    with pytest.raises(pk.PruneError, match=message):
        pk.load_state_dict(model := fresh(), tmp_path)
    assert_same(model.state_dict(), fresh().state_dict())


def test_a_loaded_model_loses_a_block_for_good_whatever_its_kernels_do(tmp_path):
    build().save_pretrained(tmp_path)
    models = build(), CAUSAL.from_pretrained(tmp_path)
    for model in models:
        pk.Pruner(model, None, TOKENS, blocks=True).remove("model.layers.1.mlp (block)", [0])
    assert_same_logits(*(model.train().eval() for model in models))


def test_heads_that_a_generation_config_names_are_followed_or_dropped(tmp_path):
    def aligned():
        sizes = {f"{side}_{x}": 3 for side in ("encoder", "decoder") for x in ("layers", "attention_heads", "ffn_dim")}
        sizes["encoder_layers"] = 1
        torch.manual_seed(0)
        config = transformers.BartConfig(vocab_size=50, d_model=12, init_std=0.5, attn_implementation="eager", **sizes)
        model = transformers.BartForConditionalGeneration(config).eval()
        model.generation_config = transformers.GenerationConfig(alignment_heads=[[2, 0], [1, 1], [2, 2]])
        return model

    def attention(model):
        weights = model(TOKENS, output_attentions=True).cross_attentions
        return [weights[layer][:, head] for layer, head in model.generation_config.alignment_heads]

    before, path = attention(model := aligned()), "model.decoder.layers.2.encoder_attn.q_proj"
    pk.Pruner(model, None, TOKENS).remove(path, [0])
    pk.save_pretrained(model, tmp_path)
    for each in (model, pk.from_pretrained(type(model), tmp_path, attn_implementation="eager")):
        torch.testing.assert_close(attention(each), before[1:])
    with pytest.warns(pk.PruneWarning, match="alignment_heads"):  # a state dict does not say which heads went
        assert not hasattr(pk.load_state_dict(aligned(), model.state_dict()).generation_config, "alignment_heads")


def test_no_head_starts_from_random_weights(pruned, tmp_path):
    pk.save_pretrained(pruned, tmp_path)
    with pytest.raises(pk.PruneError, match=r"lacks score\.weight"):
        pk.from_pretrained(transformers.AutoModelForSequenceClassification, tmp_path)
    with pytest.raises(pk.PruneError, match="Leave out `ignore_mismatched_sizes`"):
        pk.from_pretrained(CAUSAL, tmp_path, ignore_mismatched_sizes=True)


def test_a_save_that_fails_leaves_the_folder_as_it_was(pruned, narrowed, tmp_path):
    pk.save_pretrained(pruned, tmp_path)
    before = files_of(tmp_path)
    for model, options, message in [
        (narrowed, {"max_shard_size": "lots"}, "Cannot save"),
        (pruned, {"push_to_hub": True}, "upload_folder"),
        (pruned, {"max_shard": "1GB"}, "Did you mean 'max_shard_size'"),
        (nn.Linear(2, 2), {}, "not a Linear"),
    ]:
        with pytest.raises(pk.PruneError, match=message):
            pk.save_pretrained(model, tmp_path, **options)
    assert files_of(tmp_path) == before


def test_a_missing_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(pk.PruneError, match=r"prunekit\[huggingface\]"):
        pk.from_pretrained(CAUSAL, tmp_path)


def test_loading_takes_a_forward_function():
    def fresh():
        return Wired(lambda m, x, scale: m.b(m.a(x)) * scale, a=nn.Linear(3, 6), b=nn.Linear(6, 2))

    model, options = fresh(), {"example": torch.randn(2, 3), "forward": lambda model, x: model(x, 2)}
    pk.Pruner(model, None, **options).remove("a", [1])
    state = model.state_dict()
    assert_same(pk.load_state_dict(fresh(), state, **options).state_dict(), state)
    with pytest.raises(pk.PruneError, match="outputs go from"):
        pk.load_state_dict(fresh(), state | {key: state[key][:1] for key in ("b.weight", "b.bias")}, **options)
    with pytest.raises(pk.PruneError, match="needs `example` too"):
        pk.load_state_dict(fresh(), state, forward=options["forward"])
