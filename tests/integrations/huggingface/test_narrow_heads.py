"""Hugging Face models with narrower heads: their folders, their configs and their caches."""

import pytest
import torch
from attention_models import (
    TOKENS,
    assert_same,
    build,
    graph_of,
    head_sizes,
    hugging_face,
    once,
    seeded,
    without_directions,
)

import prunekit as pk
from prunekit.integrations.huggingface.constraints import AnyWidths
from prunekit.surgery.apply import apply
from prunekit.surgery.journal import Journal
from prunekit.surgery.plan import plan_between

pytestmark = pytest.mark.filterwarnings(
    "ignore:The batches give too few rows", "ignore:These groups end very thin", "ignore:fit_config=True leaves"
)


@pytest.mark.parametrize("name", ["vit", "bert", "gpt2", "gpt_neox"])
def test_a_folder_keeps_the_head_sizes_and_the_scale(name, tmp_path):
    model, example = build(name)
    assert min(head_sizes(once(model, example, 0.6))) <= 8
    pk.save_pretrained(model, tmp_path)
    assert_same(pk.from_pretrained(type(model), tmp_path), model, example, 1e-6)
    assert_same(pk.from_pretrained(type(model), tmp_path, attn_implementation="eager"), model, example)
    model.save_pretrained(tmp_path / "own")
    assert_same(pk.from_pretrained(type(model), tmp_path / "own"), model, example, 1e-6)


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox"])
def test_generation_is_the_same_with_a_cache(name):
    model, example = build(name)
    assert min(head_sizes(once(model, example, 0.6))) <= 8
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    want = model.generate(TOKENS, use_cache=False, **options).logits
    for kind in ("dynamic", "static"):
        got = model.generate(TOKENS, cache_implementation=kind, **options).logits
        torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("name", "field"), [("vit", "head_dim"), ("t5", "d_kv")])
def test_fit_config_writes_the_head_size(name, field, tmp_path):
    model, example = build(name)
    once(model, example, 0.55, fit_config=True)
    assert getattr(model.config, field) == 8
    model.save_pretrained(tmp_path)
    assert_same(type(model).from_pretrained(tmp_path), model, example, 1e-6)
    fresh = build(name)[0]
    pk.load_state_dict(fresh, tmp_path)
    assert_same(fresh, model, example, 1e-6)


def test_fit_config_keeps_a_head_size_that_the_config_lacks(tmp_path):
    model, example = build("bert")
    assert head_sizes(once(model, example, 0.7, fit_config=True, ignore=())) == [16, 16]
    model.save_pretrained(tmp_path)
    assert_same(type(model).from_pretrained(tmp_path), model, example, 1e-6)


def test_whispers_alignment_heads_survive_narrower_heads():
    example = {"input_features": seeded(4, 8, 16), "decoder_input_ids": TOKENS}
    sizes = {"num_mel_bins": 8, "max_source_positions": 8, "decoder_layers": 1, "decoder_attention_heads": 2}
    model, _ = hugging_face("whisper", "SpeechSeq2Seq", example, **sizes, encoder_ffn_dim=8, decoder_ffn_dim=8)
    model.generation_config.alignment_heads = [[0, 1]]
    graph = graph_of(model.eval(), example)
    mask, heads = without_directions(graph, 8), graph.layouts["model.decoder.layers.0.encoder_attn.q_proj.weight"][0]
    mask[heads[0]] = False
    apply(plan := plan_between(graph, graph.whole(), mask), model)
    AnyWidths([model]).after_cut(Journal(), plan, graph, graph.widths(mask))
    assert model.generation_config.alignment_heads == [[0, 0]]
