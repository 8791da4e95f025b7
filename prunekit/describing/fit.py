"""Find what a model's config can describe, and keep that config true while the model shrinks."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn
from torch.optim import Optimizer

from ..errors import PruneError, brief, some, warn
from ..graph.example import Example
from ..graph.graph import Graph
from ..graph.sandbox import sandbox
from ..pretrained.configs import Fields, on_meta, shapes_of
from ..pretrained.keys import is_marker
from ..pretrained.models import transformers_models, without_adapters
from ..surgery.configs import drop_layers, follow_attributes, set_fields
from ..surgery.journal import Journal
from ..surgery.optimizers import release
from ..surgery.plan import plan_between
from ..utils import plain_name
from .layers import find_stacks
from .probing import Outline, implied_fields
from .rebuilding import rebuilt_fault
from .space import ConfigAxis, ConfigSpace, Stack
from .widths import find_axes

UNDESCRIBED = "the model's config cannot describe it"
_OTHERWISE = "Without fit_config it can shrink, and pk.save_pretrained saves the result"


class ConfigFit:
    """It keeps a copy of the example, to prove each cut with."""

    def __init__(self, model: nn.Module, example: Example) -> None:
        if len(paths := transformers_models(model)) != 1:
            raise PruneError(
                f"fit_config=True needs one model of transformers, and this {type(model).__name__} holds "
                f"{len(paths)}. Leave it out, and save the result with torch.save or pk.save_pretrained."
            )
        self._model, self._path = model, paths[0]
        self._example: Example | None = replace(example, value=example.copied())

    def __getstate__(self) -> dict[str, Any]:
        """A `forward` function may not pickle."""
        return vars(self) | ({"_example": None} if self._example and self._example.forward else {})

    def analyse(self, graph: Graph, numbers: Collection[int]) -> tuple[Graph, ConfigSpace]:
        """The graph, with a lock on each of these groups that the config cannot describe."""
        space = self._as_it_is()
        dense = Outline.built(space.shell, {})
        assert dense is not None
        if graph.blocks:
            stacks, graph = find_stacks(self._model, space, graph, dense)
            space = replace(space, stacks=stacks)
        widths = graph.traced_widths
        if fault := space.misfit(graph, widths, dense.shapes) or self._fault(space, graph, widths, {}):
            return graph, replace(space, fault=fault)
        space = replace(space, implied=implied_fields(space.shell, dense))
        space = replace(space, stacks=[self._proven(space, graph, stack, numbers) for stack in space.stacks])

        def prove(widths: list[int], fields: Fields) -> str | None:
            return self._fault(space, graph, widths, fields, cuts=True)

        space, faults = find_axes(space, graph, [n for n in numbers if n not in graph.blocks], dense, prove)
        outside = [n for n in numbers if n not in graph.blocks and not _is_inside(graph, n, self._path)]
        axes = [*space.axes, *(ConfigAxis({}, [number], widths[number]) for number in outside)]
        described = {n for axis in axes for n in axis.groups}
        described |= {n for stack in space.stacks for blocks in stack.layers.values() for n in blocks}
        reasons = {n: f"{UNDESCRIBED}: at another width, {faults[n]}" if n in faults else UNDESCRIBED for n in numbers}
        whole = {n: {"locked": f"{reason}. {_OTHERWISE}"} for n, reason in reasons.items() if n not in described}
        if whole:
            names = some((f"`{graph.groups[number].name}`" for number in whole), 4)
            warn(f"fit_config=True leaves these groups whole, since the config cannot describe them: {names}.")
        return graph.with_groups(whole), replace(space, axes=axes)

    def require(self, space: ConfigSpace, graph: Graph, widths: Sequence[int]) -> None:
        """Call it once the model has these widths."""
        if fault := self._fault(space, graph, widths, space.fields_at(graph, widths)):
            remedy = "blocks=False, or " if space.gone_at(widths) else ""
            raise PruneError(f"fit_config=True cannot keep this cut: {fault}. Prune with {remedy}no fit_config.")

    def follow(self, journal: Journal, models: Iterable[nn.Module], space: ConfigSpace, fields: Fields) -> None:
        """Write the fields into the config of the model and of its copies."""
        after = on_meta(space.shell, fields)
        for inner in (model.get_submodule(self._path) for model in models):
            follow_attributes(journal, inner, space.shell, after)
            set_fields(journal, inner, fields)

    def delete_layers(
        self,
        journal: Journal,
        models: Iterable[nn.Module],
        optimizers: Iterable[Optimizer],
        space: ConfigSpace,
        graph: Graph,
        widths: Sequence[int],
    ) -> None:
        """The later layers then have other names, so the graph no longer fits the model."""
        counts, layers = space.shortened(widths)
        fields = space.fields_at(graph, widths)
        before, after = on_meta(space.shell, fields), on_meta(space.shell, fields | counts)
        drop_layers(Journal(), before, layers)
        parameters = set(self._model.parameters())
        for inner in (model.get_submodule(self._path) for model in models):
            drop_layers(journal, inner, layers)
            follow_attributes(journal, inner, before, after)
            set_fields(journal, inner, counts)
        release(journal, optimizers, parameters.difference(self._model.parameters()))

    def restate(self, journal: Journal, models: Iterable[nn.Module], fields: Fields) -> None:
        """For a run that resumes from a state dict, which holds no config."""
        self.follow(journal, models, self._as_it_is(), fields)

    def _as_it_is(self) -> ConfigSpace:
        inner: Any = self._model.get_submodule(self._path)
        try:
            shell = on_meta(inner, {})
        except Exception as error:
            raise PruneError(
                f"fit_config=True cannot build a {type(inner).__name__} from its config alone ({brief(error)}). "
                "Leave it out, and save the result with pk.save_pretrained."
            ) from error
        space, shapes = ConfigSpace(self._path, shell, {}), shapes_of(self._model)
        with sandbox(self._model):
            without_adapters(self._model)
            own = {plain_name(key) for key in shapes_of(inner) if not is_marker(key)}
        inside = (key for key in shapes if key.startswith(f"{self._path}." if self._path else ""))
        return replace(space, shapes={key: shapes[key] for key in inside if space.name(key) in own})

    def _proven(self, space: ConfigSpace, graph: Graph, stack: Stack, numbers: Collection[int]) -> Stack:
        """Without its first layer all the others move, which shows whether they compute with their index."""
        layers = {index: blocks for index, blocks in stack.layers.items() if set(blocks) <= set(numbers)}
        for blocks in list(layers.values())[:1]:
            widths = [0 if number in blocks else width for number, width in enumerate(graph.traced_widths)]
            is_last = stack.count_in(space.shell.config) - len(stack.absent) < 2
            if is_last or self._fault(space, graph, widths, space.implied, cuts=True):
                layers = {}
        return stack._replace(layers=layers)

    def _fault(
        self, space: ConfigSpace, graph: Graph, widths: Sequence[int], fields: Fields, cuts: bool = False
    ) -> str | None:
        if self._example is None:
            return "a copied pruner has lost its `forward`"
        counts, layers = space.shortened(widths)
        kept = [np.arange(group.width) < width for group, width in zip(graph.groups, widths, strict=True)]
        plan = [plan_between(graph, graph.whole(), graph.closed(np.concatenate([*kept, [True]])))] if cuts else []
        return rebuilt_fault(self._model, self._example.beside(self._model), space, {**fields, **counts}, layers, *plan)


def _is_inside(graph: Graph, number: int, path: str) -> bool:
    return not path or any(span.key.startswith(f"{path}.") for axis in graph.groups[number].axes for span in axis.spans)
