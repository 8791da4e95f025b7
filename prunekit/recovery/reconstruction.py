"""Makes a pruned model imitate the dense one on unlabelled samples.

A `Reconstruction` is made before the cut, with a copy of the dense model that lies off the device. After the cut,
`run` fits and refines the model block by block, and then refines it as a whole where that fits in memory. Each of the
two stages is kept only if it helps on held-out samples. `align_norms` comes last.
"""

import logging
import math
import statistics
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from ..errors import warn
from ..graph.graph import Graph
from ..runtime import stored_tensors
from ..runtime.devices import explaining
from ..runtime.offloading import Fetcher, Offloaded, held_tensors
from ..runtime.progress import Progress
from ..runtime.ranks import Ranks
from ..scoring.samples import Sample, can_split, split
from ..surgery.apply import set_values
from ..surgery.plan import Plan
from .batch_norms import adjustable_norms, adopt_moments, input_moments
from .block_refinement import BlockRefiner, Sketches
from .dense_results import DenseResults
from .imitation import DenseCopy, Imitation
from .layerwise_fit import LayerwiseFit
from .model_refinement import ModelRefiner
from .streams import Recorder

_log = logging.getLogger("prunekit")

VALIDATION_STRIDE = 17  # one sample in this many is held out; a prime, as kinds of batch may take turns
MAX_JUDGED = 8  # held-out samples on which a whole stage is judged
MIN_VALIDATION_ROWS = 4  # with fewer, no stage can be judged, and the model is only cut
MOMENT_SAMPLES = 16  # from which BatchNorm's new statistics are measured
MAX_ALIGNMENT_ERROR = 1e-3  # the relative squared error that those may cause, which allows for half precision
NO_SKETCHES = Sketches({}, {})
ONLY_CUT = "To cut without reconstructing, pass repair=False"


class Reconstruction:
    """The model must be `evaluating`. Tensors in `frozen` keep their values.

    `device` is where the work is done, if that is not where each weight lies. `remedy` ends the message of an error.
    """

    def __init__(
        self,
        model: nn.Module,
        dense: DenseCopy,
        graph: Graph,
        ranks: Ranks,
        frozen: Collection[str] = (),
        device: torch.device | None = None,
        remedy: str = ONLY_CUT,
    ) -> None:
        self.model, self.dense, self.graph, self.ranks = model, dense, graph, ranks
        self.device, self.remedy = device, remedy
        # The two models may send other rows to an expert, so its results cannot be compared.
        self.frozen, self.unfitted = frozen, {*frozen, *(key for key in stored_tensors(model) if graph.is_routed(key))}
        self.dense_recorder = Recorder(self.dense.model, self.dense.fetch)
        self.dense_results: DenseResults | None = None  # set it if several sizes will be tried
        self.steps = 0  # how many the refinement of the whole model took

    @torch.no_grad()
    def use(self, samples: Sequence[Sample]) -> None:
        """Split the samples, and hold some out. Call it before the cut."""
        with self.dense.fetch:
            samples = split(samples) if can_split(self.dense.model, max(samples, key=lambda x: x.size)) else samples
        # The first samples judge each stage and set its budget, so they must not be unusually small.
        usual = statistics.median_low(sample.size for sample in samples)
        self.samples = sorted(samples, key=lambda sample: 2 * sample.size < usual)
        self.validation = self.samples[::VALIDATION_STRIDE] if len(self.samples) > 1 else []
        self.train = [x for n, x in enumerate(self.samples) if n % VALIDATION_STRIDE] or self.samples
        self.imitation = Imitation(self.model, self.dense, self.graph, self.samples, self.fetcher())

    def fetcher(self) -> Fetcher:
        """Every cut needs a new one, since it gives the tensors new memory."""
        return fetcher_for(self.model, self.device)

    @torch.no_grad()
    def run(
        self,
        plan: Plan,
        steps: int | None,
        progress: Progress,
        share: float = 1,
        sketches: Sketches = NO_SKETCHES,
        warns: bool = True,
    ) -> None:
        """Fit and refine the model, which `plan` has cut. With `steps=None`, a budget sets the steps.

        `warns` says whether the user chose the samples, and so should hear if a layer needs more.
        """
        fetch = self.fetcher()
        self.imitation.follow(plan, fetch)
        with explaining("The reconstruction", self.remedy):
            best_error, rows = self._held_out_error()
        if rows < MIN_VALIDATION_ROWS * (1 if self.validation else VALIDATION_STRIDE // 2):
            remedy = "Pass hundreds" if warns else "Score more of them before a prune"
            warn(f"The batches hold too few examples to test a fit on, so the model is only cut. {remedy}.")
            return
        tensors, recorder = stored_tensors(self.model), Recorder(self.model, fetch)
        # A few examples reach a few rows of an embedding, and would fit those to themselves.
        fixed = {m.weight for m in self.model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
        fixed |= {tensors[key] for key in self.frozen if key in tensors}
        unfitted = {tensors[key] for key in self.unfitted if key in tensors}
        blocks = None if steps == 0 else BlockRefiner(recorder, sketches, self.ranks, fixed | unfitted, steps)
        dense_results = None if blocks else self.dense_results
        fit = LayerwiseFit(recorder, self.dense_recorder, plan, self.ranks, unfitted, dense_results)
        whole = ModelRefiner(self.imitation, self.train, self.ranks, fixed, bool(plan.skips))
        # With no sample held out, nothing would show that the whole model is overfitted.
        is_judged = self.ranks.total(bool(self.validation))[0] == self.ranks.count
        self.steps = whole.steps(steps, recorder) if steps or (steps is None and is_judged) else 0
        progress.expect("refining", whole.work(self.steps))
        stages: dict[str, Callable[[], None]] = {
            "fit": partial(fit.run, self.train, self.validation, progress, share, blocks)
        }
        if self.steps:
            stages["refinement"] = partial(whole.run, self.steps, progress)
        for name, stage in stages.items():
            with explaining(f"The reconstruction's {name}", self.remedy):
                before = Offloaded(stored_tensors(self.model))
                stage()
                error, _ = self._held_out_error()
            _log.info("held-out error after the %s: %.4g, against %.4g", name, error, best_error)
            set_values(self.model, stored_tensors(self.model) if error <= best_error else before)
            best_error = min(error, best_error)
        if warns:
            fit.warn_of_shortfalls(round(self.ranks.total(sum(sample.size for sample in self.samples))[0]))

    @torch.no_grad()
    def align_norms(self, followers: Iterable[nn.Module] = ()) -> list[str]:
        """Make train mode compute what eval mode does, and return the names of the BatchNorms that changed."""
        if not (norms := adjustable_norms(self.model, self.unfitted)):
            return []
        before, sample = Offloaded(stored_tensors(self.model)), self.samples[0]
        target = self.imitation.activations(sample)
        with self.imitation.fetch:
            moments = input_moments(self.model, norms, [*self.validation, *self.train][:MOMENT_SAMPLES], self.ranks)
        adopt_moments(self.model, moments)
        change = float(sum(self.imitation.distances(sample, target, {})))
        if self.ranks.total(change)[0] < MAX_ALIGNMENT_ERROR * self.ranks.count:
            for follower in followers:
                adopt_moments(follower, moments)
            return list(moments)
        # A subclass normalises in a way of its own.
        set_values(self.model, before)
        return []

    def _held_out_error(self) -> tuple[float, float]:
        """Sum the distances at the outputs, and count the rows. Features count only if outputs cannot be compared."""
        samples, total, rows = self.validation or self.train, 0.0, 0
        for sample in samples[:: math.ceil(len(samples) / MAX_JUDGED)]:
            target = self.imitation.target(sample)
            at_outputs, at_features = self.imitation.distances(sample, target)
            total, rows = total + float(at_outputs or at_features), rows + self.imitation.count_rows(target)
        total, all_rows = self.ranks.total(total, rows)
        return math.inf if math.isnan(total) else total, all_rows


def fetcher_for(model: nn.Module, device: torch.device | None) -> Fetcher:
    return Fetcher(dict.fromkeys(held_tensors(model), device) if device else {})


@contextmanager
def evaluating(model: nn.Module, trains: Callable[[Tensor], bool] = lambda parameter: False) -> Iterator[None]:
    """Run the model in eval mode and uncompiled, with autograd on and the weights frozen. All is restored on exit."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        stack.enter_context(trainable(model, trains))
        model.eval()
        if any(isinstance(module, nn.RNNBase) for module in model.modules()):
            # cuDNN has no backward pass in eval mode. Its `flags` would also read and reset the user's TF32 settings.
            stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False
        yield


@contextmanager
def trainable(model: nn.Module, trains: Callable[[Tensor], bool]) -> Iterator[None]:
    with ExitStack() as stack:
        for parameter in model.parameters():
            stack.callback(_set_trainable, parameter, parameter.requires_grad)
            _set_trainable(parameter, parameter.is_floating_point() and trains(parameter))
        yield


def _set_trainable(parameter: Tensor, trains: bool) -> None:
    parameter.requires_grad_(trains and parameter.numel() > 0)  # the empty weights of a removed block stay frozen
