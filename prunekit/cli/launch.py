"""Chooses the device of a run, and joins the process group if torchrun started several processes."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..errors import PruneError, brief


class Process(NamedTuple):
    rank: int
    world_size: int
    device: torch.device

    def print(self, text: str) -> None:
        if self.rank == 0 and text:
            print(text, flush=True)

    def broadcast(self, answer: bool) -> bool:
        """Return rank 0's answer on every rank. The others wait for it."""
        flag = torch.tensor(float(answer), device=self.device)
        if self.world_size > 1:
            dist.broadcast(flag, 0)
        return bool(flag)


@contextmanager
def launched(device_name: str | None) -> Iterator[Process]:
    world_size = int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1
    device = usable_device(device_name, int(os.environ["LOCAL_RANK"]) if world_size > 1 else None)
    if world_size == 1:
        yield Process(0, 1, device)
        return
    dist.init_process_group(backend_for(device))
    try:
        yield Process(dist.get_rank(), world_size, device)
    finally:
        gc.collect()  # a wrapper that outlived the group would leave its threads running as the interpreter exits
        dist.destroy_process_group()


def usable_device(name: str | None, local_rank: int | None = None) -> torch.device:
    try:
        device = torch.device(name or _default_device())
        if local_rank is not None and device.type != "cpu":
            device = torch.device(device.type, local_rank)
            torch.get_device_module(device).set_device(device)
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # each backend has its way to say that it is absent
        raise PruneError(f"Cannot use --device {name}: {brief(error)}. Try --device cpu.") from error
    return device


def _default_device() -> Any:
    return torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"


def precision(name: str | None, device: torch.device) -> torch.dtype:
    """The type that a forward pass is autocast to. Cards before Ampere only emulate bfloat16."""
    if name or device.type != "cuda":
        return getattr(torch, name or "float32")
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16


def backend_for(device: torch.device) -> str:
    """Windows has CUDA but no NCCL, and Gloo works there."""
    usual = dist.Backend.default_device_backend_map.get(device.type, "gloo")
    return usual if dist.is_backend_available(usual) else "gloo"
