"""Which optimizer state shrinks with a parameter, and how."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from ..errors import PruneError
from .journal import Cuts, Journal

# Adafactor keeps a mean over columns and one over rows, each with size 1 in the averaged dimension.
_FACTORED = {"row_var", "col_var", "exp_avg_sq_r", "exp_avg_sq_c"}
_DROPPED = {"exp_avg_sq_row": -1, "exp_avg_sq_col": -2}  # that of transformers and timm drops the dimension instead
_REMEDY = "Use one whose state is parameter-shaped or scalar, or pass optimizer=None and rebuild it after each prune."


def gather_optimizers(given: Any, model: nn.Module) -> list[Optimizer]:
    """The optimizers passed, and those that they wrap."""
    pending = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    for optimizer in pending:
        if not isinstance(optimizer, Optimizer):
            raise PruneError(
                f"optimizer must be a torch.optim.Optimizer, a list of them or None, not {type(optimizer).__name__}. "
                "The arguments are Pruner(model, optimizer, example)."
            )
    own = set(map(id, model.parameters()))
    if pending and not any(id(parameter) in own for optimizer in pending for parameter in parameters_of(optimizer)):
        raise PruneError("The optimizer holds none of this model's parameters. Build it from model.parameters().")
    return distinct_optimizers(pending)


def distinct_optimizers(pending: list[Optimizer]) -> list[Optimizer]:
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


def state_cuts(
    optimizers: Iterable[Optimizer], cuts: Mapping[Tensor, tuple[str, Cuts]]
) -> Iterator[tuple[Tensor, Cuts]]:
    """The state tensors to cut along with these parameters. Refuses state that it cannot interpret."""
    for optimizer in optimizers:
        if isinstance(optimizer, LBFGS) or not any(parameter in cuts for parameter in parameters_of(optimizer)):
            continue
        kind = type(optimizer).__name__
        shared: list[Any] = [(key, value) for key, value in optimizer.state.items() if not isinstance(key, Tensor)]
        shared += [item for group in optimizer.param_groups for item in group.items() if item[0] != "params"]
        for name, value in shared:
            if any(not _is_scalar(leaf) for leaf in _leaves(value) if isinstance(leaf, Tensor | np.ndarray)):
                raise PruneError(f"{kind} keeps {name!r}, which belongs to no one parameter. {_REMEDY}")
        for parameter in parameters_of(optimizer):
            if parameter not in cuts:
                continue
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


def restart_curvature(journal: Journal, optimizers: Iterable[Optimizer], cuts: Mapping[Tensor, Any]) -> None:
    """LBFGS's history describes the old space as a whole, so it starts again."""
    for optimizer in optimizers:
        if isinstance(optimizer, LBFGS) and any(parameter in cuts for parameter in parameters_of(optimizer)):
            journal.assign(optimizer, "_numel_cache", None)
            for state in optimizer.state.values():
                old = dict(state)
                journal.on_undo(lambda state=state, old=old: state.update(old))  # type: ignore[misc]
                state.clear()
                state.update(func_evals=old.get("func_evals", 0), n_iter=0)


def release(journal: Journal, optimizers: Iterable[Optimizer], parameters: set[nn.Parameter]) -> None:
    """Take out those that the model no longer holds, so that the optimizer's state fits a model built without them."""
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            kept = [index for index, parameter in enumerate(group["params"]) if parameter not in parameters]
            journal.on_undo(partial(group.update, dict(group)))
            group.update({key: [group[key][n] for n in kept] for key in ("params", "param_names") if key in group})
        journal.on_undo(partial(optimizer.state.update, dict(optimizer.state)))
        for parameter in parameters:
            optimizer.state.pop(parameter, None)


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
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
