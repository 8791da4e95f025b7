"""Operator rules: torch's own layers are covered, inexact groups have the right values, and no index is bad."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import Wired, assert_same, conv, images, locks, prune_and_check, widths
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import prunekit as pk
from prunekit.graph.tracing.sandbox import Deterministic

ACTIVATIONS = """CELU ELU GELU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid Mish RReLU ReLU ReLU6
    SELU SiLU Sigmoid Softplus Softshrink Softsign Tanh Tanhshrink Dropout Dropout2d AlphaDropout
    FeatureAlphaDropout""".split()
PER_CHANNEL = [
    *(getattr(nn, name)() for name in ACTIVATIONS),
    *(
        getattr(nn, name)(inplace=True)
        for name in ("CELU", "ELU", "Hardsigmoid", "Hardswish", "Mish", "ReLU6", "RReLU")
    ),
    *(kind(2) for kind in (nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveMaxPool2d, nn.AdaptiveAvgPool2d)),
    *(kind(1) for kind in (nn.ZeroPad2d, nn.ReflectionPad2d, nn.ReplicationPad2d, nn.CircularPad2d)),
    *(nn.Upsample(9, mode=mode) for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area")),
    *(nn.Threshold(0.1, 0), nn.LPPool2d(2, 2), nn.Softmax(-1), nn.LogSoftmax(2), nn.PReLU()),
]


def test_torchs_own_per_channel_layers_lock_nothing():
    model = nn.Sequential(conv(3, 4), *(part for layer in PER_CHANNEL for part in (layer, conv(4, 4))))
    assert list(locks(pk.Pruner(model, None, images()))) == [str(len(model) - 1)]


def channel_norm(m, x):
    x = x - x.mean(1, keepdim=True)
    return m.gain[:, None, None] * x / (x.pow(2).mean(1, keepdim=True) + 1e-6).sqrt()


def spatial_gate(m, x):
    return x * m.gate(torch.cat([x.max(1, keepdim=True)[0], x.mean(1, keepdim=True)], 1)).sigmoid()


def standardised(m, x):
    variance, mean = torch.var_mean(x, (1, 2, 3), correction=0, keepdim=True)
    return (x - mean) / variance.sqrt()


# Name: the wiring, and the factor by which its result grows when one of each pair of twins goes.
INEXACT = {
    "channel_norm": (channel_norm, 1),
    "spatial_gate": (spatial_gate, 1),
    "standardised": (standardised, 1),
    "l2": (lambda m, x: F.normalize(x), 2**0.5),
    "summed_squares": (lambda m, x: x / x.pow(2).sum(1, keepdim=True).sqrt(), 2**0.5),
    "layer_norm": (lambda m, x: m.layer(x.movedim(1, -1)).movedim(-1, 1), 1),
    "group_norm": (lambda m, x: m.group(x), 1),
    "layer_norm_function": (lambda m, x: F.layer_norm(x.movedim(1, -1), x.shape[1:2], m.gain).movedim(-1, 1), 1),
    "rms_norm_function": (lambda m, x: F.rms_norm(x.movedim(1, -1), x.shape[1:2], m.gain).movedim(-1, 1), 1),
    "group_norm_function": (lambda m, x: F.group_norm(x, 1, m.gain, m.gain), 1),
}


@pytest.mark.parametrize("name", INEXACT)
def test_an_inexact_group_loses_twins_as_if_they_were_zeroed(name):
    """Where every channel has a twin, half of them have the mean, variance and maximum of all."""
    wiring, growth = INEXACT[name]

    def build():
        parts = {"gain": nn.Parameter(torch.rand(4).repeat(2)), "layer": nn.LayerNorm(8), "group": nn.GroupNorm(1, 8)}
        used = {key: x for key, x in (parts | {"gate": conv(2, 1)}).items() if key in wiring.__code__.co_names}
        return Wired(lambda m, x: m.out(wiring(m, m.a(x))), a=conv(3, 8), out=conv(8, 2), **used)

    model, x = build().double(), images().double()
    for tensor in model.a.parameters():
        tensor.data[4:] = tensor.data[:4]
    zeroed = copy.deepcopy(model)
    zeroed.out.weight.data *= growth
    zeroed.out.weight.data[:, [0, 5, 6, 3]] = 0
    pruner = pk.Pruner(model, None, x)
    assert not pruner.groups[0].exact
    pruner.remove("a", [0, 5, 6, 3])
    assert_same(model(x), zeroed(x), 1e-9)
    assert_same(pk.load_state_dict(build().double(), model.state_dict())(x), model(x))


def test_a_statistic_excuses_no_other_fault():
    def model(wiring):
        return Wired(lambda m, x: m.out(wiring(m.a(x))), a=conv(3, 8), out=conv(8, 2))

    assert "differs" in locks(pk.Pruner(model(lambda x: F.normalize(x) / x.shape[1]), None, images()))["a"]
    faulty_gate = model(lambda x: x * x.mean(1, keepdim=True) * (x / x.shape[1]).mean((2, 3), keepdim=True))
    assert "differs" in locks(pk.Pruner(faulty_gate, None, images()))["a"]
    assert prune_and_check(lambda: model(lambda x: x * x.mean((2, 3), keepdim=True)), images())[0]["a"].exact


class Kernels(TorchDispatchMode):
    """Notes the errors that operators raise, below the analysis's own checks."""

    def __init__(self):
        super().__init__()
        self.errors = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        try:
            return func(*args, **(kwargs or {}))
        except (IndexError, RuntimeError) as error:
            self.errors.append(str(error))
            raise


INDEXING = {
    "index": lambda x, i: x[:, i],
    "index_select": lambda x, i: x.index_select(1, i),
    "gather": lambda x, i: x.gather(1, i.expand(len(x), -1)),
    "assignment": lambda x, i: x.index_put((i * 0, i), x.new_zeros(())),
    "index_fill": lambda x, i: x.index_fill(1, i, 0),
    "scatter": lambda x, i: x.scatter(1, i.expand(len(x), -1), 0),
    "embedding": lambda x, i: F.embedding(i, x.T).T,
    "targets": lambda x, i: x * F.nll_loss(x, i[-1].expand(len(x))),
}


@pytest.mark.parametrize("name", INDEXING)
def test_no_kernel_gets_an_index_out_of_range(name):
    model = Wired(
        lambda m, x: m.out(INDEXING[name](m.a(x), m.i)), a=nn.Linear(4, 8), i=torch.arange(8), out=nn.Linear(8, 2)
    )
    with Kernels() as kernels:
        assert not widths(pk.Pruner(model, None, torch.randn(2, 4)))
        with Deterministic(model), pytest.raises(IndexError, match="position 7 of a dimension that has 7"):
            INDEXING[name](torch.ones(2, 7), model.i)
    assert not [error for error in kernels.errors if "out of" in error]
