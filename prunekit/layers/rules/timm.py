"""Rules for timm's blocks, matched by name so that it need not be installed."""

from typing import Any

from torch import nn

from .norm import per_channel
from .rule import At, Axis, present, register


@register("timm.layers.attention.Attention", "timm.models.vision_transformer.Attention")
@register("timm.models.swin_transformer.WindowAttention")
def attention(block: Any) -> list[Axis]:
    tensors = [At(name, 1) for name in present(block, "relative_position_bias_table")]
    if not isinstance(getattr(block, "norm", nn.Identity()), nn.Identity):
        tensors.append(At("norm.weight", 0))
    gate = [At("gate.weight", 0)] if present(block, "gate") else []
    filters, columns = [At("qkv.weight", 0, repeat=3), *gate], [At("proj.weight", 1)]
    sizes = ["num_heads", *present(block, "attn_dim")]
    return [Axis(block.num_heads, filters=filters, columns=columns, tensors=tensors, attributes=sizes, sealed=True)]


@register("timm.models.vision_transformer.VisionTransformer")
def vision_transformer(model: Any) -> list[Axis]:
    # Attention pooling gives the classifier a width of its own, and `reset_classifier` takes that from `embed_dim`.
    sizes = ["num_features", *(() if present(model, "attn_pool") else present(model, "embed_dim", "head_hidden_size"))]
    anchors = present(model, "patch_embed.proj.weight", "blocks.0.norm1.weight")[:1]
    return [Axis(model.num_features, tensors=[At(anchor, 0)], attributes=sizes) for anchor in anchors]


@register("timm.models.res2net.Bottle2neck")
def res2net_block(block: Any) -> list[Axis]:
    return [Axis(block.width, tensors=[At("conv1.weight", 0, repeat=block.scale)], attributes=["width"])]


@register("timm.layers.norm.RmsNorm*", "timm.layers.norm.SimpleNorm*")
def rms_norm(layer: Any) -> list[Axis]:
    if layer.weight is None:
        return []
    return per_channel(len(layer.weight), None, ["weight"], ["normalized_shape"], exact=False)
