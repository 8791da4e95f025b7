"""Refines one residual block by gradient descent, right after its layers were fitted.

A block reaches from one residual sum to the next. It learns to give the dense sum from the pruned model's activations
at its start. Only its own weights need gradients and moments, so this works for a model of any depth.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..graph.tracing.tape import Fetch
from ..runtime import take
from ..runtime.ranks import Ranks
from ..surgery.plan import Cuts
from .linear_ops import LinearOp, inverse, uses_of
from .muon import macs_of_step
from .refinement import refine
from .rows import outlier_limit, row_weights
from .sensitivity import compacted
from .streams import Recorder, Stream, Streams

EPOCHS = 2
RATE, MUON_RATE = 0.01, 0.025  # as a share of each tensor's root mean square
SKETCH_SHARE = 0.5  # of the loss; the rest weighs all outputs alike


class Sketches(NamedTuple):
    """The sketches of `sensitivity.py` by layer, and the cuts that were made since."""

    by_layer: Mapping[str, Tensor]
    cuts: Mapping[str, Cuts]

    def of(self, op: LinearOp, fetch: Fetch) -> Tensor | None:
        """Return the sketch for a layer's result after its BatchNorm, scaled to keep the size of a random error."""
        if op.layer not in self.by_layer:
            return None
        sketch, kept, scale = self.by_layer[op.layer], op.kept_outputs(self.cuts), op.scale(fetch)
        sketch = (sketch if kept is None else take(sketch, 1, kept)).to(scale) * inverse(scale)
        return compacted((sketch * (op.outputs**0.5 / sketch.norm())).nan_to_num(0, 0, 0))


@dataclass
class BlockRefiner:
    pruned: Recorder
    sketches: Sketches
    ranks: Ranks
    fixed: Collection[Tensor]
    max_steps: int | None
    _generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))
    _last_key: str | None = None  # of the layer that ended the last block

    def mark_start(self, stream: Stream) -> None:
        """Keep a stream's activations at the start of the present block. Call it before the stream goes further."""
        replay, recording = stream.tracks[0]
        if stream.block_start is None:
            last = recording.ops.get(self._last_key or "")
            stream.block_start = replay.run_to(last.end + 1 if last else 0).fork()

    def refine(self, streams: Streams, key: str, kept: np.ndarray | None) -> None:
        """Refine the block that this layer ends. `kept` lists the dense outputs that it still has."""
        usable = [stream for stream in streams.active if self._can_serve(stream, key)]
        train, validation = ([stream for stream in usable if stream.held_out == kind] for kind in (False, True))
        if self.ranks.total(bool(train and validation))[0] == self.ranks.count:
            steps = round(EPOCHS * self.ranks.total(len(train))[0] / self.ranks.count)
            self._train(train, validation, key, kept, min(steps, self.max_steps or steps))
        self._last_key = key
        for stream in streams.active:  # the activations inside the block are out of date
            stream.restart_block()

    def _can_serve(self, stream: Stream, key: str) -> bool:
        ours, theirs = (track.recording.ops.get(key) for track in stream.tracks)
        if not (stream.block_start and ours and theirs and ours.rows == theirs.rows):
            return False
        return len(ours.results) == len(theirs.results) and stream.tracks[1].replay.position == theirs.end

    def _train(
        self, train: list[Stream], validation: list[Stream], key: str, kept: np.ndarray | None, steps: int
    ) -> None:
        start, op = train[0].block_start, train[0].tracks[0].recording.ops[key]
        assert start
        inside = set(range(start.position, op.end))
        parameters = [x for x, uses in uses_of(start.tape).items() if isinstance(x, nn.Parameter) and uses <= inside]
        parameters = [x for x in parameters if x.is_floating_point() and x.numel() and x not in self.fixed]
        if not parameters or not self.ranks.agree([x.shape for x in parameters]):
            return
        sketch, layers = self.sketches.of(op, self.pruned.fetch), train[0].tracks[0].recording.ops.values()
        macs_of_pass = sum(each.rows * each.parameter.numel() for each in layers if each.position in inside)
        with_muon = macs_of_step(parameters) < self.ranks.first(macs_of_pass)  # so it adds little to a step

        def loss(stream: Stream) -> Tensor:
            with stream.loaded():
                return _error(stream, key, kept, sketch)

        def held_out_error() -> float:
            return self.ranks.total(float(sum(map(loss, validation))))[0]

        with self.pruned.fetch.training(parameters) as working:
            before, error = [x.clone() for x in working], held_out_error()
            if error > 0:
                rate = MUON_RATE if with_muon else RATE
                refine(working, loss, self._epochs(train), range(steps), self.ranks, rate, with_muon=with_muon)
            if not held_out_error() < error:
                for trained, old in zip(working, before, strict=True):
                    trained.copy_(old)

    def _epochs(self, streams: list[Stream]) -> Iterator[Stream]:
        while True:
            yield from (
                streams[n] for n in torch.randperm(len(streams), generator=self._generator, device="cpu").tolist()
            )


def _error(stream: Stream, key: str, kept: np.ndarray | None, sketch: Tensor | None) -> Tensor:
    """Return the weighted mean square of the block's error, relative to that of the dense sum."""
    assert stream.block_start
    ours, theirs = (track.recording.ops[key] for track in stream.tracks)
    want = theirs.result(stream.tracks[1].replay).flatten(0, 1)
    want = want if kept is None else take(want, 1, kept)
    shape = stream.block_start.tape.shapes[ours.results[0].number]
    weights, norms = row_weights(ours, shape, stream.sample).to(want), want.norm(dim=1)
    limit = outlier_limit(norms * (weights > 0))
    weights = weights * (limit / norms).nan_to_num(0, 1).clamp(max=1) / limit
    errors = (ours.result(stream.block_start.fork()).flatten(0, 1) - want) * weights[:, None]
    plain = errors.square().sum(1).mean()
    return plain if sketch is None else plain.lerp((errors @ sketch.T).square().sum(1).mean(), SKETCH_SHARE)
