"""Times a model at any widths in eager PyTorch, for `pk.Latency`.

The model is not cut. It runs in eval mode on stand-in weights of the wanted shapes, whose values do not matter.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ...errors import PruneError, brief
from ...graph.example import Example
from ...graph.graph import Graph
from ...graph.tracing.sandbox import intercept, sandbox
from ...graph.tracing.snapshots import snapshot
from ...runtime import get_attribute, plain_slots, slots
from ...runtime.gauges import OtherLoad
from ...surgery.apply import apply
from ...surgery.blocks import restore_modules
from ...surgery.plan import Cut, Plan, plan_between

MIN_TURNS, MIN_SECONDS = 5, 0.15  # one measurement repeats the forward pass until it has reached both
QUIET_SHARE = 0.1  # a time is this quantile of its turns
MAX_DRIFT = 0.1  # between the ratios that the two halves of a measurement give


class Timing(NamedTuple):
    seconds: list[float]  # of each timer
    doubt: str | None  # why they cannot be trusted


class Stopwatch:
    def __init__(self, model: nn.Module, example: Example, graph: Graph) -> None:
        self._model, self._example, self._graph = model, example, graph
        self._devices = {parameter.device for parameter in model.parameters() if parameter.device.type != "cpu"}

    def share(self, widths: Sequence[int], reference: Sequence[int], effort: int = 1) -> float:
        """Give the time at `widths` as a share of that at `reference`."""
        ours, theirs = self.timing([widths, reference], effort).seconds
        return ours / theirs

    def timing(self, models: Sequence[Sequence[int]], effort: int) -> Timing:
        with self._sandboxed():
            return take_turns(list(map(self._timer, models)), MIN_TURNS * effort, MIN_SECONDS * effort, warm_up=2)

    def by_layer(self, widths: Sequence[int]) -> dict[str, float]:
        """Give the seconds from each layer's start to the next one's, so an activation counts with its layer."""
        marks: list[tuple[str, float]] = []

        def mark(name: str, forward: Callable[..., Any], args: tuple, kwargs: Any) -> Any:
            marks.append((name, _now(self._devices)))
            return forward(*args, **kwargs)

        passes: list[dict[str, float]] = []
        with self._sandboxed():
            for name in self._graph.layers:
                intercept(self._model.get_submodule(name), partial(mark, name))
            setup = self._stand_ins(widths)
            for _ in range(MIN_TURNS):
                marks.clear()
                self._time(setup)
                ends = [moment for _, moment in marks[1:]] + [_now(self._devices)]
                passes.append(defaultdict(float))
                for (name, start), end in zip(marks, ends, strict=True):
                    passes[-1][name] += end - start
        return {name: min(times.get(name, least) for times in passes) for name, least in passes[0].items()}

    @contextmanager
    def _sandboxed(self) -> Iterator[None]:
        try:
            with sandbox(self._model, fused=True):
                self._model.eval()
                yield
        except PruneError:
            raise
        except Exception as error:
            raise PruneError(
                f"pk.Latency cannot time the model on the example: {brief(error)}. Keep the example on the model's "
                "device, and leave room there for two more copies of the weights; or use pk.Macs."
            ) from error

    def _stand_ins(self, widths: Sequence[int]) -> Callable[[], None]:
        """Build weights of these widths, and return a function that puts them into the model.

        Entries are repeated where a width exceeds the present one, as the dense widths do after a prune.
        """
        graph, sizes = self._graph, dict[str, Any]()
        absent = [number for number in graph.blocks if not widths[number]]
        mask = ~np.isin(graph.group_of, absent)
        with sandbox(self._model, fused=True):
            for block in graph.blocks.values():
                restore_modules(self._model, block.skips, block.tensors)
            graph, gone = graph.at(mask), plan_between(graph, graph.whole(), mask)
            cuts = [cut._replace(length=get_attribute(self._model, cut.key).shape[cut.dim]) for cut in gone.cuts]
            for key, table, name in (*slots(self._model), *plain_slots(self._model)):
                for dim, units in graph.layouts.get(key, {}).items():
                    length, wanted = table[name].shape[dim], round(graph.extent(units).at(widths))
                    cuts.append(Cut(key, dim, length, [index % length for index in range(wanted)]))
                if graph.canonical.get(key, key) not in graph.layouts:
                    table[name] = table[name].clone()  # the model may write to it
            for axis, units in graph.units.items():
                sizes |= axis.attributes_at(round(graph.extent(units).at(widths)))
            apply(Plan({}, cuts, sizes, gone.skips), self._model)
            return snapshot(self._model)

    def _timer(self, widths: Sequence[int]) -> Callable[[], float]:
        return partial(self._time, self._stand_ins(widths))

    def _time(self, setup: Callable[[], None]) -> float:
        setup()
        arguments = self._example.copied()
        start = _now(self._devices)
        self._example.call(self._model, arguments)
        return _now(self._devices) - start


def take_turns(timers: Sequence[Callable[[], float]], turns: int, seconds: float, warm_up: int) -> Timing:
    """Call the timers in turn, so that all get quiet moments. Other load only adds time, so those moments count."""
    for timer in list(timers) * warm_up:  # kernels are chosen and memory is claimed
        timer()
    times, end, load = list[list[float]](), time.perf_counter() + seconds, OtherLoad()
    while len(times) < turns or time.perf_counter() < end:
        times.append([timer() for timer in timers])
    parts = [np.array(times), *np.array_split(np.array(times), 2)]
    quiet, early, late = (np.quantile(part, QUIET_SHARE, axis=0) for part in parts)
    drift = np.abs(np.log(early / early[-1] * late[-1] / late)).max()
    doubt = f"two halves of one measurement differ by {np.expm1(drift):.0%}" if drift > MAX_DRIFT else None
    if load.took_needed_cores():
        doubt = "other programs were using the processor"
    return Timing(quiet.tolist(), doubt)


@torch.no_grad()
def time_models(models: Sequence[nn.Module], example: Example, seconds: float) -> Timing:
    """Time whole models on an example, each on its own device. They must be in eval mode."""

    def timed(model: nn.Module, call: Example) -> float:
        devices, arguments = {x.device for x in model.parameters() if not x.is_cpu}, call.copied()
        start = _now(devices)
        call.call(model, arguments)
        return _now(devices) - start

    return take_turns([partial(timed, model, example.beside(model)) for model in models], MIN_TURNS, seconds, 1)


def _now(devices: Iterable[torch.device]) -> float:
    for device in devices:
        torch.accelerator.synchronize(device)
    return time.perf_counter()
