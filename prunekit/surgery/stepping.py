"""Notices every optimizer that steps, through torch's global hook, so that a cut also shrinks those not passed in."""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..errors import PruneError
from .optimizers import distinct_optimizers, state_cuts, trains_any
from .plan import Located


class SteppingOptimizers:
    """Holds the optimizers that it has seen weakly. Its hook is removed when it is garbage collected."""

    def __init__(self, model: nn.Module, given: Sequence[Optimizer]) -> None:
        self._model, self._given = model, given
        self._seen: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._stop: Any = None

    def __reduce__(self) -> tuple:
        return SteppingOptimizers, (self._model, self._given)

    def watch(self, on: bool) -> None:
        if on and not self._stop:
            handle = register_optimizer_step_pre_hook(partial(_note, weakref.ref(self)))
            self._stop = weakref.finalize(self, handle.remove)
        elif self._stop and not on:
            self._stop()
            self._stop = None

    def to_shrink(self, tensors: Located) -> list[Optimizer]:
        """The given optimizers, and the others that train these tensors."""
        found = [x for x in self._seen if trains_any(x, tensors)]
        # A loop that gave no optimizer may rebuild one whose state cannot shrink, so that one is left out.
        found = [x for x in found if self._given or _can_shrink(x, tensors)]
        return distinct_optimizers([*self._given, *found])

    def note(self, optimizer: Optimizer) -> None:
        """Called before each step. Raises if the optimizer's state is from before a cut."""
        if self._seen.get(optimizer) == id(optimizer.state):  # loading a state dict makes a new one
            return
        for key, parameter in self._model.named_parameters():
            for name, value in optimizer.state.get(parameter, {}).items():
                if _is_wider(value, parameter):
                    raise PruneError(
                        f"This {type(optimizer).__name__} keeps {name!r} of shape {tuple(value.shape)} for `{key}`, "
                        f"which now has shape {tuple(parameter.shape)}. Build it again, or load a later state."
                    )
        self._seen[optimizer] = id(optimizer.state)


def _note(watcher: Any, optimizer: Optimizer, *_: Any) -> None:
    if alive := watcher():
        alive.note(optimizer)


def _is_wider(value: Any, parameter: Tensor) -> bool:
    """Whether this optimizer state looks as if its parameter had shrunk without it."""
    if not isinstance(value, Tensor) or value.dim() != parameter.dim() or value.shape == parameter.shape:
        return False
    is_square = value.dim() == 2 and len(value) == value.shape[1] in parameter.shape  # a preconditioner
    return not is_square and all(old >= new for old, new in zip(value.shape, parameter.shape, strict=True))


def _can_shrink(optimizer: Optimizer, tensors: Located) -> bool:
    try:
        list(state_cuts([optimizer], tensors))
    except PruneError:
        return False
    return True
