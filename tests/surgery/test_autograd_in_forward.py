"""The proof runs train mode with gradients on, so a forward pass may use autograd there."""

import copy

import pytest
import torch
from support import Wired, assert_equals_zeroed, tagged, widths
from torch import nn
from torch.utils.checkpoint import checkpoint

import prunekit as pk


def build(wiring):
    return tagged(Wired(wiring, a=nn.Linear(3, 8), b=nn.Linear(8, 8), out=nn.Linear(8, 2)))


def gradient_penalty(m, x):
    y = m.out(m.b(m.a(x.requires_grad_(m.training)).tanh()).tanh())
    return (y, *torch.autograd.grad(y.sum(), x, create_graph=True)) if m.training else y


def retained_gradient(m, x):
    x = m.a(x.requires_grad_(m.training)).relu_()
    if m.training:
        x.retain_grad()
    return m.out(m.b(x).tanh())


@pytest.mark.parametrize("wiring", [gradient_penalty, retained_gradient])
def test_a_forward_pass_that_uses_autograd_is_proven(wiring):
    model, x = build(wiring), torch.randn(4, 3).double()
    dense, pruner = copy.deepcopy(model), pk.Pruner(model, None, x)
    assert list(widths(pruner).values()) == [8, 8]
    for name in widths(pruner):
        pruner.remove(name, [0])
    assert_equals_zeroed(model, dense, (x,))


@pytest.mark.filterwarnings("error")
def test_a_checkpointed_block_is_proven_without_a_warning():
    def wiring(m, x):
        x = m.a(x)
        return m.out(x + (checkpoint(m.b, x, use_reentrant=True) if torch.is_grad_enabled() else m.b(x)))

    assert "b (block)" in widths(pk.Pruner(build(wiring), None, torch.randn(4, 3).double(), blocks=True))
