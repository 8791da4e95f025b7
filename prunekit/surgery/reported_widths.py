"""Updates the widths that a model only reports: timm's `num_features` and `feature_info`, a backbone's `out_channels`.

The forward pass never reads them, so no trace can find them. `apply` ties each to the nearest layer of that width
before a cut, and reads it from that layer afterwards. That needs no example, so it also works while loading.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..layers.rules import layers_of
from ..runtime import get_attribute, is_torchs, join
from ..runtime.reading import names_around, names_used
from .journal import Journal

_OUTPUT_SIZES = ("out_channels", "last_channel")
# In a timm head, the first is the head's input width, and the others are its classifier's.
_HEAD_SIZES = ("in_features", "num_features", "hidden_size", "embed_dim")


class _Port(NamedTuple):
    """The input or output of a layer, with the dimension of a weight that shows its width."""

    layer: str
    tensor: Tensor
    dim: int
    entries: int  # per channel

    @property
    def width(self) -> int:
        return self.tensor.shape[self.dim] // self.entries


class _Ports:
    """The ports of a model's layers, in the order of registration, which is nearly always that in which they run."""

    def __init__(self, model: nn.Module, emptied: Container[Tensor]) -> None:
        self.order = {path: number for number, (path, _) in enumerate(model.named_modules())}
        self.inputs, self.outputs = list[_Port](), list[_Port]()
        for axis in (axis for layer in layers_of(model).values() for axis in layer.axes if axis.spans):
            span = axis.spans[0]
            port = _Port(axis.layer, get_attribute(model, span.key), span.dim, span.repeat * span.inner)
            if port.tensor not in emptied and port.width == axis.spec.size:
                if axis.spec.inputs:
                    self.inputs.append(port)
                if axis.spec.outputs:
                    self.outputs.append(port)

    def entering(self, *paths: str) -> list[_Port]:
        """The ports that may show these modules' input width, best first: inputs inside them, then earlier outputs."""
        start = min(map(self.order.__getitem__, paths))
        before = [port for port in self.outputs if self.order[port.layer] < start]
        return [*_inside(self.inputs, paths), *reversed(before)]

    def leaving(self, path: str) -> list[_Port]:
        """The ports that may show a module's output width, best first: its last output, the next inputs, the rest.

        A module that ends in a concatenation has no output of its whole width, but the layer after it reads that.
        """
        end = max(number for inner, number in self.order.items() if _is_inside(inner, path))
        last = [port for port in self.outputs if self.order[port.layer] <= end][-1:]
        after = [port for port in self.inputs if self.order[port.layer] > end][:2]
        return [*last, *after, *reversed(_inside(self.outputs, [path]))]


def follow_widths(model: nn.Module, emptied: Container[Tensor], planned: Container[str]) -> Callable[[Journal], None]:
    """Call this before a cut, and its result afterwards. It skips the attributes in `planned`, which the cut sets."""
    reporting = {path: module for path, module in model.named_modules() if _reports_widths(module)}
    if not reporting:
        return lambda journal: None
    ports, ties = _Ports(model, emptied), []
    for path, module in reporting.items():
        read = names_around(model, path)  # a number that a forward pass reads must stay as the proof saw it
        for table, name, candidates in _reported(path, module, ports):
            if table is not vars(module) or (name not in read and join(path, name) not in planned):
                ties += [(table, name, port) for port in candidates if port.width == table[name]][:1]

    def update(journal: Journal) -> None:
        for table, name, port in ties:
            journal.remember(table, name)
            table[name] = port.width

    return update


def _reports_widths(module: nn.Module) -> bool:
    if (is_torchs(module) and not isinstance(module, nn.Sequential)) or not module._modules:
        return False
    return _is_from_timm(module) or any(name in vars(module) for name in (*_OUTPUT_SIZES, "num_features"))


def _is_from_timm(module: nn.Module) -> bool:
    inherits = any(base.__module__.startswith("timm.") for base in type(module).__mro__)
    return inherits and any(hasattr(module, name) for name in ("feature_info", "reset_classifier", "reset"))


def _reported(path: str, module: Any, ports: _Ports) -> Iterator[tuple[dict[str, Any], str, list[_Port]]]:
    """Yield each reported width as the dict that holds it, its name there, and the ports that it may follow."""
    leaving = ports.leaving(path)
    features = [*_inside(ports.inputs, [path])[-1:], *leaving]  # a classifier's input, if the module ends in one
    candidates = dict.fromkeys(_OUTPUT_SIZES, leaving) | {"num_features": features}
    if _is_from_timm(module) and hasattr(module, "reset"):
        candidates |= dict.fromkeys(_HEAD_SIZES, features) | {"in_features": ports.entering(path)}
    elif _is_from_timm(module) and hasattr(module, "get_classifier"):
        candidates |= _around_head(path, module, ports)
    yield from ((vars(module), name, each) for name, each in candidates.items() if type(vars(module).get(name)) is int)
    if not _is_from_timm(module):
        return
    info = vars(module).get("feature_info") or ()
    for entry in getattr(info, "info", info):
        # A model made with features_only=True flattens the names of the stages, or holds the whole model as a child.
        name = entry["module"]
        stages = (join(path, x) for x in (name, name.replace(".", "_", 1), f"model.{name}", f"body.{name}"))
        if (stage := next((x for x in stages if x in ports.order), None)) is not None:
            yield entry, "num_chs", ports.leaving(stage)


def _around_head(path: str, model: Any, ports: _Ports) -> dict[str, list[_Port]]:
    """In timm, `num_features` is the input width of `forward_head`, and `head_hidden_size` that of the classifier."""
    found = model.get_classifier()
    found = found if isinstance(found, tuple | list) else [found]
    classifiers = [join(path, name) for name, module in model.named_modules() if any(module is x for x in found)]
    head = [join(path, name) for name in model._modules.keys() & names_used(model, "forward_head")]
    head = [name for name in head if name in ports.order]
    if not classifiers or not head:
        return {}
    features = ports.entering(*head)
    hidden = [*reversed(_inside(ports.inputs, classifiers)), *ports.entering(*classifiers)]
    is_width = vars(model).get("embed_dim") == vars(model).get("num_features")  # and not the first stage's alone
    embedding = hidden if "embed_dim" in names_used(model, "reset_classifier") else features if is_width else []
    return {"num_features": features, "head_hidden_size": hidden, "embed_dim": embedding}


def _inside(ports: Iterable[_Port], paths: Sequence[str]) -> list[_Port]:
    return [port for port in ports if any(_is_inside(port.layer, path) for path in paths)]


def _is_inside(inner: str, outer: str) -> bool:
    return not outer or f"{inner}.".startswith(f"{outer}.")
