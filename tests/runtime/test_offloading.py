"""The dense copy in a file, and `prune_once(device=...)` on a simulated accelerator and on CUDA."""

import copy
from contextlib import nullcontext

import pytest
import torch
from simulated_device import DEVICE, FromLists, Simulation
from support import Wired, assert_same, images, network
from torch import nn

import prunekit as pk
from prunekit.recovery import model_refinement
from prunekit.runtime import offloading
from prunekit.runtime.offloading import Offloaded

pytestmark = pytest.mark.filterwarnings("ignore:The batches give too few rows")
DEVICES = [DEVICE, pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))]


def test_a_file_keeps_values_types_and_layouts(monkeypatch):
    monkeypatch.setattr(offloading, "MAX_HOST_BYTES", 0)
    odd = [torch.tensor(3), torch.zeros(0, 2), torch.rand(3) > 0.5, torch.eye(2).to_sparse(), torch.arange(9.0)[::2]]
    tensors = dict(enumerate([images().bfloat16().contiguous(memory_format=torch.channels_last), *odd]))
    copies = Offloaded(tensors)
    copies.release()
    assert_same(dict(copies), tensors)
    assert copies.is_mapped and copies[0].stride() == tensors[0].stride()


def test_the_result_and_the_undo_are_the_same_through_a_file(monkeypatch):
    dense, x = network().eval(), images(64)
    in_memory, in_file = copy.deepcopy(dense), copy.deepcopy(dense)
    pk.prune_once(in_memory, x[:2], [x], keep=pk.Macs(0.5), refine=3)
    monkeypatch.setattr(offloading, "MAX_HOST_BYTES", 0)
    with monkeypatch.context() as patch, pytest.raises(pk.PruneError, match="refinement failed"):
        patch.setattr(model_refinement, "refine", None)
        pk.prune_once(in_file, x[:2], [x], keep=pk.Macs(0.5), refine=3)
    assert_same(in_file.state_dict(), dense.state_dict())
    pk.prune_once(in_file, x[:2], [x], keep=pk.Macs(0.5), refine=3)
    assert_same(in_file.state_dict(), in_memory.state_dict())


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads, self.size, self.qkv, self.out = 2, 16, nn.Linear(16, 96), nn.Linear(32, 16)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, self.size)).permute(2, 0, 3, 1, 4)
        return x + self.out(((q @ k.mT / 4).softmax(-1) @ v).transpose(1, 2).flatten(2))


def mlp(width=16, inner=64):
    return Wired(lambda m, x: x + m.b(m.a(x).tanh()), a=nn.Linear(width, inner), b=nn.Linear(inner, width))


CASES = {
    "convs": lambda: (network(), images(64), {}),
    "a loss and blocks": lambda: (network(), images(64), {"loss": lambda m, x: m(x).sin().sum(), "blocks": True}),
    "attention": lambda: (nn.Sequential(Attention(), mlp()), torch.randn(64, 8, 16), {"rounds": 2}),
}


@pytest.mark.parametrize("device", DEVICES, ids=str)
@pytest.mark.parametrize("name", CASES)
def test_a_model_in_host_memory_is_pruned_as_it_would_be_there(monkeypatch, name, device):
    monkeypatch.setattr(offloading, "MAX_DEVICE_BYTES", 20_000)  # some activations must wait on the host
    model, x, options = CASES[name]()
    here, x = copy.deepcopy(model.double().eval()), x.double()
    pk.prune_once(here, x[:2], x.split(16), keep=pk.Macs(0.5), refine=3, **options)
    with Simulation() if device == DEVICE else nullcontext(), FromLists():
        pk.prune_once(model, x[:2], x.split(16), keep=pk.Macs(0.5), refine=3, device=device, **options)
    assert_same(model(x), here(x), 1e-3)


def test_the_device_holds_one_block_at_a_time(monkeypatch):
    monkeypatch.setattr(offloading, "MAX_DEVICE_BYTES", 0)
    monkeypatch.setattr(model_refinement, "MAX_STATE_BYTES", 0)

    def peak(depth):
        model, x = nn.Sequential(*(mlp(16, 1024) for _ in range(depth))), torch.randn(32, 16)
        with Simulation() as simulation, FromLists():
            pk.prune_once(model, x[:2], x.split(16), keep=pk.Macs(0.5), device=DEVICE)
        return simulation.peak

    block = 4 * sum(parameter.numel() for parameter in mlp(16, 1024).parameters())
    assert peak(8) - peak(2) < 2 * block
