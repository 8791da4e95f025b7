"""The two constraints (see `planning/constraint.py`) through which the engine reaches Hugging Face models.

`pruner/setup.py` calls `constraint_for` by name, so that the core imports nothing from here.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from torch import nn
from torch.optim import Optimizer

from ...errors import PruneError, some, warn
from ...graph.example import Example
from ...graph.graph import Graph
from ...planning.constraint import Constraint, Transaction
from ...planning.selection import Limits, Request
from ...surgery.journal import Journal
from ...surgery.optimizers import release
from ...surgery.plan import Plan
from .alignment_heads import renumber_alignment_heads
from .config_fields import Fields
from .config_shapes.analysis import analyse_config, initial_space
from .config_shapes.conventions import conventions_of
from .config_shapes.proof import rebuild_mismatch
from .config_shapes.selection import select_for_config
from .config_shapes.space import ConfigSpace
from .config_shapes.walk import Walk
from .meta_models import Outline, on_meta
from .model_updates import delete_experts, delete_layers, mark_resized, update_config


def constraint_for(
    models: Sequence[nn.Module], optimizers: Sequence[Optimizer], example: Example, fit_config: bool
) -> Constraint:
    """`models` are the model and its followers."""
    if not fit_config:
        return AnyWidths(models)
    return ConfigWidths(models, optimizers, example.mapped(lambda x: x.detach().clone()), initial_space(models[0]))


class AnyWidths(Constraint):
    """The default constraint, for every model. It allows any widths, and keeps a Hugging Face model fit to save."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self.models = models

    def after_cut(self, journal: Journal, plan: Plan, graph: Graph, widths: Sequence[int]) -> None:
        if plan.cuts:
            lost = {
                x.query.weight: len(plan.removed.get(graph.groups[n].name, ())) for n, x in graph.attentions.items()
            }
            for model in self.models:
                renumber_alignment_heads(journal, model, plan.cuts, heads_are_known=True, lost=lost)
                mark_resized(journal, model)


class ConfigWidths(AnyWidths):
    """The constraint of `fit_config=True`. It checks each cut against a model that is built from the new config."""

    dead_end = "The config describes no smaller model within these limits. Keep more, or lower min_channels."

    def __init__(
        self, models: Sequence[nn.Module], optimizers: Sequence[Optimizer], example: Example | None, space: ConfigSpace
    ) -> None:
        super().__init__(models)
        self.optimizers, self.example, self.space = optimizers, example, space
        self.has_deleted_layers = False  # the later layers then have other names, which the graph does not know

    def analyse(self, graph: Graph, open_groups: Collection[int]) -> Graph:
        graph, self.space = analyse_config(self.models[0], self._example_on_device(), graph, open_groups)
        # Many configs have no head size, and so cannot describe narrower heads or fewer queries.
        groups = (graph.groups[n] for n in open_groups if n not in graph.attentions and n not in graph.query_heads)
        if names := [f"`{group.name}`" for group in groups if group.locked]:
            warn(f"fit_config=True leaves these groups whole, since the config cannot describe them: {some(names, 4)}.")
        return graph

    def require_usable(self, by_hand: bool = False) -> None:
        if by_hand:
            raise PruneError("A config gives all layers one width, so `remove` cannot be used with fit_config=True.")
        if self.space.fault:
            raise PruneError(
                f"fit_config=True needs a model that its config describes as it is, but {self.space.fault}. "
                "To resume a run, load the pruner's state first. Otherwise leave it out, and use pk.save_pretrained."
            )

    def least_widths(self, graph: Graph, widths: Sequence[int], limits: Mapping[int, Limits]) -> list[int]:
        return Walk(self.space, graph, widths, limits, graph.present_experts(widths), builds=False).to_narrowest()

    def tied_to(self, number: int) -> Collection[int]:
        return min((axis.groups for axis in self.space.axes if number in axis.groups), key=len, default=())

    def select(self, request: Request) -> dict[int, np.ndarray]:
        return select_for_config(self.space, request)

    def after_cut(self, journal: Journal, plan: Plan, graph: Graph, widths: Sequence[int]) -> None:
        super().after_cut(journal, plan, graph, widths)
        if self.has_deleted_layers:
            return
        fields = self.space.fields_at(graph, widths)
        if fault := rebuild_mismatch(self.models[0], self._example_on_device(), self.space, graph, widths, fields):
            remedy = "blocks=False, or " if any(self.space.layer_changes(widths)) else ""
            raise PruneError(f"fit_config=True cannot keep this cut: {fault}. Prune with {remedy}no fit_config.")
        relations = conventions_of(self.space, graph, graph.traced_widths, rounds=False)[0]
        if self.space.shell.can_generate() and not relations.are_kept(self.space, graph, widths):
            warn(
                "To meet the target, the config gave up hidden_size = heads x head size, or its pattern of layers. "
                "transformers loads it, but llama.cpp assumes both for some families. Keep more if you need that."
            )
        self._update_configs(journal, self.space, fields)

    def refresh(self, transaction: Transaction, graph: Graph, widths: Sequence[int]) -> None:
        if not self.has_deleted_layers:
            with transaction() as journal:
                self._update_configs(journal, self.space, self.space.fields_at(graph, widths))

    def finish(self, transaction: Transaction, graph: Graph, widths: Sequence[int]) -> None:
        """Delete the removed layers and experts. They kept their places so that checkpoints and the teacher fit."""
        space, parameters = self.space, set(self.models[0].parameters())
        counts, layers = space.layer_changes(widths)
        has_lost_experts = any(widths[number] < graph.groups[number].width for number in graph.in_experts)
        if self.has_deleted_layers or space.fault or not (layers or has_lost_experts):
            return
        fields = space.fields_at(graph, widths)
        with transaction() as journal:
            shell = on_meta(space.shell, fields)
            delete_layers(Journal(), shell, layers)  # its layers now have their new places, but their old indices
            before, after = Outline.of(shell), Outline.of(on_meta(space.shell, fields | counts))
            for inner in (model.get_submodule(space.path) for model in self.models):
                delete_layers(journal, inner, layers)
                delete_experts(journal, inner)
                update_config(journal, inner, counts, before, after)
            release(journal, self.optimizers, parameters.difference(self.models[0].parameters()))
            journal.assign(self, "has_deleted_layers", True)

    def state(self, graph: Graph, widths: Sequence[int]) -> dict[str, Any]:
        return {"config": self.space.fields_at(graph, widths)}

    def load_state(
        self, transaction: Transaction, graph: Graph, open_groups: Collection[int], state: Mapping[str, Any]
    ) -> None:
        """Write the saved fields and analyse again, since a model resized from a state dict has the dense config."""
        if not self.space.fault:
            return
        with transaction() as journal:
            self._update_configs(journal, initial_space(self.models[0]), state.get("config", {}))
            _, space = analyse_config(self.models[0], self._example_on_device(), graph, open_groups)
            if space.fault:
                raise PruneError(f"This state is from another model: {space.fault}. Load the weights saved with it.")
            journal.assign(self, "space", space)

    def _update_configs(self, journal: Journal, space: ConfigSpace, fields: Fields) -> None:
        before, after = Outline.of(space.shell), Outline.of(on_meta(space.shell, fields))
        for model in self.models:
            update_config(journal, model.get_submodule(space.path), fields, before, after)

    def _example_on_device(self) -> Example:
        if self.example is None:
            raise PruneError("This pruner was pickled without its `forward`, which fit_config needs. Make a new one.")
        return self.example.beside(self.models[0])
