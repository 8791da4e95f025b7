"""The record of which shapes a config can describe. It converts the widths of groups into values of config fields."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ....graph.graph import Graph
from ....graph.terms import Term
from ..config_fields import Fields, changed_config, config_errors, field_value
from ..meta_models import Outline, Shapes
from ..models import base_name


class ConfigAxis(NamedTuple):
    """Fields and groups that shrink together. All keep the share `level / steps`, for a whole number `level`.

    Its groups may be among those of another axis, as the MLPs of an `mlp_ratio` are. The two shares then multiply.
    So do those of two axes with the same field, as the number of heads is for key-value heads and for query heads.
    """

    fields: Mapping[str, int]  # with their dense values
    groups: Sequence[int]
    steps: int


class Stack(NamedTuple):
    """A run of layers that a field such as `num_hidden_layers` counts."""

    field: str
    lists: Sequence[str]  # the paths of the ModuleLists that hold the layers
    per_layer: Sequence[str]  # the list fields that have one entry for each layer
    layers: Mapping[int, Sequence[int]]  # the block groups of each removable layer, by its index
    absent: Collection[int] = ()  # the layers that were removed before the model was traced

    def fields_without(self, config: Any, removed: Collection[int]) -> dict[str, Any]:
        fields = {self.field: field_value(config, self.field) - len(removed)}
        for path in self.per_layer:
            fields[path] = [x for index, x in enumerate(field_value(config, path)) if index not in removed]
        return fields


@dataclass(frozen=True)
class ConfigSpace:
    """All the shapes that one model's config can describe."""

    path: str  # of the Hugging Face model inside the user's model
    shell: Any  # that model on the meta device, as it was traced
    shapes: Shapes  # of its tensors as traced, by their keys in the user's model
    implied: Fields = field(default_factory=dict)  # sizes that the config derives, unless it states them
    axes: Sequence[ConfigAxis] = ()
    stacks: Sequence[Stack] = ()
    fixed: Mapping[int, int] = field(default_factory=dict)  # by group: locked channels that its fields count too
    fault: str | None = None  # why the config does not describe the model even before a cut

    def fields_at(self, graph: Graph, widths: Sequence[int]) -> dict[str, Any]:
        """The field values for these widths, with all the layers still in place."""
        fields = dict(self.implied)
        for axis in self.axes:
            level = self.level(axis, graph, widths)
            fields |= {path: fields.get(path, value) * level // axis.steps for path, value in axis.fields.items()}
        return fields

    def level(self, axis: ConfigAxis, graph: Graph, widths: Sequence[int]) -> int:
        """How many of its steps an axis keeps, read from a remaining group that no inner axis also shrinks."""
        own = set(axis.groups)
        inner = {number for other in self.axes if set(other.groups) < own for number in other.groups}
        outer = [other for other in self.axes if set(other.groups) > own]
        for number in axis.groups:
            if widths[number] and number not in inner:
                share = self.counted(number, widths[number]) / self.counted(number, graph.groups[number].width)
                return round(axis.steps * share / math.prod(self.level(x, graph, widths) / x.steps for x in outer))
        return axis.steps

    def counted(self, number: int, width: int) -> int:
        """A group's width as its fields count it."""
        return width + self.fixed.get(number, 0)

    def scaled(self, number: int, width: int, new: int, old: int) -> int:
        """A group's width after its axis goes from level `old` to level `new`."""
        return self.counted(number, width) * new // old - self.fixed.get(number, 0)

    def removed_layers(self, stack: Stack, widths: Sequence[int]) -> set[int]:
        return {*stack.absent, *(index for index, blocks in stack.layers.items() if not widths[blocks[0]])}

    def can_lose_layer(self, stack: Stack, widths: Sequence[int]) -> bool:
        """One layer of each stack must stay."""
        return field_value(self.shell.config, stack.field) - len(self.removed_layers(stack, widths)) > 1

    def layer_changes(self, widths: Sequence[int]) -> tuple[dict[str, Any], dict[str, set[int]]]:
        """The field values that leave out the removed layers, and the indices of those layers by ModuleList."""
        fields, layers = dict[str, Any](), dict[str, set[int]]()
        for stack in self.stacks:
            if removed := self.removed_layers(stack, widths):
                fields |= stack.fields_without(self.shell.config, removed)
                layers |= dict.fromkeys(stack.lists, removed)
        return fields, layers

    def accepts(self, fields: Fields) -> bool:
        """Whether the config's own validation accepts these values. This is much faster than `builds`."""
        try:
            changed_config(self.shell.config, fields)
        except config_errors():
            return False
        return True

    def builds(self, graph: Graph, widths: Sequence[int]) -> bool:
        """Whether the model that is built from the fields for these widths has the shapes of these widths."""
        built = Outline.with_fields(self.shell, self.fields_at(graph, widths))
        return built is not None and self.shape_mismatch(graph, widths, built.shapes) is None

    def shape_mismatch(self, graph: Graph, widths: Sequence[int], built: Shapes) -> str | None:
        """Describe the first tensor whose shape at these widths is not that in `built`. Removed blocks are exempt.

        So is a list that has lost experts, since the others will get new keys.
        """
        shorter = [x for number, x in graph.mixtures.items() if widths[number] < graph.groups[number].width]
        renumbered = {key for mixture in shorter for member in mixture.members for key in member.tensors}
        for key, traced in ((key, shape) for key, shape in self.shapes.items() if key not in renumbered):
            first = graph.canonical.get(key, key)
            lengths = (Term.scaled_to(n, graph.extents(first, d), graph.traced_widths) for d, n in enumerate(traced))
            shape = tuple(round(length.at(widths)) for length in lengths)
            is_removed = not all(shape) or not all(widths[number] for number in graph.blocks_of(key))
            if (other := built.get(self.built_key(key))) != shape and not is_removed:
                return f"`{key}` has shape {shape}, where the config gives {other or 'no such tensor'}"
        return None

    def built_key(self, key: str) -> str:
        """What a tensor of the user's model is called in a model that is built from the config."""
        return base_name(key.removeprefix(f"{self.path}.") if self.path else key)
