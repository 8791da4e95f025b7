"""The scripts in recipes/ that have a loop of their own."""

import re
import sys
from pathlib import Path

import distill_segmentation
import external_loss
import language_model
import pytest
import seq2seq
import swin3d
import torch
import transformers
from obvious import example_by_example
from small_transformers import build
from support import assert_same
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace

RECIPES = Path(__file__).parents[2] / "recipes"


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
def test_the_language_model_recipe_reads_text_as_editors_save_it(tmp_path, capsys):
    words = Tokenizer(WordLevel({str(number): number for number in range(50)}, "0"))
    words.pre_tokenizer = Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "dense")
    build(max_position_embeddings=128).save_pretrained(tmp_path / "dense")
    text, printed = "\n".join(map(str, torch.randint(3, 50, (1300,)).tolist())), []
    for name, saved in (("clean", text.encode()), ("windows", text.replace("\n", "\r\n").encode("utf-8-sig"))):
        (tmp_path / "text.txt").write_bytes(saved)
        arguments = [f"{tmp_path}/text.txt", f"--model={tmp_path}/dense", "--refine=0"]
        language_model.main([*arguments, f"--out={tmp_path / name}"])
        printed.append(re.findall(r"([\d,]+) parameters, perplexity ([\d.]+)", capsys.readouterr().out))
    dense, pruned = (int(size.replace(",", "")) for size, _ in printed[0])
    assert printed[0] == printed[1] and pruned <= 0.8 * dense
    (tmp_path / "text.txt").write_text(text, "utf-16")
    with pytest.raises(SystemExit, match="as UTF-8"):
        language_model.main([*arguments, f"--out={tmp_path}/other"])
