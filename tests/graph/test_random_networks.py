"""Networks composed at random from the wirings, pruned for several rounds against the zeroed oracle."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Wired, assert_equals_zeroed, assert_same, block, conv, tagged
from torch import nn

import prunekit as pk

SIZE = 4


def halves(function):
    return lambda m, x: function(m, x, *m.a(x).chunk(2, 1))


def tied(c, w):
    first, second = conv(c, w), conv(c, w, dilation=2, padding=2)
    second.weight = first.weight
    return Wired(lambda m, x: torch.cat([m.a(x), m.b(x)], 1), a=first, b=second), 2 * w


def shuffled(m, x):
    return m.a(x).unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


def recurrent(m, x):
    return m.a(x.flatten(2).transpose(1, 2))[0].transpose(1, 2).unflatten(2, (SIZE, SIZE))


# Each takes the channels coming in and a width, and gives a module and the channels going out.
WIRINGS = {
    "plain": lambda c, w: (block(c, w), w),
    "residual": lambda c, w: (Wired(lambda m, x: x + m.b(m.a(x)), a=block(c, w), b=conv(w, c)), c),
    "dense": lambda c, w: (Wired(lambda m, x: torch.cat([x, m.a(x)], 1), a=block(c, w)), c + w),
    "frozen": lambda c, w: (Wired(lambda m, x: torch.cat([m.a(x), x], 1), a=block(c, w).requires_grad_(False)), c + w),
    "doubled": lambda c, w: (Wired(lambda m, x: torch.cat([x, x.tanh()], 1)), 2 * c),
    "depthwise": lambda c, w: (block(c, 2 * c, groups=c), 2 * c),
    "grouped": lambda c, w: (nn.Sequential(block(c, 2 * w), block(2 * w, 2 * w, groups=2)), 2 * w),
    "transposed": lambda c, w: (nn.Sequential(nn.ConvTranspose2d(c, w, 2, 2), nn.AvgPool2d(2), nn.PReLU(w)), w),
    "glu": lambda c, w: (nn.Sequential(conv(c, 2 * w), nn.GLU(1)), w),
    "film": lambda c, w: (Wired(halves(lambda m, x, scale, shift: x * scale.tanh() + shift), a=conv(c, 2 * c, 1)), c),
    "cross_stage": lambda c, w: (
        Wired(halves(lambda m, x, p, q: torch.cat([p, q, q + m.b(q)], 1)), a=block(c, 2 * w), b=block(w, w)),
        3 * w,
    ),
    "pixel_shuffle": lambda c, w: (nn.Sequential(conv(c, 4 * w), nn.PixelShuffle(2), nn.MaxPool2d(2)), w),
    "shuffle": lambda c, w: (Wired(shuffled, a=block(c, 2 * w)), 2 * w),
    "mask": lambda c, w: (Wired(lambda m, x: x * m.a(x).sigmoid(), a=conv(c, 1)), c),
    "excite": lambda c, w: (
        Wired(
            lambda m, x: x * m.b(m.a(x.mean((2, 3)))).sigmoid()[..., None, None], a=nn.Linear(c, w), b=nn.Linear(w, c)
        ),
        c,
    ),
    "linear_map": lambda c, w: (
        Wired(lambda m, x: m.a(x.flatten(1)).view(len(x), -1, SIZE, SIZE), a=nn.Linear(c * SIZE**2, w * SIZE**2)),
        w,
    ),
    "twice": lambda c, w: (Wired(lambda m, x: m.a(m.a(x)), a=block(c, c)), c),
    "tied": tied,
    "layer_scale": lambda c, w: (Wired(lambda m, x: x * m.scale, scale=nn.Parameter(torch.ones(c, 1, 1))), c),
    "recurrent": lambda c, w: (Wired(recurrent, a=nn.GRU(c, w, batch_first=True, bidirectional=True)), 2 * w),
    "dropout": lambda c, w: (nn.Dropout2d(), c),
    "fixed_view": lambda c, w: (Wired(lambda m, x: x.reshape(-1, c, SIZE, SIZE)), c),
    "softmax": lambda c, w: (Wired(lambda m, x: F.softmax(x, 1)), c),
    "flip": lambda c, w: (Wired(lambda m, x: x + x.flip(1)), c),
}


def compose(choices):
    layers, channels = [], 3
    for name, width in choices:
        layer, channels = WIRINGS[name](channels, width)
        layers.append(layer)
    return nn.Sequential(*layers, block(channels, 4), conv(4, 2))


@settings(max_examples=25)
@pytest.mark.filterwarnings("ignore:Repair refits")
@given(
    st.lists(st.tuples(st.sampled_from(sorted(WIRINGS)), st.integers(2, 6)), min_size=2, max_size=6),
    st.sampled_from(["random", "taylor", "l1"]),
    st.integers(0, 1000),
)
def test_no_random_network_is_pruned_wrongly(choices, score, seed):
    torch.manual_seed(seed)
    model, x = tagged(compose(choices)), torch.randn(3, 3, SIZE, SIZE, dtype=torch.float64)
    model.eval()
    dense = copy.deepcopy(model)
    with pk.Pruner(model, None, x, units=3, score=score, repair=False) as pruner:
        for _ in range(4):
            if not pruner.done:
                model(x).square().sum().backward()
                event = pruner.prune_every(1)
                assert_equals_zeroed(model, dense, (x,))
                assert event is None or (event.macs, event.params) == pk.count(model, x)
    assert pruner.history
    repaired = copy.deepcopy(dense)
    with pk.Pruner(repaired, None, x, units=4, repair=[None, True][seed % 2]) as pruner:
        repaired(x).square().sum().backward()
        pruner.prune()
    assert repaired(x).isfinite().all()
    assert_same(pk.load_state_dict(compose(choices).double().eval(), model.state_dict())(x), model(x))
    model.train()(x).sum().backward()
