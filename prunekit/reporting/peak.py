"""A meter for the most memory that a piece of code needs."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch


@dataclass
class Peak:
    bytes: int = 0


@contextmanager
def peak(device: str | torch.device = "cpu") -> Iterator[Peak]:
    """The most that torch had allocated inside the block, beyond what was alive before. Read `.bytes` afterwards."""
    result, device = Peak(), torch.device(device)
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
        before = torch.accelerator.memory_allocated(device)
        yield result
        result.bytes = torch.accelerator.max_memory_allocated(device) - before
        return
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would print its every start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        yield result
    assert profile.kineto_results
    events = sorted((e for e in profile.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns())
    result.bytes = max(itertools.accumulate((event.nbytes() for event in events), initial=0))
