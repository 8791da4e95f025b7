"""Muon's step against a singular value decomposition."""

import pytest
import torch

from prunekit.recovery.muon import Muon


@pytest.mark.parametrize("shape", [(6, 20), (20, 6), (8, 4, 3, 3)])
def test_a_step_has_the_singular_vectors_of_the_gradient_and_nearly_equal_singular_values(shape):
    weight = torch.zeros(shape)
    weight = weight.contiguous(memory_format=torch.channels_last) if len(shape) == 4 else weight
    weight.grad = torch.randn_like(weight) * torch.logspace(-1.5, 0, shape[0]).view(-1, *[1] * (len(shape) - 1))
    left, _, right = torch.linalg.svd(weight.grad.flatten(1), full_matrices=False)
    Muon([{"params": [weight], "lr": 1}]).step()
    inner = left.T @ -weight.flatten(1) @ right.T
    assert torch.allclose(inner, inner.diag().diag(), atol=1e-3) and 0 < inner.diag().max() < 2 * inner.diag().min()
    assert weight.square().mean().sqrt() == pytest.approx(0.2, rel=0.3)
