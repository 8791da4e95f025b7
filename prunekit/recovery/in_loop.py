"""Reconstruction inside a training loop, from the loop's last few inputs. The engine wraps it around a cut.

With `refine`, the last prune reconstructs the dense model. Any other prune that removes blocks refits the model to what
it was before, since repair cannot make up for a missing block. That needs no refinement, because training goes on.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial

from torch import nn

from ..errors import warn
from ..graph.example import Example
from ..graph.graph import Graph
from ..graph.tracing.sandbox import kept_random_state
from ..runtime import full_precision, stored_tensors
from ..runtime.devices import explaining
from ..runtime.progress import Progress
from ..runtime.wrappers import Wrappers
from ..scoring.samples import Sample
from ..surgery.journal import Journal, undo_all
from ..surgery.plan import Plan
from ..surgery.regrowing import regrow
from .dense_weights import DenseWeights
from .followers import moving_along
from .imitation import DenseCopy
from .reconstruction import Reconstruction, evaluating
from .stateless import state_paths, stateless

_REMEDY = "To cut without reconstructing, pass repair=False and no `refine`"


@dataclass
class LoopReconstruction:
    wrappers: Wrappers
    followers: Mapping[str, nn.Module]
    graph: Graph  # as it is before the cut
    example: Example | None
    frozen: Collection[str]
    refine: int | None
    dense: DenseWeights | None  # what to imitate, if not the model as it is before this cut
    steps: int = 0  # that the refinement of the whole model took

    @contextmanager
    def around(self, plan: Plan, samples: Sequence[Sample]) -> Iterator[Journal | None]:
        """Copy the model on entry, and reconstruct it on exit. The caller applies the plan in between.

        The cut must go through the journal that this yields, so that it is undone if the reconstruction fails.
        """
        model, ranks = self.wrappers.model, self.wrappers.ranks
        if ranks.total(not samples)[0]:
            warn(
                "No inputs of the model were seen outside torch.no_grad(), so the layers after the cut are not "
                "refitted. Fine-tune it."
            )
            yield None
            return
        ranks.broadcast(stored_tensors(model).values())  # each rank's BatchNorm statistics have gone their own way
        with _isolated(model, ()):
            state = state_paths(model, self.example.beside(model)) if self.example and self.refine is not None else []
        with _isolated(model, state), explaining("Running the dense copy that reconstruction learns from", _REMEDY):
            before = dense = DenseCopy(model, None)
            if self.dense:
                dense = DenseCopy(model, None, partial(regrow, tensors=self.dense.tensors, sizes=self.dense.sizes))
            reconstruction = Reconstruction(model, dense, self.graph, ranks, self.frozen, remedy=_REMEDY)
            reconstruction.use(samples)
        journal = Journal(self.wrappers)
        journal.on_undo(partial(before.restore, model))
        try:
            yield journal
            with _isolated(model, state), closing(Progress({"fitting": 3})) as progress:
                with moving_along(model, self.followers, journal):
                    plan = self.dense.after(plan).plan if self.dense else plan
                    reconstruction.run(plan, self.refine or 0, progress, warns=False)
                reconstruction.align_norms(self.followers.values())
        except BaseException:
            undo_all(self.wrappers, journal)
            raise
        finally:
            journal.forget()
        self.steps = reconstruction.steps
        ranks.broadcast(stored_tensors(model).values())


@contextmanager
def _isolated(model: nn.Module, state: Sequence[str]) -> Iterator[None]:
    """Run in eval mode and full precision, and leave the loop's random state and the model's own state alone."""
    with kept_random_state(model), full_precision(model), evaluating(model), stateless(model, state):
        yield
