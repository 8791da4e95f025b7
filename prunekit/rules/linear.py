"""Linear layers and embeddings."""

from torch import nn

from .rule import At, Axis, register
from .storage import shape_of


@register(nn.Linear)
def linear(layer: nn.Linear) -> list[Axis]:
    outputs, inputs = shape_of(layer, "weight", 2)
    return [
        Axis(inputs, inputs=[At(0, -1)], columns=[At("weight", 1)], attributes=["in_features"]),
        Axis(
            outputs,
            outputs=[At(0, -1)],
            filters=[At("weight", 0)],
            tensors=[At("bias", 0)],
            attributes=["out_features"],
        ),
    ]


@register(nn.Embedding, nn.EmbeddingBag)
def embedding(layer: nn.Embedding) -> list[Axis]:
    return [
        Axis(
            layer.embedding_dim,
            outputs=[At(0, -1)],
            filters=[At("weight", 1)],
            attributes=["embedding_dim"],
            exact=layer.max_norm is None,
        )
    ]
