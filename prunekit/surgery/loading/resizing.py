"""Loads a pruned state dict into a dense model, all or nothing. `pk.load_state_dict` calls `load_resized`.

It needs no pruner: the plan is read from the checkpoint's shapes and marker buffers, and goes through `apply`.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...errors import PruneError, brief, some
from ...graph.example import Example
from ...graph.tracing.profiling import profile, profile_example
from ...graph.tracing.snapshots import guarded
from ...layers.adapting import adaptations, prunable_equal
from ...layers.removed import marker_of, running_modules
from ...layers.rules import layers_of
from ...runtime import is_a, join, leave_inference_mode, plain_name, stored_tensors
from ...runtime.devices import raise_if_out_of_memory
from ...runtime.wrappers import Wrappers
from ..apply import apply
from ..blocks import skips_in
from ..derived import refresh_derived
from ..journal import Journal, transaction, undo_all
from ..listeners import announce
from ..plan import Cut, Plan
from ..size_buffers import UNCHANGED, add_record, has_all_records, record_sizes
from ..unsaved import make_persistent
from .checkpoints import SAME_MODEL, find_weights, match_keys
from .shapes import Shapes
from .size_attributes import inferred_sizes, saved_sizes


class Extras:
    """Hooks for what a library keeps beside the weights, such as a config. In this base class they do nothing."""

    def resizing(
        self, journal: Journal, model: nn.Module, state: Mapping[str, Any]
    ) -> AbstractContextManager[Collection[str]]:
        """A context manager, inside which the model is resized. It gives the paths of the sizes that it will set."""
        return nullcontext(())

    def after_resize(self, journal: Journal, model: nn.Module, cuts: Sequence[Cut]) -> None:
        """Called if the model shrank. The cuts give the new lengths, but not which entries the prune kept."""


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
    """Shrink the model to the checkpoint's shapes and load it. `entry` chooses among several state dicts in `state`.

    Without `copies`, only the tensors that shrink get their values. `whole` promises that no key was left out.
    """
    wrappers = Wrappers(model)
    model, journal = wrappers.model, Journal(wrappers if undo else None)
    if wrappers.sharded:
        raise PruneError("This model is sharded. Load the full state dict first, and call fully_shard afterwards.")
    state = find_weights(model.state_dict(), state, entry)
    whole = whole or has_all_records(state)
    leave_inference_mode(model)

    def load() -> None:
        dense = None if example is None else profile_example(model, layers_of(model), example)[0].outputs
        with transaction(wrappers, journal):
            with extras.resizing(journal, model, state) as described:
                values, shapes = _resize(journal, model, state, extras, example, whole, described)
            if example is not None and dense is not None:
                _check_outputs(model, example, dense, shapes)
            if copies and undo:
                for tensor in shapes.keys.keys() - shapes.changed.keys():
                    journal.on_undo(partial(tensor.copy_, tensor.to("cpu", copy=True)))
            if copies:
                model.load_state_dict(values, strict=False)
            refresh_derived(running_modules(model))
            announce(shapes.keys)

    guarded(model, load, partial(undo_all, wrappers, journal))
    journal.forget()


def _resize(
    journal: Journal,
    model: nn.Module,
    state: Mapping[str, Any],
    extras: Extras,
    example: Example | None,
    whole: bool,
    described: Collection[str],
) -> tuple[Mapping[str, Any], Shapes]:
    """Shrink the model. Returns the state under the model's own keys, and how its shapes compared."""
    paths = {plain_name(path): path for path, _ in model.named_modules()}
    emptying = _remove_blocks(journal, model, paths, state)
    make_persistent(journal, model, state)
    sizes = saved_sizes(journal, model, paths, state)
    record_sizes(journal, model, sizes)
    for owner, _, name in (key.rpartition(".") for key in state):
        if name == UNCHANGED and owner in paths:
            add_record(journal, model, paths[owner], name)
    own = model.state_dict(keep_vars=True)
    values = match_keys(own, state)
    _resize_observers(journal, model, values)
    shapes = Shapes(own, values)
    lengths = shapes.axis_lengths(model, example is not None, sizes, described)
    if shapes.changed and not sizes and (example is not None or not whole):
        sizes = inferred_sizes(model, example, {} if whole else shapes.shrunk(), shapes.after)
        record_sizes(journal, model, sizes)
    if any(prunable_equal(model.get_submodule(axis.layer)) for axis in lengths):  # so it was pruned after pk.adapt
        for change in adaptations(model):
            journal.assign(*change)
    for tensor in shapes.changed:
        if tensor.is_leaf and tensor.grad is not None:
            journal.assign(tensor, "grad", None)
    plan = shapes.plan(model, lengths, sizes)
    apply(plan, model, journal)
    for tensor, key in shapes.changed.items():
        journal.replace(tensor, values[key])
    if shapes.changed or skips_in(state):
        extras.after_resize(journal, model, [*emptying, *plan.cuts])
    values._metadata = own._metadata  # type: ignore[attr-defined]
    return values, shapes


def _resize_observers(journal: Journal, model: nn.Module, values: Mapping[str, Any]) -> None:
    """The ranges and scales of quantisation-aware training get their lengths from the first batch, so any will do."""
    for path, module in model.named_modules(remove_duplicate=False):
        if is_a(module, "ObserverBase") or is_a(module, "FakeQuantizeBase"):
            for name, buffer in module.named_buffers(recurse=False):
                if isinstance(saved := values.get(join(path, name)), Tensor) and saved.shape != buffer.shape:
                    journal.assign(buffer, "data", saved.to(buffer, copy=True))


def _remove_blocks(journal: Journal, model: nn.Module, paths: Mapping[str, str], state: Mapping[str, Any]) -> list[Cut]:
    """Remove the blocks that the state marks as removed, and return the cuts that emptied them."""
    skips = {paths[path]: name for path, name in skips_in(state).items() if path in paths}
    skips = {path: name for path, name in skips.items() if not marker_of(model.get_submodule(path))}
    if not skips:
        return []
    cuts, inside = [], tuple(f"{path}." for path in skips)
    for key, tensor in stored_tensors(model).items():
        saved = state.get(plain_name(key))  # a block's tensor may belong to the module around it, as a layer scale does
        if key.startswith(inside) or (isinstance(saved, Tensor) and not saved.numel()):
            cuts += [Cut(key, dim, length, []) for dim, length in enumerate(tensor.shape)]
    apply(Plan({}, cuts, {}, skips), model, journal)
    return cuts


def _check_outputs(model: nn.Module, example: Example, dense: list[tuple[int, ...]], shapes: Shapes) -> None:
    """Raise unless the resized model runs on the example, and its outputs have the dense model's shapes."""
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
