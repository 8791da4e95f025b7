"""Scores the units for `prune_once` by the loss that is left once the layers that read them are refitted.

The samples stream through the model, and each reading layer's inputs are summed. Once all readers of a group have been
passed, `scoring/elimination.py` orders its units and the sums are freed. Where a norm mixes a group's channels, or a
reader is not linear, `scoring/discount.py` estimates the same from the Taylor scores.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ..graph.graph import Graph
from ..planning.ranking import Ranking
from ..planning.submodel import SubModel
from ..runtime import find_attribute, widened
from ..runtime.progress import Progress
from ..runtime.ranks import Ranks
from ..scoring.discount import supplied_scores
from ..scoring.elimination import Reader, loss_per_error, removal_errors
from ..scoring.input_layout import is_mixer
from ..scoring.least_squares import Correlation, correlation
from ..scoring.samples import Sample
from .linear_ops import LinearOp
from .rows import Accumulator, Rows, by_group, choose
from .sensitivity import compacted
from .streams import Recorder, Streams

ROWS_PER_FEATURE, MIN_ROWS = 16, 1 << 14  # these set how many rows a layer samples


def sketched_layers(model: nn.Module, submodel: SubModel) -> list[str]:
    """Name the layers whose sensitivity the ordering uses: the Linear and conv readers of exact, open groups."""
    graph, groups = submodel.present, [n for n in submodel.limits if submodel.graph.groups[n].exact]
    read = _units_read(graph, submodel.mask).items()
    return [
        name for name, x in read if is_mixer(find_attribute(model, name)) and np.isin(graph.group_of[x], groups).any()
    ]


def _units_read(graph: Graph, mask: np.ndarray) -> dict[str, np.ndarray]:
    """Give the unit of each input, for the consumers that read one tensor."""
    return {x.layer.name: graph.present(x.readings[0].axis, mask) for x in graph.consumers if len(x.readings) == 1}


@torch.no_grad()
def after_refit(
    ranking: Ranking,
    submodel: SubModel,
    recorder: Recorder,
    samples: Sequence[Sample],
    sketches: Mapping[str, Tensor],
    frozen: Collection[str],
    ranks: Ranks,
    progress: Progress,
    share: float,
) -> Ranking:
    """Discount a ranking. The scored samples come first in `samples`, and tensors in `frozen` will not be refitted."""
    graph = submodel.present
    streams = Streams([recorder], [(x, False) for x in samples], sum(bool(x.importance) for x in samples))
    channels = ranking.of_channels(graph)
    units_of = _readers(streams.ops, graph, submodel.mask, list(channels), frozen)
    units_of = {key: units_of[key] for key in ranks.common(list(units_of))}

    # Each reader accounts for an equal part of a unit's score.
    scores = np.full(len(submodel.mask), np.inf)
    for number, values in channels.items():
        scores[submodel.units(number)] = values
    part, estimates = np.nan_to_num(scores / graph.consumer_counts.clip(1), posinf=0), scores.copy()
    left, sketched = graph.consumer_counts.copy(), np.zeros(len(scores), dtype=int)
    for key, units in units_of.items():
        sketched[units] += streams.ops[key].layer in sketches
    can_be_exact = {n for n in channels if graph.groups[n].exact and (sketched == left)[submodel.units(n)].all()}

    waiting, exact = defaultdict[int, list[Reader]](list), {}
    known: tuple = ()  # what the last layer read, and its correlation, which queries, keys and values share
    for key in progress.over("ordering", units_of, share):
        op, units = streams.ops[key], units_of[key]
        with recorder.fetch.holding():
            if known[:1] != (reads := (op.kwargs["input"], op.is_conv and op.key, op.offset is None),):
                known = ()  # frees the last correlation first
                known = reads, _input_correlation(streams, op, recorder, ranks)
            inputs, taps = known[1], op.features // len(units)
            estimates += _discount(inputs, units.repeat(taps), scores, part)
            left[units] -= 1
            for number in sorted(can_be_exact.intersection(graph.group_of[units].tolist())):
                own = submodel.units(number)
                places = np.where(np.isin(units, own), np.searchsorted(own, units), -1).repeat(taps)
                waiting[number].append(Reader(inputs, _felt_weight(op, sketches, recorder, ranks), places, len(own)))
                if left[own].any():
                    waiting[number][-1].to("cpu")
                    continue
                if (losses := _losses(waiting.pop(number), channels[number], inputs.matrix.device)) is not None:
                    exact[number] = losses
    # A reader that is not refitted, such as a tied output layer, may well account for most of a score.
    estimates = np.where(left > 0, scores, estimates)
    estimated = {number: estimates[submodel.units(number)].clip(0) for number in channels if number not in exact}
    discounted = ranking.discounted | exact | estimated
    return ranking._replace(discounted=discounted, estimated=list(estimated), exact=list(exact)).with_crossing(graph)


def _losses(readers: list[Reader], scores: np.ndarray, device: torch.device) -> np.ndarray | None:
    """Return the loss that each of a group's units costs when its turn comes, or None if that cannot be computed."""
    readers = [reader.to(device) for reader in readers]
    plain = torch.stack([reader.plain + reader.of_means for reader in readers]).sum(0).cpu().double().numpy()
    if not (plain > 0).any():
        return None
    losses = removal_errors(readers) * loss_per_error(scores, plain)
    return losses if np.isfinite(losses).all() else None


def _readers(
    ops: Mapping[str, LinearOp], graph: Graph, mask: np.ndarray, groups: list[int], frozen: Collection[str]
) -> dict[str, np.ndarray]:
    """Give the unit of each input channel, for the layers that read these groups and will be refitted."""
    read, found = _units_read(graph, mask), {}
    for key, op in ops.items():
        units = read.pop(op.layer, np.zeros(0, dtype=int))
        fits = len(units) * op.parameter.shape[2:].numel() == op.features and key not in frozen
        if fits and np.isin(graph.group_of[units], groups).any():
            found[key] = units
    return found


def _input_correlation(streams: Streams, op: LinearOp, recorder: Recorder, ranks: Ranks) -> Correlation:
    accumulator = Accumulator(op, 0, recorder.fetch(op.parameter), holds_out=False)
    for stream, count in streams.at(op.key, max(ROWS_PER_FEATURE * op.features, MIN_ROWS) // ranks.count):
        if own := stream.tracks[0].op(op.key):
            x = own.inputs(stream.tracks[0].replay)
            # A token with a huge residual stream hardly feels this layer.
            shortcut = stream.tracks[0].replay.values.get(own.results[-1]) if not own.is_conv else None
            for choice in choose(own, x, stream, count):
                rows = choice.of(x, x.dim() + 1 - own.parameter.dim())
                norms = torch.ones_like(rows[:, 0])
                if shortcut is not None:
                    norms = choice.of(shortcut.reshape(own.rows, -1), 1).norm(dim=1)
                accumulator.add(Rows(by_group(op, rows), by_group(op, rows)[..., :0], norms, choice.weights))
    accumulator.flush()
    ranks.sum(accumulator.sums[0].tensors[0])
    return correlation(accumulator.sums[0].gram(), max(ranks.total(*accumulator.counts)[0], 1), op.offset is not None)


def _discount(inputs: Correlation, units: np.ndarray, scores: np.ndarray, part: np.ndarray) -> np.ndarray:
    """Return how one reader's refit changes each unit's score."""
    units = units % len(scores)
    own = part[units] / np.bincount(units)[units]
    order, largest = np.argsort(-scores[units], kind="stable"), own.max() or 1  # the factors may be float32
    supplied = supplied_scores(inputs.matrix, order[None], own[order][None] / largest).flatten().cpu().double().numpy()
    return np.bincount(units[order], supplied * largest - own[order], len(scores))


def _felt_weight(op: LinearOp, sketches: Mapping[str, Tensor], recorder: Recorder, ranks: Ranks) -> Tensor:
    """Return the weight with its outputs mixed by the sketch, so that a squared error in them is a change in loss."""
    weight = op.matrix(recorder.fetch)
    sketch = by_group(op, ranks.sum(sketches[op.layer].to(weight.device, copy=True)))
    return widened(weight) @ compacted(sketch).mT
