"""Reads the process's memory after each prune, for the `PruneEvent`, and warns if it keeps rising.

It also reads how busy other programs keep the processor, which spoils a timing.
"""

import ctypes
import math
import sys
import time

import psutil
import torch
from torch import nn

from ..errors import warn

MIB = 1 << 20
# A leak is this many rises in a row, to this far above the lowest reading (docs/memory.md).
_MIN_RISES = 5
_MIN_GAIN = {"resident": 32 * MIB, "allocated": MIB}  # resident memory wanders, while an allocator's count is exact
_TRIM_ABOVE = 2 * MIB  # holds resident memory about this near its lowest over a long run (docs/benchmarks.md)
_MIN_LOAD_SECONDS = 0.25  # the system counts processor time in ticks, which a shorter span would magnify
_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_CAUSES = (
    "Likely causes are `total += loss` without .item(), a list of outputs, a hook that keeps activations, or an old "
    "optimizer. Subtract two prunekit.memory.census() results to see which."
)
_CACHES = (
    " On the CPU, oneDNN also caches a kernel for every new shape: set ONEDNN_PRIMITIVE_CACHE_CAPACITY=256 and "
    "LRU_CACHE_CAPACITY=256 before importing torch. Matplotlib figures hold memory too, until they are closed."
)


class LeakDetector:
    """Warns once if memory has risen at each of the last few prunes and stands well above its lowest."""

    def __init__(self) -> None:
        self._lowest: dict[str, int] = {}
        self._last: dict[str, int] = {}
        self._rises: dict[str, int] = {}
        self._warned = False

    def read(self, model: nn.Module, warns: bool = True) -> dict[str, int]:
        if _resident() > self._lowest.get("resident", math.inf) + _TRIM_ABOVE:
            trim_heap()
        figures = _figures(model)
        for name, value in figures.items():
            self._lowest[name] = min(value, self._lowest.get(name, value))
            self._rises[name] = self._rises.get(name, 0) + 1 if value > self._last.get(name, value) else 0
            gain = value - self._lowest[name]
            if warns and self._rises[name] >= _MIN_RISES and gain > _MIN_GAIN[name] and not self._warned:
                self._warned = True
                causes = _CAUSES + _CACHES if name == "resident" else _CAUSES
                warn(f"The model shrinks, but {name} memory keeps rising: by {gain / MIB:.0f} MiB so far. {causes}")
        self._last = figures
        return figures


class OtherLoad:
    """Watches what other processes take of this one's cores, from when it is made."""

    def __init__(self) -> None:
        affinity = getattr(psutil.Process(), "cpu_affinity", None)  # macOS has none
        self._cores = affinity() if affinity else range(psutil.cpu_count() or 1)
        self._start = time.monotonic(), self._others_seconds()

    def took_needed_cores(self) -> bool:
        """Whether they used half a core more than torch's threads leave free."""
        elapsed = max(time.monotonic() - self._start[0], _MIN_LOAD_SECONDS)
        spare = max(len(self._cores) - torch.get_num_threads(), 0)
        return (self._others_seconds() - self._start[1]) / elapsed > spare + 0.5

    def _others_seconds(self) -> float:
        cores = (x for number, x in enumerate(psutil.cpu_times(percpu=True)) if number in self._cores)
        return sum(x.user + x.system + getattr(x, "nice", 0) for x in cores) - time.process_time()


def trim_heap() -> None:
    """Tensors of changing sizes leave gaps in glibc's heap, which stay resident until it is asked to give them back."""
    if _MALLOC_TRIM:
        _MALLOC_TRIM(0)


def _resident() -> int:
    return psutil.Process().memory_info().rss


def _figures(model: nn.Module) -> dict[str, int]:
    """Return the process's resident bytes, and the bytes allocated on the model's accelerators."""
    found = {"resident": _resident()}
    if devices := {p.device for p in model.parameters() if p.device.type in ("cuda", "xpu")}:
        found["allocated"] = sum(torch.get_device_module(device).memory_allocated(device) for device in devices)
    return found
