"""Each wiring is pruned against the zeroed oracle, and has just the groups that it should."""

import warnings

import pytest
import torch
import torch.nn.functional as F
import torch_pruning as tp
from support import Residual, Wired, assert_same, block, conv, images, locks, prune_and_check, widths
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint

import prunekit as pk


def between(function, before=8, after=8, **parts):
    """A conv, the wiring under test, and a conv."""
    return lambda: Wired(
        lambda m, x: m.out(function(m, m.a(x))),
        a=conv(3, before),
        **{name: make() for name, make in parts.items()},
        out=conv(after, 2),
    )


def shuffle(m, x):
    n, c, h, w = x.shape
    return x.view(n, 2, c // 2, h, w).transpose(1, 2).reshape(n, c, h, w)


def film(m, x):
    scale, shift = m.film(x.mean((2, 3)))[:, :, None, None].chunk(2, 1)
    return m.b(x) * (1 + scale) + shift


def swiglu(m, x):
    value, gate = x.chunk(2, 1)
    return value * F.silu(gate)


def cross_stage(m, x):
    parts = list(x.chunk(2, 1))
    parts.append(parts[-1] + m.c(m.b(parts[-1])))
    return torch.cat(parts, 1)


def with_tokens(m, x):
    tokens = torch.cat([m.token.expand(len(x), -1, -1), x.flatten(2).transpose(1, 2)], 1) + m.table[:, :37]
    return tokens.transpose(1, 2)[..., None]


def written_into(m, x):
    wide = x.new_zeros(len(x), 2 * x.shape[1], 6, 6)
    wide[:, : x.shape[1]] = x
    wide[:, x.shape[1] :] = x.tanh()
    return wide


def without_gradients(m, x):
    with torch.no_grad():
        side = m.b(x)
    return torch.cat([x.detach(), side], 1)


def split_attention(m, x):
    x = x.view(len(x), 2, -1, 6, 6)
    weights = m.b(x.sum(1).mean((2, 3), keepdim=True)).view(len(x), 2, -1, 1, 1).softmax(1)
    return (x * weights).sum(1)


def written_in_thirds(m, x):
    wide, start = x.new_zeros(len(x), x.shape[1] + m.b.out_channels + m.c.out_channels, 6, 6), 0
    for part in (x, m.b(x), m.c(x)):
        wide[:, start : start + part.shape[1]] = part
        start += part.shape[1]
    return wide


def written_through_an_old_view(m, x):
    y = x.new_zeros(x.shape)
    rows = y.permute(0, 2, 3, 1)
    y += x
    return m.b(rows).permute(0, 3, 1, 2)


def only_logged(m, x):
    m.logged = x.softmax(1)[:, 0].sum().item(), m.a.weight.norm().item()
    return x


def filtered(m, x):
    spectrum = torch.view_as_real(torch.fft.rfft2(x)) * m.p
    return torch.fft.irfft2(torch.view_as_complex(spectrum))


def routed(m, x):
    rows = x.permute(0, 2, 3, 1)
    result, chosen = torch.zeros_like(rows), rows.new_ones(rows.shape[:3], dtype=torch.bool).tril()
    result[chosen] = m.b(rows[chosen])
    return result.permute(0, 3, 1, 2)


def warped(m, x):
    return F.grid_sample(x, m.b(x).permute(0, 2, 3, 1).tanh(), align_corners=False)


def parameter(*shape):
    return lambda: nn.Parameter(torch.randn(shape))


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].sigmoid()


# Name: the model, and each open group's width and channels a unit.
OPEN = {
    "residual": (Residual, {"stem.0": (8, 1), "inner.0": (6, 1), "wide.0": (12, 1)}),
    "instance_norm": (between(lambda m, x: m.n(x), n=lambda: nn.InstanceNorm2d(8)), {"a": (8, 1)}),
    "affine_instance_norm": (
        between(lambda m, x: m.n(x), n=lambda: nn.InstanceNorm2d(8, affine=True, track_running_stats=True)),
        {"a": (8, 1)},
    ),
    "group_norm": (between(lambda m, x: m.n(x), n=lambda: nn.GroupNorm(2, 8)), {"a": (4, 2)}),
    "prelu": (between(lambda m, x: m.q(m.p(x)), p=lambda: nn.PReLU(8), q=nn.PReLU), {"a": (8, 1)}),
    "grouped": (between(lambda m, x: m.b(x), 8, 12, b=lambda: conv(8, 12, groups=2)), {"a": (4, 2), "b": (6, 2)}),
    "depthwise_x3": (between(lambda m, x: m.b(x), 4, 12, b=lambda: conv(4, 12, groups=4)), {"a": (4, 1)}),
    "reducing_groups": (between(lambda m, x: m.b(x), 8, 4, b=lambda: conv(8, 4, groups=4)), {"a": (4, 2)}),
    "transposed": (
        between(lambda m, x: m.b(x), 8, 6, b=lambda: nn.ConvTranspose2d(8, 6, 2, 2)),
        {"a": (8, 1), "b": (6, 1)},
    ),
    "grouped_transposed": (
        between(lambda m, x: m.b(x), 8, 12, b=lambda: nn.ConvTranspose2d(8, 12, 2, groups=2)),
        {"a": (4, 2), "b": (6, 2)},
    ),
    "depthwise_transposed": (
        between(lambda m, x: m.b(x), 4, 8, b=lambda: nn.ConvTranspose2d(4, 8, 2, groups=4)),
        {"a": (4, 1)},
    ),
    "one_and_three_dimensions": (
        between(
            lambda m, x: m.c(m.b(x.flatten(2)).view(len(x), -1, 3, 2, 6)).flatten(2, 3),
            b=lambda: nn.Conv1d(8, 6, 1),
            c=lambda: nn.Conv3d(6, 8, 1),
        ),
        {"a": (8, 1), "b": (6, 1), "c": (8, 1)},
    ),
    "squeeze_excite": (
        between(
            lambda m, x: x * m.c(m.b(x.mean((-2, -1))).relu_()).sigmoid()[:, :, None, None],
            b=lambda: nn.Linear(8, 4),
            c=lambda: nn.Linear(4, 8),
        ),
        {"a": (8, 1), "b": (4, 1)},
    ),
    "channels_last_linear": (
        between(lambda m, x: m.b(x.permute(0, 2, 3, 1)).relu_().permute(0, 3, 1, 2), b=lambda: nn.Linear(8, 8)),
        {"a": (8, 1), "b": (8, 1)},
    ),
    "sum_of_concatenations": (
        between(lambda m, x: x + torch.cat([m.b(x), m.c(x)], 1), b=lambda: conv(8, 2), c=lambda: conv(8, 6)),
        {"a#0": (2, 1), "a#1": (6, 1)},
    ),
    "batch_concatenation": (between(lambda m, x: torch.cat([x, m.b(x)]), b=lambda: conv(8, 8)), {"a": (8, 1)}),
    "swiglu": (between(swiglu, 12, 6), {"a": (6, 2)}),
    "halves_by_slicing": (
        between(lambda m, x: x[:, : x.shape[1] // 2] * x[:, x.shape[1] // 2 :], 12, 6),
        {"a": (6, 2)},
    ),
    "every_other": (between(lambda m, x: x[:, ::2] * x[:, 1::2], 12, 6), {"a": (6, 2)}),
    "film": (between(film, 8, 6, film=lambda: nn.Linear(8, 12), b=lambda: conv(8, 6)), {"a": (8, 1), "film": (6, 2)}),
    "cross_stage": (
        between(cross_stage, 12, 18, b=lambda: block(6, 4), c=lambda: block(4, 6)),
        {"a": (6, 2), "b.0": (4, 1)},
    ),
    "split_attention": (between(split_attention, 12, 6, b=lambda: conv(6, 12, 1)), {"a": (6, 2)}),
    "shuffle": (between(shuffle), {"a": (4, 2)}),
    "shuffle_layer": (between(lambda m, x: m.s(x), s=lambda: nn.ChannelShuffle(2)), {"a": (4, 2)}),
    "pixel_shuffle": (between(lambda m, x: F.pixel_shuffle(x, 2), 16, 4), {"a": (4, 4)}),
    "pixel_unshuffle": (between(lambda m, x: F.pixel_unshuffle(x, 2), 4, 16), {"a": (4, 1)}),
    "linear_into_map": (
        between(
            lambda m, x: F.interpolate(m.b(x.flatten(1)).view(len(x), -1, 3, 3), 6), 8, 4, b=lambda: nn.Linear(288, 36)
        ),
        {"a": (8, 1), "b": (4, 9)},
    ),
    "broadcast_mask": (between(lambda m, x: x * m.b(x).sigmoid().expand_as(x), b=lambda: conv(8, 1)), {"a": (8, 1)}),
    "spatial_parameter": (between(lambda m, x: x + m.p, p=parameter(1, 1, 6, 6)), {"a": (8, 1)}),
    "layer_scale": (
        between(lambda m, x: x * m.p.view(1, -1, 1, 1) * m.q, p=parameter(8), q=parameter()),
        {"a": (8, 1)},
    ),
    "token_and_table": (between(with_tokens, token=parameter(1, 1, 8), table=parameter(1, 50, 8)), {"a": (8, 1)}),
    "buffer": (between(lambda m, x: x - m.mean, mean=lambda: torch.linspace(0, 1, 8).view(8, 1, 1)), {"a": (8, 1)}),
    "routing": (between(routed, b=lambda: nn.Linear(8, 8)), {"a": (8, 1)}),
    "warping": (between(warped, b=lambda: conv(8, 2)), {"a": (8, 1)}),
    "assignment": (between(written_into, 8, 16), {"a": (8, 1)}),
    "assignment_in_thirds": (
        between(written_in_thirds, 8, 24, b=lambda: conv(8, 8), c=lambda: conv(8, 8)),
        {"a": (8, 1), "b": (8, 1), "c": (8, 1)},
    ),
    "old_view": (between(written_through_an_old_view, b=lambda: nn.Linear(8, 8)), {"a": (8, 1), "b": (8, 1)}),
    "only_logged": (between(only_logged), {"a": (8, 1)}),
    "spectrum": (between(filtered, p=parameter(8, 6, 4, 1)), {"a": (8, 1)}),
    "number_from_tensor": (between(lambda m, x: x * x.new_full((1,), m.p[0]), p=lambda: torch.ones(2)), {"a": (8, 1)}),
    "functional_norm": (between(lambda m, x: F.instance_norm(x, weight=m.p), p=parameter(8)), {"a": (8, 1)}),
    "picked_positions": (between(lambda m, x: x[:, :, [0, 2], [1, 1]][..., None]), {"a": (8, 1)}),
    "patches": (between(lambda m, x: F.unfold(x, 2, stride=2).unflatten(2, (3, 3)), 4, 16), {"a": (4, 1)}),
    "mixing_columns": (between(lambda m, x: x.mT @ m.p, p=parameter(6, 6)), {"a": (8, 1)}),
    "no_grad_and_detach": (between(without_gradients, 8, 12, b=lambda: conv(8, 4)), {"a": (8, 1), "b": (4, 1)}),
    "called_twice": (between(lambda m, x: m.b(m.b(x).tanh()), b=lambda: conv(8, 8)), {"a": (8, 1)}),
    "direct_forward": (between(lambda m, x: m.b.forward(x), b=lambda: conv(8, 8)), {"a": (8, 1), "b": (8, 1)}),
    "keyword_call": (between(lambda m, x: m.b(input=x), b=lambda: conv(8, 8)), {"a": (8, 1), "b": (8, 1)}),
    "dropped_result": (between(lambda m, x: [m.b(x), x][1], b=lambda: conv(8, 8)), {"a": (8, 1)}),
    "checkpoint": (
        between(lambda m, x: checkpoint(m.b, x, use_reentrant=True), b=lambda: block(8, 8)),
        {"a": (8, 1), "b.0": (8, 1)},
    ),
    "custom_function": (between(lambda m, x: Swish.apply(x)), {"a": (8, 1)}),
    "dropouts": (
        between(lambda m, x: F.dropout2d(F.rrelu(F.dropout(x, 0.5, m.training)), 0.5, m.training)),
        {"a": (8, 1)},
    ),
    "padding_and_pooling": (
        between(lambda m, x: F.max_pool2d(F.pad(F.pad(x, [1] * 4), [1] * 4, "reflect"), 2)),
        {"a": (8, 1)},
    ),
    "mixing_positions": (
        between(lambda m, x: (x.flatten(2) @ m.p).view_as(x), p=parameter(36, 36)),
        {"a": (8, 1)},
    ),
}


@pytest.mark.parametrize("name", OPEN)
def test_open_wiring(name):
    build, expected = OPEN[name]
    groups, pruned = prune_and_check(build, images())
    assert {n: (g.width, g.channels_per_unit) for n, g in groups.items() if not g.locked} == expected
    assert pk.count(pruned, images().double()).params < pk.count(build(), images()).params


def plain_state():
    model = between(lambda m, x: x * m.scale.mul_(0.5))()
    model.scale = torch.rand(8, 1, 1)
    return model


class Halves(nn.Module):
    def forward(self, first, second):
        return first + second

    def right_inverse(self, weight):
        return weight / 2, weight / 2


def computed_weight():
    model = between(lambda m, x: x)()
    parametrize.register_parametrization(model.a, "weight", Halves())
    return model


def tied_through_data():
    model = between(lambda m, x: m.b(x) + m.c(x), b=lambda: conv(8, 8), c=lambda: conv(8, 8))()
    model.c.weight.data = model.b.weight.data
    return model


# Name: the model, and words of the reason for which `a` is locked.
LOCKED = {
    "fixed_view": (between(lambda m, x: x.reshape(-1, 8, 6, 6)), "x.reshape(-1, 8, 6, 6)"),
    "fixed_split": (between(lambda m, x: torch.cat(x.split([3, 5], 1)[::-1], 1)), "x.split([3, 5], 1)"),
    "softmax": (between(lambda m, x: x.softmax(1)), "(softmax)"),
    "returned_statistic": (
        lambda: Wired(lambda m, x: (m.b(y := m.a(x)), y.mean()), a=conv(3, 8), b=conv(8, 2)),
        "output",
    ),
    "no_rule": (between(lambda m, x: torch.cdist(x, x)), "`_cdist_forward`, for which there is no rule"),
    "indexed": (between(lambda m, x: x[:, m.order], order=lambda: torch.randperm(8)), "x[:, m.order]"),
    "roll": (between(lambda m, x: x.roll(1, 1)), "x.roll(1, 1)"),
    "scale_by_width": (between(lambda m, x: x / x.shape[1]), "computes with its width"),
    "faint_scale_by_width": (between(lambda m, x: x + 1e-6 * x / x.shape[1]), "differs from what zeroing"),
    "zero_gate": (between(lambda m, x: x + m.p * x / x.shape[1], p=lambda: nn.Parameter(torch.zeros(()))), "differs"),
    "only_in_training": (between(lambda m, x: x / x.shape[1] if m.training else x), "differs"),
    "local_response": (between(lambda m, x: F.local_response_norm(x, 3)), "pk.register"),
    "fixed_kernel": (between(lambda m, x: F.conv2d(x, torch.ones(8, 8, 1, 1))), "F.conv2d(x, torch.ones"),
    "plain_state": (plain_state, "register_buffer"),
    "computed_weight": (computed_weight, "`a.weight` is computed"),
    "tied_through_data": (tied_through_data, "share memory"),
    "also_an_output": (lambda: Wired(lambda m, x: (y := m.a(x), m.out(y)), a=conv(3, 8), out=conv(8, 2)), "output"),
    "output_through_softmax": (lambda: Wired(lambda m, x: m.a(x).softmax(1), a=conv(3, 8)), "is an output"),
    "added_to_input": (lambda: Wired(lambda m, x: m.out(x + m.a(x)), a=conv(3, 3), out=conv(3, 2)), "input"),
}


@pytest.mark.parametrize("name", LOCKED)
def test_locked_wiring_says_why(name):
    build, words = LOCKED[name]
    reasons = [reason for group, reason in locks(pk.Pruner(build(), None, images())).items() if group[0] == "a"]
    assert reasons and all(words in reason for reason in reasons)


def test_only_the_faulty_group_is_locked():
    def wiring(m, x):
        for number, layer in enumerate(m.layers):
            x = layer(x).roll(1, 1) if number in (2, 5) else layer(x)
        return x

    def build():
        return Wired(wiring, layers=nn.ModuleList(block(3 if n == 0 else 6, 6) for n in range(8)))

    groups, _ = prune_and_check(build, images())
    assert [name for name, group in groups.items() if group.locked] == ["layers.2.0", "layers.5.0", "layers.7.0"]


def test_a_group_that_fails_only_at_one_channel_gets_a_floor():
    model = Wired(lambda m, x: m.out(m.a(x).mean((2, 3), keepdim=True).squeeze()), a=conv(3, 6), out=nn.Linear(6, 2))
    pruner = pk.Pruner(model, None, images(), score="l1")
    while not pruner.done:
        pruner.prune()
    assert widths(pruner) == {"a": 2}
    assert model(images()).shape == (4, 2)


def test_tied_weights_stay_tied():
    def build():
        parts = {
            "a": block(3, 6),
            "b": conv(6, 8),
            "c": conv(6, 8, dilation=2, padding=2),
            "p": conv(8, 2),
            "q": conv(8, 2),
        }
        parts["c"].weight = parts["b"].weight
        return Wired(lambda m, x: {"p": m.p(m.b(y := m.a(x))), "rest": [None, m.q(m.c(y))]}, **parts)

    _, model = prune_and_check(build, images())
    assert model.b.weight is model.c.weight
    assert model.b.weight.shape[:2] == (4, 3)


def test_a_sparse_adjacency_passes_channels_on():
    def build():
        return Wired(lambda m, x, edges: m.out(torch.sparse.mm(edges, m.a(x))), a=nn.Linear(4, 8), out=nn.Linear(8, 2))

    assert prune_and_check(build, torch.randn(6, 4), torch.eye(6).to_sparse())[1].a.out_features == 4


def test_a_training_only_head_follows():
    def wiring(m, x):
        y = m.a(x)
        return (m.out(y), m.aux(m.side(y))) if m.training else m.out(y)

    _, model = prune_and_check(
        lambda: Wired(wiring, a=block(3, 8), side=block(8, 4), aux=conv(4, 2), out=conv(8, 2)), images()
    )
    assert model.side[0].weight.shape[:2] == (2, 4)


@pytest.mark.parametrize("kind", ["grouped", "depthwise"])
def test_a_conv_cut_to_the_floor_keeps_its_kind(kind):
    build = between(lambda m, x: m.b(x), 8, 16, b=lambda: conv(8, 16, groups=4 if kind == "grouped" else 8))
    model = build()
    pk.Pruner(model, None, images()).remove("a", [0] if kind == "grouped" else range(7))
    again = pk.Pruner(model, None, images(), score="l1")
    while not again.done:
        again.prune()
    x = images()
    assert model.b.groups == (4 if kind == "grouped" else 1)
    assert_same(pk.load_state_dict(build(), model.state_dict())(x), model(x))


def old_weight_norm(layer):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        return nn.utils.weight_norm(layer)


WRAPPERS = {
    "weight_norm": parametrizations.weight_norm,
    "whole_weight_norm": lambda layer: parametrizations.weight_norm(layer, dim=None),
    "old_weight_norm": old_weight_norm,
    "mask": lambda layer: prune.random_unstructured(layer, "weight", 0.3),
    "spectral_norm": parametrizations.spectral_norm,
    "old_spectral_norm": nn.utils.spectral_norm,
}


@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.parametrize("layer", [nn.Conv2d, nn.ConvTranspose2d])
def test_wrapped_weights(name, layer):
    build = between(lambda m, x: m.b(x), 8, 6, b=lambda: WRAPPERS[name](layer(8, 6, 3)))
    model, x = build(), images()
    for _ in range(30):
        model(x)
    weight = model.eval().b.weight.detach().clone()
    pruner = pk.Pruner(model, None, x)
    pruner.remove("a", [0, 5])
    pruner.remove("b", [1])
    rows, columns = [0, 2, 3, 4, 5], [1, 2, 3, 4, 6, 7]
    want = weight[rows][:, columns] if layer is nn.Conv2d else weight[columns][:, rows]
    if "spectral" in name:
        want = want / torch.linalg.matrix_norm(want.movedim(int(layer is not nn.Conv2d), 0).flatten(1), 2)
    assert_same(model.b.weight, want, 1e-2 if "spectral" in name else 1e-6)
    assert_same(pk.load_state_dict(build().eval(), model.state_dict())(x), model(x), 1e-6)
    model.train()(x).sum().backward()


def test_groups_agree_with_torch_prunings_own_enumeration():
    torchvision = pytest.importorskip("torchvision")
    model, x = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [2, 1, 1, 1], 10), images(2, size=32)
    pruner = pk.Pruner(model, None, x)
    graph = tp.DependencyGraph().build_dependency(model, (x,))
    names = {module: name for name, module in model.named_modules()}
    theirs = {
        frozenset(names[d.target.module] for d, _ in g if d.target.module in names) for g in graph.get_all_groups()
    }
    ours = {frozenset(axis.layer for axis in group.axes) for group in pruner.engine.submodel.graph.groups}
    assert ours == theirs
