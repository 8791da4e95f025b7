"""The stage of reconstruction that refits each Linear and conv layer by least squares, in forward order.

Each layer learns to give the dense model's result from the inputs that the pruned model now feeds it, and so corrects
the errors before it. Every forward pass is recorded once on a tape and replayed layer by layer, so that the work is
linear in the depth. `linear_ops.py` finds the layers on the tape, and `ridge.py` solves for each.
"""

import itertools
import math
from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import some, warn
from ..graph.tracing.tape import Replay, Tape
from ..runtime import get_attribute, progress, stored_tensors, take, widened
from ..scoring.samples import Sample, real_rows
from ..surgery.journal import Cuts
from ..surgery.plan import Plan
from .linear_ops import LinearOp, find_linear_ops
from .ridge import Observations, regress

MAX_BYTES = 2 << 30  # of the activations that wait between layers
MAX_FEATURES = 8192  # inputs or outputs of a layer that is fitted
ROWS_PER_FEATURE, MIN_ROWS, MAX_ENTRIES = 64, 1 << 14, 1 << 26  # these set how many rows a layer samples
ENOUGH_ROWS_PER_FEATURE = 2  # with fewer, the user is warned
ADVICE_MARGIN = 1.25  # on the number of examples that the warning asks for, since those leave other widths


class _Pass:
    """One sample on its way through both models. `replays` and `ops` hold the pruned model's, then the dense one's."""

    def __init__(self, sample: Sample, held_out: bool, pruned: nn.Module, dense: nn.Module) -> None:
        self.sample, self.held_out = sample, held_out
        self.replays, self.ops = [], []
        for model in (pruned, dense):
            with Tape(holds_choices=True) as tape:
                result = sample.run(model)
            tape.keep(result)
            self.replays.append(Replay(tape))
            self.ops.append({key: op for key, op in find_linear_ops(tape, model).items() if _can_fit(op)})

    def bytes_from(self, keys: Sequence[str]) -> np.ndarray:
        """Return, for each layer, the most bytes that this pass holds from there on."""
        parts = zip(self.replays, self.ops, strict=True)
        return np.sum([r.tape.most_bytes(p[keys[-1]].end)[[p[key].start for key in keys]] for r, p in parts], axis=0)

    def rows(self, key: str, kept: Cuts, max_rows: int, generator: torch.Generator) -> Observations | None:
        """Advance to a layer and sample its inputs and errors. Return None if this pass cannot reach that layer."""
        ours, theirs = (ops.get(key) for ops in self.ops)
        if not ours or not theirs or ours.start < self.replays[0].position:
            return None
        x = ours.inputs(self.replays[0].run_to(ours.start))
        shape = x.shape[: 1 - ours.matrix.dim()]
        real = None if ours.is_conv else real_rows(x, self.sample.masks)
        candidates = torch.arange(shape.numel(), device="cpu") if real is None else real.nonzero()[:, 0].cpu()
        order = torch.randperm(len(candidates), generator=generator, device="cpu")
        chosen = candidates[order[:max_rows]].sort().values
        index = torch.unravel_index(chosen.to(x.device), shape) if shape else (None,)
        count = min(len(ours.results), len(theirs.results))
        got, want = (
            torch.stack([widened(part[index]) for part in op.outputs(replay, shape)[:count]]).sum(0)
            for op, replay in ((ours, self.replays[0].fork()), (theirs, self.replays[1]))
        )
        if ours.output_dim in kept:
            want = take(want, 1, np.array(kept[ours.output_dim].keep))
        # Least squares on the error in the scaled result; a channel that its norm has switched off stays as it is.
        scale = ours.scale
        errors = (want - got) * scale / (scale.square() + 1e-4 * scale.square().mean() + 1e-30)
        x, errors = (part.reshape(len(part), ours.groups, -1).transpose(0, 1) for part in (widened(x[index]), errors))
        return Observations(x, errors, want.norm(dim=1))


@torch.no_grad()
def fit_in_order(
    pruned: nn.Module,
    dense: nn.Module,
    plan: Plan,
    train: Sequence[Sample],
    validation: Sequence[Sample],
    warns: bool = True,
    frozen: Collection[str] = (),
) -> None:
    """Refit `pruned` in place, which `plan` made from `dense`. Each layer starts from its cut, unrepaired weights."""
    # Held-out samples are spread among the others, so that any first few hold both kinds.
    parts = {False: train, True: validation}
    places = [(n / len(part), held_out, sample) for held_out, part in parts.items() for n, sample in enumerate(part)]
    waiting = (_Pass(sample, held_out, pruned, dense) for _, held_out, sample in sorted(places, key=lambda x: x[:2]))
    passes, cuts, generator = [next(waiting), next(waiting)], plan.by_key(), torch.Generator().manual_seed(0)
    keys = [key for key in passes[0].ops[0] if key in passes[0].ops[1] and key not in frozen]
    names = {tensor: key for key, tensor in stored_tensors(pruned).items()}
    shortfalls = {}
    for key, held in zip(progress(keys, "fitting"), passes[0].bytes_from(keys) if keys else (), strict=True):
        # Deeper layers have fewer positions and need more examples, and there more of them fit in memory.
        passes += itertools.islice(waiting, max(int(MAX_BYTES / max(held, 1)) - len(passes), 0))
        op = passes[0].ops[0][key]
        offset = _offset(op)
        if offset is not None and names.get(offset) in frozen:
            offset = None
        for tensor in (op.kwargs["weight"], offset):
            if tensor is not None and tensor in names:
                _reset_to_plain_cut(tensor, get_attribute(dense, names[tensor]), cuts.get(names[tensor], {}))
        features = op.matrix[0].numel()
        max_rows = min(max(ROWS_PER_FEATURE * features, MIN_ROWS), MAX_ENTRIES // (features * op.groups))
        found: tuple[list[Observations], list[Observations]] = [], []
        for each in passes:
            rows = each.rows(key, cuts.get(key, {}), math.ceil(max_rows / len(passes)), generator)
            if rows:
                found[each.held_out].append(rows)
        if not all(found) or not any(rows.errors.any() for rows in found[0]):
            continue
        train_rows, validation_rows = map(Observations.concatenate, found)
        del found
        if len(train_rows.norms) < min(ENOUGH_ROWS_PER_FEATURE * features, max_rows // 2):
            shortfalls[key.removesuffix(".weight")] = ENOUGH_ROWS_PER_FEATURE * features / len(train_rows.norms)
        if fit := regress(train_rows, validation_rows, op.scale.view(op.groups, 1, -1), offset is not None):
            op.matrix.add_(fit[0].mT.reshape(op.matrix.shape))
            if offset is not None:
                offset.add_(fit[1].flatten(), alpha=1 if offset is op.kwargs["bias"] else -1)
    if shortfalls and warns:
        examples = sum(each.sample.size for each in passes)
        layers = some((f"`{name}`" for name in shortfalls), 3)
        enough = examples * max(shortfalls.values()) * ADVICE_MARGIN
        warn(
            f"The batches give too few rows to refit {layers} well. They hold {examples:,} examples, and "
            f"about {math.ceil(enough):,} like them would do."
        )


def _can_fit(op: LinearOp) -> bool:
    return bool(op.results) and max(len(op.matrix), op.matrix[0].numel()) <= MAX_FEATURES


def _offset(op: LinearOp) -> Tensor | None:
    """Return the tensor that can take a constant: the bias, or else the running mean of the norm that follows."""
    return op.norm["running_mean"] if op.kwargs["bias"] is None and op.norm else op.kwargs["bias"]


def _reset_to_plain_cut(tensor: Tensor, dense: Tensor, cuts: Cuts) -> None:
    for dim, cut in cuts.items():
        dense = take(dense, dim, np.array(cut.keep))
    tensor.copy_(dense)
