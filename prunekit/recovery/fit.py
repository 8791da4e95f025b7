"""Refit each layer in forward order, so that it gives the dense model's result from what the pruned one feeds it."""

import itertools
import math
from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import some, warn
from ..graph.tracing.tape import Replay, Tape
from ..runtime import get_attribute, progress, stored_tensors, take, widened
from ..scoring.samples import Sample, real_rows
from ..surgery.journal import Cuts
from ..surgery.plan import Plan
from .products import Product, find_products
from .regression import Observations, regress

MAX_BYTES = 2 << 30  # of the activations that wait between layers
MAX_FEATURES = 8192  # inputs or outputs of a layer that is fitted
ROWS_A_FEATURE, MIN_ROWS, MAX_ENTRIES = 64, 1 << 14, 1 << 26  # rows that one layer samples
ENOUGH_ROWS_A_FEATURE = 2
SPARE = 1.25  # in the advice, since other examples leave other widths and hold out other rows


class _Pass:
    """One sample on its way through both models."""

    def __init__(self, sample: Sample, held_out: bool, pruned: nn.Module, dense: nn.Module) -> None:
        self.sample, self.held_out = sample, held_out
        self.replays, self.products = [], []
        for model in (pruned, dense):
            with Tape(holds_choices=True) as tape:
                result = sample.run(model)
            tape.keep(result)
            self.replays.append(Replay(tape))
            self.products.append({key: p for key, p in find_products(tape, model).items() if _is_fitted(p)})

    def bytes_from(self, keys: Sequence[str]) -> np.ndarray:
        """For each layer, the most that this pass holds from there on."""
        parts = zip(self.replays, self.products, strict=True)
        return np.sum([r.tape.most_bytes(p[keys[-1]].end)[[p[key].start for key in keys]] for r, p in parts], axis=0)

    def rows(self, key: str, kept: Cuts, most: int, generator: torch.Generator) -> Observations | None:
        ours, theirs = (products.get(key) for products in self.products)
        if not ours or not theirs or ours.start < self.replays[0].position:
            return None
        x = ours.inputs(self.replays[0].run_to(ours.start))
        shape = x.shape[: 1 - ours.matrix.dim()]
        real = None if ours.is_conv else real_rows(x, self.sample.masks)
        candidates = torch.arange(shape.numel(), device="cpu") if real is None else real.nonzero()[:, 0].cpu()
        chosen = candidates[torch.randperm(len(candidates), generator=generator, device="cpu")[:most]].sort().values
        index = torch.unravel_index(chosen.to(x.device), shape) if shape else (None,)
        count = min(len(ours.results), len(theirs.results))
        got, want = (
            torch.stack([widened(part[index]) for part in product.outputs(replay, shape)[:count]]).sum(0)
            for product, replay in ((ours, self.replays[0].fork()), (theirs, self.replays[1]))
        )
        if ours.output_dim in kept:
            want = take(want, 1, np.array(kept[ours.output_dim].keep))
        # Least squares on the error in the scaled result; a channel that its norm has switched off stays as it is.
        scale = ours.scale
        errors = (want - got) * scale / (scale.square() + 1e-4 * scale.square().mean() + 1e-30)
        x, errors = (part.reshape(len(part), ours.groups, -1).transpose(0, 1) for part in (widened(x[index]), errors))
        return Observations(x, errors, want.norm(dim=1))


@torch.no_grad()
def fit_in_order(
    pruned: nn.Module,
    dense: nn.Module,
    plan: Plan,
    seen: Sequence[Sample],
    unseen: Sequence[Sample],
    warns: bool = True,
    frozen: Collection[str] = (),
) -> None:
    """`plan` takes `dense` to the shapes of `pruned`. Each layer starts again from its plain cut."""
    # Held-out samples are spread among the others, so that any first few hold both kinds.
    places = [(n / len(part), part is unseen, sample) for part in (seen, unseen) for n, sample in enumerate(part)]
    waiting = (_Pass(sample, held_out, pruned, dense) for _, held_out, sample in sorted(places, key=lambda x: x[:2]))
    passes, cuts, generator = [next(waiting), next(waiting)], plan.by_key(), torch.Generator().manual_seed(0)
    keys = [key for key in passes[0].products[0] if key in passes[0].products[1] and key not in frozen]
    names = {tensor: key for key, tensor in stored_tensors(pruned).items()}
    short = {}
    for key, held in zip(progress(keys, "fitting"), passes[0].bytes_from(keys) if keys else (), strict=True):
        # Deeper layers have fewer positions and need more examples, and there more of them fit in memory.
        passes += itertools.islice(waiting, max(int(MAX_BYTES / max(held, 1)) - len(passes), 0))
        product = passes[0].products[0][key]
        offset = _offset(product)
        if offset is not None and names.get(offset) in frozen:
            offset = None
        for tensor in (x for x in (product.given["weight"], offset) if x is not None and x in names):
            _reset(tensor, get_attribute(dense, names[tensor]), cuts.get(names[tensor], {}))
        features = product.matrix[0].numel()
        most = min(max(ROWS_A_FEATURE * features, MIN_ROWS), MAX_ENTRIES // (features * product.groups))
        found: tuple[list[Observations], list[Observations]] = [], []
        for each in passes:
            rows = each.rows(key, cuts.get(key, {}), math.ceil(most / len(passes)), generator)
            found[each.held_out].extend([rows] if rows else [])
        if not all(found) or not any(rows.errors.any() for rows in found[0]):
            continue
        training, test = (Observations(*map(torch.cat, zip(*part, strict=True), (1, 1, 0))) for part in found)
        del found
        if len(training.lengths) < min(ENOUGH_ROWS_A_FEATURE * features, most // 2):
            short[key.removesuffix(".weight")] = ENOUGH_ROWS_A_FEATURE * features / len(training.lengths)
        if fit := regress(training, test, product.scale.view(product.groups, 1, -1), offset is not None):
            product.matrix.add_(fit[0].mT.reshape(product.matrix.shape))
            if offset is not None:
                offset.add_(fit[1].flatten(), alpha=1 if offset is product.given["bias"] else -1)
    if short and warns:
        examples = sum(each.sample.size for each in passes)
        layers, enough = some((f"`{name}`" for name in short), 3), examples * max(short.values()) * SPARE
        warn(
            f"The batches give too few rows to refit {layers} well. They hold {examples:,} examples, and "
            f"about {math.ceil(enough):,} like them would do."
        )


def _is_fitted(product: Product) -> bool:
    return bool(product.results) and max(len(product.matrix), product.matrix[0].numel()) <= MAX_FEATURES


def _offset(product: Product) -> Tensor | None:
    """Where a constant can go: into the bias, or out of the running mean of the norm that follows."""
    return product.norm["running_mean"] if product.given["bias"] is None and product.norm else product.given["bias"]


def _reset(tensor: Tensor, whole: Tensor, cuts: Cuts) -> None:
    for dim, cut in cuts.items():
        whole = take(whole, dim, np.array(cut.keep))
    tensor.copy_(whole)
