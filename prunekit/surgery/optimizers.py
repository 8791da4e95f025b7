"""Finds the optimizer state, such as Adam's moments, that `apply` must cut along with each parameter."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from ..errors import PruneError
from .followers import as_list
from .journal import Journal
from .plan import Cuts, Located

# Adafactor keeps a mean over columns and one over rows, each with size 1 in the averaged dimension.
_FACTORED = {"row_var", "col_var", "exp_avg_sq_r", "exp_avg_sq_c"}
_DROPPED = {"exp_avg_sq_row": -1, "exp_avg_sq_col": -2}  # in transformers and timm it drops that dimension instead
_REMEDY = "Use one whose state is parameter-shaped or scalar, or pass optimizer=None and rebuild it after each prune."


def gather_optimizers(given: Any, model: nn.Module) -> list[Optimizer]:
    """Check the `optimizer` argument, and return its optimizers with those that they wrap."""
    pending = as_list(given)
    for optimizer in pending:
        if not isinstance(optimizer, Optimizer):
            raise PruneError(
                f"optimizer must be a torch.optim.Optimizer, a list of them or None, not {type(optimizer).__name__}. "
                "The arguments are Pruner(model, optimizer, example)."
            )
    if pending and not any(trains_any(optimizer, set(model.parameters())) for optimizer in pending):
        raise PruneError("The optimizer holds none of this model's parameters. Build it from model.parameters().")
    return distinct_optimizers(pending)


def distinct_optimizers(pending: list[Optimizer]) -> list[Optimizer]:
    """These optimizers and those that they wrap, so that each state occurs once."""
    found: list[Optimizer] = []
    while pending:
        optimizer = pending.pop(0)
        if optimizer not in found:
            found.append(optimizer)
            pending += [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]
        if getattr(optimizer, "parameters_as_bucket_view", False) or getattr(optimizer, "_overlap_with_ddp", False):
            raise PruneError(
                "ZeroRedundancyOptimizer's buckets cannot shrink. Build it without bucket views or overlap."
            )
    # A wrapper that only shows its inner optimizer's state has none of its own.
    return [outer for n, outer in enumerate(found) if not any(outer.state is inner.state for inner in found[n + 1 :])]


def state_cuts(optimizers: Iterable[Optimizer], cuts: Located) -> Iterator[tuple[Tensor, Cuts]]:
    """Yield the state tensors to cut along with these parameters. Raises for state whose layout is unknown."""
    for optimizer in optimizers:
        if isinstance(optimizer, LBFGS) or not trains_any(optimizer, cuts):
            continue
        kind = type(optimizer).__name__
        shared: list[Any] = [(key, value) for key, value in optimizer.state.items() if not isinstance(key, Tensor)]
        shared += [item for group in optimizer.param_groups for item in group.items() if item[0] != "params"]
        for name, value in shared:
            if any(not _is_scalar(leaf) for leaf in _leaves(value) if isinstance(leaf, Tensor | np.ndarray)):
                raise PruneError(f"{kind} keeps {name!r}, which belongs to no one parameter. {_REMEDY}")
        for parameter in filter(cuts.__contains__, _parameters(optimizer)):
            key, kept = cuts[parameter]
            for name, value in optimizer.state.get(parameter, {}).items():
                for leaf in _leaves(value):
                    if isinstance(leaf, Tensor) and leaf.shape == parameter.shape:
                        yield leaf, kept
                    elif isinstance(leaf, Tensor) and name in _FACTORED and leaf.dim() == parameter.dim():
                        yield leaf, {dim: cut for dim, cut in kept.items() if leaf.shape[dim] == cut.length}
                    elif isinstance(leaf, Tensor) and name in _DROPPED and leaf.dim() == parameter.dim() - 1:
                        gone = parameter.dim() + _DROPPED[name]
                        yield leaf, {dim - (dim > gone): cut for dim, cut in kept.items() if dim != gone}
                    elif not _is_scalar(leaf):
                        what = f"shape {tuple(leaf.shape)}" if hasattr(leaf, "shape") else f"type {type(leaf).__name__}"
                        raise PruneError(
                            f"{kind} keeps state {name!r} of {what} for `{key}`, of shape {tuple(parameter.shape)}, "
                            f"and prunekit cannot tell how that shrinks. {_REMEDY}"
                        )


@contextmanager
def weight_copies_following(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """Move the copies of the weights in an optimizer's state as the weights move inside.

    Schedule-free and Lookahead optimizers keep such a copy, and would return to it. It is known by lying near them.
    """
    by_name = defaultdict(list)
    for optimizer in optimizers:
        for parameter in _parameters(optimizer):
            for name, value in optimizer.state.get(parameter, {}).items():
                if isinstance(value, Tensor) and value.is_floating_point() and value.shape == parameter.shape:
                    by_name[optimizer, name].append((value, parameter))
    pairs = [pair for alike in by_name.values() if _are_copies(alike) for pair in alike]
    with ExitStack() as stack:
        for value, parameter in pairs:
            value.detach().sub_(parameter.detach().to(value.device))
            stack.callback(lambda x, weight: x.detach().add_(weight.detach().to(x.device)), value, parameter)
        yield


@torch.no_grad()
def _are_copies(pairs: list[tuple[Tensor, Tensor]]) -> bool:
    pairs = [(value, weight) for value, weight in pairs if not value.is_sparse]
    distance = nn.utils.get_total_norm([(value.to(weight.device) - weight).norm() for value, weight in pairs])
    return bool(distance < nn.utils.get_total_norm([weight for _, weight in pairs]) / 2)


def restart_lbfgs(journal: Journal, optimizers: Iterable[Optimizer], cuts: Located) -> None:
    """Clear the history of LBFGS, which describes all the old parameters at once and so cannot be sliced."""
    for optimizer in optimizers:
        if isinstance(optimizer, LBFGS) and trains_any(optimizer, cuts):
            journal.assign(optimizer, "_numel_cache", None)
            for state in optimizer.state.values():
                journal.remember(state, *state)
                evaluations = state.get("func_evals", 0)
                state.clear()
                state.update(func_evals=evaluations, n_iter=0)


def release(journal: Journal, optimizers: Iterable[Optimizer], parameters: set[nn.Parameter]) -> None:
    """Take deleted parameters out of the optimizers, so that their state fits a model built without them."""
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            kept = [index for index, parameter in enumerate(group["params"]) if parameter not in parameters]
            journal.remember(group, *group)
            group.update({key: [group[key][n] for n in kept] for key in ("params", "param_names") if key in group})
        journal.remember(optimizer.state, *optimizer.state)
        for parameter in parameters:
            optimizer.state.pop(parameter, None)


def trains_any(optimizer: Optimizer, tensors: Container[Tensor]) -> bool:
    return any(parameter in tensors for parameter in _parameters(optimizer))


def _parameters(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, Iterable) and not isinstance(value, Tensor | np.ndarray | str):
        for part in value:
            yield from _leaves(part)
    else:
        yield value


def _is_scalar(value: Any) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return int(np.prod(value.shape)) == 1
    return value is None or isinstance(value, int | float | complex | str | np.generic | torch.dtype | torch.device)
