"""Reconstruction inside a training loop, which the engine wraps around a cut that removes blocks.

Repair cannot make up for a missing block, so the layers are refitted on the loop's last few inputs. There is no
refinement, since training goes on.
"""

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
    """Copy the model on entry, and refit it to that copy on exit. The caller applies the plan in between.

    The cut must go through the journal that this yields, so that it is undone if the reconstruction fails.
    """
    model = wrappers.model
    if not samples:
        warn(
            "No inputs of the model were seen outside torch.no_grad(), so the layers after the removed blocks are not "
            "refitted. Fine-tune it."
        )
    frozen = () if fits_frozen else frozen_parameters(model)
    with _isolated(model):
        reconstruction = prepare(model, graph, samples, frozen) if samples else None
    journal = Journal(wrappers)
    if reconstruction:
        journal.on_undo(partial(set_values, model, stored_tensors(reconstruction.dense)))
    try:
        yield journal
        before = host_copy(model) if followers else {}
        if reconstruction:
            with _isolated(model):
                reconstruction.run(plan, steps=0, warns=False)
    except Exception:
        undo_all(wrappers, journal)
        raise
    finally:
        journal.forget()
    tensors = stored_tensors(model)
    wrappers.ranks.broadcast(tensors.values())
    for follower in followers.values():  # a follower, such as an EMA, moves by as much as the model did
        for key, tensor in stored_tensors(follower).items():
            if tensor.is_floating_point():
                with torch.no_grad():
                    tensor.add_((tensors[key].cpu() - before[key]).to(tensor.device))
    with _isolated(model):
        changed = wrappers.ranks.first(reconstruction.align_norms() if reconstruction else [])
    wrappers.ranks.broadcast(tensors.values())
    moments = {name: (tensors[join(name, "running_mean")], tensors[join(name, "running_var")]) for name in changed}
    for follower in followers.values():
        adopt_moments(follower, moments)


@contextmanager
def _isolated(model: nn.Module) -> Iterator[None]:
    """Run in eval mode and full precision, and leave the training loop's random state alone."""
    with kept_random_state(model), full_precision(model), evaluating(model):
        yield
