"""Reads a live pruner's engine, and gives the plain records that plots draw and reports store."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import PruneError, as_number, brief
from ..graph.tracing.sandbox import Deterministic, intercept, sandbox
from ..layers.rules import LayerAxis
from ..planning.events import target_fields
from ..planning.explanation import SHARES
from ..runtime import get_attribute
from ..surgery.apply import trial
from .pictures import as_images, encode_tiles, filter_image
from .pruner import Pruner

REPORT_VERSION = 1

Measure = Callable[[nn.Module], Any]


class Inspection:
    """Nothing here changes the model or the pruner."""

    def __init__(self, pruner: Pruner) -> None:
        self._engine, self._step = pruner.engine, pruner.schedule.step
        self._submodel, self._model = self._engine.submodel, self._engine.model
        self._graph = self._submodel.present

    def run(self) -> dict[str, Any]:
        widths, dense, engine = self._submodel.dense_widths, self._submodel.dense, self._engine
        return {
            "dense": {**dense, **target_fields(engine.settings, dense.__getitem__)},
            "groups": [
                asdict(group) | {"dense_width": widths[n], "is_head_size": n in self._graph.attentions}
                for n, group in enumerate(engine.groups)
            ],
            "history": [asdict(event) for event in engine.history],
            "steps": self._step,
            "refinement_steps": engine.refinement_steps,
        }

    def settings(self) -> dict[str, Any]:
        settings = self._submodel.settings
        others = {"keep": settings.shown_keep, "further": None, "distill": bool(self._engine.distiller)}
        return {"model": type(self._model).__name__, **settings.plain(), **others}

    def ranking(self, prune: str | None = None) -> dict[str, Any]:
        """By group: each unit's score, the positions of those that the next or the last prune takes, and why."""
        engine, last = self._engine, self._engine.last_ranking
        if prune not in (None, "last", "next"):
            raise PruneError(f"prune must be 'last' or 'next', not {prune!r}.")
        if prune == "last" and not last:
            raise PruneError("This pruner has not ranked for a prune since it was made or loaded. Prune first.")
        if last and (prune == "last" or (prune is None and not self._has_new_scores())):
            scores, removed = last.scores, engine.history[last.prune - 1].removed
            taken = {
                name: np.flatnonzero(np.isin(last.origins[name], removed.get(name, []))).tolist() for name in scores
            }
            why, more = last.explained(), {"prune": last.prune}
        elif self._submodel.done:
            scores, taken, why, more = self._scores(), {}, {}, {}
        else:
            coming, plan = engine.next_ranking()
            scores, taken, why, more = coming.scores, dict(plan.removed), coming.explained(), {}
        return {
            name: {"scores": x.tolist(), "next": taken.get(name, []), **why.get(name, {}), **more}
            for name, x in scores.items()
        }

    def convs(self) -> dict[str, LayerAxis]:
        """The groups that a conv starts, and its output axis."""
        found: dict[str, LayerAxis] = {}
        for number in self._submodel.limits:
            for axis in self._graph.groups[number].axes:
                if axis.spans_of("filter") and isinstance(
                    get_attribute(self._model, axis.layer), nn.modules.conv._ConvNd
                ):
                    found.setdefault(self._submodel.name(number), axis)
        return found

    def kernels(self, names: Iterable[str], most: int) -> dict[str, Any]:
        self._require_whole_weights()
        pictures = {}
        for name, (axis, indices, ranks) in self._in_rank_order(names, most).items():
            span = axis.spans_of("filter")[0]
            filters = get_attribute(self._model, span.key).detach().movedim(span.dim, 0)[indices].float().cpu()
            pictures[name] = encode_tiles(torch.stack([filter_image(weights) for weights in filters]), ranks)
        return pictures

    def feature_maps(self, names: Iterable[str], example: Any, most: int, side: int) -> dict[str, Any]:
        self._require_whole_weights()
        pictures: dict[str, Any] = {}

        def note(name: str, indices: list[int], ranks: list[int], forward: Any, args: tuple, kwargs: Any) -> Tensor:
            output = forward(*args, **kwargs)
            unbatched = output.dim() == len(get_attribute(self._model, chosen[name][0].layer).kernel_size) + 1
            maps = as_images((output if unbatched else output[0])[indices].float().cpu())
            maps = F.adaptive_avg_pool2d(maps, (min(maps.shape[1], side), min(maps.shape[2], side)))
            pictures[name] = encode_tiles(maps - maps.mean((1, 2), keepdim=True), ranks)
            return output

        chosen = self._in_rank_order(names, most)
        with sandbox(self._model), Deterministic(self._model):
            for name, (axis, indices, ranks) in chosen.items():
                intercept(self._model.get_submodule(axis.layer), partial(note, name, indices, ranks))
            try:
                self._engine.with_forward(example).run(self._model, training=False)
            except Exception as error:
                raise PruneError(f"The model does not run on the example: {brief(error)}. Pass a batch.") from error
        return pictures

    def loss_changes(self, loss: Measure, most: int) -> list[dict[str, Any]]:
        """For up to `most` units, evenly spread over the ranking: the change in loss when each alone is removed."""
        scores = self._scores()
        units = [(float(score), name, i) for name in self._shrinkable(scores) for i, score in enumerate(scores[name])]
        units.sort()
        base = self._measured(loss, {})
        return [
            {"group": name, "score": score, "change": self._measured(loss, {name: [index]}) - base}
            for score, name, index in (units[position] for position in _spread(len(units), most))
        ]

    def sensitivity(self, metric: Measure, shares: Sequence[float]) -> dict[str, Any]:
        """The metric once one group alone has lost each share of its units, the lowest scores first."""
        scores, values = self._scores(), {}
        for name in self._shrinkable(scores):
            order = np.argsort(scores[name], kind="stable")
            counts = (min(math.ceil(share * len(order)), len(order) - self._least(name)) for share in shares)
            values[name] = [self._measured(metric, {name: order[:count]}) for count in counts]
        return {"shares": list(shares), "base": self._measured(metric, {}), "values": values}

    def estimated_sensitivity(self) -> dict[str, Any]:
        """The part of a report that `sensitivity` would give, as the last prune's ranking predicts it."""
        why = self._engine.last_ranking.explained() if self._engine.last_ranking else {}
        found = {"shares": list(SHARES), "base": 0, "values": {name: own["losses"] for name, own in why.items()}}
        return {"sensitivity": found | {"metric": "share of the summed scores that is lost"}} if why else {}

    def _scores(self) -> dict[str, np.ndarray]:
        return {name: scores.numpy() for name, scores in self._engine.scores().items()}

    def _origins(self) -> dict[str, np.ndarray]:
        return {group.name: np.array(group.original_indices) for group in self._engine.groups}

    def _has_new_scores(self) -> bool:
        """Scores that need no gradients are new once a step has followed the last prune."""
        engine = self._engine
        if self._submodel.settings.statistic:
            return engine.ranker.inputs() is not None
        return not self._submodel.done and self._step > engine.history[-1].step

    def _latest_scores(self) -> dict[str, np.ndarray]:
        """The scores of the present units. Right after a prune, they are the ones that it used."""
        if not (last := self._engine.last_ranking) or self._engine.ranker.inputs() is not None:
            return self._scores()
        origins = self._origins()
        return {name: scores[np.isin(last.origins[name], origins[name])] for name, scores in last.scores.items()}

    def _least(self, name: str) -> int:
        return self._graph.groups[self._graph.numbers[name]].least

    def _shrinkable(self, scores: Mapping[str, np.ndarray]) -> list[str]:
        return [name for name, values in scores.items() if len(values) > self._least(name)]

    def _in_rank_order(self, names: Iterable[str], most: int) -> dict[str, tuple[LayerAxis, list[int], list[int]]]:
        """For some units of each group, from the best to the worst: the conv's first channel of each, and its rank."""
        scores, convs, chosen = self._latest_scores(), self.convs(), {}
        for name in (name for name in names if name in scores):
            ranks = _spread(len(scores[name]), most)
            units = self._submodel.units(self._graph.numbers[name])[np.argsort(-scores[name], kind="stable")]
            present = self._graph.present(convs[name], self._submodel.mask).tolist()
            chosen[name] = convs[name], [present.index(unit) for unit in units[ranks]], [rank + 1 for rank in ranks]
        return chosen

    def _measured(self, measure: Measure, removal: Mapping[str, Any]) -> float:
        self._require_whole_weights()
        with trial(self._submodel.plan({self._graph.numbers[name]: removal[name] for name in removal}), self._model):
            return as_number(measure(self._model))

    def _require_whole_weights(self) -> None:
        if self._engine.wrappers.sharded:
            raise PruneError("This plot needs whole weights. Load the model in one process, without fully_shard.")


def _spread(count: int, most: int) -> list[int]:
    """Up to `most` evenly spaced indices below `count`."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()
