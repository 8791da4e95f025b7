"""MLP width, attention heads and the residual width."""

import copy
from functools import cache

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from support import Wired, assert_same, images, locks, prune_and_check, tagged
from torch import nn
from torchvision.models import SwinTransformer, VisionTransformer, swin_transformer
from torchvision.models.video import SwinTransformer3d

import prunekit as pk
from prunekit.runtime import tensors_in

TEXT = {"vocab_size": 30, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}
SWIN = {"embed_dim": 8, "num_heads": [2, 4], "num_classes": 3}  # depths [2, 0] give a shifted block and a merge


def encoder(**options):
    layer = nn.TransformerEncoderLayer(16, 4, 24, **options)
    stack = nn.TransformerEncoder(layer, 1, enable_nested_tensor=options.get("batch_first", False))
    return nn.Sequential(nn.Embedding(30, 16), stack, nn.Linear(16, 3))


def swin_v2():
    blocks = {"block": swin_transformer.SwinTransformerBlockV2, "downsample_layer": swin_transformer.PatchMergingV2}
    return SwinTransformer([2, 2], window_size=[3, 3], depths=[2, 0], **SWIN, **blocks)


def swin_3d():
    return SwinTransformer3d([1, 2, 2], window_size=[2, 3, 3], depths=[2, 0], **SWIN)


def tokens():
    return torch.randint(3, 30, (2, 7))


# Name: the model, an input, and whether it needs pk.adapt.
MODELS = {
    "timm_vit": (
        lambda: timm.models.VisionTransformer(8, 4, embed_dim=16, depth=1, num_heads=4),
        images(2, size=8),
        False,
    ),
    "timm_vit_qk_norm": (
        lambda: timm.models.VisionTransformer(8, 4, embed_dim=16, depth=1, num_heads=4, qk_norm=True, init_values=1e-5),
        images(2, size=8),
        False,
    ),
    "torchvision_vit": (lambda: VisionTransformer(8, 4, 1, 4, 16, 24, num_classes=3), images(2, size=8), True),
    "swin": (lambda: SwinTransformer([2, 2], window_size=[3, 3], depths=[2, 1], **SWIN), images(2, size=14), True),
    "swin_v2": (swin_v2, images(2, size=14), True),
    "swin_3d": (swin_3d, torch.randn(2, 3, 3, 10, 4), True),  # the last side is shorter than a window
    "encoder": (lambda: encoder(batch_first=True), tokens(), True),
    "time_major_encoder": (lambda: encoder(norm_first=True), tokens(), True),
    "bert": (
        lambda: transformers.BertForMaskedLM(transformers.BertConfig(**TEXT, intermediate_size=24)),
        tokens(),
        False,
    ),
    "gpt2": (lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**TEXT, n_positions=8)), tokens(), False),
    "llama": (
        lambda: transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**TEXT, intermediate_size=24, num_key_value_heads=2)
        ),
        tokens(),
        False,
    ),
}


@cache
def halved(name):
    """The dense model's groups, and the pruned model."""
    torch.manual_seed(0)
    build, x, needs_adapting = MODELS[name]
    return prune_and_check(build, x, prepare=pk.adapt if needs_adapting else lambda model: model)


@pytest.mark.parametrize("name", MODELS)
def test_mlp_heads_and_residual_width_shrink(name):
    groups, _ = halved(name)
    assert [group.locked for group in groups.values() if group.locked and "output" not in group.locked] == []
    assert any(group.channels_per_unit >= 4 and group.exact and not group.locked for group in groups.values())
    assert any(not group.exact and not group.locked for group in groups.values())


@pytest.mark.parametrize("name", MODELS)
def test_every_group_gets_taylor_scores(name):
    build, x, needs_adapting = MODELS[name]
    model = tagged(pk.adapt(build()) if needs_adapting else build()).float().eval()
    with pk.Pruner(model, None, x) as pruner:
        next(tensors_in(model(x))).square().sum().backward()
        assert list(pruner.scores()) == [group.name for group in pruner.groups if not group.locked]


@pytest.mark.parametrize("name", [name for name in MODELS if MODELS[name][2]])
def test_adapt_changes_no_result_parameter_or_key(name):
    build, x, _ = MODELS[name]
    model, x = tagged(build()).eval(), x.double() if x.is_floating_point() else x
    assert any("pk.adapt" in reason for reason in locks(pk.Pruner(model, None, x)).values())
    want, state = model(x), model.state_dict(keep_vars=True)
    assert pk.adapt(model) is model
    assert_same(model(x), want, 1e-10)
    assert [(k, id(v)) for k, v in model.state_dict(keep_vars=True).items()] == [(k, id(v)) for k, v in state.items()]


@pytest.mark.parametrize(
    "options", [{}, {"batch_first": True, "bias": False}, {"add_bias_kv": True, "add_zero_attn": True}]
)
@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize("kdim", [8, 6])
def test_adapted_attention_equals_torchs(options, need_weights, kdim):
    block = tagged(nn.MultiheadAttention(8, 2, kdim=kdim, vdim=kdim, **options))
    adapted = pk.adapt(copy.deepcopy(block))
    q, k = torch.randn(3, 3, 8).double(), torch.randn(3, 3, kdim).double()
    causal, padding = torch.ones(3, 3, dtype=torch.bool).triu(1), torch.tensor([[False, False, True]] * 3)
    for inputs, masks in [
        ((q, k, k), {"attn_mask": causal, "key_padding_mask": padding}),
        ((q, k, k), {"attn_mask": torch.randn(6, 3, 3).double(), "average_attn_weights": False}),
        ((q[0], k[0], k[0]), {"key_padding_mask": padding[0]}),
    ]:
        assert_same(
            adapted(*inputs, need_weights=need_weights, **masks),
            block(*inputs, need_weights=need_weights, **masks),
            1e-10,
        )


def test_size_attributes_stay_true():
    attention = halved("bert")[1].bert.encoder.layer[0].attention.self
    assert (attention.num_attention_heads, attention.attention_head_size, attention.all_head_size) == (2, 4, 8)
    model = halved("timm_vit")[1]
    assert (model.embed_dim, model.num_features, model.blocks[0].attn.num_heads) == (8, 8, 2)


def test_a_pruned_language_model_generates_with_its_cache():
    model, x = halved("llama")[1], MODELS["llama"][1]
    options = {"attention_mask": torch.ones_like(x), "max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(model.generate(x, use_cache=True, **options), model.generate(x, use_cache=False, **options))


def test_adapt_warns_if_there_is_nothing_to_swap():
    with pytest.warns(pk.PruneWarning, match="changed nothing"):
        pk.adapt(nn.Linear(2, 2))


def own_attention():
    """A new class each time, so that one test's rule does not reach another."""

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.heads, self.qkv, self.proj = 4, nn.Linear(8, 24), nn.Linear(8, 8)
            self.bias = nn.Parameter(torch.randn(4, 7, 7))

        def forward(self, x):
            q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
            return self.proj(F.scaled_dot_product_attention(q, k, v, self.bias).transpose(1, 2).flatten(2))

    return Attention, lambda: nn.Sequential(nn.Embedding(30, 8), Attention(), nn.Linear(8, 3))


def heads(block, repeat=3, table="bias"):
    filters, columns = [pk.At("qkv.weight", 0, repeat)], [pk.At("proj.weight", 1)]
    return [
        pk.Axis(
            block.heads, filters=filters, columns=columns, tensors=[pk.At(table, 0)], attributes=["heads"], sealed=True
        )
    ]


@pytest.mark.parametrize("has_rule", [False, True])
def test_a_users_attention_shrinks_alike_with_a_rule_and_without(has_rule):
    kind, build = own_attention()
    if has_rule:
        pk.register(kind)(heads)
    groups, model = prune_and_check(build, tokens())
    channels = 2 if has_rule else 6  # a traced unit counts those of the layer that makes it: a query, a key and a value
    assert (groups["1.qkv"].width, groups["1.qkv"].channels_per_unit, model[1].heads) == (4, channels, 2)
    assert model.state_dict().keys() - build().state_dict().keys() == (set() if has_rule else {"1._size_v1_heads"})


def test_the_proof_catches_a_wrong_rule_and_a_typo_is_named():
    kind, build = own_attention()
    pk.register(kind)(lambda block: heads(block, repeat=1))
    assert "differs from what zeroing" in locks(pk.Pruner(build(), None, tokens()))["1.qkv"]
    pk.register(kind)(lambda block: heads(block, table="bais"))
    with pytest.raises(pk.PruneError, match="no tensor `bais`"):
        pk.Pruner(build(), None, tokens())


@pytest.mark.parametrize("dims", [(0, 1), (1, 0)])
def test_a_users_rule_for_a_layer_is_proven(dims):
    class Dense(nn.Module):
        def __init__(self):
            super().__init__()
            self.kernel = nn.Parameter(torch.randn(6, 6))

        def forward(self, x):
            return x @ self.kernel

    @pk.register(Dense)
    def dense(layer):
        return [
            pk.Axis(layer.kernel.shape[dims[0]], inputs=[pk.At(0, -1)], columns=[pk.At("kernel", dims[0])]),
            pk.Axis(layer.kernel.shape[dims[1]], outputs=[pk.At(0, -1)], filters=[pk.At("kernel", dims[1])]),
        ]

    def build():
        return Wired(lambda m, x: m.out(m.b(m.a(x))), a=nn.Linear(3, 6), b=Dense(), out=nn.Linear(6, 2))

    groups, _ = prune_and_check(build, torch.randn(2, 3))
    assert [name for name, group in groups.items() if not group.locked] == (["a", "b"] if dims == (0, 1) else [])
