"""Under `fit_config=True`, keep the model's config true while it shrinks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .describing.analysis import describe_config, whole_space
from .describing.rebuilding import rebuilt_fault
from .describing.space import ConfigSpace
from .errors import PruneError
from .graph.example import Example
from .planning.submodel import SubModel
from .pretrained.configs import Fields, on_meta
from .surgery.configs import drop_layers, follow_attributes, set_fields
from .surgery.journal import Journal
from .surgery.optimizers import release


class ConfigFit:
    """`models` are the model and its followers. It keeps a copy of the example, to prove each cut with."""

    def __init__(self, models: Sequence[nn.Module], optimizers: Sequence[Optimizer], example: Example) -> None:
        self._models, self._optimizers = models, optimizers
        self._example: Example | None = example.mapped(lambda tensor: tensor.detach().clone())

    def __getstate__(self) -> dict[str, Any]:
        """A `forward` function may not pickle."""
        return vars(self) | ({"_example": None} if self._example and self._example.forward else {})

    def prove(self, submodel: SubModel) -> None:
        """Call it once the model has these widths, and before `follow` changes what it is compared with."""
        space, widths = _space(submodel), submodel.widths()
        fields = space.fields_at(submodel.graph, widths)
        if fault := rebuilt_fault(self._models[0], self._moved(), space, submodel.graph, widths, fields):
            remedy = "blocks=False, or " if space.gone_at(widths) else ""
            raise PruneError(f"fit_config=True cannot keep this cut: {fault}. Prune with {remedy}no fit_config.")

    def follow(self, journal: Journal, submodel: SubModel) -> None:
        space = _space(submodel)
        self._write(journal, space, space.fields_at(submodel.graph, submodel.widths()))

    def resume(self, journal: Journal, submodel: SubModel, fields: Fields) -> SubModel:
        """A model that was resized from a state dict still had the dense config when it was analysed."""
        self._write(journal, whole_space(self._models[0]), fields)
        _, space = describe_config(self._models[0], self._moved(), submodel.graph, list(submodel.limits))
        if space.fault:
            raise PruneError(f"This state is from another model: {space.fault}. Load the weights saved with it.")
        return replace(submodel, space=space)

    def delete_layers(self, journal: Journal, submodel: SubModel) -> None:
        """The later layers then have other names, so the graph no longer fits the model."""
        space, widths, parameters = _space(submodel), submodel.widths(), set(self._models[0].parameters())
        fields, (counts, layers) = space.fields_at(submodel.graph, widths), space.shortened(widths)
        before, after = on_meta(space.shell, fields), on_meta(space.shell, fields | counts)
        drop_layers(Journal(), before, layers)
        for inner in (model.get_submodule(space.path) for model in self._models):
            drop_layers(journal, inner, layers)
            follow_attributes(journal, inner, before, after)
            set_fields(journal, inner, counts)
        release(journal, self._optimizers, parameters.difference(self._models[0].parameters()))

    def _write(self, journal: Journal, space: ConfigSpace, fields: Fields) -> None:
        after = on_meta(space.shell, fields)
        for inner in (model.get_submodule(space.path) for model in self._models):
            follow_attributes(journal, inner, space.shell, after)
            set_fields(journal, inner, fields)

    def _moved(self) -> Example:
        if self._example is None:
            raise PruneError("A copied pruner has lost its `forward`, which fit_config=True needs. Make a new one.")
        return self._example.beside(self._models[0])


def _space(submodel: SubModel) -> ConfigSpace:
    assert submodel.space is not None
    return submodel.space
