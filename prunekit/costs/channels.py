"""The number of units."""

from collections.abc import Iterable

from ..graph.terms import Extent, Term
from .cost import Cost, CostContext
from .target import Target


class ChannelCost(Cost):
    def for_groups(self, numbers: Iterable[int]) -> Cost:
        return ChannelCost(Term(1, (Extent(0, ((number, 1),)),)) for number in numbers)


class Channels(Target):
    """A target in units of the groups that are neither locked nor ignored.

    Args:
        share: The part to keep, above 0 and up to 1, of the model as it is when the pruner is made.
        count: A budget in units. Pass it instead of `share`.

    Raises:
        PruneError: If both or neither are given, or the number is out of range.

    Example:
        >>> pk.Channels(0.5), pk.Channels(count=300)
        (Channels(0.5), Channels(count=300))
    """

    measure, noun = "channels", "units"

    @staticmethod
    def _cost(context: CostContext) -> Cost:
        return ChannelCost(())
