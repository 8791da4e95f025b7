"""Each operator's MACs are counted, or a MAC target is refused."""

import pytest
import torch
from support import Wired, conv, images
from torch import nn
from torch.utils.flop_counter import register_flop_formula

import prunekit as pk


def deformable():
    from torchvision.ops import DeformConv2d

    return Wired(lambda m, x: m.layer(x, x.new_zeros(len(x), 18, 6, 6)), layer=DeformConv2d(3, 4, 3, padding=1))


# For one image of 3 x 6 x 6: the model, and the multiplications that its definition takes.
WORK = {
    "a deformable conv": (deformable, 36 * 4 * 3 * 9),
    "a bilinear layer": (lambda: Wired(lambda m, x: m.layer(x, x[..., :2]), layer=nn.Bilinear(6, 2, 5)), 18 * 5 * 14),
    "a vector": (lambda: Wired(lambda m, x: x @ m.v, v=nn.Parameter(torch.randn(6))), 108),
    "distances": (lambda: Wired(lambda m, x: torch.cdist(x.flatten(1), m.codes), codes=torch.randn(7, 108)), 7 * 108),
}


@pytest.mark.parametrize("name", WORK)
def test_products_outside_the_usual_layers_are_counted(name):
    build, macs = WORK[name]
    assert pk.count(build(), images()).macs == macs


@pytest.mark.parametrize("multiply", [torch.sparse.mm, torch.mm])
def test_a_sparse_product_counts_its_stored_entries_at_any_width(multiply):
    edges = torch.eye(10).roll(1, 0).to_sparse()
    model = Wired(lambda m, x: m.out(multiply(edges, m.a(x[0]))), a=nn.Linear(3, 8), out=nn.Linear(8, 2))
    x = torch.randn(1, 10, 3)
    assert pk.count(model, x).macs == 10 * 8 * (3 + 1 + 2)
    assert pk.Pruner(model, None, x).remove("a", [0, 1]).macs == 10 * 6 * (3 + 1 + 2)


def test_an_unknown_operator_is_named_until_it_has_a_formula():
    @torch.library.custom_op("tests::mix", mutates_args=())
    def mix(x: torch.Tensor) -> torch.Tensor:
        return x @ x

    model = Wired(lambda m, x: m.out(m.a(mix(x))), a=conv(3, 8, 1), out=conv(8, 2, 1))
    with pytest.raises(pk.PruneError, match=r"`tests::mix`.*register_flop_formula.*pk\.Params"):
        pk.Pruner(model, None, images(), keep=pk.Macs(0.5), score="l2").prune()
    with pytest.warns(pk.PruneWarning, match="too low.*tests::mix"):
        known = pk.count(model, images()).macs
    register_flop_formula(torch.ops.tests.mix)(lambda shape, out_shape: 2 * shape.numel() * shape[-1])
    assert pk.count(model, images()).macs == known + 108 * 6
    assert pk.Pruner(model, None, images(), keep=pk.Macs(0.8), rounds=1, score="l2").prune().macs <= 0.8 * (known + 648)
