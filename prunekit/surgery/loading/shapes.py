"""Compares a checkpoint's shapes with the model's, refuses those that no prune can give, and makes a `Plan` of them."""

from collections import Counter
from collections.abc import Collection, Mapping
from fractions import Fraction
from typing import Any

from torch import Tensor, nn

from ...errors import PruneError
from ...layers.removed import PREFIX, VERSION
from ...layers.rules import LayerAxis, layers_of
from ...runtime import enclosing_paths, get_attribute
from ..plan import Cut, Plan
from .checkpoints import SAME_MODEL


class Shapes:
    """`before` holds the model's shapes by key, and `after` the checkpoint's. `keys` names each tensor once."""

    def __init__(self, own: Mapping[str, Any], values: Mapping[str, Any]) -> None:
        self.before = {key: tuple(tensor.shape) for key, tensor in own.items() if isinstance(tensor, Tensor)}
        self.after: dict[str, tuple[int, ...]] = {}
        self.keys: dict[Tensor, str] = {}
        for key in [key for key in values if key in self.before]:
            if not isinstance(values[key], Tensor) or values[key].is_meta:
                raise PruneError(f"`{key}` in the state dict holds no tensor data. Pass what model.state_dict() gave.")
            new = self.after[key] = tuple(values[key].shape)
            old, first = self.before[key], self.keys.setdefault(own[key], key)
            if len(new) == len(old) and all(old) and not all(new):
                raise PruneError(
                    f"`{key}` is empty, as in a removed block, but the checkpoint has lost its `{PREFIX}{VERSION}` "
                    "keys. Save the whole model.state_dict()."
                )
            if len(new) != len(old) or any(a > b or (a == 0 < b) for a, b in zip(new, old, strict=True)):
                raise self._mismatch(key, "pruning cannot give that")
            if self.after[first] != new:
                raise self._mismatch(key, f"it is tied to `{first}`, of shape {self.after[first]}")
            if not _are_equal(values[key], values[first]):
                raise PruneError(
                    f"`{key}` is tied to `{first}` in the model, but was saved with other values. {SAME_MODEL}"
                )
        self.changed = {tensor: key for tensor, key in self.keys.items() if self.after[key] != self.before[key]}

    def plan(self, model: nn.Module, lengths: Mapping[LayerAxis, int], size_attributes: Mapping[str, int]) -> Plan:
        """The plan keeps the first entries of each tensor, since their values are replaced anyway."""
        cuts = [
            Cut(key, dim, old, list(range(new)))
            for key, tensor in (*model.named_parameters(), *model.named_buffers())
            if tensor in self.changed
            for dim, old, new in self._shrunk_dims(self.changed[tensor])
        ]
        sizes = {path: size for axis, length in lengths.items() for path, size in axis.attributes_at(length).items()}
        return Plan({}, cuts, {**sizes, **size_attributes})

    def shrunk(self) -> dict[str, list[int]]:
        """The old lengths of the dimensions that shrink, by key."""
        return {key: [old for _, old, _ in self._shrunk_dims(key)] for key in self.changed.values()}

    def _shrunk_dims(self, key: str) -> list[tuple[int, int, int]]:
        pairs = zip(self.before[key], self.after[key], strict=True)
        return [(dim, old, new) for dim, (old, new) in enumerate(pairs) if new != old]

    def describe(self, key: str) -> str:
        return f"`{key}` has shape {self.after[key]} in the state dict and {self.before[key]} in the model"

    def _mismatch(self, key: str, why: str) -> PruneError:
        return PruneError(f"{self.describe(key)}: {why}. {SAME_MODEL}")

    def axis_lengths(
        self, model: nn.Module, has_example: bool, recorded: Collection[str], described: Collection[str]
    ) -> dict[LayerAxis, int]:
        """The new length of each axis that shrinks. Without an example, a tensor outside the layers must match one.

        `recorded` has the paths of the sizes that the checkpoint records, and `described` those that a config gives.
        """
        sizes: dict[LayerAxis, int] = {}
        channel_dims: dict[str, set[int]] = {}
        latest: dict[int, int] = {}  # by old width: the new width of the last layer that had it
        for axis in (axis for layer in layers_of(model).values() for axis in layer.axes if not axis.recorded):
            if axis.spec.sealed and _has_stated_sizes(axis, recorded, described):
                continue
            spans = [(key, span) for span in axis.spans if (key := self.keys.get(get_attribute(model, span.key)))]
            lengths = {key: Fraction(self.after[key][s.dim], s.repeat * s.inner) for key, s in spans}
            # A norm with no tensors keeps a width only to warn with. It follows the layer before it.
            size = min(lengths.values(), default=latest.get(axis.spec.size, axis.spec.size))
            for key, span in spans:
                channel_dims.setdefault(key, set()).add(span.dim)
                if lengths[key] != size:
                    shortest = min(lengths, key=lengths.__getitem__)
                    raise self._mismatch(shortest, f"that does not fit the same layer, where {self.describe(key)}")
                if lengths[key].denominator != 1:
                    raise self._mismatch(key, f"dimension {span.dim} must be a multiple of {span.repeat * span.inner}")
            if axis.spec.outputs:
                latest[axis.spec.size] = int(size)
            if size != axis.spec.size and (spans or not axis.spec.locked):
                sizes[axis] = int(size)

        shares = {Fraction(size, axis.spec.size) for axis, size in sizes.items()}
        shrunk = [
            (key, dim, Fraction(new, old)) for key in self.changed.values() for dim, old, new in self._shrunk_dims(key)
        ]
        # The tensors of a functional layer shrink by the same share. One name, repeated in each block, counts once.
        kinds = Counter(share for _, share in {(key.rpartition(".")[2], share) for key, _, share in shrunk})
        for key, dim, share in shrunk:
            if key in channel_dims and dim not in channel_dims[key]:
                raise self._mismatch(key, f"dimension {dim} holds no channels")
            is_explained = share in shares or kinds[share] > 1 or "weight" in key.rpartition(".")[2]
            if key not in channel_dims and not is_explained and not has_example:
                raise self._mismatch(key, "no layer shrank like that (pass `example` to have it tried)")
        return sizes


def _has_stated_sizes(heads: LayerAxis, recorded: Collection[str], described: Collection[str]) -> bool:
    """Whether a block's sizes are stated. Its weights do not tell fewer heads from narrower ones."""

    def any_inside(paths: Collection[str]) -> bool:
        return any(heads.layer in enclosing_paths(path) for path in paths)

    return any_inside(described) or (all(path in recorded for path in heads.attributes) and any_inside(recorded))


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return first is second or first.allclose(second.to(first), 0, 0, equal_nan=True)
