"""The dense model's weights, which a loop with `refine` keeps off the device from its first prune to its last."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..errors import PruneError
from ..graph.graph import Graph
from ..runtime.offloading import Offloaded
from ..surgery.plan import Cut, Plan
from ..surgery.regrowing import tensors_and_sizes

VERSION = 1  # of the format of `DenseWeights.state`


class DenseWeights(NamedTuple):
    tensors: Mapping[str, Tensor]
    sizes: Mapping[str, Any]
    plan: Plan  # all the cuts so far, as one

    @classmethod
    def of(cls, model: nn.Module, graph: Graph) -> "DenseWeights":
        tensors, sizes = tensors_and_sizes(model, graph)
        return cls(Offloaded(tensors), sizes, Plan({}, [], {}))

    def after(self, plan: Plan) -> "DenseWeights":
        cuts = {(cut.key, cut.dim): cut for cut in self.plan.cuts}
        for cut in plan.cuts:
            earlier = cuts.get((cut.key, cut.dim))
            cuts[cut.key, cut.dim] = earlier._replace(keep=[earlier.keep[n] for n in cut.keep]) if earlier else cut
        return self._replace(plan=Plan({}, list(cuts.values()), {}, {**self.plan.skips, **plan.skips}))

    def state(self) -> dict[str, Any]:
        plain = {"sizes": self.sizes, "cuts": list(map(list, self.plan.cuts)), "skips": self.plan.skips}
        return {"version": VERSION, "tensors": dict(self.tensors), **copy.deepcopy(plain)}

    @classmethod
    def restored(cls, state: Mapping[str, Any]) -> "DenseWeights":
        if state["version"] != VERSION:
            raise PruneError(f"The saved dense weights have format version {state['version']!r}. Upgrade prunekit.")
        plan = Plan({}, list(map(Cut._make, state["cuts"])), {}, dict(state["skips"]))
        return cls(Offloaded(state["tensors"]), dict(state["sizes"]), plan)
