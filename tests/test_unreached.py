"""Attributes and tensors that the example does not use, and that another code path does."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import Wired, assert_same, conv, images, prune_and_check
from torch import nn

import prunekit as pk


class Halves(nn.Module):
    """All its widths are 8, so their values cannot tell which of them `c` is."""

    def __init__(self):
        super().__init__()
        self.c, self.enter, self.inner, self.leave = 8, conv(8, 16), conv(8, 8), conv(16, 8)

    def forward(self, x):
        a, b = self.enter(x).chunk(2, 1)
        return self.leave(torch.cat([a, self.inner(b)], 1))

    def forward_split(self, x):
        a, b = self.enter(x).split((self.c, self.c), 1)
        return self.leave(torch.cat([a, self.inner(b)], 1))


class Foldable(nn.Module):
    """It folds its shortcut into its kernel for deployment. Its stride equals its width by chance."""

    def __init__(self):
        super().__init__()
        self.in_channels, self.stride, self.conv = 8, 8, conv(8, 8)

    def forward(self, x):
        return self.conv(x) + x

    def folded(self, x):
        kernel = self.conv.weight + F.pad(torch.eye(self.in_channels)[..., None, None], (1, 1, 1, 1))
        return F.conv2d(x, kernel, self.conv.bias, self.stride // 8, 1)


def network():
    return nn.Sequential(conv(3, 8), Halves(), Foldable(), conv(8, 2))


def test_attributes_that_only_another_method_reads_follow():
    model, x = network(), images()
    pruner = pk.Pruner(model, None, x)
    for name, count in {"0": 1, "1.enter": 2, "1.inner": 3, "1.leave": 4}.items():
        pruner.remove(name, range(count))
    for each in (model, pk.load_state_dict(network(), model.state_dict())):
        assert (each[1].c, each[2].in_channels, each[2].stride) == (6, 4, 8)
        assert_same(each[3](each[2].folded(each[1].forward_split(each[0](x)))), model(x), 1e-5)


def test_an_attribute_that_the_forward_pass_computes_with_keeps_its_value():
    class Scaled(Foldable):
        def forward(self, x):
            return super().forward(x) * self.in_channels**-0.5

    model = prune_and_check(lambda: nn.Sequential(conv(3, 8), Scaled(), conv(8, 2)), images())[1]
    assert (model[1].conv.in_channels, model[1].in_channels) == (4, 8)


def masked():
    def embed(m, x, mask=None):
        return m.project(x) if mask is None else torch.where(mask, m.mask_token, m.project(x))

    embedding = Wired(embed, project=nn.Linear(5, 8), mask_token=nn.Parameter(torch.randn(1, 8)))
    return Wired(lambda m, *x: m.out(m.embed(*x)), embed=embedding, out=nn.Linear(8, 2))


X = torch.randn(4, 5, generator=torch.Generator().manual_seed(0))


def test_a_parameter_that_the_example_did_not_touch_is_cut_too():
    model, mask = masked(), torch.tensor([[True], [False], [True], [False]])
    dense = copy.deepcopy(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        event = pk.Pruner(model, None, X).remove("embed.project", [1, 6])
    dense.out.weight.data[:, [1, 6]] = 0
    assert event.params == pk.count(model, X).params
    assert_same(pk.load_state_dict(masked(), model.state_dict())(X, mask), dense(X, mask), 1e-6)


def test_one_that_could_belong_to_two_groups_is_named():
    layers = {"a": nn.Linear(5, 8), "b": nn.Linear(8, 8), "out": nn.Linear(8, 2)}
    model = Wired(lambda m, x: m.out(m.b(m.a(x))), token=nn.Parameter(torch.randn(8)), **layers)
    with pytest.warns(UserWarning, match="will keep their sizes: .?token"):
        pk.Pruner(model, None, X)


def test_an_unused_matrix_that_would_read_the_channels_is_named():
    model = masked()
    model.embed.projection = nn.Parameter(torch.randn(8, 3))
    with pytest.warns(UserWarning, match="will keep their sizes: .?embed.projection"):
        pk.Pruner(model, None, X)


def test_checkpoints_without_recorded_sizes_load_one_after_the_other():
    model, fresh, x = network(), network(), images()
    pruner = pk.Pruner(model, None, x)
    for left in (7, 6):
        pruner.remove("1.leave", [0])
        pk.load_state_dict(
            fresh, {key: value for key, value in model.state_dict().items() if "_size_v1_" not in key}, example=x
        )
        assert fresh[2].in_channels == left
