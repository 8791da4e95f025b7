"""The scripts in recipes/ that do more than call the command line."""

import copy
import re
import sys
from pathlib import Path

import detector
import distill_segmentation
import external_loss
import pytest
import sentence_encoder
import seq2seq
import swin3d
import t5
import torch
import transformers
from obvious import example_by_example
from sentence_transformers import SentenceTransformer
from small_transformers import numeral_tokenizer
from support import assert_same

import prunekit as pk

RECIPES = Path(__file__).parents[2] / "recipes"
DETR = {"layers": 1, "attention_heads": 4, "ffn_dim": 64}


def test_own_loop(run_script):
    printed = run_script(RECIPES / "own_loop.py")
    assert printed.count("removed") == 30 and float(printed.split()[-1].rstrip("%")) > 95
    assert set(re.findall(r"removed {'(\d+)'", printed)) <= {"0", "3", "7", "10"}  # the convs


def test_the_leak_is_found(run_script):
    printed = run_script(RECIPES / "find_a_leak.py")
    assert "in `activations` (64)" in printed  # 48 steps, and the two passes that check the model before each of 8 cuts
    assert "keeps rising" in printed or sys.platform != "linux"


def test_an_external_loss_scores_and_prunes_alike():
    outside, inside = (external_loss.train(way, 45) for way in (external_loss.on_the_host, external_loss.in_the_graph))
    assert len(outside) == 10 and [event.removed for event in outside] == [event.removed for event in inside]
    assert_same([event.scores for event in outside], [event.scores for event in inside], 1e-10)


def test_the_batched_loss_equals_the_per_example_loop():
    model, batch, results = seq2seq.Seq2Seq(50, 8).double(), seq2seq.sentences(7, 50), []
    for way in (seq2seq.accumulate, example_by_example):
        model.zero_grad()
        results.append([torch.tensor(way(model, *batch)), *(p.grad for p in model.parameters())])
    assert_same(*results, 1e-7)


def test_seq2seq_learns_while_it_loses_hidden_units():
    model, losses = seq2seq.train(24, vocabulary=50)
    assert model.encoder.hidden_size == model.decoder.hidden_size == 64 and losses[-1] < 0.7 * losses[0]


def test_the_segmentation_student_shrinks_and_learns():
    (_, dense_macs), (accuracy, macs) = distill_segmentation.main(60)
    assert macs <= 0.3 * dense_macs and accuracy > 0.6


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.filterwarnings("ignore")
def test_the_swin_loses_heads_and_memory(own):
    result = swin3d.main(own, 6)
    assert sum(result["heads"][1]) < sum(result["heads"][0]) and result["peak"] < 0.7 * result["dense_peak"]


@pytest.mark.filterwarnings("ignore")
def test_a_sentence_encoder_loads_in_its_own_library(tmp_path):
    model, sentences = sentence_model(tmp_path / "dense"), numerals(128)
    dense = pk.count(model, model.preprocess(sentences[:32])).macs
    sentence_encoder.prune(model, sentences, refine=0)
    model.save(str(tmp_path / "small"))
    loaded = SentenceTransformer(str(tmp_path / "small"))
    assert pk.count(loaded, model.preprocess(sentences[:32])).macs <= 0.6 * dense
    assert_same(*(each.encode(sentences, convert_to_tensor=True) for each in (loaded, model)), 1e-5)


@pytest.mark.filterwarnings("ignore")
def test_a_sentence_encoder_of_any_widths_names_its_loader(tmp_path):
    model, sentences, folder = sentence_model(tmp_path / "dense"), numerals(64), str(tmp_path / "small")
    batch = model.preprocess(sentences)
    pk.prune_once(model, batch, [batch], keep=pk.Macs(0.4), blocks=True, refine=0)
    for _ in range(2):  # what was loaded saves in the same way
        want = model.encode(sentences, convert_to_tensor=True)
        model.save(folder)
        with pytest.raises((OSError, ValueError), match=r"prunekit\.from_pretrained"):
            SentenceTransformer(folder)
        model = pk.from_pretrained(SentenceTransformer, folder)
        assert_same(model.encode(sentences, convert_to_tensor=True), want, 1e-5)


@pytest.mark.filterwarnings("ignore")
def test_t5_is_pruned_on_its_own_answers(tmp_path):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=50, **sizes)).eval()
    inputs = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in torch.randint(2, 50, (3, 8, 6))]
    with pytest.raises(pk.PruneError, match=r"nothing for the model's decoder.*text_target"):
        t5.prune(model, inputs)
    batches = [t5.with_answers(model, each) for each in inputs]
    assert t5.prune(model, batches, refine=0).done
    pk.save_pretrained(model, tmp_path)
    loaded = pk.from_pretrained(transformers.AutoModelForSeq2SeqLM, tmp_path)
    assert torch.equal(t5.with_answers(loaded, inputs[0])["labels"], t5.with_answers(model, inputs[0])["labels"])


@pytest.mark.filterwarnings("ignore")
def test_a_detector_is_pruned_from_photos_alone(tmp_path):
    backbone = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1], layer_type="basic")
    parts = {f"{side}_{name}": x for side in ("encoder", "decoder") for name, x in DETR.items()}
    dense = transformers.DetrForObjectDetection(
        transformers.DetrConfig(backbone_config=backbone, d_model=32, num_queries=5, **parts)
    )
    model, batches = copy.deepcopy(dense.eval()), [{"pixel_values": x} for x in torch.randn(4, 4, 3, 32, 32)]
    detector.prune(model, batches, refine=0)
    pk.save_pretrained(model, tmp_path)
    loaded = pk.from_pretrained(transformers.AutoModelForObjectDetection, tmp_path)
    assert pk.compare(model, loaded, batches, forward=detector.detect).errors == {"logits": 0, "boxes": 0}
    assert pk.count(loaded, batches[0]).macs <= 0.8 * pk.count(dense, batches[0]).macs


def numerals(count):
    return [" ".join(map(str, row[: 3 + n % 5])) for n, row in enumerate(torch.randint(3, 50, (count, 8)).tolist())]


def sentence_model(folder):
    sizes = {"hidden_size": 32, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes)).save_pretrained(folder)
    numeral_tokenizer().save_pretrained(folder)
    return SentenceTransformer(str(folder), device="cpu")
