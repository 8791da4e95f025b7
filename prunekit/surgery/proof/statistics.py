"""Replaces the statistics that a model's own code takes across channels, as in an RMS norm, with a constant.

They are bound to change when channels go. With them held still, a probe can check all the code around them.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ...graph.graph import Graph
from ...graph.operators import NORMS, STATISTICS, statistic_site, without_statistics
from ...graph.tracing.trace import caller, operator_name, place_of
from ...runtime import floats_in
from ...runtime.torch_private import TorchDispatchMode

VALUE = 0.75  # positive, so that it can be a divisor or a variance, and not 1, so that its use shows


def constant_statistics(graph: Graph) -> AbstractContextManager:
    return _ConstantStatistics(graph.statistics) if graph.statistics else nullcontext()


class _ConstantStatistics(TorchDispatchMode):
    def __init__(self, sites: frozenset[tuple]) -> None:
        super().__init__()
        self.sites = sites

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        name = operator_name(func)
        if name in (*STATISTICS, *NORMS) and statistic_site(func, args, kwargs, place_of(caller(), {})) in self.sites:
            for tensor in floats_in(result):
                tensor.fill_(VALUE)
            if name in NORMS:
                result[0].copy_(without_statistics(func, args, kwargs))
        return result
