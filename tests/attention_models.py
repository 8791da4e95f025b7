"""Small models with attention of many layouts, and a way to narrow their heads by hand."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import prunekit as pk
from prunekit.graph.example import Example
from prunekit.runtime.ranks import Ranks
from prunekit.surgery.proof.groups import analyse


def seeded(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


ROWS, IMAGES = seeded(4, 7, 24), seeded(4, 3, 16, 16)
TOKENS = torch.randint(3, 50, (4, 9), generator=torch.Generator().manual_seed(0))


class Own(nn.Module):
    """A user's attention. `inside` may change the queries, keys and values, and `scale` says how logits are scaled."""

    def __init__(self, heads=4, shared=4, size=16, scale="root", inside=lambda *parts: parts, bias=True):
        super().__init__()
        self.size, self.how, self.inside, self.temperature = size, scale, inside, 3.0
        self.q, self.out = nn.Linear(24, heads * size, bias), nn.Linear(heads * size, 24, bias)
        self.k, self.v = nn.Linear(24, shared * size, bias), nn.Linear(24, shared * size, bias)

    def forward(self, x):
        parts = (layer(x).unflatten(-1, (-1, self.size)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        q, k, v = self.inside(*parts)
        if self.how == "fused":
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        else:
            k, v = (part.repeat_interleave(q.shape[1] // k.shape[1], 1) for part in (k, v))
            scales = {
                "root": math.sqrt(self.size),
                "fixed": self.temperature,
                "size": self.size,
                "log": math.log(self.size),
            }
            weights = (torch.einsum("bhid,bhjd->bhij", q, k) / scales[self.how]).softmax(-1)
            mixed = torch.einsum("bhij,bhjd->bhid", weights, v)
        return self.out(mixed.transpose(1, 2).flatten(2))


class FromInput(nn.Module):
    """It takes its head size from its input's width, so only pk.adapt lets that change."""

    def __init__(self):
        super().__init__()
        self.heads, self.qkv, self.out = 2, nn.Linear(24, 72), nn.Linear(24, 24)

    def forward(self, x):
        batch, length, width = x.shape
        q, k, v = self.qkv(x).view(batch, length, 3, self.heads, width // self.heads).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(batch, length, width))


class Net(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.attention, self.head = attention, nn.Linear(24, 5)
        self.mlp = nn.Sequential(nn.Linear(24, 32), nn.GELU(), nn.Linear(32, 24))

    def forward(self, x):
        x = x + self.attention(x)
        return self.head(x + self.mlp(x))


def own(**options):
    return Net(Own(**options)), ROWS


def timm_vit(fused=True, **options):
    sizes = {"img_size": 16, "patch_size": 4, "embed_dim": 48, "depth": 2, "num_heads": 3, "num_classes": 10}
    model = pytest.importorskip("timm").models.VisionTransformer(**sizes | options, mlp_ratio=1)
    for block in model.blocks:
        block.attn.fused_attn = fused
    return model, IMAGES


def hugging_face(family, task, example=TOKENS, **fields):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    if example is not IMAGES:
        sizes |= {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **sizes | fields)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config), example


T5_SIZES = {"d_kv": 16, "d_ff": 32, "num_decoder_layers": 2, "decoder_start_token_id": 0}
MODELS = {
    "own": own,
    "own_fixed_scale": lambda: own(scale="fixed", bias=False),
    "own_linear_scale": lambda: own(scale="size"),
    "grouped": lambda: own(shared=2),
    "grouped_fused": lambda: own(shared=2, scale="fused"),
    "multi_query": lambda: own(shared=1, scale="fused"),
    "timm": timm_vit,
    "timm_unfused": lambda: timm_vit(fused=False),
    "vit": lambda: hugging_face("vit", "ImageClassification", IMAGES, image_size=16, patch_size=4),
    "bert": lambda: hugging_face("bert", "SequenceClassification"),
    "distilbert": lambda: hugging_face("distilbert", "SequenceClassification", hidden_dim=32),
    "gpt2": lambda: hugging_face("gpt2", "CausalLM", n_inner=32),
    "gpt2_eager": lambda: hugging_face("gpt2", "CausalLM", n_inner=32, attn_implementation="eager"),
    "gpt_neox": lambda: hugging_face("gpt_neox", "CausalLM"),  # a quarter of each head is rotary
    "gptj": lambda: hugging_face("gptj", "CausalLM", rotary_dim=4, n_inner=32),  # it stores that number
    "t5": lambda: hugging_face("t5", "Seq2SeqLM", {"input_ids": TOKENS, "decoder_input_ids": TOKENS}, **T5_SIZES),
}


def build(name):
    """A model and its example. The weights are large enough that a wrong scale shows."""
    torch.manual_seed(0)
    model, example = MODELS[name]()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.1
    return model.eval(), example


def logits(model, example):
    result = model(**example) if isinstance(example, dict) else model(example)
    return getattr(result, "logits", result)


@torch.no_grad()
def assert_same(first, second, example, tolerance=1e-4):
    torch.testing.assert_close(logits(first, example), logits(second, example), atol=tolerance, rtol=tolerance)


def graph_of(model, example, **options):
    return analyse(model, Example(example), (), Ranks(), head_sizes=True, **options)[0]


def without_directions(graph, count=4):
    """The mask in which each attention has lost some directions, chosen at random."""
    mask = graph.whole()
    for number in graph.attentions:
        group = graph.groups[number]
        mask[group.start + np.random.default_rng(number).permutation(group.width)[:count]] = False
    return mask


def batches_like(example):
    if isinstance(example, dict):
        return [dict.fromkeys(example, x) for x in batches_like(example["input_ids"])]
    if example.is_floating_point():
        return seeded(64, *example.shape[1:]).split(16)
    return torch.randint(3, 50, (64, 9), generator=torch.Generator().manual_seed(2)).split(16)


def once(model, example, share=0.85, **options):
    """Only attention may shrink, unless `ignore` says otherwise."""
    others = [x.name for x in pk.Pruner(model, None, example).groups if x.channels_per_unit == 1 and not x.locked]
    options = {"keep": pk.Macs(share), "rounds": 1, "refine": 0, "ignore": others} | options
    return pk.prune_once(model, example, batches_like(example), **options)


def head_sizes(pruner):
    return [group.width for group in pruner.groups if group.name.endswith("(head size)")]
