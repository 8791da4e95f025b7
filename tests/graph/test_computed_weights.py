"""Deformable convs, sampled heads, state spaces, and weights that are quantised or parametrized."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from small_transformers import TOKENS
from support import Wired, assert_same, conv, images, locks, prune_and_check, widths
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, parametrize
from torchvision.ops import DeformConv2d, deform_conv2d

import prunekit as pk


@pytest.mark.parametrize(("groups", "offset_groups"), [(1, 1), (2, 1), (1, 2), (16, 1)])
@pytest.mark.parametrize("is_function", [False, True])
def test_a_deformable_conv(groups, offset_groups, is_function):
    def forward(m, x):
        x = m.stem(x).relu()
        if is_function:
            return m.out(deform_conv2d(x, m.steer(x), m.kernel, padding=1))
        return m.out(m.kernel(x, m.steer(x)))

    def build():
        layer = DeformConv2d(16, 16, 3, padding=1, groups=groups)
        parts = {"stem": conv(3, 16), "steer": conv(16, 18 * offset_groups), "out": conv(16, 2)}
        return Wired(forward, kernel=layer.weight if is_function else layer, **parts)

    found, model = prune_and_check(build, images())
    assert model.stem.out_channels == model.out.in_channels == 8 and "coordinates" in found["steer"].locked
    assert is_function or (model.kernel.in_channels, model.kernel.out_channels) == (8, 8)


def test_heads_that_sample_at_coordinates():
    def forward(m, x):
        values = m.values(x).unflatten(1, (-1, 3)).flatten(0, 1)
        grid = m.places(x).tanh().unflatten(1, (-1, 2)).flatten(0, 1).movedim(1, -1)
        return m.out(F.grid_sample(values, grid, align_corners=False).view(len(x), -1, *x.shape[2:]))

    _, model = prune_and_check(lambda: Wired(forward, values=conv(3, 12), places=conv(3, 8), out=conv(12, 2)), images())
    assert (model.values.out_channels, model.places.out_channels) == (6, 4)


def test_heads_that_share_a_table_of_relative_positions():
    def build():
        sizes = {"hidden_size": 16, "mlp_dim": 24, "output_channels": 8, "num_hidden_layers": 1, "image_size": 8}
        config = transformers.SamVisionConfig(num_attention_heads=4, patch_size=2, window_size=2, **sizes)
        return transformers.SamVisionModel(config)

    _, model = prune_and_check(build, images(2, size=8))
    assert model.vision_encoder.layers[0].attn.num_attention_heads == 2


@pytest.mark.parametrize("family", ["mamba", "mamba2"])
def test_the_inner_width_of_a_state_space_block(family):
    sizes = {"vocab_size": 50, "hidden_size": 16, "state_size": 10, "num_hidden_layers": 1}
    sizes |= {"head_dim": 4, "num_heads": 8, "n_groups": 1, "chunk_size": 4} if family == "mamba2" else {}
    config = transformers.AutoConfig.for_model(family, **sizes)
    _, model = prune_and_check(lambda: transformers.AutoModelForCausalLM.from_config(config), TOKENS[:2, :5])
    assert model.backbone.layers[0].mixer.out_proj.in_features == 16
    cached, plain = (model.generate(TOKENS[:1], max_new_tokens=4, use_cache=x) for x in (True, False))
    assert torch.equal(cached, plain)


class Quantised(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.register_buffer("scale", 0.01 + torch.rand(len(weight)) / 100)
        self.register_buffer("zero", torch.randint(-5, 5, (len(weight),), dtype=torch.int32))

    def forward(self, weight):
        return torch.fake_quantize_per_channel_affine(weight, self.scale.float(), self.zero, 0, -128, 127)


class Gated(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.register_buffer("gate", torch.rand_like(weight))

    def forward(self, weight):
        return weight.tanh() * self.gate


def with_parametrization(kind):
    model = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 12), nn.ReLU(), nn.Linear(12, 3))
    for layer in model[::2]:
        parametrize.register_parametrization(layer, "weight", kind(layer.weight))
    return model


@pytest.mark.parametrize("kind", [Quantised, Gated])
def test_an_elementwise_parametrization_shrinks_with_its_tensors(kind):
    _, model = prune_and_check(lambda: with_parametrization(kind), torch.randn(4, 5))
    assert model[2].weight.shape == (6, 4)


def test_a_parametrization_that_moves_zero_still_shrinks():
    model, x = with_parametrization(lambda _: nn.Softplus()), torch.randn(4, 5)
    dense = copy.deepcopy(model)
    pk.Pruner(model, None, x).remove("0", [1, 4])
    dense[1].register_forward_hook(lambda _, args, result: result.index_fill(1, torch.tensor([1, 4]), 0))
    assert_same(model(x), dense(x), 1e-5)


def test_a_parametrization_that_mixes_elements_locks_its_layer():
    model = nn.Sequential(nn.Linear(5, 8), parametrizations.orthogonal(nn.Linear(8, 8)), nn.Linear(8, 3))
    assert {"0", "1"} <= locks(pk.Pruner(model, None, torch.randn(4, 5))).keys()


@pytest.mark.parametrize("version", [0, 1])
def test_a_model_that_is_prepared_for_quantisation(version):
    def build():
        first, second = ((conv(i, 16), nn.BatchNorm2d(16), nn.ReLU()) for i in (3, 16))
        model = nn.Sequential(quantization.QuantStub(), *first, *second, conv(16, 2), quantization.DeQuantStub())
        model = quantization.fuse_modules_qat(model, [["1", "2", "3"], ["4", "5", "6"]])
        model.qconfig = quantization.get_default_qat_qconfig("x86", version)
        return quantization.prepare_qat(model)

    model, x = build(), images()
    with pytest.raises(pk.PruneError, match="Run the model once"):
        pk.Pruner(model, None, x)
    model(x)
    model.eval().apply(quantization.disable_observer)
    dense, pruner = copy.deepcopy(model), pk.Pruner(model, None, x)
    assert widths(pruner) == {"1": 16, "4": 16}
    for name in ("1", "4"):
        pruner.remove(name, [0, 5, 6])
        dense[int(name) + 1].register_forward_hook(lambda _, args, y: y.index_fill(1, torch.tensor([0, 5, 6]), 0))
    assert_same(model(x), dense(x), 1e-5)
    model.train().apply(quantization.enable_observer)(x).sum().backward()
    assert pk.load_state_dict(build(), model.state_dict())[4].weight_fake_quant.scale.shape == (13,)
