"""Query heads go within their key-value groups. The oracle is the dense model with the removed weights zeroed."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from small_transformers import TOKENS, assert_same_logits, auto, build
from support import assert_equals_zeroed, assert_same, prune_and_check, tagged
from torch import nn

import prunekit as pk

GROUPED = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 4}


class Grouped(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.way, self.heads, self.key_heads, self.n_rep = way, 12, 3, 4
        self.enter, self.out, self.leave = nn.Linear(5, 10), nn.Linear(24, 10), nn.Linear(10, 3)
        self.q, self.k, self.v = nn.Linear(10, 24), nn.Linear(10, 6), nn.Linear(10, 6)
        self.temperature = nn.Parameter(torch.rand(12, 1, 1) + 0.5)

    def forward(self, x):
        x = self.enter(x)
        q = self.q(x).unflatten(-1, (self.heads, 2)).transpose(1, 2) * self.temperature
        k, v = (layer(x).unflatten(-1, (self.key_heads, 2)).transpose(1, 2) for layer in (self.k, self.v))
        if self.way == "kernel":
            y = F.scaled_dot_product_attention(q, k, v, enable_gqa=True)
        else:
            copies = self.n_rep if self.way == "attribute" else self.heads // self.key_heads
            k, v = k.repeat_interleave(copies, 1), v.repeat_interleave(copies, 1)
            y = (q @ k.mT).softmax(-1) @ v
        return self.leave(x + self.out(y.transpose(1, 2).flatten(2)))


def query_groups(pruner):
    return {group.name: group for group in pruner.groups if group.name.endswith("(query heads)")}


@pytest.mark.parametrize("way", ["kernel", "attribute", "quotient"])
def test_queries_and_whole_groups_go_together(way):
    groups, model = prune_and_check(lambda: Grouped(way), torch.randn(2, 7, 5))
    assert (groups["(query heads)"].width, groups["(query heads)"].locked, groups["q"].width) == (4, None, 3)
    assert model.key_heads < 3 and model.n_rep < 4 and model.heads == model.key_heads * model.n_rep


def test_the_score_is_the_squared_change_when_those_heads_are_zeroed():
    model, x = Grouped("kernel").double(), torch.randn(3, 7, 5).double()
    pruner = pk.Pruner(model, None, x, repair=False)
    with pruner.scoring():
        model(x).square().sum().backward()
    gates = torch.ones(3, 4, dtype=torch.float64, requires_grad=True)
    model.out.register_forward_pre_hook(lambda _, args: args[0] * gates.repeat_interleave(2, 1).tile(3)[:, None])
    (changes,) = torch.autograd.grad(model(x).square().sum(), gates)
    assert_same(pruner.scores()["(query heads)"], changes.square().mean(0), 1e-9)


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["llama", "phi3", "qwen2"])
def test_a_language_model_loses_query_heads_and_still_takes_a_mask_and_a_cache(family, kernel):
    dense = tagged(build(family, **GROUPED, attn_implementation=kernel))
    model = copy.deepcopy(dense)
    pruner = pk.Pruner(model, None, TOKENS, score="l2")
    first, second = query_groups(pruner)
    pruner.remove(first, [1])
    event = pruner.remove(second, [0, 2, 3])
    assert [layer.self_attn.o_proj.in_features for layer in model.model.layers] == [24, 8]
    assert (event.macs, event.params) == pk.count(model, TOKENS)
    assert_same_logits(pk.load_state_dict(copy.deepcopy(dense), model.state_dict()), model)
    for small, large in zip(model.parameters(), dense.parameters(), strict=True):
        large.data *= torch.isin(large, small)
    mask = torch.arange(9) != torch.arange(1, 5)[:, None]
    options = {"attention_mask": mask, "max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    assert_same(model.generate(TOKENS, **options).logits, dense.generate(TOKENS, **options).logits, 1e-5)


def test_a_language_model_with_a_single_key_loses_query_heads():
    groups, model = prune_and_check(lambda: build(num_key_value_heads=1), TOKENS)
    assert groups["model.layers.0.self_attn (query heads)"].width == 4
    assert model.model.layers[0].self_attn.o_proj.in_features == 16


def test_ignoring_the_heads_keeps_their_queries():
    model, x = tagged(Grouped("kernel")), torch.randn(2, 7, 5).double()
    dense = copy.deepcopy(model)
    pk.Pruner(model, None, x, keep=pk.Macs(0.8), rounds=1, score="l2", ignore=["q"]).prune()
    assert model.heads == 12
    assert_equals_zeroed(model, dense, (x,))


@pytest.mark.parametrize("removed", [[0], [0, 1, 3]])
@pytest.mark.parametrize("is_resized", [False, True])
def test_a_state_resumes(removed, is_resized):
    model, x = Grouped("attribute"), torch.randn(2, 7, 5)
    fresh, pruner = copy.deepcopy(model), pk.Pruner(model, None, x, score="l2")
    pruner.remove("(query heads)", removed)
    resumed = pk.Pruner(pk.load_state_dict(fresh, model.state_dict()) if is_resized else fresh, None, x, score="l2")
    resumed.load_state_dict(pruner.state_dict())
    pk.load_state_dict(fresh, model.state_dict())
    for each in (pruner, resumed):
        each.remove("q", [1])
    assert_same(fresh(x), model(x))
    assert resumed.state_dict()["groups"]["(query heads)"] == pruner.state_dict()["groups"]["(query heads)"]


def test_fit_config_changes_the_ratio_of_heads(tmp_path):
    model = build("qwen2", **GROUPED | {"hidden_size": 24, "head_dim": 16})
    others = ["model.embed_tokens", "*.mlp.*"]
    options = {"score": "l2", "rounds": 1, "fit_config": True, "allocation": "uniform", "ignore": others}
    with pk.Pruner(model, None, TOKENS, keep=pk.Params(0.9), min_channels=0.6, **options) as pruner:
        pruner.prune()
    model.save_pretrained(tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    assert config.num_attention_heads < 4 * config.num_key_value_heads
    assert_same_logits(auto("qwen2").from_pretrained(tmp_path), model)
