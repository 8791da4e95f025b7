"""Rules for `nn.MultiheadAttention`, which stays locked until `pk.adapt` turns it into a `PrunableAttention`."""

from dataclasses import replace

from torch import nn

from ..attention import PrunableAttention
from .rule import At, Axis, register


def needs_adapting(block: nn.Module, axes: list[Axis]) -> list[Axis]:
    """Lock the axes, and name the remedy. pk.adapt leaves subclasses alone, since it cannot know what they changed."""
    stock = type(block).__module__.startswith(("torch.", "torchvision."))
    remedy = "call pk.adapt(model) first" if stock else "use its base class and pk.adapt, or a rule from pk.register"
    reason = f"{type(block).__name__} derives its head size from its input width; {remedy}"
    return [replace(axis, locked=reason) for axis in axes]


@register(PrunableAttention)
def prunable_attention(block: nn.MultiheadAttention) -> list[Axis]:
    if block.in_proj_weight is None:
        names, sizes = ["q_proj_weight", "k_proj_weight", "v_proj_weight"], ["embed_dim", "kdim", "vdim"]
        filters = [At(name, 0) for name in names]
        reads = [
            Axis(getattr(block, size), inputs=[At(position, -1)], columns=[At(name, 1)], attributes=[size])
            for position, (name, size) in enumerate(zip(names, sizes, strict=True))
        ]
    else:
        filters = [At("in_proj_weight", 0, repeat=3)]
        ports = [At(position, -1) for position in range(3)]
        columns = [At("in_proj_weight", 1)]
        reads = [Axis(block.embed_dim, inputs=ports, columns=columns, attributes=["embed_dim", "kdim", "vdim"])]
    heads = Axis(
        block.num_heads,
        filters=filters,
        columns=[At("out_proj.weight", 1)],
        tensors=[At("in_proj_bias", 0, repeat=3), At("bias_k", -1), At("bias_v", -1)],
        attributes=["num_heads"],
    )
    return [*reads, heads, Axis(block.out_proj.out_features, outputs=[At(0, -1)], filters=[At("out_proj.weight", 0)])]


@register(nn.MultiheadAttention)
def multihead_attention(block: nn.MultiheadAttention) -> list[Axis]:
    return needs_adapting(block, prunable_attention(block))
