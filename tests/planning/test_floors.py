"""Floors under the groups: the user's own, the default one, and the warning."""

import copy
import json
import warnings

import pytest
import torch
from support import chain, images, widths

import prunekit as pk


def first_is_worthless(group):
    return torch.full([group.width], 1e-9 if group.name == "0" else 1.0)


def pruned(share, **options):
    pruner = pk.Pruner(chain(64, 64), None, images(), keep=pk.Macs(share), score=first_is_worthless, **options)
    while not pruner.done:
        pruner.prune()
    return pruner


def test_a_group_that_ranks_last_keeps_eight_channels():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert widths(pruned(0.1))["0"] == 8


@pytest.mark.parametrize("floor", [2, 0.02, {"0": 1}])
def test_the_users_floor_replaces_that_and_a_thin_group_is_named(floor):
    with pytest.warns(pk.PruneWarning, match=r"end very thin.*`0` \([1-4] of 64 channels\)"):
        pruned(0.06, min_channels=floor)


def test_a_target_that_needs_thinner_groups_is_reached():
    with pytest.warns(pk.PruneWarning, match="end very thin"):
        pruner = pruned(0.003)
    assert pruner.history[-1].macs <= 0.003 * pk.count(chain(64, 64), images()).macs


@pytest.mark.parametrize("floor", [0.3, {"0": 0.3}])
def test_a_share_is_of_the_dense_width_also_after_resuming(floor):
    model, options = chain(50, 20), {"score": first_is_worthless, "units": 25, "min_channels": floor}
    pruner = pk.Pruner(model, None, images(), **options)
    pruner.prune()
    resumed = pk.Pruner(copy.deepcopy(model), None, images(), **options)
    resumed.load_state_dict(json.loads(json.dumps(pruner.state_dict())))
    while not resumed.done:
        resumed.prune()
    assert (widths(resumed)["0"], widths(resumed)["2"]) == (15, 6 if floor == 0.3 else 1)


@pytest.mark.parametrize("floor", [0, 1.0, 2.5, -0.5, float("nan"), True, "8", {"0": 1.5}])
def test_other_floors_are_refused(floor):
    with pytest.raises(pk.PruneError, match="or a share below 1"):
        pk.Pruner(chain(4), None, images(), min_channels=floor)
