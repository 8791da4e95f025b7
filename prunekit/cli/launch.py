"""This process's device, and its place among those that torchrun started."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..errors import PruneError, brief


class Process(NamedTuple):
    rank: int
    ranks: int
    device: torch.device

    def say(self, text: str) -> None:
        if self.rank == 0 and text:
            print(text, flush=True)

    def agree(self, answer: bool) -> bool:
        """The first process's answer, which the others wait for."""
        flag = torch.tensor(float(answer), device=self.device)
        if self.ranks > 1:
            dist.broadcast(flag, 0)
        return bool(flag)

    def wrap(self, model: nn.Module) -> nn.Module:
        return DistributedDataParallel(model) if self.ranks > 1 else model


@contextmanager
def launched(device_name: str | None) -> Iterator[Process]:
    ranks = int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1
    try:
        device = torch.device(device_name or _best_device())
        if ranks > 1 and device.type != "cpu":
            device = torch.device(device.type, int(os.environ["LOCAL_RANK"]))
            torch.get_device_module(device).set_device(device)
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # each backend has its way to say that it is absent
        raise PruneError(f"Cannot use --device {device_name}: {brief(error)}. Try --device cpu.") from error
    if ranks == 1:
        yield Process(0, 1, device)
        return
    dist.init_process_group(backend_for(device))
    try:
        yield Process(dist.get_rank(), ranks, device)
    finally:
        gc.collect()  # a wrapper that outlived the group would leave its threads running as the interpreter exits
        dist.destroy_process_group()


def _best_device() -> Any:
    return torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"


def backend_for(device: torch.device) -> str:
    """Windows has CUDA but no NCCL, and Gloo works there."""
    usual = dist.Backend.default_device_backend_map.get(device.type, "gloo")
    return usual if dist.is_backend_available(usual) else "gloo"
