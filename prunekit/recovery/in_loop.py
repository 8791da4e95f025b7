"""Reconstruction inside a training loop, from its last few inputs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn

from ..errors import warn
from ..graph.graph import Graph
from ..graph.tracing.sandbox import kept_random_state
from ..runtime import frozen_parameters, full_precision, join, stored_tensors
from ..runtime.wrappers import Wrappers
from ..scoring.samples import Sample
from ..surgery.apply import set_values
from ..surgery.journal import Journal, undo_all
from ..surgery.plan import Plan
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
) -> Iterator[Journal]:
    """Apply the plan inside, and write to the journal, which takes the cut back if the reconstruction fails.

    The model from before the cut is the target, and its copy lasts only this long.
    """
    model = wrappers.model
    if not samples:
        warn(
            "No inputs of the model were seen outside torch.no_grad(), so the layers after the removed blocks are not "
            "refitted. Fine-tune it."
        )
    frozen = () if fits_frozen else frozen_parameters(model)
    with _quietly(model):
        reconstruction = prepare(model, graph, samples, frozen) if samples else None
    journal = Journal(wrappers)
    if reconstruction:
        journal.on_undo(partial(set_values, model, stored_tensors(reconstruction.dense)))
    try:
        yield journal
        before = host_copy(model) if followers else {}
        with _quietly(model):
            if reconstruction:
                reconstruction.run(plan, steps=0, warns=False)
    except Exception:
        undo_all(wrappers, journal)
        raise
    finally:
        journal.forget()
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
