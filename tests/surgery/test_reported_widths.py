"""The widths that timm's and torchvision's models report are those of the tensors that they give."""

import copy

import pytest
import timm
import torch
from support import Wired, conv
from torch import nn
from torchvision.models import resnet18
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.mobilenetv2 import MobileNetV2

import prunekit as pk

X = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
FAMILIES = {
    "test_resnet": {},
    "test_convnext": {"head_hidden_size": 24},
    "test_efficientnet": {},
    "tf_mobilenetv3_small_minimal_100": {},
    "densenet121": {"block_config": (1, 2), "growth_rate": 8},
    "deit_tiny_distilled_patch16_224": {"img_size": 32, "depth": 1, "embed_dim": 24},
    "swin_tiny_patch4_window7_224": {"img_size": 32, "depths": (1, 1), "num_heads": (2, 2), "embed_dim": 16},
}


def create(name, **options):
    return timm.create_model(name, num_classes=3, **FAMILIES[name] | options).eval()


def prune(model, **options):
    pk.Pruner(model, None, X, keep=pk.Channels(0.7), rounds=1, score="random", allocation="uniform", **options).prune()


@torch.no_grad()
def stage_results(model):
    results = {}
    for entry in model.feature_info:
        stage = model.get_submodule(entry["module"])
        stage.register_forward_hook(lambda _, __, result, name=entry["module"]: results.update({name: result}))
    return model.forward_features(X), results


@pytest.mark.parametrize("name", FAMILIES)
def test_a_timm_model_reports_its_widths_and_takes_a_new_classifier(name):
    model = create(name)
    follower, dense, dim = copy.deepcopy(model), model.num_features, -1 if name.startswith(("deit", "swin")) else 1
    prune(model, followers=[follower])
    for each in (pk.load_state_dict(create(name), dict(model.state_dict())), follower, model):
        features, results = stage_results(each)
        assert each.num_features == features.shape[dim] < dense
        assert all(entry["num_chs"] == results[entry["module"]].shape[dim] for entry in each.feature_info)
        assert each.head_hidden_size == each.forward_head(features, pre_logits=True).shape[1]
        each.reset_classifier(5)
        assert each.eval()(X).shape == (2, 5)


def test_attention_pooling_gives_the_classifier_a_width_of_its_own():
    def pooling():
        return timm.create_model("test_vit3", img_size=32, depth=1, num_classes=3).eval()

    model = pooling()
    for units in ([0, 1], [2]):
        pk.Pruner(model, None, X).remove("attn_pool.proj", units)
    pk.Pruner(model, None, X).remove("patch_embed.proj", [0])
    for each in (pk.load_state_dict(pooling(), model.state_dict()), model):
        assert (each.num_features, each.head_hidden_size) == (each.forward_features(X).shape[-1], 93)
        each.reset_classifier(5)
        assert each(X).shape == (2, 5)


def test_a_load_that_fails_leaves_them():
    prune(model := create("test_resnet"))
    state, fresh = model.state_dict(), create("test_resnet")
    with pytest.raises(pk.PruneError, match="outputs go from"):
        pk.load_state_dict(fresh, state | {key: state[key][:1] for key in ("fc.weight", "fc.bias")}, example=X)
    assert (fresh.num_features, fresh.feature_info) == (96, create("test_resnet").feature_info)


@pytest.mark.parametrize(
    "name", ["test_resnet", "test_convnext", "test_efficientnet", "deit_tiny_distilled_patch16_224"]
)
def test_a_feature_extractor_inside_another_model(name):
    body = create(name, features_only=True, out_indices=(0,) if name.startswith("deit") else (1, 2))
    dense = body.feature_info.channels()
    heads = nn.ModuleList(conv(width, 2) for width in dense)
    prune(Wired(lambda m, x: [head(x) for head, x in zip(m.heads, m.body(x), strict=True)], body=body, heads=heads))
    assert body.feature_info.channels() == [x.shape[1] for x in body(X)] != dense


def test_a_torchvision_backbone_reports_its_width():
    model = MobileNetV2(3, inverted_residual_setting=[[2, 16, 1, 2]]).eval()
    model.features.out_channels = 1280
    prune(model)
    assert model.last_channel == model.features.out_channels == model.features(X).shape[1] < 1280

    backbone = BackboneWithFPN(resnet18(), {"layer1": "0"}, [64], 16)
    prune(Wired(lambda m, x: m.head(m.backbone(x)["0"]), backbone=backbone, head=conv(16, 2)))
    assert backbone.out_channels == backbone(X)["0"].shape[1] < 16
