"""The choice of the rows that a layer is fitted on."""

import torch
from torch import nn

from prunekit.recovery.rows import choose
from prunekit.recovery.streams import Recorder, Stream, Track
from prunekit.runtime.offloading import Fetcher
from prunekit.scoring.samples import Sample

EXAMPLES, POSITIONS = 8, 250


def draws(importance, real, count, times):
    """Return the squared weight that each row gets in each of several streams."""
    x = torch.zeros(EXAMPLES, POSITIONS, 2)
    sample = Sample(((x,), {}), [real], importance={"0": importance})
    track = Track(*Recorder(nn.Sequential(nn.Linear(2, 2)), Fetcher({})).start(sample))
    squares = torch.zeros(times, real.numel())
    for number in range(times):
        for choice in choose(track.op("0.weight"), x, Stream(number, sample, False, [track]), count):
            squares[number, choice.indices] = choice.weights.square()
    return squares


def test_chosen_rows_stand_for_all_and_vary_less_than_an_even_choice():
    importance, real = torch.randn(EXAMPLES, POSITIONS).mul(1.5).exp(), torch.rand(EXAMPLES, POSITIONS) < 0.7
    whole, squares = draws(importance, real, 10**6, 1)[0], draws(importance, real, 200, 400)
    share, values = 200 / real.sum(), torch.rand(real.numel())
    assert whole.ne(0).equal(real.flatten()) and not squares[:, whole == 0].any()
    assert 160 < squares.count_nonzero(1).float().mean() < 205
    for part in (whole > whole.median(), whole <= whole.median()):
        torch.testing.assert_close(squares[:, part].sum(1).mean(), share * whole[part].sum(), rtol=0.03, atol=0)
    even = (torch.rand_like(squares) < share) * whole
    assert (squares @ values).std() < (even @ values).std() / 2
    assert squares.equal(draws(importance, real, 200, 400))
