"""Rules for norms and PReLU, whose output channels are their input channels, each with a few parameters of its own."""

from collections.abc import Sequence

from torch import nn

from ..own_sizes import AT
from .rule import At, Axis, register


def per_channel(
    size: int, dim: int | None, tensors: Sequence[str], attributes: Sequence[str], repeat: int = 1, exact: bool = True
) -> list[Axis]:
    """Declare one axis that lies along `dim` of both input and output, and along the last dimension of the tensors."""
    port = [At(0, dim, repeat)]
    places = [At(name, -1, repeat) for name in tensors]
    return [Axis(size, inputs=port, outputs=port, tensors=places, attributes=attributes, exact=exact)]


@register(nn.modules.batchnorm._NormBase)
def batch_or_instance_norm(layer: nn.BatchNorm2d) -> list[Axis]:
    unbatched = getattr(layer, "_get_no_batch_dim", None)  # an instance norm also takes an input with no batch
    dim = -unbatched() if unbatched else 1
    return per_channel(layer.num_features, dim, ["weight", "bias", "running_mean", "running_var"], ["num_features"])


@register(nn.GroupNorm)
def group_norm(layer: nn.GroupNorm) -> list[Axis]:
    size, tensors = layer.num_channels // layer.num_groups, ["weight", "bias"]
    return per_channel(size, 1, tensors, ["num_channels"], repeat=layer.num_groups, exact=False)


@register(nn.LayerNorm, nn.RMSNorm)
def layer_norm(layer: nn.LayerNorm) -> list[Axis]:
    size = "normalized_shape" + (f"{AT}{len(layer.normalized_shape) - 1}" if layer.weight is None else "")
    # Subclasses for feature maps normalise another dimension than the last.
    dim = -1 if type(layer).__module__.startswith("torch.nn.") else None
    tensors = ["weight", "bias"] if hasattr(layer, "bias") else ["weight"]
    return per_channel(layer.normalized_shape[-1], dim, tensors, [size], exact=False)


@register(nn.PReLU)
def prelu(layer: nn.PReLU) -> list[Axis]:
    if layer.num_parameters == 1:
        return []
    return per_channel(layer.num_parameters, 1, ["weight"], ["num_parameters"])
