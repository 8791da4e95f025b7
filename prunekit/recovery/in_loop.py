"""Reconstruction inside a training loop, from its last few inputs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from ..calibration.samples import Sample
from ..errors import warn
from ..graph.graph import Graph
from ..graph.sandbox import kept_random_state
from ..runtime.wrappers import Wrappers
from ..surgery.plan import Plan
from ..utils import full_precision, join, stored_tensors
from .batch_norms import adopt_moments
from .reconstruction import evaluating, host_copy, prepare


@contextmanager
def reconstructing(
    wrappers: Wrappers,
    followers: Mapping[str, nn.Module],
    graph: Graph,
    samples: Sequence[Sample],
    plan: Plan,
    fits_frozen: bool,
) -> Iterator[None]:
    """Apply the plan inside. The model from before the cut is the target, and its copy lasts only this long."""
    model = wrappers.model
    if not samples:
        warn(
            "No inputs of the model were seen outside torch.no_grad(), so the layers after the removed blocks are not "
            "refitted. Fine-tune it."
        )
    named = model.named_parameters(remove_duplicate=False)
    frozen = {key for key, parameter in named if not parameter.requires_grad and not fits_frozen}
    with _quietly(model):
        reconstruction = prepare(model, graph, samples, frozen) if samples else None
    yield
    before = host_copy(model) if followers else {}
    with _quietly(model):
        if reconstruction:
            reconstruction.run(plan, steps=0, warns=False)
    tensors = stored_tensors(model)
    wrappers.ranks.broadcast(tensors.values())
    with torch.no_grad():
        for key, tensor in (item for follower in followers.values() for item in stored_tensors(follower).items()):
            if tensor.is_floating_point():
                tensor.add_((tensors[key].cpu() - before[key]).to(tensor.device))
    with _quietly(model):
        changed = wrappers.ranks.first(reconstruction.align_norms() if reconstruction else [])
    wrappers.ranks.broadcast(tensors.values())
    moments = {name: (tensors[join(name, "running_mean")], tensors[join(name, "running_var")]) for name in changed}
    for follower in followers.values():
        adopt_moments(follower, moments)


@contextmanager
def _quietly(model: nn.Module) -> Iterator[None]:
    with kept_random_state(model), full_precision(model), evaluating(model):
        yield
