"""Rules for torchvision's blocks, matched by name so that it need not be installed."""

from typing import Any

from .attention import needs_adapting
from .conv import looks_depthwise
from .rule import At, Axis, register


@register("torchvision.ops.*.DeformConv2d")
def deformable_conv(layer: Any) -> list[Axis]:
    """Tracing finds how its channels are coupled, which depends on the offsets. This only keeps its attributes true."""
    outputs, inputs = layer.weight.shape[:2]
    if looks_depthwise(layer):
        return [Axis(outputs, tensors=[At("weight", 0)], attributes=["in_channels", "out_channels", "groups"])]
    return [
        Axis(inputs, tensors=[At("weight", 1)], attributes=["in_channels"]),
        Axis(outputs, tensors=[At("weight", 0)], attributes=["out_channels"]),
    ]


@register("prunekit.layers.swin.PrunableWindowAttention*")
def prunable_window_attention(block: Any) -> list[Axis]:
    filters, columns, tensors = [At("qkv.weight", 0, repeat=3)], [At("proj.weight", 1)], [At("qkv.bias", 0, repeat=3)]
    if hasattr(block, "cpb_mlp"):  # version 2
        tensors += [At("logit_scale", 0), At("cpb_mlp.2.weight", 0)]
    else:
        tensors += [At("relative_position_bias_table", 1)]
    return [
        Axis(block.num_heads, filters=filters, columns=columns, tensors=tensors, attributes=["num_heads"], sealed=True)
    ]


@register("torchvision.models.*.ShiftedWindowAttention*")
def window_attention(block: Any) -> list[Axis]:
    axes = [
        Axis(block.qkv.in_features, inputs=[At(0, -1)], columns=[At("qkv.weight", 1)]),
        *prunable_window_attention(block),
        Axis(block.proj.out_features, outputs=[At(0, -1)], filters=[At("proj.weight", 0)]),
    ]
    return needs_adapting(block, axes)


@register("torchvision.models.vision_transformer.VisionTransformer")
def vision_transformer(model: Any) -> list[Axis]:
    tensors = [At("class_token", -1), At("encoder.pos_embedding", -1)]
    return [Axis(model.hidden_dim, tensors=tensors, attributes=["hidden_dim"])]


@register("torchvision.models.*.PatchMerging*")
def patch_merging(block: Any) -> list[Axis]:
    return [Axis(block.dim, tensors=[At("reduction.weight", 1, repeat=4)], attributes=["dim"])]
