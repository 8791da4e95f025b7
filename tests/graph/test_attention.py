"""Attention that no rule knows, however it is written, loses whole heads."""

import copy
import inspect
import pickle

import einops
import pytest
import torch
import torch.nn.functional as F
from einops.layers.torch import Rearrange
from support import Wired, assert_equals_zeroed, assert_same, locks, prune_and_check, tagged, widths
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


def partly_rotary(m, q, k, v):
    def turned(x):
        return torch.cat([x[..., :2] * m.frequencies[:2].cos(), x[..., 2:]], -1)

    return by_matmul(m, turned(q), turned(k), v)


def complex_rotary(m, q, k, v):
    def turned(x):
        turn = torch.polar(x.new_ones(2), m.frequencies[:2])
        return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turn).flatten(3)

    return by_matmul(m, turned(q), turned(k), v)


def normalised(m, q, k, v):
    return by_matmul(m, m.norm(q), F.normalize(k, dim=-1), m.turn(v))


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
        layers |= {"norm": nn.LayerNorm(SIZE), "turn": nn.Linear(SIZE, SIZE)} if core is normalised else {}
        tensors = {"frequencies": torch.linspace(0.1, 1, SIZE)}
        tensors = {"table": nn.Parameter(torch.randn(9, 4))} if core is relative else tensors
        return Wired(wiring, **layers, out=nn.Linear(4 * SIZE * shared, 3), **tensors)

    return build


@pytest.mark.parametrize(
    ("core", "shared"),
    [
        *(
            (core, 1)
            for core in (by_matmul, by_einsum, folded, fused, rotary, partly_rotary, complex_rotary, relative, linear)
        ),
        (fused, 2),
        (normalised, 1),
    ],
)
def test_heads_go_whole(core, shared):
    groups, model = prune_and_check(attention(core, shared), torch.randn(2, 5, 6))
    queries = [("(query heads)", shared, 4 * SIZE)] if shared > 1 else []
    found = [(g.name, g.width, g.channels_per_unit) for g in groups.values() if not g.locked]
    assert found == [("q", 4, SIZE * shared), *queries]
    assert model.out.in_features == model.q.out_features and model.k.out_features < 4 * SIZE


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


class Tied(nn.Module):
    """It takes the size of a head, and the width of all heads, from its input."""

    def __init__(self):
        super().__init__()
        self.heads, self.qkv, self.project = 4, nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x):
        count, tokens, width = x.shape
        size = width // self.heads
        q, k, v = self.qkv(x).reshape(count, -1, 3, self.heads, size).permute(2, 0, 3, 1, 4)
        y = (q @ k.mT * size**-0.5).softmax(-1) @ v
        return x + self.project(y.transpose(1, 2).reshape(count, tokens, x.size(2))).view(count, tokens, width)


def tied():
    return nn.Sequential(nn.Linear(6, 16), Tied(), Tied(), nn.Linear(16, 3))


X = torch.randn(2, 16, 6, generator=torch.Generator().manual_seed(0))  # as many tokens as channels


def test_heads_that_are_tied_to_the_input_width_shrink_with_it():
    groups, model = prune_and_check(tied, X)
    assert [(g.name, g.width) for g in groups.values() if not g.locked] == [("0", 4)]
    assert (model[0].out_features, model[1].heads, type(model[1])) == (8, 2, Tied)


def test_heads_that_are_tied_to_a_locked_width_name_the_line_and_the_remedy():
    reason = locks(pk.Pruner(tied()[:2], None, X))["1.qkv"]
    assert "reshape(count," in reason and "test_attention.py:" in reason and "pk.adapt" in reason


SEVERAL = ["1.qkv", "0", "2.qkv", "1.qkv"]


@pytest.mark.parametrize(
    ("names", "traced_again"), [(["0"], False), (["1.qkv"], False), (SEVERAL, False), (SEVERAL, True)]
)
def test_adapt_frees_them(names, traced_again):
    model, x = pk.adapt(tagged(tied())), X.double()
    dense, pruner = copy.deepcopy(model), pk.Pruner(model, None, x)
    assert widths(pruner) == {"0": 16, "1.qkv": 4, "2.qkv": 4} and type(model[1]) is Tied
    for name in names:
        event = (pk.Pruner(model, None, x) if traced_again else pruner).remove(name, [1])
    assert (event.macs, event.params) == pk.count(model, x)
    assert_equals_zeroed(model, dense, (x[:1, :5],))
    loaded = pk.load_state_dict(tied().double(), model.state_dict())
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    for other in (loaded, pickle.loads(pickle.dumps(model)), compiled, torch.export.export(model, (x,)).module()):
        assert_same(other(x), model(x))
    assert widths(pk.Pruner(loaded, None, x)) == widths(pk.Pruner(model, None, x))


def test_a_freed_block_takes_heads_from_the_models_own_input():
    model = pk.adapt(nn.Sequential(Tied()))
    assert widths(pk.Pruner(model, None, torch.randn(2, 5, 16))) == {"0.qkv": 4}


def test_a_resumed_run_has_the_dense_teacher_of_a_freed_block():
    model = pk.adapt(tied())
    pruner = pk.Pruner(model, None, X, distill=True)
    pruner.remove("1.qkv", [1])
    model(X)
    want, state = pruner.distillation_loss(X), pruner.state_dict()
    model = pk.load_state_dict(pk.adapt(tied()), model.state_dict())
    pruner = pk.Pruner(model, None, X, distill=True)
    pruner.load_state_dict(state)
    model(X)
    assert_same(pruner.distillation_loss(X), want)


def test_a_block_whose_file_was_edited_since_is_not_compiled_from_that_file(tmp_path):
    file, scope = tmp_path / "block.py", {"nn": nn, "__name__": "block"}
    file.write_text(inspect.getsource(Tied).replace("-0.5", "-1"))
    exec(compile(inspect.getsource(Tied), file, "exec"), scope)
    with pytest.warns(UserWarning, match="changed nothing"):
        pk.adapt(scope["Tied"]())


def test_einops_with_the_number_of_heads_as_an_attribute():
    def wiring(m, x):
        q, k, v = einops.rearrange(m.qkv(x), "b n (p h d) -> p b h n d", p=3, h=m.heads)
        return m.out(einops.rearrange(by_einsum(m, q, k, v), "b h n d -> b n (h d)"))

    def build():
        model = Wired(wiring, qkv=nn.Linear(6, 48), out=nn.Linear(16, 3))
        model.heads = 4
        return model

    assert prune_and_check(build, X)[1].heads == 2


def test_an_einops_layer_with_the_number_of_heads():
    def build():
        split = nn.Sequential(nn.Linear(6, 48), Rearrange("b n (p h d) -> p b h n d", p=3, h=4))
        join = nn.Sequential(Rearrange("b h n d -> b n (h d)"), nn.Linear(16, 3))
        return Wired(lambda m, x: m.join(by_einsum(m, *m.split(x))), split=split, join=join)

    model = copy.deepcopy(prune_and_check(build, X)[1])
    assert model.split[1].axes_lengths == {"p": 3, "h": 2}
    assert_same(pk.load_state_dict(build().double(), model.state_dict())(X.double()), model(X.double()))


@pytest.mark.parametrize("core", [by_matmul, fused])
def test_a_single_head_loses_channels_of_its_values(core):
    groups, model = prune_and_check(attention(core, split=lambda x: x[:, None]), torch.randn(2, 5, 6))
    assert "matrix product" in groups["q"].locked and model.v.out_features == 8


class Branching(Tied):
    def forward(self, x, other=False):
        count, tokens, width = x.shape
        if other:
            q, k, v = (y.view(count, tokens, -1, width // self.heads).transpose(1, 2) for y in self.qkv(x).chunk(3, -1))
        else:
            q, k, v = self.qkv(x).view(count, tokens, 3, self.heads, width // self.heads).permute(2, 0, 3, 1, 4)
        return self.project(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def test_a_length_that_an_unreached_branch_uses_too_is_not_freed():
    model = pk.adapt(nn.Sequential(nn.Linear(6, 16), Branching(), nn.Linear(16, 3)))
    pruner = pk.Pruner(model, None, X)
    assert "1.qkv" not in widths(pruner)
    pruner.remove("0", [1, 2])
    assert_same(model[1](model[0](X), other=True), model[1](model[0](X)), 1e-6)


@pytest.mark.parametrize("blocks", [False, True])
@pytest.mark.filterwarnings("ignore:blocks=True found no block")
def test_a_run_resumes_once_a_block_has_a_single_head(blocks):
    def pruner_for(model):
        return pk.Pruner(model, None, X, keep=pk.Channels(0.4), rounds=2, score="l2", blocks=blocks)

    dense = pk.adapt(tied())
    model = copy.deepcopy(dense)
    pruner = pruner_for(model)
    pruner.remove("1.qkv", [0, 1, 3])
    weights, state = copy.deepcopy(model.state_dict()), pruner.state_dict()
    for resize_first in (True, False, True):
        fresh = copy.deepcopy(dense)
        resumed = pruner_for(pk.load_state_dict(fresh, weights) if resize_first else fresh)
        pk.load_state_dict(fresh, weights)
        resumed.load_state_dict(state)
        state = resumed.state_dict()
    assert resumed.prune().removed == pruner.prune().removed
    assert_same(fresh(X), model(X))


def test_query_heads_go_and_the_key_that_they_share_stays():
    def wiring(m, x):
        keys = torch.cat([heads(m.k(x)), m.shared(x)[:, None].expand(-1, m.heads, -1, -1)], -1)
        queries = m.q(x).unflatten(-1, (m.heads, -1)).transpose(1, 2)
        return m.out(fused(m, queries, keys, m.v(x)[:, None].expand(-1, m.heads, -1, -1)).transpose(1, 2).flatten(2))

    def build():
        sizes = {"q": 24, "k": 16, "shared": 2, "v": 4}
        model = Wired(wiring, **{name: nn.Linear(6, size) for name, size in sizes.items()}, out=nn.Linear(16, 3))
        model.heads = 4
        return model

    groups, model = prune_and_check(build, torch.randn(2, 5, 6))
    assert (model.heads, model.k.out_features) == (2, 8) and "share it" in groups["shared"].locked


class Cached(nn.Module):
    """In eval mode it keeps what it derives from its table."""

    def __init__(self):
        super().__init__()
        self.inner, self.table = (
            attention(lambda m, q, k, v: (q @ k.mT + m.extra).softmax(-1) @ v)(),
            nn.Parameter(torch.randn(4, 5, 5)),
        )

    def train(self, mode=True):
        self.cache = None if mode else self.table * 2
        return super().train(mode)

    def forward(self, x):
        self.inner.extra = self.table * 2 if self.training else self.cache
        y = self.inner(x)
        self.inner.extra = None
        return y


def test_what_a_module_caches_for_eval_mode_is_derived_again():
    model, x = Cached().eval(), torch.randn(2, 5, 6)
    pk.Pruner(model, None, x).remove("inner.q", [1])
    assert not model.training and model.cache.shape == (3, 5, 5)
    assert_same(model(x), model.train()(x))


def in_a_module():
    def attend(m, x):
        q, k, v = m.qkv(x).unflatten(-1, (3, -1, SIZE)).permute(2, 0, 3, 1, 4)
        return by_matmul(m, q, k, v).transpose(1, 2).flatten(2)

    return Wired(lambda m, x: x + m.inner(x), inner=Wired(attend, qkv=nn.Linear(16, 48)))


def between_modules():
    layers = {name: nn.Linear(16, 16) for name in "qkv"}
    return Wired(lambda m, x: x + (m.q(x) @ m.k(x).mT).softmax(-1) @ m.v(x), **layers)


@pytest.mark.parametrize("branch", [in_a_module, between_modules])
def test_the_products_of_a_removed_block_are_not_counted(branch):
    model = nn.Sequential(nn.Linear(6, 16), branch(), nn.Linear(16, 3))
    pruner = pk.Pruner(model, None, X, blocks=True)
    for name in (next(group.name for group in pruner.groups if group.is_block), "0"):
        assert pruner.remove(name, [0]).macs == pk.count(model, X).macs


def test_a_pickled_block_is_refused_once_its_code_has_changed(monkeypatch):
    model = pk.adapt(tied())
    pk.Pruner(model, None, X).remove("1.qkv", [0])
    saved = pickle.dumps(model)
    monkeypatch.setitem(globals(), "Tied", Cached)
    with pytest.raises(pk.PruneError, match="source that it was pruned with"):
        pickle.loads(saved)
