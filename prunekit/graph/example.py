"""The user's example input, and how to call the model on it.

Tracing, the proof and the timers all run the model through an `Example`, which wraps whatever the user passed.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import PruneError
from ..runtime import find_attribute, map_tensors

Forward = Callable[[Any, Any], Any]


@dataclass(init=False)
class Calls:
    """Several calls of a model, to pass as `example` where one call does not reach all of it.

    Every call is traced and proven. The first is the one whose MACs, memory and time are measured.

    Args:
        *inputs: Batches as the model takes them: each a tensor, a tuple of arguments or a mapping of keywords.
        **methods: A batch for each further method or submodule to call, by its name.

    Raises:
        PruneError: If no call is given.

    Examples:
        >>> pk.count(model, pk.Calls(x, x[:1])) == pk.count(model, x)
        True
    """

    inputs: tuple[Any, ...]
    methods: dict[str, Any]

    def __init__(self, /, *inputs: Any, **methods: Any) -> None:
        if not inputs and not methods:
            raise PruneError("pk.Calls needs at least one batch, as in pk.Calls(x, (x, mask), encode=x).")
        self.inputs, self.methods = inputs, methods

    def _listed(self) -> list[tuple[str, Any]]:
        """Return each call's method and batch. The method is "" for the model itself."""
        return [*(("", value) for value in self.inputs), *self.methods.items()]


@dataclass(frozen=True)
class Example:
    """One call of the model. If the user gave several as a `Calls`, this is the first and `further` has the rest."""

    value: Any
    forward: Forward | None = None
    size: int = 1  # the batch size
    batch_dim: int = 0
    method: str = ""  # the method or submodule to call in place of the model
    trains: bool = True  # whether the call works in train mode too
    further: tuple["Example", ...] = ()

    def __post_init__(self) -> None:
        if isinstance(self.value, Calls):
            first, *others = (Example(value, self.forward, method=name) for name, value in self.value._listed())
            vars(self).update(value=first.value, method=first.method, further=tuple(others))

    @property
    def calls(self) -> list["Example"]:
        return [replace(self, further=()), *self.further]

    @staticmethod
    def of(calls: list["Example"]) -> "Example":
        return replace(calls[0], further=tuple(calls[1:]))

    def as_given(self) -> Any:
        """Return the calls in the form that a user passes as `example`."""
        if not self.further and not self.method:
            return self.value
        inputs = (call.value for call in self.calls if not call.method)
        return Calls(*inputs, **{call.method: call.value for call in self.calls if call.method})

    def run(self, model: nn.Module, training: bool, prepare: Callable[[Tensor], Tensor] = lambda x: x) -> Any:
        """Make the first call, with `prepare` applied to each input. It changes modules' modes, so use a sandbox."""
        model.train(training and self.trains)
        # Batch statistics may need two examples, and synchronised ones need every rank.
        kept_in_eval = nn.modules.batchnorm._BatchNorm if self.size == 1 else nn.SyncBatchNorm
        for module in model.modules():
            if isinstance(module, kept_in_eval):
                module.training = False
        # Code may branch on whether gradients are on. The stand-in weights need none, so this records nothing.
        with torch.set_grad_enabled(training or torch.is_grad_enabled()):
            return self.call(model, map_tensors(prepare, self.copied()))

    def run_all(self, model: nn.Module, training: bool, prepare: Callable[[Tensor], Tensor] = lambda x: x) -> list[Any]:
        return [call.run(model, training, prepare) for call in self.calls]

    def copied(self) -> Any:
        """Return a copy of the batch, since the model may write to its input."""
        return map_tensors(lambda tensor: tensor.detach().clone(), self.value)

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Example":
        """Return a copy with the function applied to each tensor of each call."""
        return self.of([replace(call, value=map_tensors(function, call.value)) for call in self.calls])

    def beside(self, model: nn.Module) -> "Example":
        """Return a copy on the model's device."""
        device = next(model.parameters()).device
        return self.mapped(lambda tensor: tensor.to(device))

    def call(self, model: nn.Module, value: Any) -> Any:
        if self.forward and not self.method:
            return self.forward(model, value)
        if not callable(function := find_attribute(model, self.method)):
            raise PruneError(f"pk.Calls names `{self.method}`, but the model has no such method or submodule.")
        if isinstance(value, Mapping) and not _takes_one_mapping(function, value):
            return function(**value)
        return function(*value) if type(value) is tuple else function(value)

    def attention_mask(self, model: nn.Module) -> Tensor | None:
        """Return the `attention_mask` of the batch, whether the model gets it by name or by position."""
        value = self.value
        if type(value) is tuple and not self.forward and callable(function := find_attribute(model, self.method)):
            value = dict(zip(_parameters(function), value, strict=False))
        mask = value.get("attention_mask") if isinstance(value, Mapping) else None
        return mask if isinstance(mask, Tensor) else None

    def missing_decoder_input(self, model: nn.Module) -> bool:
        """Whether this is a tokenizer's batch for an encoder-decoder, whose own error blames the encoder's input."""
        is_given = not isinstance(self.value, Mapping) or any(
            x.startswith(("decoder_input", "labels")) for x in self.value
        )
        return not is_given and not self.forward and "decoder_input_ids" in _parameters(model)

    def resized(self, size: int) -> "Example":
        """Guess the same input at another batch size. The model may refuse it."""

        def resize(tensor: Tensor) -> Tensor:
            dim = min(self.batch_dim, tensor.dim() - 1)
            if dim < 0 or tensor.shape[dim] != self.size or tensor.layout not in (torch.strided, torch.sparse_coo):
                return tensor
            return tensor.detach().index_select(dim, torch.arange(size, device=tensor.device) % self.size)

        return replace(self, value=map_tensors(resize, self.value), size=size)


def _parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    """A module's are read from its class, since tracing and `torch.compile` replace `forward` on the instance."""
    while isinstance(function, nn.parallel.DistributedDataParallel) or "_orig_mod" in getattr(function, "_modules", ()):
        function = function._modules.get("_orig_mod", function._modules.get("module"))
    function = MethodType(type(function).forward, function) if isinstance(function, nn.Module) else function
    return inspect.signature(function).parameters


def _takes_one_mapping(function: Any, value: Mapping[str, Any]) -> bool:
    """Whether the mapping is the one argument, as for sentence-transformers, and cannot be meant as keywords."""
    parameters = _parameters(function)
    required = [x for x in parameters.values() if x.default is x.empty and x.kind <= x.POSITIONAL_OR_KEYWORD]
    return len(required) == 1 and parameters.keys().isdisjoint(value)
