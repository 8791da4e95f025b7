"""Moves all the samples through a model together, one layer at a time.

A `Stream` is one sample's activations at some point of the forward pass, in one model or in two side by side. Each
operation runs once for each sample, so the work is linear in the depth. `Streams` lets in as many samples as a layer
needs and memory holds, and parks on the host those that the device has no room for.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..graph.tracing.tape import Replay, Slot, Tape
from ..runtime import map_tensors
from ..runtime.offloading import Fetcher, free_bytes, room_for_activations
from ..scoring.samples import Sample
from .linear_ops import LinearOp, find_linear_ops

SPARE_BYTES = 2 << 30  # up to this, samples join even if the layer has enough rows, since a sample's rows are alike


@dataclass
class Recording:
    tape: Tape
    ops: dict[str, LinearOp]
    is_shared: bool | None = None  # whether it serves other samples of its shape; None until a second was recorded

    @cached_property
    def most_bytes(self) -> np.ndarray:
        """For each position, the most that a replay holds from there to the last layer."""
        return self.tape.most_bytes(max((op.start for op in self.ops.values()), default=0))


@dataclass
class Recorder:
    """Records a frozen model's forward passes. Samples of one shape share a tape where that is safe."""

    model: nn.Module
    fetch: Fetcher
    _by_shape: dict[str, Recording] = field(default_factory=dict)

    def start(self, sample: Sample) -> tuple[Replay, Recording]:
        sample, inputs = sample.loaded(), dict[Tensor, int]()
        shapes = map_tensors(lambda x: (inputs.setdefault(x, len(inputs)), x.shape, x.dtype), sample.arguments)
        values = {Slot(n): x for x, n in inputs.items()}
        known = None if sample.call else self._by_shape.get(shape := repr((sample.entry, shapes)))
        if known and known.is_shared and (replay := Replay(known.tape, values, self.fetch)).decides_alike():
            return replay, known
        with torch.enable_grad(), self.fetch, Tape(holds_choices=True, inputs=list(inputs)) as tape:
            sample.run(self.model)
        recording = Recording(tape, find_linear_ops(tape, self.model))
        if known and known.is_shared is None:
            # Checking a decision that comes after a layer would cost as much as recording again.
            first_layer = min((op.start for op in known.ops.values()), default=0)
            known.is_shared = tape.repeats(known.tape) and all(x.position <= first_layer for x in tape.decisions)
        elif not known and not sample.call:
            self._by_shape[shape] = recording
        return Replay(tape, values, self.fetch), recording


class Track(NamedTuple):
    """One sample in one model."""

    replay: Replay
    recording: Recording

    def op(self, key: str) -> LinearOp | None:
        """Return a layer's operation, unless this pass does not run it or is already past it."""
        op = self.recording.ops.get(key)
        return op if op and op.start >= self.replay.position else None


@dataclass
class Stream:
    number: int
    sample: Sample
    held_out: bool
    tracks: list[Track]  # one for each model
    block_start: Replay | None = None  # the first model's activations where the present block began
    _devices: dict[tuple[int, Slot], torch.device] = field(default_factory=dict)  # of what is parked on the host

    def _replays(self) -> dict[int, Replay]:
        return {id(x): x for x in (self.block_start, *(track.replay for track in self.tracks)) if x}

    def park(self, room: int) -> int:
        """Move the activations to the host if they take more room on a device than this. Return what they take."""
        replays = self._replays()
        tensors = {(n, slot): x for n, each in replays.items() for slot, x in each.values.items() if not x.is_cpu}
        if (size := sum(x.numel() * x.element_size() for x in set(tensors.values()))) <= room:
            return size
        copies = {x: x.cpu() for x in set(tensors.values())}
        for (n, slot), x in tensors.items():
            replays[n].values[slot], self._devices[n, slot] = copies[x], x.device
        return 0

    def load(self) -> "Stream":
        replays = self._replays()
        while self._devices:
            (n, slot), device = self._devices.popitem()
            replays[n].values[slot] = replays[n].values[slot].to(device)
        return self

    @contextmanager
    def loaded(self) -> Iterator[None]:
        """Bring parked activations back for some work that does not advance them."""
        devices, on_host = dict(self._devices), {n: dict(replay.values) for n, replay in self._replays().items()}
        self.load()
        yield
        for n, replay in self._replays().items():
            replay.values = on_host[n]
        self._devices = devices

    def restart_block(self) -> None:
        """Take the first model back to the start of its block."""
        if self.block_start:
            dropped, self.tracks[0] = id(self.tracks[0].replay), self.tracks[0]._replace(replay=self.block_start)
            self._devices = {place: device for place, device in self._devices.items() if place[0] != dropped}
            self.block_start = None


class Streams:
    """`samples` pairs each sample with whether it is held out. The first `at_least` join wherever memory is spare."""

    def __init__(self, recorders: Sequence[Recorder], samples: Sequence[tuple[Sample, bool]], at_least: int) -> None:
        self._waiting = (
            Stream(number, sample, held_out, [Track(*each.start(sample)) for each in recorders])
            for number, (sample, held_out) in enumerate(samples)
        )
        self.active, self._at_least = list(itertools.islice(self._waiting, 2)), at_least
        self._total, self._max_bytes = len(samples), free_bytes(torch.device("cpu")) // 2
        first = next(recorders[0].model.parameters())
        self.room = room_for_activations(recorders[0].fetch.device_of(first))

    @property
    def ops(self) -> dict[str, LinearOp]:
        """The first model's layers, in forward order."""
        return self.active[0].tracks[0].recording.ops

    def at(self, key: str, rows: int) -> Iterator[tuple[Stream, int]]:
        """Yield the streams for a layer that wants this many rows, each with the number that it should give."""
        first = [track.recording for track in self.active[0].tracks if key in track.recording.ops]
        # Deeper layers have fewer positions and need more samples, and there more of them fit in memory.
        each = max(sum(recording.most_bytes[recording.ops[key].start] for recording in first), 1)
        count = max(math.ceil(rows / max(self.ops[key].rows, 1)), min(self._at_least, SPARE_BYTES // each))
        count = max(int(min(count, self._max_bytes // each)), len(self.active))
        started, room = len(self.active), self.room
        for number in range(count):
            if number >= started:
                if not (stream := next(self._waiting, None)):
                    return
                self.active.append(stream)
            yield self.active[number].load(), math.ceil(rows / min(count, self._total))
            room -= self.active[number].park(room)
