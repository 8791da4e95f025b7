"""The stage of reconstruction that refits each Linear and conv layer by least squares, in forward order.

Each layer learns to give the dense model's result from the inputs that the pruned model now feeds it, and so corrects
the errors before it. A layer that ends in a residual sum learns the dense sum less the pruned shortcut, and its block
is then refined. The ridge is chosen on held-out rows, and a fit that does not help those is dropped.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ..errors import some, warn
from ..runtime import take, widened
from ..runtime.devices import from_host
from ..runtime.gauges import trim_heap
from ..runtime.progress import Progress
from ..runtime.ranks import Ranks
from ..scoring.least_squares import Sums, solve
from ..scoring.samples import Sample
from ..surgery.derived import set_weight
from ..surgery.plan import Plan
from .block_refinement import BlockRefiner
from .dense_results import DenseResults, DenseRows
from .linear_ops import LinearOp, inverse
from .rows import Accumulator, Choice, Rows, by_group, choose
from .streams import Recorder, Stream, Streams

ROWS_PER_FEATURE, MIN_ROWS = 32, 1 << 14  # these set how many rows a layer samples, by the inputs of the dense one
RIDGES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0)  # the penalties to try, as shares of each feature's variance
ENOUGH_ROWS_PER_FEATURE = 2  # with fewer, the user is warned
ADVICE_MARGIN = 1.25  # on the number of examples that the warning asks for, since those leave other widths
WIDE_OUTPUT = 4  # outputs for each input; sums over more of them, as of a vocabulary, would take too much memory
HELD_OUT_SHARE = 1 / 8  # of the rows, if no whole sample is held out


@dataclass
class LayerwiseFit:
    """Refits the `pruned` model in place, which `plan` made from the `dense` one. Tensors in `frozen` stay."""

    pruned: Recorder
    dense: Recorder
    plan: Plan
    ranks: Ranks = field(default_factory=Ranks)
    frozen: Collection[Tensor] = ()
    dense_results: DenseResults | None = None  # not with a refiner, which needs the dense stream to advance
    shortfalls: dict[str, float] = field(default_factory=dict)  # by layer: how many times more rows it needs

    def __post_init__(self) -> None:
        self._cuts = self.plan.by_key()

    @torch.no_grad()
    def run(
        self,
        train: Sequence[Sample],
        validation: Sequence[Sample],
        progress: Progress,
        share: float = 1,
        refiner: BlockRefiner | None = None,
    ) -> None:
        # Held-out samples are spread among the others, so that any first few hold both kinds.
        parts = {False: train, True: validation}
        places = [
            (n / len(part), held_out, sample) for held_out, part in parts.items() for n, sample in enumerate(part)
        ]
        samples = [(sample, held_out) for _, held_out, sample in sorted(places, key=lambda x: x[:2])]
        streams, self._splits_rows = Streams([self.pruned, self.dense], samples, len(samples)), not validation
        self._dense_ops = streams.active[0].tracks[1].recording.ops
        keys = self.ranks.common([key for key in streams.ops if key in self._dense_ops])
        for ops in progress.over("fitting", self._together([streams.ops[key] for key in keys]), share):
            if ops[0].parameter not in self.frozen:
                with self.pruned.fetch.holding(), self.dense.fetch.holding():
                    self._fit(streams, ops, refiner)
            if refiner and len(ops[0].results) == len(self._dense_ops[ops[0].key].results) == 2:
                refiner.refine(streams, ops[0].key, ops[0].kept_outputs(self._cuts))
            if len(ops[0].results) == 2:
                trim_heap()

    def warn_of_shortfalls(self, examples: int) -> None:
        if self.shortfalls:
            layers = some((f"`{name}`" for name in self.shortfalls), 3)
            enough = examples * max(self.shortfalls.values()) * ADVICE_MARGIN
            warn(
                f"The batches give too few rows to refit {layers} well. They hold {examples:,} examples, and "
                f"about {math.ceil(enough):,} like them would do."
            )

    def _corrects_inputs(self, op: LinearOp) -> bool:
        """Whether it is cheaper to predict the layer's dense inputs than its outputs, and to fold that into it."""
        is_plain = op.groups == 1 and len(op.results) == 1 and not op.derivation and op.parameter not in self.frozen
        dense_features = self._dense_ops[op.key].features
        if op.is_conv:
            return is_plain and op.outputs >= op.features == dense_features
        return is_plain and (op.features == dense_features or op.outputs > WIDE_OUTPUT * dense_features)

    def _kept_inputs(self, op: LinearOp) -> np.ndarray | None:
        cut = self._cuts.get(op.key, {}).get(1 - op.output_dim)
        return None if cut is None else np.array(cut.keep)

    def _together(self, ops: Sequence[LinearOp]) -> list[list[LinearOp]]:
        """Put the layers that share a prediction of their inputs, as queries, keys and values do, in one list."""
        lists: dict[object, list[LinearOp]] = {}
        for op in ops:
            shares = self._corrects_inputs(op) and not op.is_conv
            lists.setdefault((op.kwargs["input"], self._has_constant(op)) if shares else op.key, []).append(op)
        return list(lists.values())

    def _has_constant(self, op: LinearOp) -> bool:
        return op.offset is not None and op.offset not in self.frozen

    def _as_cut(self, op: LinearOp, dense: Tensor) -> Tensor:
        """Keep, along the last dimension, the dense outputs that the layer still has, and scale them as the cut did."""
        kept, gain = op.kept_outputs(self._cuts), self.plan.gains.get(op.key)
        dense = dense if kept is None else take(dense, -1, kept)
        return dense * dense.new_tensor(gain.factors) if gain else dense

    def _fit(self, streams: Streams, ops: Sequence[LinearOp], refiner: BlockRefiner | None) -> None:
        op, fetch = ops[0], self.pruned.fetch
        of_inputs, dense_features = self._corrects_inputs(op), self._dense_ops[op.key].features
        targets = dense_features if of_inputs else op.outputs // op.groups
        accumulator = Accumulator(op, targets, fetch(op.parameter), holds_out=True)
        wanted = max(ROWS_PER_FEATURE * dense_features, MIN_ROWS)
        for stream, count in streams.at(op.key, wanted // self.ranks.count):
            if refiner:
                refiner.mark_start(stream)
            for rows, held_out in self._rows(stream, op.key, count, of_inputs):
                accumulator.add(rows, held_out)
        accumulator.flush()
        for tensor in (tensor for sums in accumulator.sums for tensor in sums.tensors):
            self.ranks.sum(tensor)
        (train, validation), counts = accumulator.sums, self.ranks.total(*accumulator.counts)
        if not all(counts) or not train.cross.any():
            return
        if counts[0] < ENOUGH_ROWS_PER_FEATURE * op.features:
            self.shortfalls[op.layer] = ENOUGH_ROWS_PER_FEATURE * op.features / counts[0]
        if of_inputs:  # an input matters as much as the weights that read it
            weights = (self._as_cut(each, self._dense_ops[each.key].matrix(self.dense.fetch)) for each in ops)
            norms = (torch.linalg.vector_norm(weight, dim=2, dtype=train.cross.dtype) for weight in weights)
            importance = torch.stack([norm.square() for norm in norms]).sum(0)
        else:
            importance = op.scale(fetch).view(op.groups, -1).square()
        solution = _best_solution(train, validation, counts[0], self._has_constant(op), importance)
        if solution is not None and of_inputs:
            for each in ops:
                self._fold(each, solution)
        elif solution is not None:
            self._add(op, solution, validation, importance)

    def _rows(self, stream: Stream, key: str, count: int, of_inputs: bool) -> Iterator[tuple[Rows, bool]]:
        """Advance a stream to a layer. Yield some of its inputs with their errors, and whether those are held out."""
        (pruned, dense), ours, theirs = stream.tracks, *(track.op(key) for track in stream.tracks)
        if not ours or not theirs or ours.rows != theirs.rows:
            return
        x = ours.inputs(pruned.replay)
        dims, parts = x.dim() + 1 - ours.parameter.dim(), min(len(ours.results), len(theirs.results))

        def dense_rows() -> list[DenseRows]:
            want = theirs.inputs(dense.replay) if of_inputs else theirs.result(dense.replay, parts)
            choices = self._held_out(choose(theirs, x, stream, count), stream)
            return [DenseRows(choice, choice.of(want, dims if of_inputs else 2), held) for choice, held in choices]

        cache = self.dense_results
        chunks = cache.get((stream.number, key, count, of_inputs, parts), dense_rows) if cache else dense_rows()
        if not of_inputs:
            got = ours.result(pruned.replay.fork(), parts)
            unscale = inverse(ours.scale(self.pruned.fetch))  # the error is in the result after the norm
        for choice, target, held_out in chunks:
            inputs = choice.of(x, dims)
            if of_inputs:
                if (kept := self._kept_inputs(ours)) is None:
                    errors = target - inputs
                else:
                    errors = target.index_add(1, from_host(kept, target.device), inputs, alpha=-1)
            else:
                target = self._as_cut(ours, target)
                errors = (target - choice.of(got, 2)) * unscale
            yield Rows(by_group(ours, inputs), by_group(ours, errors), target.norm(dim=1), choice.weights), held_out

    def _held_out(self, choices: Iterator[Choice], stream: Stream) -> Iterator[tuple[Choice, bool]]:
        for choice in choices:
            if self._splits_rows:
                count = len(choice.indices) - int(HELD_OUT_SHARE * len(choice.indices))
                parts = zip(*(part.tensor_split([count]) for part in choice), (False, True), strict=True)
                yield from ((Choice(index, weights), held_out) for index, weights, held_out in parts if len(index))
            else:
                yield choice, stream.held_out

    def _fold(self, op: LinearOp, solution: Tensor) -> None:
        """Make the layer apply its dense weights to the predicted inputs."""
        dense, fetch = self._dense_ops[op.key], self.dense.fetch
        weight = self._as_cut(op, dense.matrix(fetch))
        change, kept = solution.to(weight.dtype), self._kept_inputs(op)
        plain = weight if kept is None else take(weight, 1, kept)
        op.parameter.copy_(op.as_weight(torch.baddbmm(plain, change[:, :-1], weight)))
        if self._has_constant(op) and dense.offset is not None and op.offset is not None:
            op.offset.copy_(self._as_cut(op, fetch(dense.offset)))
            _shift(op, (change[:, -1:] @ weight).flatten())

    def _add(self, op: LinearOp, solution: Tensor, validation: Sums, importance: Tensor) -> None:
        """Add to the layer's weights. A parametrization may turn them into others, which must then help too."""
        model, fetch = self.pruned.model, self.pruned.fetch
        before = widened(op.matrix(fetch)).clone()
        undo = set_weight(model, op.key, op.as_weight(before + solution[:, :-1]))
        if op.derivation:
            solution[:, :-1] = op.matrix(lambda tensor: tensor.to(before.device)) - before
            if not (validation.error_change(solution) * importance).sum() < 0:
                return undo()
        if self._has_constant(op):
            _shift(op, solution[:, -1].flatten())


def _shift(op: LinearOp, constant: Tensor) -> None:
    assert op.offset is not None
    op.offset.add_(constant.to(op.offset.device), alpha=1 if op.offset is op.kwargs["bias"] else -1)


def _best_solution(train: Sums, validation: Sums, rows: float, has_constant: bool, importance: Tensor) -> Tensor | None:
    """Lower the ridge while that helps the held-out rows. Return None if no solution lowers their error."""
    best, best_change, previous = None, 0.0, math.inf
    for ridge in reversed(RIDGES):
        solution = solve(train, rows, has_constant, ridge)
        change = (validation.error_change(solution) * importance).sum().item()
        if not change < previous:
            break
        previous = change
        if change < best_change:
            best, best_change = solution, change
    return best
