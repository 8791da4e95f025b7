"""`prunekit llm` on a tiny Llama, against plain transformers."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from small_transformers import build, files_of, numeral_tokenizer

import prunekit as pk
from prunekit.cli.llm import command, evaluation, text
from prunekit.cli.main import main

TEMPLATE = "{% for m in messages %}{{ 3 if m.role == 'user' else 4 }} {{ m.content }} {% endfor %}"
ROWS = torch.randint(5, 50, (300, 12), generator=torch.Generator().manual_seed(0)).tolist()
LINES = [" ".join(map(str, row)) for row in ROWS]
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(evaluation, "TIMINGS", 1)
    build(max_position_embeddings=64, intermediate_size=128).bfloat16().save_pretrained("dense")
    numeral_tokenizer(chat_template=TEMPLATE).save_pretrained("dense")
    Path("text.txt").write_text("\n".join(LINES))


def llm(words="", out="out"):
    return main(f"llm dense --text text.txt --refine 0 --tokens 2048 --device cpu --out {out} {words}".split())


def test_the_folder_loads_and_the_report_is_true_and_the_settings_repeat_it():
    Path("test.txt").write_text(test := " ".join(LINES[:8]))
    assert llm("--test test.txt --length 32 --prompt <b>7") == 0
    report, model = (
        json.loads(Path("out/report.json").read_text()),
        transformers.AutoModelForCausalLM.from_pretrained("out"),
    )
    assert (
        model.dtype == torch.bfloat16
        and model.num_parameters() == report["pruned"]["params"] <= 0.8 * report["dense"]["params"]
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    rows = text.as_rows(tokenizer(test, add_special_tokens=False).input_ids, 32, tokenizer)
    assert report["pruned"]["perplexity"] == pytest.approx(
        math.exp(model.float()(rows, labels=rows).loss.item()), rel=1e-4
    )
    assert report["pruned"]["tokens_per_second"] > 0 and "&lt;b&gt;7" in Path("out/report.html").read_text()
    assert main(["llm", "--config", "out/settings.toml", "--out", "again"]) == 0
    assert files_of(Path("again"))["model.safetensors"] == files_of(Path("out"))["model.safetensors"]


def test_a_quality_holds_for_the_saved_weights():
    assert llm("--keep quality=3%") == 0
    dense, pruned = json.loads(Path("out/report.json").read_text())["history"][-1]["closeness"]["metric"]
    assert dense == 0 and pruned >= -0.03


def test_flags_override_a_file_and_a_bare_share_is_of_the_parameters():
    Path("a.toml").write_text("keep = 'quality=3%'\nminimise = 'macs'\nblocks = true")
    assert llm("--config a.toml --keep 0.7 --no-blocks") == 0
    settings = json.loads(Path("out/report.json").read_text())["settings"]
    assert (settings["keep"], settings["minimise"], settings["blocks"]) == ("Params(0.7)", None, False)


def test_a_model_that_its_multiples_take_far_below_the_target_says_so():
    with pytest.warns(pk.PruneWarning, match="ends at 8.% of the size that you asked for"):
        assert llm("--keep params=0.99") == 0


def test_advice_names_flags(capsys):
    assert llm("--keep params=0.01") == 1
    assert "lower --min-channels or --round-to," in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a.txt", "a.JSONL"])
def test_text_as_editors_save_it_is_read_alike(name):
    lines = LINES if name == "a.txt" else [json.dumps({"text": line}) for line in LINES]
    found = []
    for saved in ("\n".join(lines).encode(), ("\r\n" + " \r\n\r\n".join(lines) + "\r\n").encode("utf-8-sig")):
        Path(name).write_bytes(saved)
        found.append([passage.content for passage in text.read_passages(Path(name))])
    assert found[0] == found[1]


def test_chats_go_through_the_template_and_documents_end():
    chat = [{"role": "user", "content": "7"}, {"role": "assistant", "content": "8"}]
    records = [{"messages": chat}, {"prompt": chat[:1], "completion": chat[1:]}, {"prompt": "7 ", "completion": "8 "}]
    Path("a.txt").write_text("\n".join(map(json.dumps, records)))
    tokenizer, passages = numeral_tokenizer(chat_template=TEMPLATE), text.read_passages(Path("a.txt"))
    assert [text.tokens_of([x], tokenizer, 99, 0, Path()) for x in passages] == [[3, 7, 4, 8], [3, 7, 4, 8], [7, 8, 2]]


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        ("5 6".encode("utf-16"), "", "not UTF-8"),
        ("5 6".encode("utf-16-le"), "", "not UTF-8"),
        ("café".encode("cp1252"), "", "not UTF-8"),
        (b"\n \n", "", "is empty"),
        (b"5 6 7", "", "pass more text"),
        (b'{"text": "5"}\n{"text": ', "", "Line 2 of text.txt is not JSON"),
        (b'{"body": "5"}', "", "has the keys 'body'"),
        (b'{"messages": [{"from": "human"}]}', "", '"role" and "content"'),
        (None, "--text array.json", "is a JSON array"),
        (None, "--test short.txt", "short.txt gives 3 to test on"),
        (None, "--test text.txt", "the text that the model is fitted to"),
        (None, "--length 65", "at most 64"),
        (None, "--test absent.txt", "absent.txt is not a file"),
        (None, "--device abacus", "--device cpu"),
        (None, "--out dense", "nothing is overwritten"),
    ],
)
def test_bad_input_is_named_before_the_weights_are_read(content, flags, words, capsys, monkeypatch):
    monkeypatch.setattr(command, "load_model", None)
    Path("array.json").write_text('[{"text": "5"}]')
    Path("short.txt").write_text("5 6 7")
    if content:
        Path("text.txt").write_bytes(content)
    assert llm(flags) == 1 and words in capsys.readouterr().err and not Path("out").exists()


def test_an_encoder_and_an_unreachable_size_leave_nothing(capsys):
    assert llm("--keep params=200") == 1 and "least that can be reached" in capsys.readouterr().err
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "initializer_range": 0.3}
    transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=50, **sizes)).save_pretrained("dense")
    assert llm() == 1 and "not a causal" in capsys.readouterr().err and not Path("out").exists()
