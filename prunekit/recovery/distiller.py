"""Distillation inside the user's training loop, which `Pruner(distill=True)` turns on.

Hooks record the outputs and features of the model's latest forward pass. `pruner.distillation_loss(x)` then runs a copy
of the dense model on the same input, and returns the distance between the two. The engine updates `kept` at each cut,
so that each feature is compared with the teacher's channels that it still has.
"""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import PruneError, brief, warn
from ..graph.example import Example
from ..graph.graph import Graph
from ..runtime import as_scalar, get_attribute, tensors_in
from ..runtime.ranks import Ranks
from ..runtime.wrappers import is_redirected
from ..scoring.attachment import Attachment
from ..surgery.plan import plan_between
from ..surgery.regrowing import regrow, tensors_and_sizes
from .distances import Activations, distances
from .distillation import Teacher
from .features import Feature, kept_after
from .teacher_weight import TeacherWeight

VERSION = 1  # of the format of `Distiller.state`
OUTPUT_WEIGHT, FEATURE_WEIGHT = 3.0, 8.0  # these suit a task loss of the size of cross-entropy
FEATURE_SCALE = 8.0  # near its teacher, a model follows the features this much more closely


class Distiller:
    """Holds the teacher and the hooks. Copies and pickles of the model do not inherit those hooks."""

    def __init__(self, model: nn.Module, graph: Graph, features: Sequence[Feature]) -> None:
        self.model, self.graph, self.features = model, graph, features
        self.teacher: Teacher | None = None
        self.kept: dict[str, list[int]] = {}  # the teacher's channels that each feature still has
        self.weight = TeacherWeight()
        self._stepped = self._taught = False
        self._last = _LastPass()
        self._attachments: list[Attachment] = []

    def __del__(self) -> None:
        self.detach()

    def follow(self, is_open: bool, is_closed: bool, started: bool) -> None:
        """Follow the pruner's phase: copy the teacher when it opens, and remove the hooks when it closes."""
        if is_closed:
            self.detach()
            if not started:  # the model may be trained further before pruning starts
                self.teacher = None
        else:
            self.attach()
        if is_open:
            self.copy_teacher()

    def adopt(self, mask: np.ndarray, dense_params: float) -> None:
        """Resume a saved run that had no teacher, and that kept the units in `mask`."""
        teacher = self.copy_teacher().model
        if sum(parameter.numel() for parameter in teacher.parameters()) < dense_params:
            warn(
                "The saved run did not distill, so the pruned model is its own teacher. To learn from the dense one, "
                "load that into a pk.distill.Teacher."
            )
        plan = plan_between(self.graph, self.graph.whole(), mask)
        uncut = [cut for cut in plan.cuts if get_attribute(teacher, cut.key).shape[cut.dim] == cut.length]
        self.kept = kept_after(plan._replace(cuts=uncut), self.features, {})

    def attach(self) -> None:
        if self._attachments:
            return
        # A trainer's module may call its network directly, so the children are hooked too.
        for name, module in [("", self.model), *self.model.named_children()]:
            hooks = partial(self._last.enter, name), partial(self._last.leave, name)
            self._attachments.append(Attachment(module, *hooks, hooked=True))
        for feature in self.features:
            record = partial(self._last.record_feature, feature.module)
            self._attachments.append(Attachment(self.model.get_submodule(feature.module), None, record, hooked=True))
        for attachment in self._attachments:
            attachment.attach()

    def detach(self) -> None:
        while self._attachments:
            self._attachments.pop().detach()
        self._last.clear()

    def forget_pass(self) -> None:
        self._last.clear()

    def end_step(self, ranks: Ranks) -> None:
        self._stepped = True
        self._last.clear()
        self.weight.end_step(ranks, next(self.model.parameters()).device)

    def warn_if_unused(self) -> None:
        if self._stepped and not self._taught:
            warn("Nothing was distilled. Add pruner.distillation_loss(x) to the loss, or leave out distill=True.")

    def copy_teacher(self) -> Teacher:
        """Return the teacher. The first call copies it from the model."""
        self.teacher = self.teacher or Teacher(self.model)
        return self.teacher

    def loss(self, example: Example | None) -> Tensor:
        """Compare the latest pass with the teacher's on `example`, or else on the arguments that the model got."""
        calls, features, differentiable = self._last.calls, self._last.features, self._last.differentiable
        teacher, self._taught = self.copy_teacher().model, True
        if not calls and not features:
            raise PruneError(
                "distillation_loss needs a forward pass of the model first, and one more for each further call. "
                "Call it right after model(x), while the pruner is not closed."
            )
        if calls and torch.is_grad_enabled() and not differentiable:
            raise PruneError(
                "The model's last forward pass ran without gradients, so distillation_loss would teach it nothing. "
                "Run both under torch.no_grad(), or neither."
            )
        if example is None and len(calls) != 1:
            raise PruneError(
                "The training step calls several parts of the model, so the teacher cannot repeat it. Call the "
                "whole model there, or add pruner.distillation_loss(x) to the loss in a loop of your own."
            )
        name, args, kwargs, result = calls[-1] if calls else ("", (), {}, None)
        if example and not example.forward and not name and _differs(example.value, (args, kwargs)):
            raise PruneError("x is not what the model got in its last forward pass. Pass that batch, right after it.")
        self._last.clear()

        @torch.no_grad()
        def repeat_call(model: nn.Module) -> Any:
            return example.call(model, example.copied()) if example else model.get_submodule(name)(*args, **kwargs)

        try:
            target = Activations.capture(teacher, self.features, repeat_call)
        except (TypeError, ValueError, RuntimeError, AttributeError) as error:
            raise PruneError(f"The teacher does not run ({brief(error)}). Pass the x that the model got.") from error
        mask = kwargs.get("attention_mask")
        masks = [mask.ne(0)] if isinstance(mask, Tensor) and mask.dim() == 2 else []
        own = Activations.of(result, features)
        for position, (output, (wanted, _)) in enumerate(zip(own.outputs, target.outputs, strict=False)):
            own.outputs[position] = output._replace(values=self.weight.watch(output.values, wanted))
        at_outputs, at_features = distances(own, target, self.features, self.kept, masks)
        if not isinstance(at_outputs + at_features, Tensor):
            raise PruneError("The teacher's results have other shapes than the model's. Pass the x that the model got.")
        # The logarithm bounds the gradient where the model is far from its teacher, so that SGD stays stable.
        term = (
            OUTPUT_WEIGHT * as_scalar(at_outputs).log1p()
            + FEATURE_WEIGHT * (FEATURE_SCALE * as_scalar(at_features)).log1p()
        )
        return term * self.weight.value

    def state(self) -> dict[str, Any]:
        tensors, sizes = tensors_and_sizes(self.teacher.model, self.graph) if self.teacher else (None, None)
        return {
            "version": VERSION,
            "features": [list(feature) for feature in self.features],
            "kept": copy.deepcopy(self.kept),
            "teacher": tensors,
            "sizes": sizes,
            "weight": float(self.weight.value),
        }

    @classmethod
    def restored(cls, model: nn.Module, graph: Graph, state: Mapping[str, Any]) -> "Distiller":
        """Rebuild a distiller from `state()`. The teacher is a copy of the model, grown back to the saved shapes."""
        if state["version"] != VERSION:
            raise PruneError(f"The saved teacher has format version {state['version']!r}. Upgrade prunekit.")
        distiller = cls(model, graph, [Feature(*feature) for feature in state["features"]])
        distiller.kept = copy.deepcopy(state["kept"])
        distiller.weight = TeacherWeight(state.get("weight", 1.0))
        if state["teacher"]:
            regrow(distiller.copy_teacher().model, state["teacher"], state["sizes"])
        return distiller


def _differs(given: Any, received: Any) -> bool:
    """Whether a given tensor equals none of the received ones of its kind. A wrapper may have cast or moved it."""
    for x in tensors_in(given):
        alike = [y for y in tensors_in(received) if (y.shape, y.dtype, y.device) == (x.shape, x.dtype, x.device)]
        if alike and not any(y is x or x.allclose(y, 0, 0, equal_nan=True) for y in alike):
            return True
    return False


class _LastPass:
    """What the hooks recorded. It is an object of its own, so that the hooks do not keep the distiller alive."""

    def __init__(self) -> None:
        self.calls: list[tuple[Any, tuple, dict[str, Any], Any]] = []  # module name, args, kwargs, result
        self.features: dict[str, Tensor] = {}
        self.inside_model = self.differentiable = False
        self.redirected: tuple | None = None  # the arguments with which Lightning runs `training_step` as `forward`

    def clear(self) -> None:
        self.calls, self.features, self.inside_model, self.differentiable = [], {}, False, False

    def is_metric_pass(self) -> bool:
        """Whether this pass runs without gradients after one with them, which it must not replace."""
        return self.differentiable and not torch.is_grad_enabled()

    def enter(self, name: str, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        if is_redirected(module):
            self.redirected = args
            self.clear()
        elif not self.is_metric_pass():
            if not name or (not self.inside_model and any(call[0] in ("", name) for call in self.calls)):
                self.clear()  # another pass begins
            self.inside_model |= not name

    def leave(self, name: str, module: nn.Module, args: tuple, kwargs: dict[str, Any], result: Any) -> None:
        if args is self.redirected:
            self.redirected = None
        elif (not name or not self.inside_model) and not self.is_metric_pass():
            self.calls.append((name, args, kwargs, result))
            self.inside_model, self.differentiable = False, torch.is_grad_enabled()

    def record_feature(self, name: str, module: nn.Module, args: tuple, kwargs: dict[str, Any], result: Any) -> None:
        if not self.is_metric_pass():
            self.features[name] = next(tensors_in(result))
