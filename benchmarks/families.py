"""One small member of each model family, with an input that it takes."""

from functools import partial

import timm
import torch
import torchvision
from torch import nn
from torch.nn.utils import parametrize

CLASSIFICATION = {
    **dict.fromkeys(
        """alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet mnasnet0_5 mobilenet_v2
        mobilenet_v3_small regnet_x_400mf regnet_y_400mf resnet18 resnext50_32x4d shufflenet_v2_x0_5 squeezenet1_1
        swin_t swin_v2_t vgg11_bn vit_b_32 wide_resnet50_2""".split(),
        64,
    ),
    "inception_v3": 299,
    "maxvit_t": 224,
}
SEGMENTATION = ["deeplabv3_mobilenet_v3_large", "fcn_resnet50", "lraspp_mobilenet_v3_large"]
_TWO_STAGE = {
    "box_score_thresh": 0.0,
    "box_detections_per_img": 3,
    "box_batch_size_per_image": 4,
    "rpn_post_nms_top_n_test": 8,
    "rpn_post_nms_top_n_train": 8,
}
_SMALL = {"min_size": 64, "max_size": 64}
DETECTION = {
    "fasterrcnn_resnet50_fpn": _TWO_STAGE | _SMALL,
    "keypointrcnn_resnet50_fpn": _TWO_STAGE | _SMALL,
    "maskrcnn_resnet50_fpn": _TWO_STAGE | _SMALL,
    "fcos_resnet50_fpn": _SMALL | {"score_thresh": 0.0},
    "retinanet_resnet50_fpn": _SMALL | {"score_thresh": 0.0},
    "ssd300_vgg16": {"score_thresh": 0.0},
    "ssdlite320_mobilenet_v3_large": {"score_thresh": 0.0},
}
VIDEO = {
    **dict.fromkeys(["mc3_18", "r2plus1d_18", "r3d_18", "swin3d_t"], (4, 32)),
    "mvit_v2_s": (16, 224),
    "s3d": (16, 224),
}
TIMM = """
    beit_base_patch16_224 cait_xxs24_224 coatnet_pico_rw_224 convit_tiny convmixer_768_32 convnext_atto convnextv2_atto
    cspresnet50 deit_tiny_distilled_patch16_224 densenet121 dla34 dpn68 ecaresnet26t edgenext_xx_small
    efficientformer_l1 efficientnet_lite0 ese_vovnet19b_dw eva02_tiny_patch14_224 fastvit_t8 focalnet_tiny_srf
    gernet_s ghostnet_050 hardcorenas_a hgnetv2_b0 hrnet_w18_small inception_next_atto inception_v4 lcnet_050
    legacy_seresnet18 levit_128s mixer_s32_224 mixnet_s mobilenetv4_conv_small mobileone_s0 mobilevit_xxs nf_resnet26
    pit_ti_224 poolformer_s12 pvt_v2_b0 regnety_002 repvgg_a0 res2net50_26w_4s resmlp_12_224 resnest14d resnetv2_50
    rexnet_100 selecsls42 skresnet18 swin_tiny_patch4_window7_224 tresnet_m vit_tiny_patch16_224 xception41
""".split()


def _images(size):
    return (torch.randn(2, 3, size, size),)


def _classifier(name, size):
    options = {"image_size": size} if name.startswith("vit") else {}
    options |= {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    return torchvision.models.get_model(name, num_classes=10, **options), _images(size)


def _segmenter(name):
    options = {} if name.startswith("lraspp") else {"aux_loss": True}
    return torchvision.models.get_model(name, weights_backbone=None, num_classes=5, **options), _images(64)


def _detector(name, options):
    target = {
        "boxes": torch.tensor([[8.0, 8, 40, 48]]),
        "labels": torch.tensor([1]),
        "masks": torch.ones(1, 64, 64, dtype=torch.uint8),
        "keypoints": torch.tensor([20.0, 20, 1]).repeat(1, 17, 1),
    }
    count = 1 if name == "ssd300_vgg16" else 2
    model = torchvision.models.get_model(name, weights_backbone=None, num_classes=3, **options)
    return model, (list(torch.rand(count, 3, 64, 64)), [target] * count)


def _video(name, frames, size):
    return torchvision.models.get_model(name, num_classes=10), (torch.randn(1 + (size < 224), 3, frames, size, size),)


class Deformable(nn.Module):
    """A conv that samples where a second conv tells it to, as in DCNv2."""

    def __init__(self, conv):
        super().__init__()
        self.steer = nn.Conv2d(conv.in_channels, 2 * 27, 3, conv.stride, 1)
        self.conv = torchvision.ops.DeformConv2d(conv.in_channels, conv.out_channels, 3, conv.stride, 1)

    def forward(self, x):
        offsets, mask = self.steer(x).split([36, 18], 1)
        return self.conv(x, offsets, mask.sigmoid())


class Rounded(nn.Module):
    """A parametrization that rounds each filter to a step of its own, and passes gradients straight through."""

    def __init__(self, weight):
        super().__init__()
        self.register_buffer("step", weight.detach().abs().amax((1, 2, 3), keepdim=True) / 127)

    def forward(self, weight):
        return weight + ((weight / self.step).round() * self.step - weight).detach()


def _resnet_variant(kind):
    model, inputs = _classifier("resnet18", 64)
    for block in (*model.layer3, *model.layer4):
        if kind == "deformable":
            block.conv2 = Deformable(block.conv2)
        else:
            parametrize.register_parametrization(block.conv2, "weight", Rounded(block.conv2.weight))
    return model, inputs


def _timm(name):
    config = timm.get_pretrained_cfg(name)
    size = config.input_size[-1] if config.fixed_input_size else 96
    return timm.create_model(name, num_classes=10), _images(size)


FAMILIES = {
    **{f"torchvision/{name}": partial(_classifier, name, size) for name, size in sorted(CLASSIFICATION.items())},
    **{f"torchvision/{name}": partial(_segmenter, name) for name in SEGMENTATION},
    **{f"torchvision/{name}": partial(_detector, name, options) for name, options in DETECTION.items()},
    **{f"torchvision/{name}": partial(_video, name, *shape) for name, shape in VIDEO.items()},
    **{f"torchvision/resnet18_{kind}": partial(_resnet_variant, kind) for kind in ("deformable", "fake_quantised")},
    **{f"timm/{name}": partial(_timm, name) for name in TIMM},
}
