"""A pool of processes that decode image files a few batches ahead of the training loop."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

import torch

MAX_DEFAULT_WORKERS = 8  # as --workers documents


class Workers:
    """One pool serves the whole run, since a process that is not forked takes seconds to import torch."""

    def __init__(self, count: int | None = 0) -> None:
        self.count = min(torch.get_num_threads(), MAX_DEFAULT_WORKERS) if count is None else count
        self._pool = ProcessPoolExecutor(self.count, initializer=_follow_parent) if self.count else None

    def map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        """Yield the results in order. `Executor.map` would decode a whole epoch at once."""
        if self._pool is None:
            yield from map(function, items)
            return
        pending: deque[Future] = deque()
        for item in items:
            pending.append(self._pool.submit(function, item))
            if len(pending) > 2 * self.count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent, and exit when it does, even after a kill -9."""

    def exit_with(parent: Any) -> None:
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with, args=[multiprocessing.parent_process()], daemon=True).start()
