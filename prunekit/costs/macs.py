"""Multiply-accumulates."""

from .cost import Cost, CostContext
from .target import Target


class Macs(Target):
    """A target in the whole model's multiply-accumulates for one example.

    Args:
        share: The part to keep, above 0 and up to 1, of the model as it is when the pruner is made.
        count: A budget in MACs. Pass it instead of `share`.

    Raises:
        PruneError: If both or neither are given, or the number is out of range.

    Example:
        >>> pk.Macs(0.5), pk.Macs(count=2000000)
        (Macs(0.5), Macs(count=2000000))
    """

    measure, noun = "macs", "MACs"

    @staticmethod
    def _cost(context: CostContext) -> Cost:
        return Cost(context.graph.macs)
