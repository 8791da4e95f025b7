"""The accumulator, the solver and the order of units, against NumPy."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_same

from prunekit.scoring import least_squares
from prunekit.scoring.elimination import Reader, removal_errors
from prunekit.scoring.least_squares import Sums, correlation, solve


def summed(x, y, weights):
    sums = Sums(len(x), x.shape[2], y.shape[2], x)
    for part in zip(x.split(50, 1), y.split(50, 1), weights.split(50), strict=True):
        sums.add(*part)
    return sums


@pytest.mark.parametrize("has_constant", [False, True])
def test_the_solution_is_that_of_weighted_least_squares(monkeypatch, has_constant):
    monkeypatch.setattr(least_squares, "BAND", 3)
    x, y, weights = torch.randn(2, 200, 7).double() + 1, torch.randn(2, 200, 4).double(), torch.rand(200).double()
    sums = summed(x, y, weights)
    solution = solve(sums, 200, has_constant, 1e-12)
    rows, targets = F.pad(x, (0, 1), value=has_constant) * weights[:, None], y * weights[:, None]
    assert_same(solution.numpy(), np.linalg.pinv(rows.numpy()) @ targets.numpy(), 1e-8)
    assert_same(
        sums.error_change(solution), (targets - rows @ solution).square().sum(1) - targets.square().sum(1), 1e-8
    )


def test_half_precision_is_summed_in_float32():
    x = torch.ones(1, 1001, 2, dtype=torch.bfloat16)
    assert summed(x, x, torch.ones(1001)).gram().unique().tolist() == [1001]


@pytest.mark.parametrize("width", [10, 60])
def test_the_errors_add_up_to_what_least_squares_leaves(width):
    """Units have one or two features, and a last feature belongs to none. A wide group goes several units a step."""
    units = np.r_[np.arange(width), np.arange(width // 2), -1]
    x = (torch.randn(1, 4000, len(units)) @ torch.randn(len(units), len(units))).double().tanh()
    weight = torch.randn(1, len(units), 5).double()
    inputs = correlation(summed(x, x[..., :0], torch.ones(4000)).gram(), 4000, True, ridge=1e-12)
    errors = removal_errors([Reader(inputs, weight, units, width)])
    for count in (width // 3, width):
        gone = np.argsort(errors)[:count]
        rows = F.pad(x[0][:, ~np.isin(units, gone)], (0, 1), value=1)
        left = np.linalg.lstsq(rows.numpy(), (x @ weight)[0].numpy(), rcond=None)[1].sum() / 4000
        assert errors[gone].sum() == pytest.approx(left, rel=1e-6 if count == width else 0.1)


def test_only_one_of_two_twins_is_free():
    x = torch.randn(1, 2000, 48).double().repeat_interleave(2, 2)
    inputs = correlation(summed(x, x[..., :0], torch.ones(2000)).gram(), 2000, True, ridge=1e-6)
    errors = removal_errors([Reader(inputs, torch.ones(1, 96, 1).double(), np.arange(96), 96)])
    assert sorted(np.argsort(errors)[:48] // 2) == list(range(48))
