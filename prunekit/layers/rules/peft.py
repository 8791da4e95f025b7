"""Rules for PEFT's adapters, matched by name so that it need not be installed."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from .rule import At, Axis, present, register

_RANK_LOCK = "it is an adapter's rank, which the adapter's config states"


@register("peft.tuners.lora.layer.LoraLayer")
def lora(layer: Any) -> list[Axis]:
    """Tie the LoRA factors to their base layer. Tracing cannot, since merged and inactive adapters do not run."""
    base = layer.get_base_layer()
    weight = next(f"{path}.weight" for path, module in layer.named_modules() if module is base)
    is_transposed = isinstance(base, nn.Embedding) or type(base).__name__ == "Conv1D"
    downs, ups = list(_factors(layer, "A")), list(_factors(layer, "B"))
    ranks = [Axis(len(layer.get_parameter(path)), tensors=[At(path, 0)], locked=_RANK_LOCK) for path in downs]
    if isinstance(base, nn.MultiheadAttention) or getattr(base, "groups", 1) > 1 or not hasattr(base, "weight"):
        return ranks
    biases = present(layer, *(f"lora_B.{name}.bias" for name in layer.lora_B))
    gains = {f"lora_magnitude_vector.{name}.weight": x.weight for name, x in layer.lora_magnitude_vector.items()}
    inputs = [At(weight, int(not is_transposed)), *(At(path, 1) for path in downs)]
    outputs = [At(weight, int(is_transposed)), *(At(path, 0) for path in (*ups, *biases))]
    outputs += [At(path, int(gain.dim() > 1)) for path, gain in gains.items()]
    in_axis = Axis(layer.in_features, tensors=inputs, attributes=["in_features"])
    out_axis = Axis(layer.out_features, tensors=outputs, attributes=["out_features"])
    if isinstance(base, nn.Embedding):
        return [out_axis, *ranks]
    if gains and base.weight.dim() == 2:
        # DoRA divides by the norm of each output's weights, which it computes from those of its parts.
        in_axis = replace(in_axis, inputs=[At(0, -1)], columns=inputs[:1], tensors=inputs[1:], exact=False)
        out_axis = replace(out_axis, outputs=[At(0, -1)], filters=outputs[:1], tensors=outputs[1:])
    return [in_axis, out_axis, *ranks]


def _factors(layer: Any, side: str) -> Iterator[str]:
    for holder in (f"lora_{side}", f"lora_embedding_{side}"):
        for name, factor in getattr(layer, holder).items():
            yield f"{holder}.{name}.weight" if isinstance(factor, nn.Module) else f"{holder}.{name}"


@register("peft.tuners.tuners_utils.BaseTunerLayer")
def other_adapter(layer: Any) -> list[Axis]:
    """Lock each dimension of an adapter that is neither an input nor an output of its layer."""
    widths = {1, *layer.get_base_layer().weight.shape} if present(layer.get_base_layer(), "weight") else {1}
    return [
        Axis(length, tensors=[At(path, dim)], locked=_RANK_LOCK)
        for path, parameter in layer.named_parameters()
        if not path.startswith("base_layer.")
        for dim, length in enumerate(parameter.shape)
        if length not in widths
    ]
