"""Rules for PEFT's adapters, matched by name so that it need not be installed."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from .rule import At, Axis, present, register

_RANK = "it is an adapter's rank, which the adapter's config states"


@register("peft.tuners.lora.layer.LoraLayer")
def lora(layer: Any) -> list[Axis]:
    """Merged and inactive adapters do not run, so only a rule can tie them to their layer."""
    base = layer.get_base_layer()
    weight = next(f"{path}.weight" for path, module in layer.named_modules() if module is base)
    is_transposed = isinstance(base, nn.Embedding) or type(base).__name__ == "Conv1D"
    downs, ups = list(_factors(layer, "A")), list(_factors(layer, "B"))
    if isinstance(base, nn.MultiheadAttention) or getattr(base, "groups", 1) > 1 or not hasattr(base, "weight"):
        return list(_ranks(layer, downs))
    biases = present(layer, *(f"lora_B.{name}.bias" for name in layer.lora_B))
    gains = [
        (f"lora_magnitude_vector.{name}.weight", gain.weight) for name, gain in layer.lora_magnitude_vector.items()
    ]
    inputs = [At(weight, int(not is_transposed)), *(At(path, 1) for path in downs)]
    outputs = [At(weight, int(is_transposed)), *(At(path, 0) for path in (*ups, *biases))]
    outputs += [At(path, int(gain.dim() > 1)) for path, gain in gains]
    sides = [(inputs, "in_features"), (outputs, "out_features")]
    axes = [Axis(getattr(layer, name), tensors=tensors, attributes=[name]) for tensors, name in sides]
    if gains and base.weight.dim() == 2 and not isinstance(base, nn.Embedding):
        # DoRA divides by the norm of each output's weights, which it computes from those of its parts.
        axes = [
            replace(axes[0], inputs=[At(0, -1)], columns=inputs[:1], tensors=inputs[1:], exact=False),
            replace(axes[1], outputs=[At(0, -1)], filters=outputs[:1], tensors=outputs[1:]),
        ]
    return [*axes[isinstance(base, nn.Embedding) :], *_ranks(layer, downs)]


def _factors(layer: Any, side: str) -> Iterator[str]:
    for holder in (f"lora_{side}", f"lora_embedding_{side}"):
        for name, factor in getattr(layer, holder).items():
            yield f"{holder}.{name}.weight" if isinstance(factor, nn.Module) else f"{holder}.{name}"


def _ranks(layer: Any, downs: list[str]) -> Iterator[Axis]:
    for path in downs:
        yield Axis(len(layer.get_parameter(path)), tensors=[At(path, 0)], locked=_RANK)


@register("peft.tuners.tuners_utils.BaseTunerLayer")
def other_adapter(layer: Any) -> list[Axis]:
    """Any dimension of an adapter that is neither an input nor an output of its layer."""
    widths = {1, *layer.get_base_layer().weight.shape} if present(layer.get_base_layer(), "weight") else {1}
    return [
        Axis(length, tensors=[At(path, dim)], locked=_RANK)
        for path, parameter in layer.named_parameters()
        if not path.startswith("base_layer.")
        for dim, length in enumerate(parameter.shape)
        if length not in widths
    ]
