"""Processes that decode images a few batches ahead of the run."""

import multiprocessing
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from ..errors import PruneError

MAX_DEFAULT_WORKERS = 8

Task = Callable[[], Any]


class Workers:
    """They start once and serve the whole run, since a process that is not forked takes seconds to import torch."""

    def __init__(self, count: int | None = 0) -> None:
        self.count = min(torch.get_num_threads(), MAX_DEFAULT_WORKERS) if count is None else count
        self._queue = _Queue()
        self._loader: DataLoader | None = None

    def results(self, tasks: Iterable[Task]) -> Iterator[Any]:
        """What each task returns, in order. A further call ends this one."""
        if self._loader is None:
            self._loader = DataLoader(
                _Calls(),
                batch_size=None,
                sampler=self._queue,
                num_workers=self.count,
                collate_fn=_as_it_is,  # arrays need none of a container's scarce shared memory
                worker_init_fn=_end_with_parent,
                generator=torch.Generator(),  # or it draws from the run's random numbers
                persistent_workers=self.count > 0,
            )
        self._queue.tasks = tasks
        for result in self._loader:
            if isinstance(result, PruneError):
                raise result
            yield result

    def close(self) -> None:
        self._loader = None  # which ends its processes


class _Queue:
    """A loader keeps its sampler for good, so the tasks change inside this one."""

    tasks: Iterable[Task] = ()

    def __iter__(self) -> Iterator[Task]:
        return iter(self.tasks)


class _Calls(Dataset):
    def __getitem__(self, task: Any) -> Any:
        try:
            return task()
        except PruneError as error:  # the loader would bury the message in a traceback
            return error


def _end_with_parent(_: int) -> None:
    """After a kill -9, a worker would wait for ever to hand over its batch."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def _as_it_is(batch: Any) -> Any:
    return batch
