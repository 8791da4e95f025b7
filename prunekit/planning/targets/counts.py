"""The targets whose cost is counted from the graph: MACs, parameters and units."""

from collections.abc import Callable, Iterable, Iterator

from torch import Tensor, nn

from ...graph.graph import Graph
from ...graph.terms import Term, factors
from ...runtime import get_attribute, stored_tensors
from .cost import Cost, CostContext, Target

MACS_PER_VALUE = 64  # about what a processor computes while it reads or writes one activation


class Macs(Target):
    """A target in the whole model's multiply-accumulates for one example.

    Args:
        share: The part to keep, above 0 and up to 1, of the model as it is when the pruner is made.
        count: A budget in MACs. Pass it instead of `share`.

    Raises:
        PruneError: If both or neither are given, or the number is out of range.

    Examples:
        >>> pk.Macs(0.5), pk.Macs(count=2000000)
        (Macs(0.5), Macs(count=2000000))
    """

    measure, noun = "macs", "MACs"

    @staticmethod
    def _cost(context: CostContext) -> Cost:
        cost = Cost(context.graph.macs)
        cost.overhead = Cost(_memory_traffic(context))
        return cost


def _memory_traffic(context: CostContext) -> Iterator[Term]:
    """Estimate in MACs how long a layer waits for memory beyond its arithmetic, as depthwise and thin 1x1 convs do."""
    graph = context.graph
    for key, macs in graph.weight_macs.items():
        weight, module = get_attribute(context.model, key), context.model.get_submodule(key.rpartition(".")[0])
        if weight.dim() < 2 or not (layout := graph.layouts.get(graph.canonical[key])):
            continue
        channels = len(weight), weight.shape[1] * (module.groups if isinstance(module, nn.modules.conv._ConvNd) else 1)
        waiting = macs * (MACS_PER_VALUE * sum(channels) / weight.numel() - 1)
        for dim, length in enumerate(channels):
            units = layout.get(dim, layout.get(0) if weight.shape[1] == 1 else None)  # depthwise: both sides are dim 0
            if waiting > 0 and units is not None:
                extents = graph.extent(units), *factors(graph.blocks_of(key))
                yield Term.scaled_to(waiting * length / sum(channels), extents, graph.traced_widths)


class Params(Target):
    """A target in the whole model's parameters.

    Args:
        share: The part to keep, above 0 and up to 1, of the model as it is when the pruner is made.
        count: A budget in parameters. Pass it instead of `share`.

    Raises:
        PruneError: If both or neither are given, or the number is out of range.

    Examples:
        >>> pk.Params(0.5), pk.Params(count=2000000)
        (Params(0.5), Params(count=2000000))
    """

    measure, noun = "params", "parameters"

    @staticmethod
    def _cost(context: CostContext) -> Cost:
        return Cost(tensor_terms(context, lambda tensor: tensor.numel() * isinstance(tensor, nn.Parameter)))


def tensor_terms(context: CostContext, amount: Callable[[Tensor], float]) -> list[Term]:
    """Give each parameter and buffer a term that starts at `amount(tensor)` and shrinks with it. Ties count once."""
    graph, tensors = context.graph, stored_tensors(context.model).items()
    return [graph.tensor_term(amount(x), key) for key, x in tensors if graph.canonical[key] == key and amount(x)]


def stored_bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


class ChannelCost(Cost):
    """The number of units in the open groups. It has no terms until `for_groups` says which those are."""

    graph: Graph | None = None

    def for_groups(self, numbers: Iterable[int]) -> Cost:
        graph = self.graph
        uncounted, around = ({*graph.blocks, *graph.attentions}, graph.around) if graph else (set(), {})
        cost = ChannelCost(Term(1, factors([n, *around.get(n, ())])) for n in numbers if n not in uncounted)
        cost.graph = self.graph
        return cost


class Channels(Target):
    """A target in units of the groups that are neither locked nor ignored.

    Args:
        share: The part to keep, above 0 and up to 1, of the model as it is when the pruner is made.
        count: A budget in units. Pass it instead of `share`.

    Raises:
        PruneError: If both or neither are given, or the number is out of range.

    Examples:
        >>> pk.Channels(0.5), pk.Channels(count=300)
        (Channels(0.5), Channels(count=300))
    """

    measure, noun = "channels", "units"

    @staticmethod
    def _cost(context: CostContext) -> Cost:
        cost = ChannelCost(())
        cost.graph = context.graph
        return cost
