"""Rules for linear layers and embeddings."""

from torch import nn

from .rule import At, Axis, register
from .storage import shape_of


@register(nn.Linear)
def linear(layer: nn.Linear) -> list[Axis]:
    outputs, inputs = shape_of(layer, "weight", 2)
    port, bias = [At(0, -1)], [At("bias", 0)]  # the channels lie in the last dimension of argument or result 0
    return [
        Axis(inputs, inputs=port, columns=[At("weight", 1)], attributes=["in_features"]),
        Axis(outputs, outputs=port, filters=[At("weight", 0)], tensors=bias, attributes=["out_features"]),
    ]


@register(nn.Embedding, nn.EmbeddingBag)
def embedding(layer: nn.Embedding) -> list[Axis]:
    size, exact = shape_of(layer, "weight", 2)[1], layer.max_norm is None
    return [Axis(size, outputs=[At(0, -1)], filters=[At("weight", 1)], attributes=["embedding_dim"], exact=exact)]
