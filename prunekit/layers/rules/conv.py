"""The rule for convolutions of any dimension: plain, transposed, grouped and depthwise."""

from torch import nn

from .rule import At, Axis, register
from .storage import shape_of

# A grouped conv cut to one channel a group looks depthwise, and a depthwise one cut to one group looks plain.
# Such a layer notes in this attribute whether it is depthwise, so that it goes on shrinking as a fresh model expects.
KIND = "_prunekit_depthwise"


def looks_depthwise(layer: nn.modules.conv._ConvNd) -> bool:
    return layer.groups > 1 and layer.groups in (layer.in_channels, layer.out_channels)


def is_depthwise(layer: nn.modules.conv._ConvNd) -> bool:
    return getattr(layer, KIND, looks_depthwise(layer))


@register(nn.modules.conv._ConvNd)
def conv(layer: nn.Conv2d) -> list[Axis]:
    groups = layer.groups
    shape = shape_of(layer, "weight", len(layer.kernel_size) + 2)
    port_dim = 1 - len(shape)
    inputs, outputs = shape[0] // groups, shape[1]
    if not layer.transposed:
        inputs, outputs = outputs, inputs

    if is_depthwise(layer):
        ports, sizes = [At(0, port_dim)], ["in_channels", "out_channels", "groups"]
        return [Axis(groups, inputs=ports, outputs=ports, tensors=[At("weight", 0), At("bias", 0)], attributes=sizes)]

    # Every group loses the same offset, so an index of either axis is one channel of each group.
    port, rows, shared = At(0, port_dim, groups), At("weight", 0, groups), At("weight", 1)
    column, filter_ = (rows, shared) if layer.transposed else (shared, rows)
    return [
        Axis(inputs, inputs=[port], columns=[column], attributes=["in_channels"]),
        Axis(outputs, outputs=[port], filters=[filter_], tensors=[At("bias", 0, groups)], attributes=["out_channels"]),
    ]
