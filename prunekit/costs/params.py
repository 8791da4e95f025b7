"""The size of the stored tensors."""

from collections.abc import Callable

from torch import Tensor, nn

from ..graph.terms import Term
from ..utils.modules import stored_tensors
from .cost import Cost, CostContext
from .target import Target


class Params(Target):
    """A target in the whole model's parameters.

    Args:
        share: The part to keep, above 0 and up to 1, of the model as it is when the pruner is made.
        count: A budget in parameters. Pass it instead of `share`.

    Raises:
        PruneError: If both or neither are given, or the number is out of range.

    Example:
        >>> pk.Params(0.5), pk.Params(count=2000000)
        (Params(0.5), Params(count=2000000))
    """

    measure, noun = "params", "parameters"

    @staticmethod
    def _cost(context: CostContext) -> Cost:
        return Cost(tensor_terms(context, lambda tensor: tensor.numel() * isinstance(tensor, nn.Parameter)))


def tensor_terms(context: CostContext, amount: Callable[[Tensor], float]) -> list[Term]:
    """An amount for each parameter and buffer, proportional to its size. A tied tensor counts once."""
    graph, tensors = context.graph, stored_tensors(context.model).items()
    return [graph.tensor_term(amount(x), key) for key, x in tensors if graph.canonical[key] == key and amount(x)]


def stored_bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()
