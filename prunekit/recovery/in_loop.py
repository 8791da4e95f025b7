"""Reconstruction inside a training loop, which the engine wraps around a cut that removes blocks.

Repair cannot make up for a missing block, so the layers are refitted on the loop's last few inputs. There is no
refinement, since training goes on.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial

from torch import nn

from ..errors import warn
from ..graph.graph import Graph
from ..graph.tracing.sandbox import kept_random_state
from ..runtime import frozen_parameters, full_precision, stored_tensors
from ..runtime.devices import explaining
from ..runtime.progress import Progress
from ..runtime.wrappers import Wrappers
from ..scoring.samples import Sample
from ..surgery.journal import Journal, undo_all
from ..surgery.plan import Plan
from .followers import moving_along
from .reconstruction import ONLY_CUT, Reconstruction, evaluating


@contextmanager
def reconstructing(
    wrappers: Wrappers,
    followers: Mapping[str, nn.Module],
    graph: Graph,
    samples: Sequence[Sample],
    plan: Plan,
    fits_frozen: bool,
) -> Iterator[Journal | None]:
    """Copy the model on entry, and refit it to that copy on exit. The caller applies the plan in between.

    The cut must go through the journal that this yields, so that it is undone if the reconstruction fails.
    """
    model, ranks = wrappers.model, wrappers.ranks
    if ranks.total(not samples)[0]:
        warn(
            "No inputs of the model were seen outside torch.no_grad(), so the layers after the removed blocks are not "
            "refitted. Fine-tune it."
        )
        yield None
        return
    frozen = () if fits_frozen else frozen_parameters(model)
    ranks.broadcast(stored_tensors(model).values())  # each rank's BatchNorm statistics have gone their own way
    with _isolated(model), explaining("Running the dense copy that reconstruction learns from", ONLY_CUT):
        reconstruction = Reconstruction(model, graph, ranks, frozen)
        reconstruction.use(samples)
    journal = Journal(wrappers)
    journal.on_undo(partial(reconstruction.dense.restore, model))
    try:
        yield journal
        with _isolated(model), closing(Progress({"fitting": 1})) as progress:
            with moving_along(model, followers, journal):
                reconstruction.run(plan, 0, progress, warns=False)
            reconstruction.align_norms(followers.values())
    except Exception:
        undo_all(wrappers, journal)
        raise
    finally:
        journal.forget()
    ranks.broadcast(stored_tensors(model).values())


@contextmanager
def _isolated(model: nn.Module) -> Iterator[None]:
    """Run in eval mode and full precision, and leave the training loop's random state alone."""
    with kept_random_state(model), full_precision(model), evaluating(model):
        yield
