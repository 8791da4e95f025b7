"""Makes a pruned model imitate the dense one on unlabelled samples.

`prepare` copies the model before the cut. After the cut, `Reconstruction.run` fits the layers one by one and then
refines the whole model, and keeps each stage only if it helps on validation samples. `align_norms` comes last.
"""

import logging
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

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
from .distances import Activations, distances
from .distillation import Teacher
from .features import find_features, kept_after
from .layerwise_fit import fit_in_order
from .outputs import SCALE_PASSES, find_columns, outputs_of
from .refinement import refine

_log = logging.getLogger("prunekit")

VALIDATION_STRIDE = 16  # one sample in this many is held out
MIN_VALIDATION_ROWS = 4  # with fewer, no stage can be judged, and the model is only cut
OUTPUT_WEIGHT, LOGITS_WEIGHT = 0.5, 1.0  # in refinement's loss, beside the features' weight of 1
# Refinement's default budget: the most steps and, on a CPU, the most MACs that the dense model would need for them.
# Augmented images bear more steps before they are overfitted, but each step also runs the dense model.
BUDGET, AUGMENTED_BUDGET = (300, 2e12), (900, 1.2e12)
MACS_FACTOR_WITHOUT_BLOCKS = 3  # once blocks have gone, the others have more to learn
MIN_STEPS = 32  # however large the model is
MAX_CACHED_BYTES = 1 << 30  # of the dense model's activations, which save refinement a forward pass a step
MOMENT_SAMPLES = 16  # from which BatchNorm's new statistics are measured
MAX_ALIGNMENT_ERROR = 1e-3  # the relative squared error that those may cause, which allows for half precision
_ONLY_CUT = "To cut without reconstructing, pass repair=False"


class Reconstruction:
    """Holds a copy of the model, which must still be dense and in eval mode. Tensors in `frozen` keep their values."""

    def __init__(self, model: nn.Module, graph: Graph, samples: Sequence[Sample], frozen: Collection[str] = ()) -> None:
        self.model, self.dense = model, Teacher(model).model
        with torch.no_grad():
            samples = split(samples) if can_split(self.dense, samples[0]) else samples
            self.columns = find_columns(outputs_of(sample.run(self.dense)) for sample in samples[:SCALE_PASSES])
        self.validation = samples[::VALIDATION_STRIDE]
        self.train = [sample for n, sample in enumerate(samples) if n % VALIDATION_STRIDE]
        # The two models may send other rows to an expert, so its results cannot be compared.
        self.frozen, self.unfitted = frozen, {*frozen, *(key for key in stored_tensors(model) if graph.is_routed(key))}
        self.features = find_features(model, graph, samples[0].run)
        self.kept: dict[str, list[int]] = {}  # the dense channels that each feature still has
        self.steps = 0  # how many refinement took
        self._targets: dict[int, Activations] = {}

    @torch.no_grad()
    def run(self, plan: Plan, steps: int | None, warns: bool = True) -> None:
        """Fit and refine the model, which `plan` has cut and repaired. With `steps=None`, the budget sets the steps.

        `warns` says whether the user chose the samples, and so should hear if a layer needs more.
        """
        self.kept = kept_after(plan, self.features, {})
        targets = [self._activations(self.dense, sample) for sample in self.validation]
        with trial(plan, self.dense):
            best_error = plain_cut_error = self._validation_error(self.dense, targets)
            best = host_copy(self.dense)
        if not self.train or sum(map(self._count_rows, targets)) < MIN_VALIDATION_ROWS:
            set_values(self.model, best)
            remedy = "Pass hundreds" if warns else "Score more of them before a prune"
            warn(f"The batches hold too few examples to test a fit on, so the model is only cut. {remedy}.")
            return
        fit = partial(fit_in_order, self.model, self.dense, plan, self.train, self.validation, warns, self.unfitted)
        stages: dict[str, Callable[[], None]] = {
            "repair": lambda: None,  # the cut has done it
            "fit": fit,
            "refinement": partial(self._refine, steps, MACS_FACTOR_WITHOUT_BLOCKS if plan.skips else 1),
        }
        for name, stage in stages.items():
            try:
                with explaining(f"The reconstruction's {name}", _ONLY_CUT):
                    stage()
                    error = self._validation_error(self.model, targets)
                # The repair has seen the validation samples, which flatters it, so the fit need not beat it.
                to_beat = plain_cut_error if name == "fit" else best_error
                _log.info("held-out error after %s: %.4g, against %.4g", name, error, to_beat)
                if error <= to_beat:
                    best_error, best = error, host_copy(self.model)
            finally:
                set_values(self.model, best)

    @torch.no_grad()
    def align_norms(self) -> list[str]:
        """Make train mode compute what eval mode does, and return the names of the BatchNorms that changed."""
        if not (norms := adjustable_norms(self.model, self.unfitted)):
            return []
        before, target = host_copy(self.model), self._activations(self.model, self.validation[0])
        moments = input_moments(self.model, norms, [*self.validation, *self.train][:MOMENT_SAMPLES])
        adopt_moments(self.model, moments)
        if sum(self._distances(self.model, self.validation[0], target, {})) < MAX_ALIGNMENT_ERROR:
            return list(moments)
        # A subclass normalises in a way of its own.
        set_values(self.model, before)
        return []

    def _refine(self, steps: int | None, macs_factor: int) -> None:
        # A few examples reach a few rows of an embedding, and would fit those to themselves.
        fixed = {m.weight for m in self.model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
        fixed |= {tensor for key, tensor in stored_tensors(self.model).items() if key in self.frozen}
        parameters = [p for p in self.model.parameters() if p.is_floating_point() and p.numel() and p not in fixed]
        if steps == 0 or not parameters:
            return
        augmentations = harmless_augmentations(self.dense, self.train[0])
        max_steps, max_macs = AUGMENTED_BUDGET if augmentations else BUDGET
        if steps is None and next(self.model.parameters()).is_cpu:
            with FlopCounterMode(display=False) as counter:
                self.train[0].run(self.dense)
            affordable = int(2 * macs_factor * max_macs / (counter.get_total_flops() or 1))  # a MAC is two FLOPs
            steps = min(max(affordable, MIN_STEPS), max_steps)
        self.steps = steps or max_steps
        first = self._activations(self.dense, self.train[0])
        is_text = is_running_text(self.train[0], first) and not any(sample.masks for sample in self.train)

        def samples() -> Iterator[Sample]:
            generator = torch.Generator().manual_seed(0)
            while True:
                if is_text:
                    yield recombined(self.train, generator)
                else:
                    for n in torch.randperm(len(self.train), generator=generator, device="cpu").tolist():
                        yield augmented(self.train[n], augmentations, generator)

        # A transformer needs many steps to recover from the noise of a high rate.
        rate_scale = 1 if augmentations else min(self.steps / max_steps, 1) ** 0.5
        loss = partial(self._refinement_loss, cached=not augmentations and not is_text)
        refine(parameters, loss, samples(), self.steps, rate_scale)

    def _count_rows(self, target: Activations) -> int:
        """Count the examples or positions in the largest output or feature."""
        rows = [x.numel() // x.shape[f.dim] for f in self.features if (x := target.features.get(f.module)) is not None]
        return max(rows + [x.shape[:-1].numel() for x, _ in target.outputs], default=0)

    def _activations(self, model: nn.Module, sample: Sample) -> Activations:
        return Activations.capture(model, self.features, sample.run)

    def _distances(self, model: nn.Module, sample: Sample, target: Activations, kept: dict[str, list[int]]) -> tuple:
        return distances(self._activations(model, sample), target, self.features, kept, sample.masks, self.columns)

    def _validation_error(self, model: nn.Module, targets: list[Activations]) -> float:
        """Sum the distances at the outputs. The features count only where the outputs cannot be compared."""
        pairs = zip(self.validation, targets, strict=True)
        errors = [self._distances(model, sample, target, self.kept) for sample, target in pairs]
        total = float(sum(at_outputs or at_features for at_outputs, at_features in errors))
        return math.inf if math.isnan(total) else total

    def _refinement_loss(self, sample: Sample, cached: bool) -> Tensor:
        with torch.no_grad():
            target = self._targets.get(id(sample)) or self._activations(self.dense, sample)
        if cached and (len(self._targets) + 1) * sum(x.nbytes for x in tensors_in(target)) <= MAX_CACHED_BYTES:
            self._targets[id(sample)] = target
        at_outputs, at_features = self._distances(self.model, sample, target, self.kept)
        return as_scalar((LOGITS_WEIGHT if target.has_logits else OUTPUT_WEIGHT) * at_outputs + at_features)


def host_copy(model: nn.Module) -> dict[str, Tensor]:
    return {key: tensor.detach().to("cpu", copy=True) for key, tensor in stored_tensors(model).items()}


def prepare(
    model: nn.Module, graph: Graph, samples: Sequence[Sample], frozen: Collection[str] = ()
) -> Reconstruction | None:
    """Start a reconstruction before the cut. A sharded model cannot be copied, so it gets a warning and None."""
    wrappers = Wrappers(model)
    if wrappers.sharded:
        warn("A sharded model is not reconstructed, so each layer is repaired by itself. Prune before fully_shard.")
        return None
    with explaining("Making the dense copy that reconstruction learns from", _ONLY_CUT):
        return Reconstruction(wrappers.model, graph, samples, frozen)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run the model in eval mode, uncompiled, and with gradients for every weight. All is restored on exit."""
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
    parameter.requires_grad_(trains and parameter.numel() > 0)  # the empty weights of a removed block stay frozen
