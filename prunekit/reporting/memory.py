"""The tools of `pk.memory`. `census` finds the live tensors and names what holds each, and `peak` measures a block."""

import gc
import inspect
import itertools
import os
import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils import checkpoint

from ..errors import PruneError, closest, warn
from ..runtime import table, tensors_in
from ..runtime.distributed import is_sharded

KINDS = ("parameters", "gradients", "optimizer state", "buffers", "autograd graphs", "other")
_SEQUENCES = (list, tuple, set, deque)


class Holding(NamedTuple):
    """One tensor of a census, or all those in one container or saved by one kind of operation.

    Attributes:
        device: Where the memory is.
        kind: "parameters", "gradients", "optimizer state", "buffers", "autograd graphs" or "other".
        name: The key, variable or operation that holds it.
        bytes: Its size.
        storages: How many storages it covers.

    Examples:
        >>> name = pk.memory.census().largest(1)[0].name
    """

    device: str
    kind: str
    name: str
    bytes: int
    storages: int


@dataclass(frozen=True)
class Census:
    """The live tensors at one moment. It holds none of them. Subtract an earlier census to see what grew.

    Args:
        holdings: What holds memory.
        graph_nodes: How many autograd nodes are alive.

    Examples:
        >>> before = pk.memory.census()
        >>> grown = pk.memory.census() - before
    """

    holdings: tuple[Holding, ...]
    graph_nodes: int  # a graph that has been through backward holds no tensors, but its nodes still take memory

    def bytes(self, kind: str | None = None, device: str | torch.device | None = None) -> int:
        """Add up the holdings.

        Args:
            kind: Only those of this kind, such as "gradients".
            device: Only those on this device, or on this type of device.

        Returns:
            Their size in bytes.

        Raises:
            PruneError: If the kind is unknown.

        Examples:
            >>> pk.memory.census().bytes("parameters", "cpu") > 0
            True
        """
        if kind not in (None, *KINDS):
            raise PruneError(f"Unknown kind {kind!r}. {closest(kind or '', KINDS)}")
        chosen = (h for h in self.holdings if kind in (None, h.kind))
        return sum(h.bytes for h in chosen if device is None or str(device) in (h.device, h.device.partition(":")[0]))

    def largest(self, count: int = 5) -> list[Holding]:
        """List what holds the most memory or, in a difference, what changed most.

        Args:
            count: How many to list.

        Returns:
            The holdings, largest first.

        Examples:
            >>> len(pk.memory.census().largest(3))
            3
        """
        return sorted(self.holdings, key=lambda holding: -abs(holding.bytes))[:count]

    def __sub__(self, earlier: "Census") -> "Census":
        gone = (h._replace(bytes=-h.bytes, storages=-h.storages) for h in earlier.holdings)
        return Census(_merged([*self.holdings, *gone]), self.graph_nodes - earlier.graph_nodes)

    def __repr__(self) -> str:
        devices = sorted({holding.device for holding in self.holdings})
        rows = [[kind or "total", *(f"{self.bytes(kind, device):,}" for device in devices)] for kind in (*KINDS, None)]
        largest = [[f"{h.bytes:,}", h.device, h.kind, f"{h.name} ({h.storages})"] for h in self.largest()]
        parts = [table([["bytes", *devices], *rows]), f"autograd nodes: {self.graph_nodes:,}"]
        return "\n\n".join([*parts, table([["largest", "", "", "name (storages)"], *largest], left=(1, 2, 3))])


def census() -> Census:
    """Count each live storage once, under the first kind that fits. It scans the heap, so keep it out of hot loops.

    Returns:
        The census, which prints as a table.

    Examples:
        >>> table = str(pk.memory.census())
    """
    objects = gc.get_objects()  # no closure may use this: the list would hold its own cell, and so the whole heap
    tensors, optimizers = _instances(objects, Tensor), _instances(objects, Optimizer)
    modules = [module for module in _instances(objects, nn.Module) if "_modules" in vars(module)]
    children = {id(child) for module in modules for child in module._modules.values()}
    roots = [module for module in modules if id(module) not in children]
    names = {id(p): f"{type(root).__name__}.{key}" for root in roots for key, p in root.named_parameters()}
    nodes = _graph_nodes(tensors)
    unpack = _must_unpack(objects)
    holders = _holders(objects, tensors, sys._getframe(1))

    def named(parameter: Tensor) -> str:
        return names.get(id(parameter), "a parameter that no module holds")

    found = [
        *((x, "parameters", named(x)) for x in tensors if isinstance(x, nn.Parameter)),
        *((x.grad, "gradients", named(x)) for x in tensors if x.is_leaf and x.grad is not None),
        *(
            (x, "optimizer state", f"{type(optimizer).__name__} {key} of {named(p)}")
            for optimizer in optimizers
            for p, state in vars(optimizer).get("state", {}).items()
            for key, value in (state.items() if isinstance(state, dict) else [("state", state)])
            for x in tensors_in(value)
        ),
        *((x, "buffers", f"{type(root).__name__}.{key}") for root in roots for key, x in root.named_buffers()),
        *((x, "autograd graphs", f"saved by {node.name()}") for node in nodes for x in _saved(node, unpack)),
        *((x, "other", holders.get(id(x), "unnamed")) for x in tensors),
    ]
    holdings: dict[Any, Holding] = {}
    for tensor, kind, name in found:
        for storage in _storages(tensor):
            holding = Holding(str(storage.device), kind, name, storage.nbytes(), 1)
            holdings.setdefault((holding.device, storage.data_ptr()), holding)
    return Census(_merged(holdings.values()), len(nodes))


def _instances(objects: list[Any], kind: type) -> list[Any]:
    return [x for x in objects if issubclass(type(x), kind)]  # isinstance would ask every proxy for its class


def _merged(holdings: Iterable[Holding]) -> tuple[Holding, ...]:
    """Add up the holdings that have the same device, kind and name."""
    sizes, counts = Counter[tuple[str, str, str]](), Counter[tuple[str, str, str]]()
    for device, kind, name, size, storages in holdings:
        sizes[device, kind, name] += size
        counts[device, kind, name] += storages
    return tuple(Holding(*key, size, counts[key]) for key, size in sizes.items() if size)


def _storages(tensor: Any) -> Iterator[torch.UntypedStorage]:
    if is_sharded(tensor):
        tensor = tensor._local_tensor
    if type(tensor) not in (Tensor, nn.Parameter) and hasattr(tensor, "fake_mode"):
        return
    try:
        if tensor.is_sparse:
            parts = [tensor._indices(), tensor._values()]
        elif tensor.layout == torch.sparse_csr:
            parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
        else:
            parts = [tensor]
        yield from [part.untyped_storage() for part in parts if part.untyped_storage().data_ptr()]
    except (RuntimeError, ValueError):  # wrappers and lazy parameters have no memory of their own
        return


def _graph_nodes(tensors: list[Tensor]) -> set[Any]:
    nodes: set[Any] = set()
    pending = [tensor.grad_fn for tensor in tensors if not tensor.is_leaf]
    while pending:
        node = pending.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            pending += [source for source, _ in node.next_functions]
    return nodes


def _must_unpack(objects: list[Any]) -> bool:
    """Whether to read saved tensors by unpacking them, which is the only way in torch 2.9."""
    if hasattr(torch._C._autograd.SavedTensor, "data"):
        return False
    checkpointed = bool(_instances(objects, checkpoint._Holder))
    if checkpointed:
        warn("On this torch a census cannot look into graphs while a checkpointed one is alive. Upgrade torch.")
    return not checkpointed


def _saved(node: Any, unpack: bool) -> Iterator[Tensor]:
    """Yield the tensors that an autograd node saved. Unpacking one may rerun a checkpoint, or undo an offload."""
    for name in dir(type(node)):
        if name.startswith("_raw_saved_"):
            try:
                saved = getattr(node, name.removeprefix("_raw") if unpack else name, None)
                entries = saved if isinstance(saved, tuple) else [saved]
                data = [entry if unpack else getattr(entry, "data", None) for entry in entries]
            except RuntimeError:  # freed by backward
                continue
            yield from (x for x in data if isinstance(x, Tensor))


def _holders(objects: list[Any], tensors: list[Tensor], frame: FrameType | None) -> dict[int, str]:
    """Name each tensor, by its id, after the variable, attribute or key that holds it or its container."""
    wanted = set(map(id, tensors))
    scopes = [x for x in objects if type(x) is dict]
    while frame:
        scopes.append(dict(frame.f_locals))
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(frame.f_locals) is dict:
            frame.f_locals.clear()  # before Python 3.13 the frame keeps this snapshot, and with it deleted tensors
        frame = frame.f_back
    containers = [x for x in objects if type(x) in _SEQUENCES and x is not tensors]
    contents = {id(x): held for x in containers if (held := wanted.intersection(map(id, x)))}
    contents |= {id(x): held for x in scopes if (held := wanted.intersection(map(id, x.values())))}
    names: dict[int, str] = {}
    for scope in scopes:
        for key, value in list(scope.items()):
            if type(key) is str and id(value) in wanted:
                names[id(value)] = f"`{key}`"
            elif type(key) is str and id(value) in contents:
                names |= {member: f"in `{key}`" for member in contents[id(value)] if member not in names}
    return names


@dataclass
class Peak:
    bytes: int = 0


@contextmanager
def peak(device: str | torch.device = "cpu") -> Iterator[Peak]:
    """Measure the most that torch allocates inside a `with` block, beyond what was alive before.

    On the CPU it uses torch's profiler, so it cannot run inside another, and may not see older tensors being freed.

    Args:
        device: The device to watch.

    Returns:
        A context manager. Its value has `.bytes` once the block has ended.

    Examples:
        >>> with pk.memory.peak() as measured:
        ...     _ = torch.ones(1000)
        >>> measured.bytes
        4000
    """
    result, device = Peak(), torch.device(device)
    if device.type != "cpu":
        backend = torch.get_device_module(device)
        backend.reset_peak_memory_stats(device)
        before = backend.memory_allocated(device)
        yield result
        result.bytes = backend.max_memory_allocated(device) - before
        return
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would print its every start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        yield result
    assert profile.kineto_results
    events = sorted((e for e in profile.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns())
    result.bytes = max(itertools.accumulate((event.nbytes() for event in events), initial=0))
