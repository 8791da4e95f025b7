"""Bring a pruned model back towards the dense one, with no labels: fit, refine, and keep what does best."""

import itertools
import logging
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from ..errors import warn
from ..graph.graph import Graph
from ..runtime import as_scalar, stored_tensors, tensors_in
from ..runtime.devices import explaining
from ..runtime.wrappers import Wrappers
from ..scoring.samples import Sample, can_split, split
from ..surgery.apply import set_values, trial
from ..surgery.plan import Plan
from .augmentation import augmented, harmless_augmentations, is_running_text, recombined
from .batch_norms import adjustable_norms, adopt_moments, input_moments
from .distillation import Teacher
from .features import capturing, find_features, kept_after
from .fit import fit_in_order
from .matching import View, distances
from .outputs import SCALE_PASSES, find_columns, outputs_of
from .refine import refine

_log = logging.getLogger("prunekit")

HELD_OUT, MIN_ROWS = 16, 4  # one sample in this many, and the fewest rows in them that can judge a stage
OUTPUT_WEIGHT, LOGITS_WEIGHT = 0.5, 1.0  # in refinement, beside the features' weight of 1
MIN_STEPS = 32
# The default refinement: its most steps and, on a CPU, the most MACs that the dense model would need for them.
# Augmented images bear more steps before they are overfitted, but each step also runs the dense model.
BUDGET, AUGMENTED_BUDGET = (300, 2e12), (900, 1.2e12)
WITHOUT_BLOCKS = 3  # times those MACs once blocks have gone, since the others then have more to learn
MOMENT_SAMPLES, ROUNDING = 16, 1e-3  # the latter is a relative squared error, and allows for half precision
CACHED_BYTES = 1 << 30  # of the dense model's results
_ONLY_CUT = "To cut without reconstructing, pass repair=False"


class Reconstruction:
    """Make it while the model is dense and in eval mode. It holds a copy of that model.

    The tensors named in `frozen` keep their values.
    """

    def __init__(self, model: nn.Module, graph: Graph, samples: Sequence[Sample], frozen: Collection[str] = ()) -> None:
        self.model, self.dense = model, Teacher(model).model
        with torch.no_grad():
            samples = split(samples) if can_split(self.dense, samples[0]) else samples
            self.columns = find_columns(outputs_of(sample.run(self.dense)) for sample in samples[:SCALE_PASSES])
        self.unseen = samples[::HELD_OUT]
        self.seen = [sample for n, sample in enumerate(samples) if n % HELD_OUT]
        # The two models may send other rows to an expert, so its results cannot be compared.
        self.frozen, self.unfitted = frozen, {*frozen, *(key for key in stored_tensors(model) if graph.is_routed(key))}
        self.features = find_features(model, graph, samples[0].run)
        self.kept: dict[str, list[int]] = {}
        self.steps = 0  # of refinement
        self._targets: dict[int, View] = {}

    @torch.no_grad()
    def run(self, plan: Plan, steps: int | None, warns: bool = True) -> None:
        """`plan` is the one that takes the dense model to the pruned one.

        A stage stands only if it does better on the held-out samples than what stood before it. The repair has seen
        those samples, which flatters it, so the fit need only beat the plain cut.
        `warns` says whether the user chose the samples, and so should hear if a layer needs more.
        """
        self.kept = kept_after(plan, self.features, {})
        targets = [self._view(self.dense, sample) for sample in self.unseen]
        with trial(plan, self.dense):
            least = plain = self._error(self.dense, targets)
            best = host_copy(self.dense)
        if not self.seen or sum(map(self._rows, targets)) < MIN_ROWS:
            set_values(self.model, best)
            remedy = "Pass hundreds" if warns else "Score more of them before a prune"
            return warn(f"The batches hold too few examples to test a fit on, so the model is only cut. {remedy}.")
        stages: dict[str, Callable[[], None]] = {
            "repair": lambda: None,
            "fit": partial(fit_in_order, self.model, self.dense, plan, self.seen, self.unseen, warns, self.unfitted),
            "refinement": partial(self._refine, steps, WITHOUT_BLOCKS if plan.skips else 1),
        }
        for name, stage in stages.items():
            try:
                with explaining(f"The reconstruction's {name}", _ONLY_CUT):
                    stage()
                    error, bar = self._error(self.model, targets), plain if name == "fit" else least
                _log.info("held-out error after %s: %.4g, against %.4g", name, error, bar)
                least, best = (error, host_copy(self.model)) if error <= bar else (least, best)
            finally:
                set_values(self.model, best)

    @torch.no_grad()
    def align_norms(self) -> list[str]:
        """Make train mode compute what eval mode does. Returns the BatchNorms that changed."""
        if not (norms := adjustable_norms(self.model, self.unfitted)):
            return []
        before, target = host_copy(self.model), self._view(self.model, self.unseen[0])
        moments = input_moments(self.model, norms, [*self.unseen, *self.seen][:MOMENT_SAMPLES])
        adopt_moments(self.model, moments)
        if sum(self._distances(self.model, self.unseen[0], target, {})) < ROUNDING:
            return list(moments)
        # A subclass normalises in a way of its own.
        set_values(self.model, before)
        return []

    def _refine(self, steps: int | None, effort: int) -> None:
        # A few examples reach a few rows of an embedding, and would fit those to themselves.
        fixed = {m.weight for m in self.model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
        fixed |= {tensor for key, tensor in stored_tensors(self.model).items() if key in self.frozen}
        parameters = [p for p in self.model.parameters() if p.is_floating_point() and p.numel() and p not in fixed]
        if steps == 0 or not parameters:
            return
        changes = harmless_augmentations(self.dense, self.seen[0])
        most, macs = AUGMENTED_BUDGET if changes else BUDGET
        if steps is None and next(self.model.parameters()).is_cpu:
            with FlopCounterMode(display=False) as counter:
                self.seen[0].run(self.dense)
            steps = min(max(int(2 * effort * macs / (counter.get_total_flops() or 1)), MIN_STEPS), most)
        generator = torch.Generator().manual_seed(0)
        orders = (torch.randperm(len(self.seen), generator=generator, device="cpu").tolist() for _ in itertools.count())
        samples = (augmented(self.seen[n], changes, generator) for order in orders for n in order)
        view = self._view(self.dense, self.seen[0])
        if is_text := is_running_text(self.seen[0], view) and not any(sample.masks for sample in self.seen):
            samples = (recombined(self.seen, generator) for _ in itertools.count())
        steps = self.steps = steps or most
        # A transformer needs many steps to recover from the noise of a high rate.
        rate_scale = 1 if changes else min(steps / most, 1) ** 0.5
        refine(parameters, partial(self._loss, cached=not changes and not is_text), samples, steps, rate_scale)

    def _rows(self, view: View) -> int:
        """How many examples or positions it holds."""
        rows = [x.numel() // x.shape[f.dim] for f in self.features if (x := view.features.get(f.module)) is not None]
        return max(rows + [x.shape[:-1].numel() for x, _ in view.outputs], default=0)

    def _view(self, model: nn.Module, sample: Sample) -> View:
        with capturing(model, self.features) as features:
            return View.of(sample.run(model), features)

    def _distances(self, model: nn.Module, sample: Sample, target: View, kept: dict[str, list[int]]) -> tuple[Any, Any]:
        return distances(self._view(model, sample), target, self.features, kept, sample.masks, self.columns)

    def _error(self, model: nn.Module, targets: list[View]) -> float:
        """Features count only where the outputs cannot be compared."""
        pairs = zip(self.unseen, targets, strict=True)
        errors = [self._distances(model, sample, target, self.kept) for sample, target in pairs]
        total = float(sum(outer or inner for outer, inner in errors))
        return math.inf if math.isnan(total) else total

    def _loss(self, sample: Sample, cached: bool) -> Tensor:
        with torch.no_grad():
            target = self._targets.get(id(sample)) or self._view(self.dense, sample)
        if cached and (len(self._targets) + 1) * sum(x.nbytes for x in tensors_in(target)) <= CACHED_BYTES:
            self._targets[id(sample)] = target
        outer, inner = self._distances(self.model, sample, target, self.kept)
        return as_scalar((LOGITS_WEIGHT if target.has_logits else OUTPUT_WEIGHT) * outer + inner)


def host_copy(model: nn.Module) -> dict[str, Tensor]:
    return {key: tensor.detach().to("cpu", copy=True) for key, tensor in stored_tensors(model).items()}


def prepare(
    model: nn.Module, graph: Graph, samples: Sequence[Sample], frozen: Collection[str] = ()
) -> Reconstruction | None:
    """None for a sharded model, which cannot be copied."""
    if (wrappers := Wrappers(model)).sharded:
        warn("A sharded model is not reconstructed, so each layer is repaired by itself. Prune before fully_shard.")
        return None
    with explaining("Making the dense copy that reconstruction learns from", _ONLY_CUT):
        return Reconstruction(wrappers.model, graph, samples, frozen)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """In eval mode, eagerly, and with gradients for every weight."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        for parameter in model.parameters():
            stack.callback(_set_trainable, parameter, parameter.requires_grad)
            _set_trainable(parameter, parameter.is_floating_point())
        model.eval()
        if any(isinstance(module, nn.RNNBase) for module in model.modules()):
            # cuDNN has no backward pass in eval mode. Its `flags` would also read and reset the user's TF32 settings.
            stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False
        yield


def _set_trainable(parameter: Tensor, trains: bool) -> None:
    parameter.requires_grad_(trains and parameter.numel() > 0)  # a removed block's stay frozen
