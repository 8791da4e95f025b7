"""The shapes that a config can describe, and the fields that describe each."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ....graph.graph import Graph
from ....runtime import require
from ..configs import Fields, Shapes, changed_config, field_value, on_meta, shapes_of
from ..models import base_name


def config_errors() -> tuple[type[Exception], ...]:
    """What a family's config or constructor raises for values that it does not take. Few check them on purpose."""
    validation = require("huggingface_hub.errors", "huggingface").StrictDataclassError
    by_accident = ArithmeticError, AttributeError, ImportError, LookupError, RuntimeError, TypeError
    return validation, AssertionError, ValueError, *by_accident


class ConfigAxis(NamedTuple):
    """Fields and groups that all keep the same share: `level / steps`, for a whole number `level`.

    Its groups may be among those of another axis, as the MLPs of an `mlp_ratio` are. Their shares then multiply.
    """

    fields: Mapping[str, int]
    groups: Sequence[int]
    steps: int


class Stack(NamedTuple):
    """Layers whose number is a field."""

    field: str
    lists: Sequence[str]  # the ModuleLists that hold them
    per_layer: Sequence[str]  # the fields with one entry for each
    layers: Mapping[int, Sequence[int]]  # the blocks of each layer that may go
    absent: Collection[int] = ()  # those that had gone before the model was traced

    def count_in(self, config: Any) -> int:
        return field_value(config, self.field)

    def fields_without(self, config: Any, gone: Collection[int]) -> dict[str, Any]:
        lists = {path: field_value(config, path) for path in self.per_layer}
        kept = {path: [x for index, x in enumerate(items) if index not in gone] for path, items in lists.items()}
        return {self.field: self.count_in(config) - len(gone), **kept}


@dataclass(frozen=True)
class ConfigSpace:
    path: str  # of the Hugging Face model inside the user's
    shell: Any  # that model on the meta device, as it was traced
    shapes: Shapes  # of its tensors then, by their keys in the user's model
    implied: Fields = field(default_factory=dict)  # sizes that the config derives, unless it states them
    axes: Sequence[ConfigAxis] = ()
    stacks: Sequence[Stack] = ()
    fixed: Mapping[int, int] = field(default_factory=dict)  # by group: locked channels that its fields count too
    fault: str | None = None  # why the config does not describe the model even as it is

    def fields_at(self, graph: Graph, widths: Sequence[int]) -> dict[str, Any]:
        """With all the layers still in place."""
        fields = dict(self.implied)
        for axis in self.axes:
            level = self.level(axis, graph, widths)
            fields |= {path: value * level // axis.steps for path, value in axis.fields.items()}
        return fields

    def level(self, axis: ConfigAxis, graph: Graph, widths: Sequence[int]) -> int:
        own = set(axis.groups)
        inner = {number for other in self.axes if set(other.groups) < own for number in other.groups}
        outer = (self.level(other, graph, widths) / other.steps for other in self.axes if set(other.groups) > own)
        for number in (number for number in axis.groups if widths[number] and number not in inner):
            share = self.counted(number, widths[number]) / self.counted(number, graph.groups[number].width)
            return round(axis.steps * share / math.prod(outer))
        return axis.steps

    def counted(self, number: int, width: int) -> int:
        """A group's width as its fields count it."""
        return width + self.fixed.get(number, 0)

    def scaled(self, number: int, width: int, new: int, old: int) -> int:
        return self.counted(number, width) * new // old - self.fixed.get(number, 0)

    def gone_at(self, widths: Sequence[int]) -> list[tuple[Stack, set[int]]]:
        removed = ({i for i, blocks in each.layers.items() if not widths[blocks[0]]} for each in self.stacks)
        pairs = ((stack, {*stack.absent, *gone}) for stack, gone in zip(self.stacks, removed, strict=True))
        return [(stack, gone) for stack, gone in pairs if gone]

    def shortened(self, widths: Sequence[int]) -> tuple[dict[str, Any], dict[str, set[int]]]:
        """The fields without the removed layers, and those layers by their list."""
        fields, layers = dict[str, Any](), dict[str, set[int]]()
        for stack, gone in self.gone_at(widths):
            fields |= stack.fields_without(self.shell.config, gone)
            layers |= dict.fromkeys(stack.lists, gone)
        return fields, layers

    def accepts(self, fields: Fields) -> bool:
        """A quick test: by the config's own checks."""
        try:
            changed_config(self.shell.config, fields)
        except config_errors():
            return False
        return True

    def builds(self, graph: Graph, widths: Sequence[int], fields: Fields) -> bool:
        """Whether a model built from these fields has the shapes of these widths."""
        try:
            built = shapes_of(on_meta(self.shell, fields))
        except config_errors():
            return False
        return self.misfit(graph, widths, built) is None

    def misfit(self, graph: Graph, widths: Sequence[int], built: Shapes) -> str | None:
        """The first tensor that differs. Those of removed blocks fit any shape."""
        for key, traced in self.shapes.items():
            layout = graph.layouts.get(graph.canonical.get(key, key), {})
            shape = tuple(round(graph.extent(layout[d]).at(widths)) if d in layout else n for d, n in enumerate(traced))
            is_removed = not all(shape) or not all(widths[number] for number in graph.blocks_of(key))
            if (other := built.get(self.name(key))) != shape and not is_removed:
                return f"`{key}` has shape {shape}, where the config gives {other or 'no such tensor'}"
        return None

    def name(self, key: str) -> str:
        """In a model built from the config."""
        return base_name(key.removeprefix(f"{self.path}.") if self.path else key)
