"""What other programs assume of a config, although transformers does not need it.

llama.cpp quantises the rows of a weight in blocks of 256 inputs, or else of 32. For several families it derives the
head size from the hidden size, and the kind of each layer from its index. So a pruned model keeps whichever of these
properties the dense one had. `selection.py` gives them up in turn if they put the target out of reach.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ....graph.graph import Graph
from ....graph.terms import Term
from ....runtime import is_a, join
from ..config_fields import field_value
from .space import ConfigSpace, Stack

BLOCK_LENGTHS = (256, 32)
_PRODUCT = ("hidden_size", "num_attention_heads", "head_dim")  # the first is the product of the others


class Conventions(NamedTuple):
    multiples: Sequence[tuple[Term, int]] = ()  # the number of inputs of some layers, and what must divide it
    products: Sequence[tuple[str, ...]] = ()  # the paths of the fields in `_PRODUCT`
    keeps_patterns: bool = False  # whether each list with an entry for every layer may only lose its end

    def are_kept(self, space: ConfigSpace, graph: Graph, widths: Sequence[int]) -> bool:
        if any(round(length.at(widths)) % multiple for length, multiple in self.multiples):
            return False
        if not all(_is_product(space, graph, widths, paths) for paths in self.products):
            return False
        lists = space.layer_changes(widths)[0].items() if self.keeps_patterns else ()
        return all(x == list(field_value(space.shell.config, path)[: len(x)]) for path, x in lists if type(x) is list)


def conventions_of(space: ConfigSpace, graph: Graph, dense: Sequence[int], rounds: bool) -> list[Conventions]:
    """List them from the strictest to none at all. Without `rounds`, the user has chosen the multiples."""
    spans = (span for consumer in graph.consumers for axis in consumer.axes for span in axis.spans_of("column"))
    places = {(graph.canonical.get(x.key, x.key), x.dim) for x in spans if len(space.shapes.get(x.key, ())) > 1}
    lengths = [
        Term.scaled_to(space.shapes[key][dim], graph.extents(key, dim), graph.traced_widths)
        for key, dim in sorted(places)
        if rounds and key in space.shapes
    ]
    products = [
        paths for paths in _product_fields(space.shell.config, "", space) if _is_product(space, graph, dense, paths)
    ]
    keeps_patterns = any(period(space, stack) > 1 for stack in space.stacks)
    found = []
    for start in range(len(BLOCK_LENGTHS) + 1):
        fitting = (
            (x, next((size for size in BLOCK_LENGTHS[start:] if round(x.at(dense)) % size == 0), 1)) for x in lengths
        )
        found.append(Conventions([pair for pair in dict.fromkeys(fitting) if pair[1] > 1], products, keeps_patterns))
    found.append(Conventions([], [], False))
    return [each for number, each in enumerate(found) if each not in found[:number]]


def period(space: ConfigSpace, stack: Stack) -> int:
    """After how many layers a stack's per-layer lists repeat."""
    kinds = list(zip(*(field_value(space.shell.config, path) for path in stack.per_layer), strict=True))
    return next((size for size in range(1, len(kinds)) if kinds[size:] == kinds[:-size]), max(len(kinds), 1))


def _product_fields(config: Any, prefix: str, space: ConfigSpace) -> Iterator[tuple[str, ...]]:
    """Where a config has no field for the head size, transformers derives that too."""
    names = [config.attribute_map.get(name, name) for name in _PRODUCT]
    if all(type(vars(config).get(name)) is int or join(prefix, name) in space.implied for name in names):
        yield tuple(join(prefix, name) for name in names)
    for name, inner in vars(config).items():
        if is_a(inner, "PreTrainedConfig"):
            yield from _product_fields(inner, join(prefix, name), space)


def _is_product(space: ConfigSpace, graph: Graph, widths: Sequence[int], paths: tuple[str, ...]) -> bool:
    fields = space.fields_at(graph, widths)
    hidden, heads, size = (fields[path] if path in fields else field_value(space.shell.config, path) for path in paths)
    return hidden == heads * size
