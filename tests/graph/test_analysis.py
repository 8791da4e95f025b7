"""Constructing a pruner changes nothing, ends, and counts correctly."""

import copy
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import Residual, Wired, assert_same, backward, block, chain, conv, hook_count, images, locks, widths
from torch import nn

import prunekit as pk
from prunekit.graph.tracing import sandbox
from prunekit.surgery.proof import groups as proof


def random_state():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()


def test_tracing_leaves_everything_as_it_was():
    def wiring(m, x):
        m.calls += 1
        m.seen.append(random.random() + np.random.rand())
        m.net.head.weight.data.mul_(0.9)
        m.last = m.net(nn.functional.dropout(x.mul_(2), training=m.training))
        return m.last

    model, x = Wired(wiring, net=Residual()), images()
    model.calls, model.seen = 0, []
    backward(model)
    model.net.inner.eval().requires_grad_(False)

    def everything():
        parameters = [(id(p), p.requires_grad, p._version, p.grad.tolist()) for p in model.parameters()]
        modules = [(m.training, sorted(vars(m))) for m in model.modules()]
        return parameters, modules, model.calls, list(model.seen), id(model.last), x.tolist(), random_state()

    before, state = everything(), copy.deepcopy(model.state_dict())
    assert len(widths(pk.Pruner(model, None, x))) == 3
    pk.count(model, x)
    assert everything() == before
    assert_same(model.state_dict(), state)
    assert hook_count(model) == 0
    assert torch.get_default_dtype() == torch.float32


def test_a_model_that_fails_is_named_and_left_alone():
    model = Residual().train()
    with pytest.raises(pk.PruneError, match=r"does not run on the example.*channels"):
        pk.Pruner(model, None, images(channels=5))
    assert all(module.training for module in model.modules())
    assert hook_count(model) == 0


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_works_in_any_autograd_context(context):
    model, x = Residual(), images()
    with context():
        pruner = pk.Pruner(model, None, x, score="l2")
        model(x)
        pruner.prune()
        model(x)
    assert sum(widths(pruner).values()) == 25
    backward(model)


def test_every_form_of_example():
    model = Wired(lambda m, x, gain=1, *, shift: m.net(x * gain + shift), net=Residual())
    x = images(1)
    assert len(widths(pk.Pruner(model, None, {"x": x, "shift": torch.ones(1), "gain": 2}))) == 3
    assert len(widths(pk.Pruner(model, None, x, forward=lambda m, x: m(x, shift=0)))) == 3
    assert len(widths(pk.Pruner(Residual(), None, (torch.zeros(5, 3, 6, 6),)))) == 3
    assert len(widths(pk.Pruner(Residual().bfloat16(), None, x.bfloat16()))) == 3


def test_count_matches_arithmetic():
    macs = 36 * 9 * (3 * 8 + 8 * 6 + 6 * 8) + 9 * 9 * 8 * 12 + 108 * 5
    model = Residual()
    for count in (1, 7):
        assert pk.count(model, images(count)) == (macs, sum(p.numel() for p in model.parameters()))
    assert pk.count(nn.ConvTranspose2d(4, 6, 2, 2, groups=2), images(2, 4)).macs == 36 * 4 * 3 * 4
    assert pk.count(conv(3, 2), images(1)[0]).macs == 36 * 9 * 6
    assert pk.count(nn.Linear(4, 3), torch.ones(4)).macs == 12
    assert pk.count(nn.LSTM(4, 3), torch.ones(5, 2, 4)).macs == 5 * 4 * 3 * (4 + 3)
    encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    assert pk.count(encoder, torch.ones(2, 5, 8)).macs == 5 * (4 * 8 * 8 + 2 * 8 * 16 + 2 * 5 * 8)


def test_an_endless_forward_pass_is_stopped(monkeypatch):
    def endless(m, x):
        while True:
            x = x + 1

    monkeypatch.setattr(sandbox, "MAX_OPERATIONS", 1000)
    with pytest.raises(pk.PruneError, match="did not end"):
        pk.Pruner(Wired(endless), None, images())


def test_bisection_is_bounded(monkeypatch):
    monkeypatch.setattr(proof, "MAX_LAYER_RUNS", 0)
    layers = [Wired(lambda m, x: m.a(x).roll(1, 1), a=conv(3, 3)) for _ in range(24)]
    pruner = pk.Pruner(nn.Sequential(*layers), None, images())
    assert not widths(pruner)
    assert any("too many groups" in reason for reason in locks(pruner).values())


def test_training_that_cannot_be_traced_is_reported():
    def wiring(m, x, target=None):
        y = m.a(x)
        return m.aux(y) - target if m.training else m.out(y)

    model = Wired(wiring, a=block(3, 6), aux=conv(6, 2), out=conv(6, 2))
    found = locks(pk.Pruner(model, None, images()))
    assert "did not run" in found["aux"] and "`aux`" in found["a.0"] and "train mode fails with" in found["a.0"]
    pk.Pruner(model, None, pk.Calls(images(), (images(), 1.0))).remove("a.0", [0])
    assert model.aux.in_channels == model.out.in_channels == 5


def test_summary_lists_groups_reasons_and_the_floor():
    model = chain(4, 6)
    text = pk.Pruner(model, None, images(), ignore=["0"]).summary()
    least = 36 * 9 * (3 * 4 + 4) + 5
    rows = {line.split()[0]: line for line in reversed(text.splitlines()) if line}
    assert "ignored" in rows["0"] and "exact" in rows["2"] and rows["2"].endswith("2, 6")
    assert "output of the model" in text
    assert f"{least:,}" in rows["smallest"]


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (lambda: nn.Sequential(nn.LazyConv2d(4, 1)), "lazy"),
        (lambda: Residual().to("meta"), "meta"),
        (lambda: nn.DataParallel(Residual()), "DistributedDataParallel"),
        (lambda: torch.jit.script(chain(4)), "TorchScript"),
        (lambda: torch.ao.quantization.quantize_dynamic(chain(4)), "quantised"),
        (lambda: Residual().state_dict(), "nn.Module"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_unsupported_models_are_refused(model, words):
    with pytest.raises(pk.PruneError, match=words):
        pk.Pruner(model(), None, images())


def test_importing_loads_no_extra():
    extras = {"torchvision", "timm", "sklearn", "safetensors", "PIL", "transformers", "lightning", "accelerate", "onnx"}
    extras |= {"matplotlib", "pandas"}
    code = f"import sys; from prunekit import *; print(sorted({extras} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"


@pytest.mark.parametrize(
    ("capability", "layout", "least"),
    [("AVX2", torch.channels_last, 8), ("AVX2", torch.contiguous_format, 1), ("AVX512", torch.channels_last, 16)],
)
def test_a_strided_pointwise_conv_stays_wide_where_torch_trains_it_wrongly(monkeypatch, capability, layout, least):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    model = nn.Sequential(nn.Conv2d(3, 20, 3), nn.Conv2d(20, 4, 1, stride=2)).to(memory_format=layout)
    pruner = pk.Pruner(model, None, images(), units=20, score="l2")
    assert pruner.prune().widths["0"] == least
    with pytest.raises(pk.PruneError, match="strided 1x1" if least > 1 else "min_channels"):
        pruner.remove("0", [0])


def test_large_layers_are_not_copied_for_the_proof():
    def build():
        return nn.Sequential(nn.Embedding(9000, 128, max_norm=9), nn.Linear(128, 9000), nn.Linear(9000, 2))

    model, tokens = build(), torch.tensor([[1, 2]])
    with pk.memory.peak() as peak:
        assert widths(pk.Pruner(model, None, tokens)) == {"0": 128, "1": 9000}
    assert peak.bytes < 1.5 * pk.count(model, tokens).params * 8
