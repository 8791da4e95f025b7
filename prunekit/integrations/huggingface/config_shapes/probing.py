"""List the fields of a config that may give a size. `axes.py` and `stacks.py` then try other values for them."""

from typing import Any

from ....runtime import is_torchs, join
from ..config_fields import field_value, fields_of, is_about_tokens, is_size
from ..meta_models import Outline
from ..models import is_transformers_model

MAX_TRIALS = 64  # candidates in any one search, which bounds its time: each costs a new config or a new model
PROBE_SIZE = 72  # the value tried for a field that is None; it divides by the usual multiple of 8


def size_fields(config: Any) -> dict[str, int]:
    """The fields, and the items of list fields, that hold a whole number above 1."""
    found = dict[str, int]()
    for path, value in fields_of(config).items():
        is_list = isinstance(value, list | tuple) and len(value) <= MAX_TRIALS
        items = [(f"{path}.{index}", x) for index, x in enumerate(value)] if is_list else [(path, value)]
        found |= {name: int(x) for name, x in items if is_size(path, x) and x > 1}
    return found


def implied_fields(shell: Any, dense: Outline) -> dict[str, int]:
    """The sizes that follow from other fields unless the config states them, as `head_dim` and GPT-2's `n_inner` do."""
    implied = dict[str, int]()
    for path, value in _unstated_sizes(shell).items():
        tried = 2 * value if value else PROBE_SIZE
        other = Outline.with_fields(shell, {**implied, path: tried})
        if other and other.shapes.keys() == dense.shapes.keys() and (changed := dense.changed_dims(other)):
            key, dim = changed[0]
            value = value or tried * dense.shapes[key][dim] // other.shapes[key][dim]
            same = Outline.with_fields(shell, {**implied, path: value})
            if same and same.shapes == dense.shapes:
                implied[path] = value
    return implied


def _unstated_sizes(shell: Any) -> dict[str, int]:
    """The fields that are None, each with 0, and the sizes that modules hold under names which their config lacks."""
    fields = fields_of(shell.config)
    found = {path: 0 for path, value in fields.items() if value is None and not is_about_tokens(path)}
    nested = sorted({path.rpartition(".")[0] for path in fields} - {""})
    config_paths = {id(shell.config): ""} | {id(field_value(shell.config, path)): path for path in nested}
    prefixes = {"": ""}  # for each module, the path of the config that it was built from
    for path, module in shell.named_modules():
        prefix = prefixes[path.rpartition(".")[0]]
        prefixes[path] = config_paths.get(id(module.config), prefix) if is_transformers_model(module) else prefix
        if not is_torchs(module):
            for name, value in vars(module).items():
                field = join(prefixes[path], name)
                if type(value) is int and name.endswith(("_dim", "_size")) and fields.get(field) is None:
                    found[field] = value
    return found
