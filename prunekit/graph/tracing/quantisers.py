"""Stand-ins for torch's observers and fake quantisers, while a model is traced and proven.

The real ones take the range of whatever they are given, so a narrower tensor would be rounded differently. A stand-in
leaves the values alone. It only multiplies by ones that it makes from each per-channel tensor, which ties those to the
channels.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...errors import PruneError
from ...runtime import is_a, stored_tensors

_PER_CHANNEL = ("scale", "zero_point", "min_val", "max_val")


def bypass_quantisers(model: nn.Module) -> None:
    for _, quantiser in _quantisers(model):
        vars(quantiser)["forward"] = partial(_unchanged, quantiser)


def require_sized_quantisers(model: nn.Module) -> None:
    for name, quantiser in _quantisers(model):
        if any(not x.numel() for x in _per_channel_tensors(quantiser)):
            raise PruneError(f"`{name}` is a quantiser that has no scales yet. Run the model once first.")


def _quantisers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((name, x) for name, x in model.named_modules() if is_a(x, "FakeQuantizeBase") or is_a(x, "ObserverBase"))


def _per_channel_tensors(quantiser: nn.Module) -> list[Tensor]:
    if "per_channel" not in str(getattr(quantiser, "qscheme", "")):
        return []
    return [x for key, x in stored_tensors(quantiser).items() if key.rpartition(".")[2] in _PER_CHANNEL]


def _unchanged(quantiser: Any, x: Tensor) -> Tensor:
    for vector in filter(Tensor.numel, _per_channel_tensors(quantiser)):
        ones = (1,) * (x.dim() - 1 - quantiser.ch_axis % x.dim())
        x = x * (vector.to(x.dtype) * 0 + 1).view(-1, *ones)
    return x
