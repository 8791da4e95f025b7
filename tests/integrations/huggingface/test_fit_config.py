"""fit_config=True, against the model that plain transformers builds from the saved folder."""

import copy
import itertools
import subprocess
import sys

import pytest
import torch
from small_transformers import FAMILIES, TOKENS, assert_same_logits, auto, build, cut
from support import Wired, assert_same, chain, images, locks
from torch import nn

import prunekit as pk
from prunekit.integrations.huggingface import constraints

pytestmark = pytest.mark.filterwarnings("ignore")


def one_layer(family="llama"):
    return build(family, num_hidden_layers=1)


def assert_ordinary(model, folder):
    model.save_pretrained(folder)
    loaded, report = auto(model.config.model_type).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert_same_logits(loaded, model)
    if model.can_generate():
        assert torch.equal(*(each.generate(TOKENS[:1], max_new_tokens=5) for each in (loaded, model)))


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"smollm3"}))
def test_plain_transformers_loads_the_result(family, tmp_path):
    model = build(family)
    dense = model.num_parameters()
    cut(model, 0.65, fit_config=True, rounds=2)
    assert 0.4 * dense <= model.num_parameters() <= 0.65 * dense
    assert_ordinary(model, tmp_path)
    assert_same_logits(pk.load_state_dict(build(family), tmp_path), model)
    assert_same_logits(pk.load_state_dict(build(family), model.state_dict()), model)


def test_the_folder_loads_where_prunekit_cannot_be_imported(tmp_path):
    model = build("phi3")
    pk.prune_once(model, TOKENS, [TOKENS] * 2, keep=pk.Params(0.5), fit_config=True, blocks=True, rounds=2, refine=2)
    model.save_pretrained(tmp_path)
    code = f"""import sys, torch, transformers
sys.modules["prunekit"] = None
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
print(model.generate(torch.tensor({TOKENS[:1].tolist()}), max_new_tokens=5).tolist())"""
    printed = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True, check=True).stdout
    assert printed.strip() == str(model.generate(TOKENS[:1], max_new_tokens=5).tolist())


def test_each_layer_loses_its_own_lowest_units():
    def score(group):
        lowest = {"model.layers.0.mlp.gate_proj": range(8), "model.layers.1.mlp.gate_proj": range(20, 28)}
        return torch.tensor([float(index not in lowest.get(group.name, ())) for index in range(group.width)])

    model = build()
    zeroed, keep = copy.deepcopy(model), pk.Params(count=model.num_parameters() - 2 * 8 * 3 * 32)
    cut(model, keep=keep, score=score, fit_config=True, round_to=8)
    zeroed.model.layers[0].mlp.down_proj.weight.data[:, :8] = 0
    zeroed.model.layers[1].mlp.down_proj.weight.data[:, 20:28] = 0
    assert model.config.intermediate_size == 56
    assert_same_logits(model, zeroed, 1e-5)


@pytest.mark.parametrize("share", [0.8, 0.6, 0.45])
def test_the_plan_is_near_the_best_of_all_that_the_config_allows(share):
    """With equal scores and no estimate of repair, the best plan removes the fewest units."""
    model = build(num_attention_heads=8, num_key_value_heads=4, head_dim=6)
    dense, config = model.num_parameters(), model.config
    costs = {"model.embed_tokens": 9.0, "q_proj": 7.0, "gate_proj": 1.0}

    def score(group):
        return torch.arange(1, group.width + 1) * next(x for name, x in costs.items() if name in group.name)

    def lost(hidden, heads, inner):
        return sum(x * n * (n + 1) / 2 for x, n in ((9, 32 - hidden), (14, 4 - heads), (2, 64 - inner)))

    def size(hidden, heads, inner):
        return hidden * (101 + 2 * (2 + 36 * heads + 3 * inner))

    cut(model, share, score=score, fit_config=True, round_to=1, ignore=["* (query heads)"])
    shapes = itertools.product(range(1, 33), range(1, 5), range(1, 65))
    best = min(lost(*shape) for shape in shapes if size(*shape) <= share * dense and shape[0] % (2 * shape[1]) == 0)
    found = config.hidden_size, config.num_key_value_heads, config.intermediate_size
    assert size(*found) == model.num_parameters() and lost(*found) <= 1.15 * best


@pytest.mark.parametrize("share", [0.8, 0.7, 0.6, 0.5])
def test_dear_units_do_not_go_just_to_end_nearer_the_target(share):
    def score(group):
        return torch.full([group.width], 1.0 if "gate_proj" in group.name else 1e4)

    model = build(hidden_size=128, intermediate_size=384, head_dim=32)
    config = cut(model, keep=pk.Channels(share), score=score, fit_config=True, round_to=32).config
    assert config.hidden_size == 128 and config.intermediate_size < 384


def test_heads_go_with_the_width_where_the_config_derives_their_size():
    config = cut(one_layer("bert"), 0.4, fit_config=True).config
    assert config.num_attention_heads < 4 and config.hidden_size == 8 * config.num_attention_heads


def test_a_width_that_sets_a_scale_is_left_whole_and_named():
    with pytest.warns(pk.PruneWarning, match="leaves these groups whole.*`model.embed_tokens`"):
        pruner = pk.Pruner(one_layer("gemma2"), None, TOKENS, keep=pk.Params(0.6), fit_config=True)
    assert "computes something else" in locks(pruner)["model.embed_tokens"]


def cheap_layer(index):
    return lambda group: torch.full([group.width], 1e-3 if f".{index}." in group.name + "." else 1.0)


@pytest.mark.parametrize("family", ["bert", "gemma2", "gpt2", "smollm3"])
def test_whole_layers_go_and_the_config_counts_them(family, tmp_path):
    model = build(family, num_hidden_layers=4)
    fewer = copy.deepcopy(model)
    index = 3 if hasattr(model.config, "layer_types") else 1  # any other would shift the pattern of layers
    cut(model, 0.85, score=cheap_layer(index), fit_config=True, blocks=True, min_channels=0.99)
    stack = next(module for module in fewer.modules() if isinstance(module, nn.ModuleList))
    stack[index].register_forward_hook(lambda module, args, result: args[0])
    assert model.config.num_hidden_layers == 3 and all(x.numel() for x in model.parameters())
    assert_same_logits(model, fewer, 1e-5)
    assert_ordinary(model, tmp_path)
    assert_same_logits(pk.load_state_dict(build(family, num_hidden_layers=4), tmp_path), model)


def test_a_pattern_of_layers_loses_whole_periods():
    model = build("gemma2", num_hidden_layers=6)
    kinds, layers = list(model.config.layer_types), list(model.model.layers)
    cut(model, 0.75, score=cheap_layer(1), fit_config=True, blocks=True, min_channels=0.99)
    assert model.config.layer_types == kinds[:4] and layers[1] not in model.model.layers


@pytest.mark.parametrize(("share", "inner", "multiple"), [(0.8, 1024, 256), (0.5, 1024, 256), (0.8, 992, 32)])
def test_the_dense_multiples_and_the_head_size_survive(share, inner, multiple):
    model = build("qwen2", hidden_size=256, intermediate_size=inner, num_attention_heads=8, num_hidden_layers=1)
    dense, config = model.num_parameters(), cut(model, share, fit_config=True, rounds=2).config
    assert not any(x.in_features % multiple for x in model.modules() if isinstance(x, nn.Linear))
    assert (
        config.hidden_size == config.num_attention_heads * config.head_dim and model.num_parameters() <= share * dense
    )


def test_an_early_round_goes_to_the_final_widths_if_the_conventions_allow_none_between():
    sizes = {"hidden_size": 64, "head_dim": 16, "num_key_value_heads": 4, "intermediate_size": 128}
    model = build(num_hidden_layers=1, **sizes)
    dense = model.num_parameters()
    assert cut(model, 0.5, fit_config=True, rounds=2, ignore=["*.gate_proj"]).num_parameters() <= dense / 2


def test_conventions_give_way_to_the_target():
    model = build(hidden_size=256, intermediate_size=256, num_attention_heads=8, head_dim=32, num_hidden_layers=1)
    cut(model, 0.8, fit_config=True)
    assert not any(x.in_features % 32 for x in model.modules() if isinstance(x, nn.Linear))
    with pytest.warns(pk.PruneWarning, match="llama.cpp assumes"):
        cut(build(), 0.85, fit_config=True, ignore=["*.q_proj", "*.gate_proj"])


def test_layers_that_compute_with_their_index_stay():
    model = build("gpt2", num_hidden_layers=3, scale_attn_by_inverse_layer_idx=True)
    assert cut(model, 0.7, score=cheap_layer(0), fit_config=True, blocks=True).transformer.h[2].attn.layer_idx == 2


OPTIONS = {"keep": pk.Params(0.35), "rounds": 3, "window": 1, "fit_config": True, "blocks": True, "min_channels": 0.6}


def train(model, optimizer, pruner, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        pruner.prune_every(1)


def test_a_run_resumes_and_its_optimizer_and_average_fit_the_result(tmp_path):
    def fresh():
        return build("phi3", num_hidden_layers=5)

    model, options = fresh(), OPTIONS | {"repair": False}
    optimizer, average = torch.optim.Adam(model.parameters()), copy.deepcopy(model)
    with pk.Pruner(model, optimizer, TOKENS, followers=[average], **options) as pruner:
        train(model, optimizer, pruner, 2)
        weights, moments, progress = copy.deepcopy([x.state_dict() for x in (model, optimizer, pruner)])
        model.save_pretrained(tmp_path / "early")
        train(model, optimizer, pruner, 2)
    assert model.config.num_hidden_layers < 5 and average.config.to_diff_dict().keys() > {"hidden_size"}
    assert optimizer.param_groups[0]["params"] == list(model.parameters())
    assert_ordinary(average, tmp_path / "average")

    for number, source in enumerate([weights, tmp_path / "early"]):
        resumed = pk.load_state_dict(fresh(), source)
        optimizer = torch.optim.Adam(resumed.parameters())
        optimizer.load_state_dict(copy.deepcopy(moments))
        pruner = pk.Pruner(resumed, optimizer, TOKENS, **options)
        pruner.load_state_dict(progress)
        with pruner:
            train(resumed, optimizer, pruner, 2)
        assert_same_logits(resumed, model)
        assert_ordinary(resumed, tmp_path / f"resumed{number}")


def test_a_model_inside_the_users_own(tmp_path):
    inner = one_layer("bert").bert
    model = Wired(
        lambda m, x: m.b(m.a(m.bert(x).pooler_output).relu()), bert=inner, a=nn.Linear(32, 99), b=nn.Linear(99, 2)
    )
    cut(model.eval(), 0.4, fit_config=True, allocation="uniform")
    inner.save_pretrained(tmp_path)
    expected, model.bert = model(TOKENS), type(inner).from_pretrained(tmp_path)
    assert model.a.out_features < 99 and inner.config.hidden_size < 32
    assert_same(model(TOKENS), expected, 1e-6)


def test_the_config_is_proven_on_every_call():
    """The rebuilt model lacks this method, which only the second call shows."""
    model = one_layer()
    model.twice = lambda x: 2 * model(x).logits
    with pytest.raises(pk.PruneError, match="a model built from the config fails"):
        pk.Pruner(model, None, pk.Calls(TOKENS, twice=TOKENS), keep=pk.Params(0.5), score="l2", fit_config=True).prune()


def test_a_cut_that_fails_its_proof_changes_nothing(monkeypatch):
    model = one_layer()
    pruner = pk.Pruner(model, None, TOKENS, keep=pk.Params(0.5), score="l2", fit_config=True)
    monkeypatch.setattr(constraints, "rebuild_mismatch", lambda *_: "it differs")
    with pytest.raises(pk.PruneError, match="cannot keep this cut: it differs"):
        pruner.prune()
    assert_same(model.state_dict(), one_layer().state_dict())
    assert model.config.to_dict() == one_layer().config.to_dict()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pk.Pruner(chain(4), None, images(), keep=pk.Macs(0.5), fit_config=True), "needs one model of"),
        (lambda: pk.Pruner(build(), None, TOKENS, fit_config=True), "needs `keep`"),
        (lambda: cut(cut(one_layer()), fit_config=True), "its config describes as it is, but `model."),
        (
            lambda: cut(one_layer("gemma2"), 0.1, fit_config=True),
            "least that can be reached.*config cannot describe it",
        ),
        (
            lambda: pk.Pruner(one_layer(), None, TOKENS, keep=pk.Macs(0.5), fit_config=True).remove("lm_head", [0]),
            "remove",
        ),
    ],
)
def test_what_cannot_be_done_is_refused(call, message):
    with pytest.raises(pk.PruneError, match=message):
        call()


def test_a_frozen_layer_does_not_hold_back_the_others():
    model = build()
    for module in (model.model.embed_tokens, model.model.layers[0]):
        module.requires_grad_(False)
    mlp, ignore = model.model.layers[0].mlp, ["model.embed_tokens", "*.self_attn"]
    for weight in (mlp.gate_proj.weight, mlp.up_proj.weight):
        weight[:8] *= 0.01
    with pk.Pruner(model, None, TOKENS, keep=pk.Params(0.8), rounds=1, fit_config=True, ignore=ignore) as pruner:
        model.train()(TOKENS, labels=TOKENS).loss.backward()
        event = pruner.prune()
    assert model.config.intermediate_size == mlp.up_proj.out_features < 64 and not event.skipped
    assert set(range(8)) <= set(event.removed["model.layers.0.mlp.gate_proj"])
