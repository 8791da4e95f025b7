"""How Hugging Face's models constrain pruning, and what must follow each cut.

Any such model must go on saving all that a fresh one would lack. Under `fit_config=True`, its widths must also be ones
that its config can describe, and that config is kept true while the model shrinks.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from torch import nn
from torch.optim import Optimizer

from ...errors import PruneError
from ...graph.example import Example
from ...graph.graph import Graph
from ...planning.constraint import Constraint, Transaction
from ...planning.selection import Limits, Request
from ...surgery.journal import Journal
from ...surgery.optimizers import release
from ...surgery.plan import Plan
from .alignment_heads import follow_alignment_heads
from .config_shapes.analysis import describe_config, whole_space
from .config_shapes.rebuilding import rebuilt_fault
from .config_shapes.selection import select_described
from .config_shapes.space import ConfigSpace
from .config_shapes.steps import least_described
from .config_updates import drop_layers, follow_attributes, note_resized, set_fields
from .configs import Fields, on_meta


def constraint_for(
    models: Sequence[nn.Module], optimizers: Sequence[Optimizer], example: Example, fit_config: bool
) -> Constraint:
    """`models` are the model and its followers."""
    if not fit_config:
        return AnyWidths(models)
    return ConfigWidths(models, optimizers, example.mapped(lambda x: x.detach().clone()), whole_space(models[0]))


class AnyWidths(Constraint):
    """It allows what the base class does, and leaves a model with no Hugging Face parts alone."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self.models = models

    def after_cut(self, journal: Journal, plan: Plan, graph: Graph, widths: Sequence[int]) -> None:
        for model in self.models if plan.cuts else ():
            follow_alignment_heads(journal, model, plan.cuts, are_known=True)
            note_resized(journal, model)


class ConfigWidths(AnyWidths):
    """Each cut is proven on the example, against a model that is built from the new config."""

    dead_end = "The config describes no smaller model within these limits. Keep more, or lower min_channels."

    def __init__(
        self, models: Sequence[nn.Module], optimizers: Sequence[Optimizer], example: Example | None, space: ConfigSpace
    ) -> None:
        super().__init__(models)
        self.optimizers, self.example, self.space = optimizers, example, space
        self.has_deleted_layers = False  # the later layers then have other names, which the graph does not know

    def analyse(self, graph: Graph, open_groups: Collection[int]) -> Graph:
        graph, self.space = describe_config(self.models[0], self._moved_example(), graph, open_groups)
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
        return least_described(self.space, graph, widths, limits)

    def select(self, request: Request) -> dict[int, np.ndarray]:
        return select_described(self.space, request)

    def after_cut(self, journal: Journal, plan: Plan, graph: Graph, widths: Sequence[int]) -> None:
        super().after_cut(journal, plan, graph, widths)
        if self.has_deleted_layers:
            return
        fields = self.space.fields_at(graph, widths)
        if fault := rebuilt_fault(self.models[0], self._moved_example(), self.space, graph, widths, fields):
            remedy = "blocks=False, or " if self.space.gone_at(widths) else ""
            raise PruneError(f"fit_config=True cannot keep this cut: {fault}. Prune with {remedy}no fit_config.")
        self._write(journal, self.space, fields)

    def refresh(self, transaction: Transaction, graph: Graph, widths: Sequence[int]) -> None:
        if not self.has_deleted_layers:
            with transaction() as journal:
                self._write(journal, self.space, self.space.fields_at(graph, widths))

    def finish(self, transaction: Transaction, graph: Graph, widths: Sequence[int]) -> None:
        """Until now a removed layer has kept its place, so that checkpoints and the teacher fit the model."""
        space, parameters = self.space, set(self.models[0].parameters())
        if self.has_deleted_layers or space.fault or not space.gone_at(widths):
            return
        fields, (counts, layers) = space.fields_at(graph, widths), space.shortened(widths)
        with transaction() as journal:
            before, after = on_meta(space.shell, fields), on_meta(space.shell, fields | counts)
            drop_layers(Journal(), before, layers)
            for inner in (model.get_submodule(space.path) for model in self.models):
                drop_layers(journal, inner, layers)
                follow_attributes(journal, inner, before, after)
                set_fields(journal, inner, counts)
            release(journal, self.optimizers, parameters.difference(self.models[0].parameters()))
            journal.assign(self, "has_deleted_layers", True)

    def state(self, graph: Graph, widths: Sequence[int]) -> dict[str, Any]:
        return {"config": self.space.fields_at(graph, widths)}

    def load_state(
        self, transaction: Transaction, graph: Graph, open_groups: Collection[int], state: Mapping[str, Any]
    ) -> None:
        """A model that was resized from a state dict still had the dense config when it was analysed."""
        if not self.space.fault:
            return
        with transaction() as journal:
            self._write(journal, whole_space(self.models[0]), state.get("config", {}))
            _, space = describe_config(self.models[0], self._moved_example(), graph, open_groups)
            if space.fault:
                raise PruneError(f"This state is from another model: {space.fault}. Load the weights saved with it.")
            journal.assign(self, "space", space)

    def _write(self, journal: Journal, space: ConfigSpace, fields: Fields) -> None:
        after = on_meta(space.shell, fields)
        for inner in (model.get_submodule(space.path) for model in self.models):
            follow_attributes(journal, inner, space.shell, after)
            set_fields(journal, inner, fields)

    def _moved_example(self) -> Example:
        if self.example is None:
            raise PruneError("This pruner was pickled without its `forward`, which fit_config needs. Make a new one.")
        return self.example.beside(self.models[0])
