"""The last step of reconstruction, which makes its result hold in train mode too.

Reconstruction works in eval mode, and leaves each BatchNorm with inputs whose mean and variance are not the running
ones. Train mode would normalise that difference away. So the running statistics become the true ones, and the weight
and bias take up the change: eval mode computes what it did, and train mode now computes the same.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..graph.tracing.sandbox import intercept, sandbox
from ..layers.removed import running_modules
from ..runtime import floats_in, get_attribute, join, stored_tensors, widened
from ..runtime.ranks import Ranks
from ..scoring.samples import Sample

Moments = Mapping[str, tuple[Tensor, Tensor]]  # the mean and variance of each norm's input, by its path

MIN_VALUES = 16  # a channel needs this many values for its moments to be used


def adjustable_norms(model: nn.Module, frozen: Collection[str]) -> list[str]:
    """Name the BatchNorms that have running statistics, and a weight and a bias that are not shared or frozen."""
    holders = Counter(stored_tensors(model).values())
    return [
        name
        for module, name in running_modules(model).items()
        if isinstance(module, nn.modules.batchnorm._BatchNorm)
        and all(holders[getattr(module, key)] == 1 for key in ("weight", "bias", "running_mean", "running_var"))
        and not any(join(name, key) in frozen for key in ("weight", "bias"))
    ]


@torch.no_grad()
def input_moments(model: nn.Module, norms: Sequence[str], samples: Sequence[Sample], ranks: Ranks) -> Moments:
    """Measure the inputs of the named norms over every rank's samples. The model must be in eval mode."""
    batches: dict[str, list[tuple[int, Tensor, Tensor]]] = defaultdict(list)

    def record(name: str, forward: Callable[..., Any], args: tuple, kwargs: Any) -> Any:
        x = widened(floats_in((args, kwargs))[0])
        if x.numel() and x.shape[1] == get_attribute(model, name).num_features:  # a subclass may take channels last
            batches[name].append((x[:, 0].numel(), *torch.batch_norm_update_stats(x, None, None, 0)))
        return forward(*args, **kwargs)

    with sandbox(model, fused=True):
        for name in norms:
            intercept(model.get_submodule(name), partial(record, name))
        for sample in samples:
            sample.run(model)
    enough = ranks.common([name for name, parts in batches.items() if sum(part[0] for part in parts) >= MIN_VALUES])
    return {name: _pooled(batches[name], ranks) for name in enough}


@torch.no_grad()
def adopt_moments(model: nn.Module, moments: Moments) -> None:
    """Make these the running statistics, and change each weight and bias so that eval mode computes the same."""
    for name, (mean, variance) in moments.items():
        norm: Any = model.get_submodule(name)
        mean, variance = (x.to(norm.running_mean) for x in (mean, variance))
        slope = norm.weight * (widened(norm.running_var) + norm.eps).rsqrt()
        weight = slope * (widened(variance) + norm.eps).sqrt()
        bias = norm.bias + slope * (widened(mean) - norm.running_mean)
        is_finite = (weight + bias).isfinite()
        for key, new in {"weight": weight, "bias": bias, "running_mean": mean, "running_var": variance}.items():
            getattr(norm, key).copy_(torch.where(is_finite, new, getattr(norm, key)))


def _pooled(parts: Sequence[tuple[int, Tensor, Tensor]], ranks: Ranks) -> tuple[Tensor, Tensor]:
    counts, means, variances = zip(*parts, strict=True)
    shares = means[0].new_tensor(counts) / ranks.total(sum(counts))[0]
    mean = ranks.sum(shares @ torch.stack(means))
    return mean, ranks.sum(shares @ (torch.stack(variances) + (torch.stack(means) - mean).square()))
