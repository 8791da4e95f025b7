"""Change one field of a config at a time, and see what changes in the model that it builds."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from ....runtime import is_torchs, join
from ..configs import (
    Fields,
    Shapes,
    attributes_of,
    field_value,
    fields_of,
    is_about_tokens,
    is_size,
    list_lengths,
    on_meta,
    shapes_of,
)
from ..models import is_transformers_model
from .space import config_errors

LONGEST_LIST = 64  # of sizes, such as one for each stage
_TRIED_SIZE = 64  # for a field that is None


class Outline(NamedTuple):
    """What a model on the meta device shows."""

    shapes: Shapes
    attributes: dict[str, Any]
    lengths: dict[str, int]

    @classmethod
    def built(cls, shell: Any, fields: Fields) -> "Outline | None":
        """None if the family refuses these fields."""
        with suppress(*config_errors()):
            return cls.of(on_meta(shell, fields))
        return None

    @classmethod
    def of(cls, model: Any) -> "Outline":
        return cls(shapes_of(model), attributes_of(model), list_lengths(model))

    def changed_dims(self, other: "Outline") -> list[tuple[str, int]]:
        pairs = ((key, shape, other.shapes.get(key, shape)) for key, shape in self.shapes.items())
        return [(key, dim) for key, old, new in pairs for dim, n in enumerate(old) if new[dim : dim + 1] != (n,)]

    def changed_attributes(self, other: "Outline") -> list[str]:
        return [path for path, value in self.attributes.items() if other.attributes.get(path, value) != value]


def size_fields(config: Any) -> dict[str, int]:
    """The whole numbers above 1, also in lists."""
    found = dict[str, int]()
    for path, value in fields_of(config).items():
        is_list = isinstance(value, list | tuple) and len(value) <= LONGEST_LIST
        items = [(f"{path}.{index}", x) for index, x in enumerate(value)] if is_list else [(path, value)]
        found |= {name: int(x) for name, x in items if is_size(path, x) and x > 1}
    return found


def implied_fields(shell: Any, dense: Outline) -> dict[str, int]:
    """Sizes that follow from other fields until they are stated, as `head_dim` and GPT-2's `n_inner` do."""
    implied = dict[str, int]()
    for path, value in dict(_unstated(shell)).items():
        tried = 2 * value if value else _TRIED_SIZE + 8
        other = Outline.built(shell, {**implied, path: tried})
        if not other or other.shapes.keys() != dense.shapes.keys():
            continue
        for key, dim in dense.changed_dims(other)[:1]:
            value = value or tried * dense.shapes[key][dim] // other.shapes[key][dim]
            if (same := Outline.built(shell, {**implied, path: value})) and same.shapes == dense.shapes:
                implied[path] = value
    return implied


def _unstated(shell: Any) -> Iterator[tuple[str, int]]:
    """The fields that are None, each with 0, and the sizes that modules hold under names which the config lacks."""
    fields, prefixes, outer = fields_of(shell.config), {id(shell.config): ""}, {"": ""}
    yield from ((path, 0) for path, value in fields.items() if value is None and not is_about_tokens(path))
    for path in sorted({path.rpartition(".")[0] for path in fields} - {""}):
        prefixes[id(field_value(shell.config, path))] = path
    for path, module in shell.named_modules():
        prefix = outer[path.rpartition(".")[0]]
        prefix = outer[path] = prefixes.get(id(module.config), prefix) if is_transformers_model(module) else prefix
        for name, value in () if is_torchs(module) else vars(module).items():
            if type(value) is int and name.endswith(("_dim", "_size")) and fields.get(join(prefix, name)) is None:
                yield join(prefix, name), value
