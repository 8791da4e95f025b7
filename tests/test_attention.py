"""Attention that no rule knows, however it is written, loses whole heads."""

import pytest
import torch
import torch.nn.functional as F
from support import Wired, locks, prune_and_check
from torch import nn

import prunekit as pk

SIZE = 4  # of a head


def heads(x):
    return x.unflatten(-1, (-1, SIZE)).transpose(1, 2)


def by_matmul(m, q, k, v):
    return (q @ k.mT / SIZE**0.5).softmax(-1) @ v


def by_einsum(m, q, k, v):
    return torch.einsum("bhqk,bhkd->bhqd", torch.einsum("bhqd,bhkd->bhqk", q, k).softmax(-1), v)


def folded(m, q, k, v):
    weights = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).softmax(-1)
    return torch.bmm(weights, v.flatten(0, 1)).view_as(q)


def fused(m, q, k, v):
    mask = q.new_zeros(len(q), 1, 5, 5).triu()
    return F.scaled_dot_product_attention(q, k, v, mask, 0.1 * m.training, enable_gqa=k.shape != q.shape)


def rotary(m, q, k, v):
    angles = torch.arange(5).to(q)[:, None] @ m.frequencies[None]

    def turned(x):
        first, second = x.chunk(2, -1)
        return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()

    return by_matmul(m, turned(q), turned(k), v)


def relative(m, q, k, v):
    distances = torch.arange(5)[:, None] - torch.arange(5) + 4
    return (q @ k.mT + m.table[distances].permute(2, 0, 1)).softmax(-1) @ v


def linear(m, q, k, v):
    return q.softmax(-1) @ (k.softmax(-2).mT @ v)


def attention(core, shared=1, split=heads):
    def wiring(m, x):
        return m.out(core(m, split(m.q(x)), split(m.k(x)), split(m.v(x))).transpose(1, 2).flatten(2))

    def build():
        layers = {name: nn.Linear(6, 4 * SIZE * (shared if name == "q" else 1)) for name in "qkv"}
        tensors = {"table": nn.Parameter(torch.randn(9, 4)), "frequencies": torch.linspace(0.1, 1, SIZE)}
        return Wired(wiring, **layers, out=nn.Linear(4 * SIZE * shared, 3), **tensors)

    return build


@pytest.mark.parametrize(
    ("core", "shared"),
    [*((core, 1) for core in (by_matmul, by_einsum, folded, fused, rotary, relative, linear)), (fused, 2)],
)
def test_heads_go_whole(core, shared):
    groups, model = prune_and_check(attention(core, shared), torch.randn(2, 5, 6))
    assert [(g.name, g.width, g.channels_per_unit) for g in groups.values() if not g.locked] == [
        ("q", 4, SIZE * shared)
    ]
    assert model.k.out_features == 2 * SIZE and model.out.in_features == 2 * SIZE * shared


def test_attention_made_of_convs_with_a_fused_projection():
    def wiring(m, x):
        q, k, v = m.qkv(x).flatten(2).unflatten(1, (3, -1, SIZE)).unbind(1)
        return m.out((v @ (k.mT @ q).softmax(-2)).reshape(len(x), -1, 3, 3))

    def build():
        return Wired(wiring, qkv=nn.Conv2d(3, 12 * SIZE, 1), out=nn.Conv2d(4 * SIZE, 2, 1))

    assert prune_and_check(build, torch.randn(2, 3, 3, 3))[1].qkv.out_channels == 6 * SIZE


def test_a_fixed_number_of_heads_is_named():
    model = attention(by_matmul, split=lambda x: x.view(len(x), 5, 4, SIZE).transpose(1, 2))()
    assert "x.view(len(x), 5, 4, SIZE)" in locks(pk.Pruner(model, None, torch.randn(2, 5, 6)))["q"]


def test_heads_that_are_reshaped_to_the_input_width_name_that_line():
    def wiring(m, x):
        x = m.embed(x)
        count, tokens, width = x.shape
        q, k, v = map(heads, m.qkv(x).chunk(3, -1))
        return m.out(by_matmul(m, q, k, v).transpose(1, 2).reshape(count, tokens, width))

    model = Wired(wiring, embed=nn.Linear(6, 16), qkv=nn.Linear(16, 48), out=nn.Linear(16, 3))
    reason = locks(pk.Pruner(model, None, torch.randn(2, 5, 6)))["qkv"]
    assert "reshape(count, tokens, width)" in reason and "write -1" in reason
