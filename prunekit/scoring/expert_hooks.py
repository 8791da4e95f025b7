"""Scores whole experts by their routed contribution, during the user's own backward passes.

REAP (Lasby et al., 2025) ranks an expert by the size of its gated result, as a mean over the tokens that were routed to
it, so that a specialist is not removed just for being rare. Here that size is measured against the loss's gradient,
which puts it on the scale of the other Taylor scores: weight x gradient in an expert's last matrix is its gated result
x gradient, summed over its tokens. The gradient of the router's choice shows how many tokens those were.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..graph.graph import Graph
from ..graph.parts import Consumer
from ..layers.rules import Axis, Layer, LayerAxis
from ..runtime import get_attribute
from .attachment import Attachment
from .collector import AxisUnits
from .hooks import FROZEN, ConsumerHooks, edges_between, sum_of_products

_CHOICES = ("TopkBackward", "MaxBackward", "GatherBackward", "SortBackward")


class ExpertHooks(ConsumerHooks):
    def __init__(self, graph: Graph, number: int) -> None:
        self.number, self.mixture = number, graph.mixtures[number]
        self.axis = LayerAxis(graph.groups[number].name, Axis(1), (), {})
        super().__init__(graph, Consumer(Layer(self.mixture.module, (), ()), (), (), True, True))

    def units(self, graph: Graph, mask: np.ndarray) -> AxisUnits:
        units = graph.expert_units(self.number)
        return {self.axis: units[mask[units]][None]}

    def attachment(self, model: nn.Module) -> Attachment:
        after = torch.compiler.disable(self.after)
        return Attachment(model.get_submodule(self.mixture.module), None, after, hooked=True)

    def after(self, module: nn.Module, args: tuple, kwargs: dict[str, Any], result: Any) -> None:
        if not torch.is_grad_enabled() or not (collector := self._begin()):
            return
        keys = dict.fromkeys(keys[-1][len(self.mixture.module) :].lstrip(".") for keys in self.mixture.weights)
        weights = [weight for key in keys if (weight := get_attribute(module, key)).numel()]
        if not all(weight.requires_grad for weight in weights):
            return self.skip(FROZEN)
        places = {id(weight): n if self.mixture.members else slice(None) for n, weight in enumerate(weights)}
        call = _Call(self, collector.units[self.axis].shape[1], module.training)
        for node, slot, weight in edges_between((args, kwargs), result):
            if id(weight) in places and self.is_new(node, slot):
                node.register_hook(partial(call.add_weight, weight, places[id(weight)], slot))
            elif node.name().startswith(_CHOICES) and not slot:
                node.register_hook(call.add_choice)


class _Call:
    """Gathers one call's sums during a backward pass, and hands the scores on once that has ended."""

    def __init__(self, hooks: ExpertHooks, count: int, training: bool) -> None:
        self.collector, self.axis, self.count, self.training = hooks.collector, hooks.axis, count, training
        self.squares: Tensor | None = None
        self.tokens: Tensor | None = None

    def add_weight(self, weight: Tensor, place: int | slice, slot: int, gradients: tuple, _: Any) -> None:
        if not (collector := self.collector()) or gradients[slot] is None:
            return
        sums = sum_of_products(weight.detach(), gradients[slot].detach(), [0] if isinstance(place, int) else [0, 1])
        if self.squares is None:
            self.squares = sums.new_zeros(self.count)
            collector.add_later(self.axis, self.scores, self.training)
        self.squares[place] += sums.square().sum(-1)

    def add_choice(self, gradients: tuple, _: Any) -> None:
        if (gradient := gradients[0]) is not None and gradient.shape[-1:] == (self.count,):
            tokens = (gradient != 0).reshape(-1, self.count).sum(0)
            self.tokens = tokens if self.tokens is None else torch.maximum(self.tokens, tokens)

    def scores(self) -> Tensor:
        """Give what each expert would contribute with an equal share of the tokens. The statistic squares it again."""
        squares, tokens, self.squares, self.tokens = self.squares, self.tokens, None, None
        assert squares is not None
        if tokens is not None:
            squares = squares * torch.where(tokens > 0, tokens.sum() / self.count / tokens.clamp(min=1), 1)
        return squares.sqrt()
