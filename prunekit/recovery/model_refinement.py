"""The last stage of reconstruction: a short run of training for the whole pruned model, where that fits in memory.

Its loss is the distance from the dense model. `augmentation.py` makes more inputs out of images and running text.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from ..runtime import as_scalar, tensors_in
from ..runtime.offloading import free_bytes
from ..runtime.progress import Progress
from ..runtime.ranks import Ranks
from ..scoring.samples import Sample
from .augmentation import Augmentation, augmented, harmless_augmentations, is_running_text, recombined
from .distances import Activations
from .imitation import Imitation
from .muon import macs_of_step
from .refinement import find_rate, refine
from .streams import Recorder

OUTPUT_WEIGHT, LOGITS_WEIGHT = 0.5, 1.0  # in the loss, beside the features' weight of 1
LARGE_IMAGE_MODEL_RATE = 0.25  # at the full rate, MobileNetV3 ends worse than it began
MAX_STEPS = 300  # by default
# On a CPU, the default steps may cost this many MACs in the dense model. With augmented images each runs that too.
MAX_MACS, MAX_AUGMENTED_MACS = 2e12, 4e11
MACS_FACTOR_WITHOUT_BLOCKS = 3  # once blocks have gone, the others have more to learn
MIN_STEPS = 24  # fewer do not pay, so by default a model that is too large for them is refined only by blocks
MAX_STATE_BYTES = 2 << 30  # by default, a model whose gradients and moments take more is refined only by blocks
STATE_BYTES = 16  # for each weight: a float32 copy, its gradient and two moments
MAX_CACHED_BYTES = 1 << 30  # of the dense model's activations, which save a forward pass a step
PASSES_PER_STEP = 3  # for the progress bar


class ModelRefiner:
    def __init__(
        self, imitation: Imitation, train: Sequence[Sample], ranks: Ranks, fixed: Collection[Tensor], lost_blocks: bool
    ) -> None:
        self.imitation, self.train, self.ranks, self.lost_blocks = imitation, train, ranks, lost_blocks
        self.parameters = [
            p for p in imitation.model.parameters() if p.is_floating_point() and p.numel() and p not in fixed
        ]
        self._targets: dict[int, Activations] = {}

    @cached_property
    def _augmentations(self) -> list[Augmentation]:
        with self.imitation.dense.fetch:
            return harmless_augmentations(self.imitation.dense.model, self.train[0].loaded())

    @cached_property
    def _macs_of_pass(self) -> int:
        with FlopCounterMode(display=False) as counter:
            self.imitation.target(self.train[0])
        return self.ranks.first(counter.get_total_flops() // 2 or 1)  # a MAC is two FLOPs

    def steps(self, asked: int | None, recorder: Recorder) -> int:
        """Return how many steps to take: 0 if there is no room, or else those asked for or that the budget allows."""
        state = STATE_BYTES * sum(map(Tensor.numel, self.parameters))
        if not state or (asked is None and state > MAX_STATE_BYTES):
            return 0
        device = self.imitation.fetch.device_of(self.parameters[0])
        activations = sum(recorder.start(self.train[0])[1].tape.sizes)
        if self.ranks.total(state + activations > free_bytes(device))[0]:
            return 0
        if asked or device.type != "cpu":
            return asked or MAX_STEPS
        macs = MAX_AUGMENTED_MACS if self.ranks.first(bool(self._augmentations)) else MAX_MACS
        affordable = int(macs * (MACS_FACTOR_WITHOUT_BLOCKS if self.lost_blocks else 1) / self._macs_of_pass)
        return min(affordable, MAX_STEPS) if affordable >= MIN_STEPS else 0

    def work(self, steps: int) -> float:
        """Estimate the time of these steps, in forward passes over all the samples."""
        return PASSES_PER_STEP * steps / len(self.train)

    def run(self, steps: int, progress: Progress) -> None:
        first = self.train[0]
        is_text = not any(x.masks for x in self.train) and is_running_text(first, self.imitation.target(first))
        samples, loss = self._samples(is_text), partial(self._loss, cached=not self._augmentations and not is_text)
        with_muon = macs_of_step(self.parameters) < self._macs_of_pass  # so it adds at most a quarter to a step
        with self.imitation.fetch.training(self.parameters) as working:
            # A short run has no time to recover from the noise of a high rate.
            rate = find_rate(working, loss, samples, self.ranks) * min(steps / MAX_STEPS, 1) ** 0.5
            rate *= LARGE_IMAGE_MODEL_RATE if self._augmentations and not with_muon else 1
            refine(
                working, loss, samples, range(steps), self.ranks, rate, partial(progress.over, "refining"), with_muon
            )

    def _samples(self, is_text: bool) -> Iterator[Sample]:
        generator = torch.Generator().manual_seed(0)
        while True:
            if is_text:
                yield recombined(self.train, generator)
                continue
            for n in torch.randperm(len(self.train), generator=generator, device="cpu").tolist():
                yield (
                    augmented(self.train[n].loaded(), self._augmentations, generator)
                    if self._augmentations
                    else self.train[n]
                )

    def _loss(self, sample: Sample, cached: bool) -> Tensor:
        target = self._targets.get(id(sample)) or self.imitation.target(sample)
        if cached and len(self.train) * sum(x.nbytes for x in tensors_in(target)) <= MAX_CACHED_BYTES:
            self._targets[id(sample)] = target
        at_outputs, at_features = self.imitation.distances(sample, target)
        return as_scalar((LOGITS_WEIGHT if target.has_logits else OUTPUT_WEIGHT) * at_outputs + at_features)
