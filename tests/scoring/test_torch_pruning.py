"""torch-pruning's importance objects as scores, against what they give on its own dependency graph."""

import pytest
import torch
import torch_pruning as tp
from support import Residual, Wired, assert_same, backward, block, conv, images, network
from torch import nn

import prunekit as pk

IMPORTANCES = [
    tp.importance.GroupMagnitudeImportance(),
    tp.importance.GroupMagnitudeImportance(p=1, group_reduction="max", normalizer=None, bias=True),
    tp.importance.BNScaleImportance(),
    tp.importance.LAMPImportance(),
    tp.importance.GroupTaylorImportance(),
]


def concatenated():
    def wiring(m, x):
        return m.head(m.c(torch.cat([m.a(x), m.b(x)], 1)).mean((2, 3)))

    return Wired(wiring, a=block(3, 4), b=block(3, 6), c=block(10, 8), head=nn.Linear(8, 5))


def depthwise():
    return nn.Sequential(block(3, 8), block(8, 8, groups=8), block(8, 6), nn.Flatten(), nn.Linear(6 * 36, 5))


# Every importance meets the residual sum. The other wirings meet one that reads weights and one that reads gradients.
CASES = [(Residual, importance) for importance in IMPORTANCES]
CASES += [(build, IMPORTANCES[n]) for build in (concatenated, depthwise) for n in (1, 4)]


@pytest.mark.parametrize(("build", "importance"), CASES)
def test_scores_equal_torch_prunings_own(build, importance):
    model = build()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    pruner = pk.Pruner(model, None, images(), score=importance)
    pruner.remove(pruner.groups[0].name, [1])
    graph = tp.DependencyGraph().build_dependency(model, (images(),))
    backward(model)
    for name, scores in pruner.scores().items():
        group = graph.get_pruning_group(model.get_submodule(name), tp.prune_conv_out_channels, list(range(len(scores))))
        assert_same(scores, importance(group), 1e-5)
    assert pruner.prune().removed


def test_a_unit_of_several_channels_gets_their_sum():
    model = nn.Sequential(conv(3, 8), conv(8, 4, groups=2))
    importance = tp.importance.GroupMagnitudeImportance(group_reduction="first", normalizer=None)
    want = model[0].weight.detach().square().view(2, 4, -1).sum((0, 2))
    assert_same(pk.Pruner(model, None, images(), score=importance).scores()["0"], want, 1e-5)


def test_groups_that_it_cannot_score_are_named():
    pruner = pk.Pruner(model := network(), None, images(), score=tp.importance.GroupTaylorImportance())
    with pytest.raises(pk.PruneError, match=r"GroupTaylorImportance fails on `0.0`.*before zero_grad"):
        pruner.prune()
    backward(model)
    model.zero_grad(set_to_none=False)
    with pytest.raises(pk.PruneError, match=r"not finite.*before zero_grad"):
        pruner.prune()
    with pytest.raises(pk.PruneError, match=r"Pass an instance of it: LAMPImportance\(\)"):
        pk.Pruner(model, None, images(), score=tp.importance.LAMPImportance)
    model = nn.Sequential(block(3, 4), conv(4, 6), conv(6, 2))
    with pytest.warns(pk.PruneWarning, match="`1`: BNScaleImportance scores none of its layers"):
        assert list(pk.Pruner(model, None, images(), score=tp.importance.BNScaleImportance()).scores()) == ["0.0"]
