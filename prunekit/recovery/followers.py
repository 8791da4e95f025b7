"""Keeps the followers of a model, such as an EMA, in step with its reconstruction: each moves as much as it does."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn

from ..runtime import stored_tensors
from ..runtime.offloading import Offloaded
from ..surgery.apply import set_values
from ..surgery.journal import Journal


@contextmanager
def moving_along(model: nn.Module, followers: Mapping[str, nn.Module], journal: Journal | None) -> Iterator[None]:
    before = Offloaded(stored_tensors(model) if followers else {})
    yield
    tensors = stored_tensors(model)
    for follower in followers.values():
        own = stored_tensors(follower)
        if journal:
            journal.on_undo(partial(set_values, follower, Offloaded(own)))
        with torch.no_grad():
            for key in (key for key, tensor in own.items() if tensor.is_floating_point() and key in tensors):
                own[key].add_((tensors[key].cpu() - before[key]).to(own[key].device))
        set_values(follower, own)  # for what is derived from them
