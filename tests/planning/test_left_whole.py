"""What planning leaves whole: the colours around a fixed transform, and the types of layer in `ignore`."""

import pytest
import torch
import torch.nn.functional as F
from support import Wired, images
from torch import nn

import prunekit as pk


def mean_shift(colours=3, frozen=True, diagonal=True):
    conv = nn.Conv2d(colours, colours, 1).requires_grad_(not frozen)
    if diagonal:
        conv.weight.data = torch.eye(colours)[..., None, None]
    return conv


def edsr(colours=3, **kind):
    body = nn.Conv2d(colours, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 4 * colours, 3, padding=1), nn.PixelShuffle(2)
    return nn.Sequential(mean_shift(colours, **kind), *body, mean_shift(colours, **kind))


def narrowest(model, x, **options):
    pruner = pk.Pruner(model, None, x, score="l2", **options)
    while not pruner.done:
        pruner.prune()
    return {group.name: group.width for group in pruner.groups}


@pytest.mark.parametrize("kind", [{}, {"frozen": False}, {"diagonal": False}, {"colours": 13}])
def test_planning_keeps_the_colours(kind):
    colours = kind.get("colours", 3)
    assert narrowest(edsr(**kind), images(2, colours)) == {"0": colours, "1": 1, "3": colours, "5": colours}


def test_a_functional_transform_counts_too():
    def forward(m, x):
        return m.tail(m.head(F.conv2d(x, m.yuv)).relu())

    yuv = nn.Parameter(torch.randn(3, 3, 1, 1), requires_grad=False)
    widths = narrowest(Wired(forward, yuv=yuv, head=nn.Conv2d(3, 8, 1), tail=nn.Conv2d(8, 2, 1)), images())
    assert sorted(widths.values()) == [1, 2, 3]


@pytest.mark.parametrize("kind", [{"frozen": False, "diagonal": False}, {"colours": 6, "diagonal": False}])
def test_other_square_layers_shrink(kind):
    assert narrowest(edsr(**kind), images(2, kind.get("colours", 3)))["0"] == 1


@pytest.mark.parametrize(("width", "kept"), [(3, 3), (4, 1)])
def test_a_frozen_linear_layer_counts_only_with_three_channels(width, kept):
    model = nn.Sequential(nn.Linear(width, width).requires_grad_(False), nn.Linear(width, 2))
    assert narrowest(model, torch.randn(2, width))["0"] == kept


def test_the_colours_survive_prune_once_and_a_resume():
    model = edsr()
    first = pk.prune_once(model, images(), [images(64)], keep=pk.Macs(0.3), rounds=1, refine=0, min_channels=0.1)
    second = pk.Pruner(model, None, images())
    second.load_state_dict(first.state_dict())
    assert model[0].out_channels == model[5].in_channels == 3 and "kept: a fixed transform" in second.summary()


def test_the_user_can_remove_a_colour_anyway():
    assert narrowest(edsr(), images(), min_channels={"0": 2})["0"] == 2
    pruner = pk.Pruner(edsr(), None, images(), score="l2")
    assert pruner.remove("0", [1]).widths["0"] == pruner.prune().widths["0"] == 2
    with pytest.raises(pk.PruneError, match="for colours"), pk.Pruner(edsr(), None, images(), keep=pk.Macs(0.01)):
        pass


def test_a_type_in_ignore_protects_each_of_its_modules():
    def vgg():
        classifier = nn.Flatten(), nn.Linear(6 * 16, 9), nn.ReLU(), nn.Linear(9, 7), nn.ReLU(), nn.Linear(7, 2)
        return nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU(), *classifier)

    assert list(narrowest(vgg(), images(), ignore=[nn.Linear]).values()) == [1, 9, 7, 2]
    assert list(narrowest(vgg(), images(), ignore=nn.Conv2d).values()) == [6, 1, 1, 2]
    with pytest.raises(pk.PruneError, match="Conv1d, but the model has no such module"):
        pk.Pruner(vgg(), None, images(), ignore=[nn.Conv1d])
