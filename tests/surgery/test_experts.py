"""Whole experts go from a mixture. The oracle is the dense model with those experts masked in its router."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from small_transformers import TOKENS, assert_same_logits, auto, build
from support import assert_same, sgd
from torch import nn

import prunekit as pk

NAME = "mix (experts)"


class Mixture(nn.Module):
    """`layout` says how its eight experts are stored and run."""

    def __init__(self, layout):
        super().__init__()
        self.layout, self.count, self.k = layout, 8, 2
        self.router, self.bias = nn.Linear(12, 8), 0
        if layout.endswith("list"):
            self.experts = nn.ModuleList(
                nn.Sequential(nn.Linear(12, 16), nn.GELU(), nn.Linear(16, 12)) for _ in range(8)
            )
        else:
            self.up, self.down = nn.Parameter(torch.randn(8, 16, 12) / 4), nn.Parameter(torch.randn(8, 12, 16) / 4)

    def forward(self, x):
        gates, chosen = (self.router(x) + self.bias).softmax(-1).topk(self.k)
        gates = (F.one_hot(chosen, self.count) * gates[..., None]).sum(1)
        if self.layout == "dense list":
            return (torch.stack([expert(x) for expert in self.experts], 1) * gates[..., None]).sum(1)
        y = torch.zeros_like(x)
        for number in chosen.unique().tolist():
            rows = (chosen == number).any(1).nonzero()[:, 0]
            if self.layout == "list":
                result = self.experts[number](x[rows])
            else:
                result = F.linear(F.gelu(F.linear(x[rows], self.up[number])), self.down[number])
            y = y.index_add(0, rows, result * gates[rows, number, None])
        return y

    def scale_expert(self, number, factor):
        for weight in self.experts[number][2].parameters() if self.layout.endswith("list") else [self.down[number]]:
            weight.detach().mul_(factor)


class Net(nn.Module):
    def __init__(self, layout):
        super().__init__()
        self.enter, self.mix, self.out = nn.Linear(6, 12), Mixture(layout), nn.Linear(12, 3)

    def forward(self, x):
        x = self.enter(x)
        return self.out(x + self.mix(x))


def rows(count=64, seed=0):
    return 3 * torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))


def group(pruner, name=NAME):
    return next(each for each in pruner.groups if each.name == name)


def masked(dense, kept):
    dense = copy.deepcopy(dense)
    dense.mix.bias = torch.where(torch.isin(torch.arange(8), torch.tensor(kept)), 0, -torch.inf)
    return dense


@pytest.fixture(params=["list", "dense list", "stack"])
def model(request):
    torch.manual_seed(0)
    return Net(request.param)


def test_the_model_equals_the_dense_one_with_a_masked_router(model):
    dense, pruner = copy.deepcopy(model), pk.Pruner(model, None, rows(2), score="l2")  # most experts get no row
    pruner.remove(NAME, [0, 5])
    event = pruner.remove(NAME, [1, 2])
    assert group(pruner).original_indices == [1, 4, 6, 7] and not group(pruner).exact
    assert_same(model(rows()), masked(dense, [1, 4, 6, 7])(rows()), 1e-5)
    assert event.params == pk.count(model, rows(2)).params
    assert event.macs == pytest.approx(pk.count(model, rows(2)).macs, rel=0.3 if model.mix.layout == "list" else 0)
    for loaded in (pk.load_state_dict(dense, model.state_dict()), pickle.loads(pickle.dumps(model))):
        assert_same(loaded(rows()), model(rows()))


def test_top_k_stays_valid(model):
    pruner = pk.Pruner(model, None, rows(), score="l2")
    with pytest.raises(pk.PruneError, match=r"must keep 2.*router"):
        pruner.remove(NAME, list(range(7)))
    pruner.remove(NAME, list(range(6)))
    assert model(rows()).isfinite().all()


def test_a_weak_expert_goes_before_a_rare_one(model):
    x = rows(4000)
    tokens = model.mix.router(model.enter(x)).topk(2).indices.flatten().bincount()
    assert 0 < tokens.min() < tokens.max() / 4
    model.mix.scale_expert(tokens.argmax(), 0.1)
    pruner = pk.Pruner(model, None, x[:2], repair=False)
    with pruner.scoring():
        for part in x.split(500):
            (model(part) * torch.randn(500, 3)).sum().backward()
    assert pruner.scores()[NAME].argmin() == tokens.argmax()


def run(model, optimizer, pruner, steps):
    with pruner:
        for step in steps:
            optimizer.zero_grad()
            x = rows(seed=step)
            loss = F.mse_loss(model(x), x[:, :3].sin()) + pruner.distillation_loss(x)
            (loss / 100).backward()
            optimizer.step()
            pruner.prune_every(2)


def test_a_loop_meets_its_budget_and_resumes(model):
    fresh, options = copy.deepcopy(model), {"keep": pk.Params(0.3), "rounds": 3, "distill": True, "refine": 0}
    options |= {"ignore": ["enter"], "min_channels": {"mix.*[p0]": 12}}
    dense, optimizer = pk.count(model, rows()).params, sgd(model)
    pruner = pk.Pruner(model, optimizer, rows(), **options)
    run(model, optimizer, pruner, range(4))
    weights, moments, state = copy.deepcopy((model.state_dict(), optimizer.state_dict(), pruner.state_dict()))
    assert group(pruner).width < 8
    run(model, optimizer, pruner, range(4, 8))
    assert pruner.done and 0.2 * dense < pruner.history[-1].params == pk.count(model, rows()).params <= 0.3 * dense

    optimizer = sgd(pk.load_state_dict(fresh, weights))
    optimizer.load_state_dict(moments)
    resumed = pk.Pruner(fresh, optimizer, rows(), **options)
    resumed.load_state_dict(state)
    run(fresh, optimizer, resumed, range(4, 8))
    assert_same(fresh(rows()), model(rows()), 1e-4)


def test_prune_once_removes_the_experts_that_add_nothing(model):
    for number in (0, 2, 5):
        model.mix.scale_expert(number, 0.01)
    pruner = pk.prune_once(model, rows(2), rows(512).split(64), keep=pk.Params(0.65), refine=5)
    assert len({0, 2, 5} - set(group(pruner).original_indices)) == min(8 - group(pruner).width, 3) > 0


def test_experts_can_go_while_their_inner_widths_are_ignored(model):
    others = [each.name for each in pk.Pruner(model, None, rows()).groups if each.name != NAME]
    pruner = pk.Pruner(model, None, rows(), keep=pk.Params(0.6), rounds=1, score="l2", ignore=others)
    assert pruner.prune().removed.keys() == {NAME} and pruner.done


def test_experts_stay_where_their_removal_would_save_no_macs(model):
    reason = group(pk.Pruner(model, None, rows(), keep=pk.Macs(0.8))).locked
    assert reason is None if model.mix.layout == "dense list" else "pk.Params" in reason


def test_a_number_of_experts_in_the_code_locks_them():
    class Fixed(Mixture):
        bias = property(lambda self: torch.zeros(8), lambda self, value: None)

    model = Net("list")
    model.mix = Fixed("list")
    assert "with fewer experts, the model fails" in group(pk.Pruner(model, None, rows())).locked


MIXTURES = {
    "mixtral": {"num_local_experts": 8},
    "qwen2_moe": {"num_experts": 8, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 24},
    "gpt_oss": {"num_local_experts": 8},
    "llama4_text": {"num_local_experts": 8, "intermediate_size_mlp": 24},
    "deepseek_v3": {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0}
    | {"moe_intermediate_size": 16, "kv_lora_rank": 12, "q_lora_rank": 12, "num_key_value_heads": 4},
}


@pytest.mark.parametrize("family", MIXTURES)
def test_a_family_loses_experts_and_its_config_follows(family, tmp_path):
    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
    sizes |= {"num_key_value_heads": 2, "intermediate_size": 16, "num_experts_per_tok": 2} | MIXTURES[family]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes)).eval()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.1
    dense, groups = copy.deepcopy(model), pk.Pruner(model, None, TOKENS).groups
    others = [each.name for each in groups if not each.name.endswith("(experts)")]
    options = {"keep": pk.Channels(0.5), "ignore": others, "fit_config": True, "repair": False}
    pruner = pk.prune_once(model, TOKENS, [TOKENS], **options)
    assert (pruner.history[-1].macs, pruner.history[-1].params) == pk.count(model, TOKENS)

    class Masked(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            kept = routers.get(args[1].data_ptr()) if function is F.linear else None
            return result if kept is None else result.masked_fill(~kept, -torch.inf)

    pairs = zip(dense.named_parameters(), model.parameters(), strict=True)
    routers = {x.data_ptr(): torch.isin(x[:, 0], y) for (key, x), y in pairs if key.endswith(("e.weight", "r.weight"))}
    with Masked():
        want = dense(TOKENS).logits
    assert_same(model(TOKENS).logits, want, 1e-4)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert getattr(loaded.config, next(iter(MIXTURES[family]))) == 4
    assert_same_logits(loaded, model)


def test_a_config_follows_a_list_of_experts(tmp_path):
    sizes = {"vocab_size": 50, "d_model": 16, "d_kv": 4, "d_ff": 32, "num_heads": 2, "num_experts": 6}
    sizes |= dict.fromkeys(["num_layers", "num_decoder_layers"], 2)
    sizes |= dict.fromkeys(["num_sparse_encoder_layers", "num_sparse_decoder_layers"], 1)
    torch.manual_seed(0)
    model = transformers.SwitchTransformersForConditionalGeneration(transformers.SwitchTransformersConfig(**sizes))
    batch = {"input_ids": TOKENS, "decoder_input_ids": TOKENS}
    options = {"keep": pk.Params(0.6), "fit_config": True, "ignore": ["shared"], "min_channels": {"*.wi": 24}}
    pk.prune_once(model.eval(), batch, [batch] * 4, refine=0, **options)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert loaded.config.num_experts < 6
    assert_same(loaded(**batch).logits, model(**batch).logits, 1e-5)


def test_layers_with_different_numbers_of_experts_are_saved_and_loaded(tmp_path):
    model = build("mixtral", num_local_experts=6)
    pk.Pruner(model, None, TOKENS, score="l2").remove("model.layers.1.mlp (experts)", [0, 3])
    pk.save_pretrained(model, tmp_path)
    assert_same_logits(pk.from_pretrained(auto("mixtral"), tmp_path), model)


def test_experts_stay_if_the_model_returns_their_logits():
    model = build("mixtral", num_local_experts=6, output_router_logits=True)
    assert "output_router_logits" in group(pk.Pruner(model, None, TOKENS), "model.layers.0.mlp (experts)").locked


@pytest.mark.parametrize("flag", ["output_router_logits", "return_dict"])
def test_a_flag_that_only_the_loop_passes_is_refused_before_the_cut_if_it_counts_the_experts(flag):
    model = build("mixtral", num_local_experts=6)
    pruner, dense = pk.Pruner(model, None, TOKENS, keep=pk.Params(0.5), rounds=1), model.num_parameters()
    with pruner.scoring():
        model(TOKENS, labels=TOKENS, **{flag: True}).loss.backward()
    if flag == "return_dict":
        assert pruner.prune().params <= dense / 2
    else:
        with pytest.raises(pk.PruneError, match="called with output_router_logits=True"):
            pruner.prune()
        assert model.num_parameters() == dense
