"""Load a pruned state dict into a dense model."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from fractions import Fraction
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...errors import PruneError, brief, some
from ...graph.example import Example
from ...graph.tracing.profiling import profile, profile_example
from ...graph.tracing.snapshots import guarded
from ...layers.adapting import adaptations, prunable_equal
from ...layers.removed import PREFIX, VERSION, marker_of, running_modules
from ...layers.rules import Layer, LayerAxis, layers_of
from ...runtime import get_attribute, leave_inference_mode, plain_name, stored_tensors
from ...runtime.devices import raise_if_out_of_memory
from ...runtime.wrappers import Wrappers
from ..apply import apply, rederive
from ..blocks import skips_in
from ..journal import Journal, transaction, undo_all
from ..listeners import announce
from ..plan import Cut, Plan
from ..size_buffers import add_record, inferred_sizes, record_sizes, saved_sizes
from ..unsaved import make_persistent
from .checkpoints import SAME_MODEL, find_weights, match_keys
from .unrecorded import UNCHANGED, is_whole


class Extras:
    """What a library keeps beside the weights, such as a config, and must follow a load. The base class has none."""

    def resizing(self, journal: Journal, model: nn.Module, state: Mapping[str, Any]) -> AbstractContextManager[None]:
        """The model is resized inside."""
        return nullcontext()

    def after_resize(self, journal: Journal, model: nn.Module, cuts: Sequence[Cut]) -> None:
        """The cuts give the new lengths, but not which entries stayed."""


def load_resized(
    model: nn.Module,
    state: Mapping[str, Any],
    extras: Extras,
    example: Example | None = None,
    entry: str | None = None,
    undo: bool = True,
    copies: bool = True,
    whole: bool = False,
) -> None:
    """Without `copies`, only the tensors that shrink get their values. `whole` says that no key was left out."""
    wrappers = Wrappers(model)
    model, journal = wrappers.model, Journal(wrappers if undo else None)
    if wrappers.sharded:
        raise PruneError("This model is sharded. Load the full state dict first, and call fully_shard afterwards.")
    state = find_weights(model.state_dict(), state, entry)
    whole = whole or is_whole(state, getattr(state, "_metadata", None))
    leave_inference_mode(model)

    def load() -> None:
        dense = None if example is None else profile_example(model, layers_of(model), example)[0].outputs
        with transaction(wrappers, journal):
            with extras.resizing(journal, model, state):
                values, shapes = _resize(journal, model, state, extras, example, whole)
            if example is not None and dense is not None:
                _check_outputs(model, example, dense, shapes)
            for tensor in (x for x in shapes.keys if x not in shapes.changed) if copies and undo else ():
                journal.on_undo(partial(tensor.copy_, tensor.to("cpu", copy=True)))
            if copies:
                model.load_state_dict(values, strict=False)
            rederive(running_modules(model))
            announce(shapes.keys)

    guarded(model, load, partial(undo_all, wrappers, journal))
    journal.forget()


def _resize(
    journal: Journal, model: nn.Module, state: Mapping[str, Any], extras: Extras, example: Example | None, whole: bool
) -> tuple[Any, Any]:
    paths = {plain_name(path): path for path, _ in model.named_modules()}
    emptying = _remove_blocks(journal, model, paths, state)
    make_persistent(journal, model, state)
    stated = saved_sizes(journal, model, paths, state)
    record_sizes(journal, model, stated)
    for owner, _, name in (key.rpartition(".") for key in state):
        if name == UNCHANGED and owner in paths:
            add_record(journal, model, paths[owner], name)
    own = model.state_dict(keep_vars=True)
    values = match_keys(own, state)
    shapes = _Shapes(own, values)
    sizes = shapes.axis_sizes(model, layers_of(model), trust_free_tensors=example is not None)
    if shapes.changed and not stated and (example is not None or not whole):
        stated = inferred_sizes(model, example, {} if whole else shapes.shrunk(), shapes.after)
        record_sizes(journal, model, stated)
    if any(prunable_equal(model.get_submodule(axis.layer)) for axis in sizes):
        for change in adaptations(model):
            journal.assign(*change)
    for tensor in shapes.changed:
        if tensor.is_leaf and tensor.grad is not None:
            journal.assign(tensor, "grad", None)
    apply(plan := shapes.plan(model, sizes, stated), model, journal)
    for tensor, key in shapes.changed.items():
        journal.replace(tensor, values[key])
    if shapes.changed or skips_in(state):
        extras.after_resize(journal, model, [*emptying, *plan.cuts])
    values._metadata = own._metadata  # type: ignore[attr-defined]
    return values, shapes


def _remove_blocks(
    journal: Journal, model: nn.Module, modules: Mapping[str, str], state: Mapping[str, Any]
) -> list[Cut]:
    """Those that the state marks. A block's tensors may also belong to the module around it, as a layer scale does."""
    marked = skips_in(state)
    skips = {modules[path]: name for path, name in marked.items() if path in modules}
    skips = {path: name for path, name in skips.items() if not marker_of(model.get_submodule(path))}
    cuts, inside = [], tuple(f"{path}." for path in skips)
    for key, tensor in stored_tensors(model).items() if skips else ():
        saved = state.get(plain_name(key))
        if key.startswith(inside) or (isinstance(saved, Tensor) and not saved.numel()):
            cuts += [Cut(key, dim, length, []) for dim, length in enumerate(tensor.shape)]
    apply(Plan({}, cuts, {}, skips), model, journal)
    return cuts


class _Shapes:
    """The checkpoint's shapes beside the model's."""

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
                raise self.mismatch(key, "pruning cannot give that")
            if self.after[first] != new:
                raise self.mismatch(key, f"it is tied to `{first}`, of shape {self.after[first]}")
            if not _are_equal(values[key], values[first]):
                raise PruneError(
                    f"`{key}` is tied to `{first}` in the model, but was saved with other values. {SAME_MODEL}"
                )
        self.changed = {tensor: key for tensor, key in self.keys.items() if self.after[key] != self.before[key]}

    def plan(self, model: nn.Module, sizes: Mapping[LayerAxis, int], stated: Mapping[str, int]) -> Plan:
        """Which entries stay does not matter, since the values are replaced."""
        cuts = [
            Cut(key, dim, old, list(range(new)))
            for key, tensor in (*model.named_parameters(), *model.named_buffers())
            if tensor in self.changed
            for dim, (old, new) in enumerate(zip(tensor.shape, self.after[self.changed[tensor]], strict=True))
            if new != old
        ]
        return Plan(
            {}, cuts, {k: v for axis, size in sizes.items() for k, v in axis.attributes_at(size).items()} | {**stated}
        )

    def shrunk(self) -> dict[str, list[int]]:
        """The old lengths of the dimensions that shrink, by key."""
        pairs = {key: zip(self.before[key], self.after[key], strict=True) for key in self.changed.values()}
        return {key: [old for old, new in each if new != old] for key, each in pairs.items()}

    def describe(self, key: str) -> str:
        return f"`{key}` has shape {self.after[key]} in the state dict and {self.before[key]} in the model"

    def mismatch(self, key: str, why: str) -> PruneError:
        return PruneError(f"{self.describe(key)}: {why}. {SAME_MODEL}")

    def axis_sizes(self, model: nn.Module, layers: dict[str, Layer], trust_free_tensors: bool) -> dict[LayerAxis, int]:
        """The new length of each axis that shrinks."""
        sizes: dict[LayerAxis, int] = {}
        channel_dims: dict[str, set[int]] = {}
        latest: dict[int, int] = {}
        for axis in (axis for layer in layers.values() for axis in layer.axes if not axis.recorded):
            spans = [(key, span) for span in axis.spans if (key := self.keys.get(get_attribute(model, span.key)))]
            lengths = {key: Fraction(self.after[key][s.dim], s.repeat * s.inner) for key, s in spans}
            # A norm with no tensors keeps a width only to warn with. It follows the layer before it.
            size = min(lengths.values(), default=latest.get(axis.spec.size, axis.spec.size))
            for key, span in spans:
                channel_dims.setdefault(key, set()).add(span.dim)
                if lengths[key] != size:
                    shortest = min(lengths, key=lengths.__getitem__)
                    raise self.mismatch(shortest, f"that does not fit the same layer, where {self.describe(key)}")
                if lengths[key].denominator != 1:
                    raise self.mismatch(key, f"dimension {span.dim} must be a multiple of {span.repeat * span.inner}")
            if axis.spec.outputs:
                latest[axis.spec.size] = int(size)
            if size != axis.spec.size and (spans or not axis.spec.locked):
                sizes[axis] = int(size)

        shares = {Fraction(size, axis.spec.size) for axis, size in sizes.items()}
        shrunk = [
            (key, dim, Fraction(new, old))
            for key in self.changed.values()
            for dim, (new, old) in enumerate(zip(self.after[key], self.before[key], strict=True))
            if new != old
        ]
        # Functional layers shrink among themselves. Equal tables in each block are no such evidence.
        kinds = Counter(share for _, share in {(key.rpartition(".")[2], share) for key, _, share in shrunk})
        for key, dim, share in shrunk:
            if key in channel_dims and dim not in channel_dims[key]:
                raise self.mismatch(key, f"dimension {dim} holds no channels")
            is_explained = share in shares or kinds[share] > 1 or "weight" in key.rpartition(".")[2]
            if key not in channel_dims and not is_explained and not trust_free_tensors:
                raise self.mismatch(key, "no layer shrank like that (pass `example` to have it tried)")
        return sizes


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return first is second or first.allclose(second.to(first), 0, 0, equal_nan=True)


def _check_outputs(model: nn.Module, example: Example, dense: list[tuple[int, ...]], shapes: _Shapes) -> None:
    layers = layers_of(model)
    reached: list[str] = []

    def refusal(fault: str) -> PruneError:
        keys = (span.key for name in reversed(reached) for axis in layers[name].axes for span in axis.spans)
        suspect = next((key for key in keys if key in shapes.changed.values()), None)
        hint = f" Nearest to that, {shapes.describe(suspect)}." if suspect else ""
        return PruneError(f"With these shapes {fault}.{hint} {SAME_MODEL}")

    try:
        outputs = profile(model, layers, example, reached).outputs
    except Exception as error:
        raise_if_out_of_memory(error)
        raise refusal(f"it fails on the example with {brief(error)}") from error
    if outputs != dense:
        raise refusal(f"its outputs go from shapes {some(dense)} to {some(outputs)}")
