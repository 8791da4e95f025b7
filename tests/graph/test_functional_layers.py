"""Weights that the model's own code multiplies by: functional layers, modulated convs and stacked experts."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import Wired, assert_equals_zeroed, assert_same, conv, images, locks, prune_and_check, tagged, widths
from torch import nn

import prunekit as pk


def weight(*shape):
    return nn.Parameter(torch.randn(shape) / shape[-1] ** 0.5)


def between(function, after=12, **shapes):
    """A function of 8 channels and some weights, between two convs."""

    def build():
        middle = Wired(function, **{name: weight(*shape) for name, shape in shapes.items()})
        return nn.Sequential(conv(3, 8), middle, nn.Tanh(), conv(after, 2))

    return build


def by_pixel(function):
    return lambda m, x: function(m, x.movedim(1, -1)).movedim(-1, 1)


def modulated(m, x):
    style = F.linear(x.mean((2, 3)), m.affine) + 1
    kernel = m.weight * style[:, None, :, None, None]
    kernel = kernel * kernel.square().sum((2, 3, 4), keepdim=True).add(1e-8).rsqrt()
    y = F.conv2d(x.flatten(0, 1)[None], kernel.flatten(0, 1), padding=1, groups=len(x))
    return y.view(len(x), -1, *x.shape[2:])


def standardised(m, x):
    return F.conv2d(x, m.weight / (m.weight.std((1, 2, 3), keepdim=True) + 1e-5))


LAYERS = {
    "scaled_conv": between(lambda m, x: F.conv2d(x, m.weight * 0.1, m.bias * 2), weight=(12, 8, 3, 3), bias=(12,)),
    "grouped": between(lambda m, x: F.conv2d(x, m.weight, groups=2), weight=(12, 4, 3, 3)),
    "transposed": between(lambda m, x: F.conv_transpose2d(x, m.weight, stride=2), weight=(8, 12, 2, 2)),
    "linear": between(by_pixel(lambda m, x: F.linear(x, m.weight, m.bias)), weight=(12, 8), bias=(12,)),
    "matmul": between(by_pixel(lambda m, x: x @ m.weight), weight=(8, 12)),
    "einsum": between(lambda m, x: torch.einsum("oc,bchw->bohw", m.weight, x), weight=(12, 8)),
    "gain": between(lambda m, x: F.conv2d(x, m.weight * m.gain), weight=(12, 8, 1, 1), gain=(12, 1, 1, 1)),
    "low_rank_update": between(by_pixel(lambda m, x: x @ (m.weight + m.a @ m.b)), weight=(8, 12), a=(8, 2), b=(2, 12)),
    "modulated": between(modulated, weight=(12, 8, 3, 3), affine=(8, 8)),
    "standardised": between(standardised, weight=(12, 8, 3, 3)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_functional_layer_loses_inputs_and_outputs(name):
    groups, model = prune_and_check(LAYERS[name], images())
    assert (model[0].out_channels, model[3].in_channels) == (4, 6)
    assert groups["0"].exact == (name != "standardised") and groups["1"].exact


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: F.conv2d(x, m.weight, groups=x.shape[1]),
        lambda m, x: F.conv2d(x, x.new_ones(1, 1, 3, 3).expand(x.shape[1], -1, -1, -1), groups=x.shape[1]),
        lambda m, x: F.conv2d(x.flatten(0, 1)[:, None], x.new_ones(1, 1, 3, 3)).view(len(x), -1, 4, 4),
    ],
)
def test_channels_pass_through_a_functional_depthwise_conv(function):
    weights = {"weight": (8, 1, 3, 3)} if "weight" in function.__code__.co_names else {}
    assert prune_and_check(between(function, after=8, **weights), images())[1][3].in_channels == 4


def test_the_weights_of_a_layer_that_is_never_called():
    def build():
        layers = {"a": nn.Linear(5, 8), "b": nn.Linear(8, 12), "out": nn.Linear(12, 2)}
        return Wired(lambda m, x: m.out(F.linear(m.a(x).tanh(), m.b.weight, m.b.bias).tanh()), **layers)

    _, model = prune_and_check(build, torch.randn(3, 5))
    assert (model.b.in_features, model.b.out_features) == (4, 6)


def test_an_embedding_that_is_also_the_head():
    def build():
        layers = {"embed": nn.Embedding(20, 8), "mix": nn.Linear(8, 8)}
        return Wired(lambda m, x: F.linear(m.mix(m.embed(x)).tanh(), m.embed.weight), **layers)

    assert prune_and_check(build, torch.randint(20, (3, 5)))[1].embed.weight.shape == (20, 4)


def test_a_fixed_transform_is_not_pruned():
    model = Wired(lambda m, x: m.out(m.a(x) @ m.basis), a=nn.Linear(5, 8), basis=torch.randn(8, 6), out=nn.Linear(6, 2))
    assert "`basis`, which is not a Parameter" in locks(pk.Pruner(model, None, torch.randn(3, 5)))["a"]


def test_weights_that_share_memory_are_not_cut_apart():
    model = between(lambda m, x: F.conv2d(F.conv2d(x, m.a).tanh(), m.b), after=8, a=(8, 8, 1, 1), b=(8, 8, 1, 1))()
    model[1].b.data = model[1].a.data
    assert "share memory" in locks(pk.Pruner(model, None, images()))["0"]


def test_scores_equal_those_of_the_same_layer_as_a_module():
    functional = between(lambda m, x: F.conv2d(x, m.weight * 0.5), weight=(12, 8, 3, 3))()
    plain, x = copy.deepcopy(functional), images()
    plain[1] = nn.Conv2d(8, 12, 3, bias=False)
    plain[1].weight.data = functional[1].weight.data * 0.5
    scores = []
    for model in (functional, plain):
        with pk.Pruner(model, None, x, score="molchanov2019").scoring() as pruner:
            model(x).square().sum().backward()
        scores.append(pruner.scores())
    assert_same(*scores, 1e-4)


def test_a_block_of_functional_layers_goes_whole():
    def build():
        branch = Wired(lambda m, x: (x @ m.up).tanh() @ m.down, up=weight(8, 12), down=weight(12, 8))
        layers = {"a": nn.Linear(5, 8), "branch": branch, "out": nn.Linear(8, 2)}
        return Wired(lambda m, x: m.out((y := m.a(x)) + m.branch(y)), **layers)

    model, x = build(), torch.randn(3, 5)
    pruner = pk.Pruner(model, None, x, blocks=True)
    for name in ("branch.up", "branch (block)", "a"):
        with pruner.scoring():
            model(x).sum().backward()
        event = pruner.remove(name, [0])
        assert (event.macs, event.params) == pk.count(model, x)
    assert_same(pk.load_state_dict(build(), model.state_dict())(x), model(x))


class Frozen(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("scale", torch.linspace(1, 2, width))

    def forward(self, x):
        return x * self.scale[:, None, None]


class ConvWithNorm(nn.Conv2d):
    def __init__(self, inputs, norm, first):
        super().__init__(inputs, 8, 3, padding=1)
        self.norm, self.first = norm(inputs if first else 8), first

    def forward(self, x):
        return super().forward(self.norm(x)) if self.first else self.norm(super().forward(x)).relu()


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("norm", [nn.BatchNorm2d, Frozen, lambda width: nn.GroupNorm(1, width)])
def test_a_conv_that_owns_its_norm(norm, first):
    def build():
        return nn.Sequential(conv(3, 8), ConvWithNorm(8, norm, first), conv(8, 2))

    _, model = prune_and_check(build, images())
    assert model[1].weight.shape[:2] == (4, 4)


class Standardised(nn.Conv2d):
    def forward(self, x):
        mean, spread = self.weight.mean((1, 2, 3), keepdim=True), self.weight.std((1, 2, 3), correction=0, keepdim=True)
        return F.conv2d(x, (self.weight - mean) / (spread + 1e-9), self.bias)


class WithGain(nn.Conv2d):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.gain = nn.Parameter(torch.rand(sizes[1], 1, 1, 1) + 0.5)

    def forward(self, x):
        rows = self.weight.reshape(1, self.out_channels, -1)
        kernel = F.batch_norm(rows, None, None, self.gain.view(-1), training=True).reshape_as(self.weight)
        return F.conv2d(x, kernel, self.bias)


@pytest.mark.parametrize("kind", [Standardised, WithGain])
def test_the_inputs_of_a_conv_that_standardises_its_weight_are_inexact(kind):
    def build():
        return nn.Sequential(conv(3, 8), kind(8, 12, 3), conv(12, 2))

    groups, model = prune_and_check(build, images())
    assert (groups["0"].exact, groups["1"].exact, model[1].weight.shape[:2]) == (False, True, (6, 4))
    # Where each column has a twin, half of them have the mean and variance of all.
    model, x = build().double(), images().double()
    model[1].weight.data[:, 4:] = model[1].weight.data[:, :4]
    want = model[1:](model[0](x) * torch.tensor([0, 1, 1, 0, 1, 0, 0, 1]).view(8, 1, 1))
    pk.Pruner(model, None, x).remove("0", [0, 3, 5, 6])
    assert_same(model(x), want, 1e-9)


def looped(m, x, chosen, shares):
    result = torch.zeros_like(x)
    for expert in chosen.unique():
        rows, rank = torch.where(chosen == expert)
        gate, up = F.linear(x[rows], m.up[expert]).chunk(2, -1)
        result.index_add_(0, rows, F.linear(F.silu(gate) * up, m.down[expert]) * shares[rows, rank, None])
    return result


def gathered(m, x, chosen, shares):
    rows = x.repeat_interleave(2, 0)[..., None]
    gate, up = (m.up[chosen.flatten()] @ rows).chunk(2, 1)
    return ((m.down[chosen.flatten()] @ (F.silu(gate) * up)).view(len(x), 2, -1) * shares[..., None]).sum(1)


def dense(m, x, chosen, shares):
    gate, up = torch.einsum("tc,eic->eti", x, m.up).chunk(2, -1)
    every = torch.einsum("eti,eci->tec", F.silu(gate) * up, m.down)
    return (every * x.new_zeros(len(x), 6).scatter(1, chosen, shares)[..., None]).sum(1)


def grouped(m, x, chosen, shares):
    experts, order = chosen.flatten().sort()
    ends = experts.bincount(minlength=6).cumsum(0).int()
    gate, up = F.grouped_mm(x[order // 2], m.up.mT, offs=ends).chunk(2, -1)
    rows = F.grouped_mm(F.silu(gate) * up, m.down.mT, offs=ends) * shares.flatten()[order, None]
    return torch.zeros_like(x).index_add(0, order // 2, rows)


def mixture(experts):
    def wiring(m, x):
        x = m.embed(x)
        shares, chosen = F.linear(x, m.router).softmax(-1).topk(2)
        return m.out(x + m.experts(x, chosen, shares))

    def build():
        stacked = Wired(experts, up=weight(6, 48, 16), down=weight(6, 16, 24))
        return Wired(wiring, embed=nn.Linear(5, 16), router=weight(6, 16), experts=stacked, out=nn.Linear(16, 2))

    return build


@pytest.mark.parametrize("experts", [looped, gathered, dense])
def test_stacked_experts_shrink_also_where_no_token_went(experts):
    _, model = prune_and_check(mixture(experts), torch.randn(64, 5))
    assert model.experts.up.shape[1:] == (24, 8) and model.experts.down.shape[1:] == (8, 12)


def test_a_grouped_product_keeps_widths_that_its_kernel_takes():
    model, x = mixture(grouped)(), torch.randn(9, 5)
    pruner = pk.Pruner(model, None, x, keep=pk.Macs(0.4), rounds=1, round_to=1)
    with pytest.raises(pk.PruneError, match="multiple of 8"):
        pruner.remove("experts.up", [0])
    with pruner.scoring():
        model(x).square().sum().backward()
    event = pruner.prune()
    assert all(width % 8 == 0 for width in widths(pruner).values()) and event.macs == pk.count(model, x).macs
    want = model(x)
    model.experts.function = looped
    assert_same(model(x), want, 1e-5)


def test_experts_in_a_list_follow_their_inputs_though_no_token_reached_them():
    def wiring(m, x):
        x = m.embed(x)
        shares, chosen = m.router(x).softmax(-1).max(-1)
        y = torch.zeros_like(x)
        for number in chosen.unique().tolist():
            y[chosen == number] = m.experts[number](x[chosen == number]) * shares[chosen == number, None]
        return m.out(x + y)

    experts = nn.ModuleList(nn.Sequential(nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 8)) for _ in range(8))
    model = tagged(Wired(wiring, embed=nn.Linear(5, 8), router=nn.Linear(8, 8), experts=experts, out=nn.Linear(8, 2)))
    whole, x = copy.deepcopy(model), torch.randn(500, 5).double()
    pk.Pruner(model, None, x[:2]).remove("embed", [1, 4])
    assert {(expert[0].in_features, expert[2].out_features) for expert in experts} == {(6, 6)}
    assert_equals_zeroed(model, whole, (x,))


def listed_experts():
    """Each expert is called, also the last, which gets no token."""

    def wiring(m, x):
        x = m.embed(x)
        shares, chosen = (m.router(x) - 50 * torch.eye(4)[3]).softmax(-1).topk(2)
        y = torch.zeros_like(x)
        for number, expert in enumerate(m.experts):
            rows, rank = torch.where(chosen == number)
            y[rows] += expert(x[rows]) * shares[rows, rank, None]
        return m.out(x + y)

    experts = nn.ModuleList(nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 8)) for _ in range(4))
    return Wired(wiring, embed=nn.Linear(5, 8), router=nn.Linear(8, 4), experts=experts, out=nn.Linear(8, 2))


@pytest.mark.parametrize("build", [listed_experts, mixture(looped)])
@pytest.mark.filterwarnings("error:.*failed and was undone", "ignore:Repair refits")
def test_a_mixture_is_distilled_and_reconstructed(build):
    model, x = build(), torch.randn(256, 5)
    with pk.Pruner(model, None, x[:8], distill=True) as pruner:
        pruner.remove("embed", [0])
        for rows in (x, x[:1]):
            model(rows)
            assert pruner.distillation_loss(rows).isfinite()
    want = model(x)
    cut = copy.deepcopy(model)
    pk.prune_once(model, x[:8], torch.randn(8, 128, 5).unbind(), keep=pk.Params(0.8), refine=2)
    pk.Pruner(cut, None, x[:8], keep=pk.Params(0.8), rounds=1, score="l2").prune()
    assert F.mse_loss(model(x), want) < F.mse_loss(cut(x), want)


def test_the_embedding_before_a_cosine_head():
    def build():
        return Wired(
            lambda m, x: F.linear(F.normalize(m.a(x)), F.normalize(m.centres)),
            a=nn.Linear(5, 12),
            centres=weight(7, 12),
        )

    assert prune_and_check(build, torch.randn(3, 5))[1].centres.shape == (7, 6)
