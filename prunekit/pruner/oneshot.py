"""`prune_once`, which prunes a trained model from a few hundred examples and no training.

This file checks its arguments and makes its pruner. `at_once.py` then drives that pruner's engine.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import PruneError, brief
from ..graph.example import Example
from ..planning.keep import Quality
from ..planning.settings import checked_refine, read_options
from ..planning.targets.cost import Target
from ..recovery.calibration import Calibration, read_batches, reported_as
from ..recovery.output_loss import OutputLoss
from ..recovery.reconstruction import fetcher_for
from ..runtime import map_tensors
from .at_once import Run, drive
from .engine import Engine
from .pruner import Pruner, closed_pruner
from .quality import LARGEST, search
from .setup import build_engine

ROUNDS_WITHOUT_REFIT = 4  # scores alone do not show which units stand in for one another, so they are taken again
_NO_LOSS = "The model fails on a batch: {}. With no loss(model, batch), each batch is an input like the example."


def prune_once(
    model: nn.Module,
    example: Any,
    batches: Iterable[Any],
    loss: Callable[[Any, Any], Tensor] | None = None,
    *,
    keep: Target | Quality | Sequence[Target | str] | str,
    rounds: int | None = None,
    refine: int | None = None,
    device: str | torch.device | None = None,
    **options: Any,
) -> Pruner:
    """Prune a trained model with a few hundred examples, and reconstruct what the dense model computed.

    The layers are refitted and refined block by block, and then the whole model is refined if it fits in memory. None
    of this needs labels. Modes, gradients and frozen flags are as they were afterwards. Ignored modules, and the frozen
    layers of a model that is partly frozen, keep the values of the weights that stay.

    Args:
        model: The module, which shrinks in place. Under DDP, each rank passes its own batches.
        example: A batch as the model takes it, or several in a `pk.Calls`.
        batches: A list, a DataLoader or an iterator, which is read once. Without `loss`, each batch is an input like
            `example`.
        loss: A function `loss(model, batch)` that gives a scalar to rank units by. Without it, they are ranked by
            their effect on the model's outputs.
        keep: How much to keep, as for `pk.Pruner`. It may also be a `pk.Quality`, which finds the size by itself.
        rounds: How many prunes reach `keep`. Each scores and refits the model. The default is 1, or 4 with no refit.
        refine: The most steps of refinement, for each block and for the whole model; 0 for none. The default is two
            epochs a block, and up to 300 steps for the whole model.
        device: Where to do the work, such as "cuda" for a model in host memory. The model stays where it is, and one
            block at a time is on the device, until the whole model is refined there if it fits.
        **options: Those of `pk.Pruner`. With `repair=False` the model is only cut.

    Returns:
        The closed pruner, with its `history`. Its `summary()` says how close the result is to the dense model.

    Raises:
        PruneError: If there are no batches, the model or the loss fails on one, the target cannot be reached, the work
            does not fit in memory, or the reconstruction fails. The model is then as it was, and so it is after Ctrl-C.

    Examples:
        >>> pk.prune_once(model, x, [x for x, _ in loader], keep=pk.Macs(0.5), refine=10).done
        True
    """
    engine, calibration, device = prepare(model, example, batches, loss, keep, rounds, refine, device, options)
    prune_at_once(engine, calibration, refine, device, keep)
    return closed_pruner(engine)


def prune_at_once(
    engine: Engine, calibration: Calibration, refine: int | None, device: torch.device | None, keep: Any
) -> None:
    """The engine must have been built for `first_target(keep)`."""
    drive(engine, calibration, refine, device, partial(search, keep) if isinstance(keep, Quality) else Run.prune)


def first_target(keep: Any) -> Any:
    return keep._at(LARGEST) if isinstance(keep, Quality) else keep


def prepare(
    model: nn.Module,
    example: Any,
    batches: Iterable[Any],
    loss: Callable[[Any, Any], Tensor] | None,
    keep: Any,
    rounds: int | None,
    refine: int | None,
    device: str | torch.device | None,
    options: Mapping[str, Any],
) -> tuple[Engine, Calibration, torch.device | None]:
    """Check the arguments of `prune_once`, analyse the model and read the batches."""
    options = {"repair": True, **options}
    _check(batches, loss, keep, refine, options)
    device = None if device is None else _usable_device(device)
    rounds = (1 if options["repair"] else ROUNDS_WITHOUT_REFIT) if rounds is None else rounds
    settings, others = read_options(Pruner, {**options, "keep": first_target(keep), "rounds": rounds})
    if not (batches := read_batches(batches)):
        raise PruneError("Pass at least one batch. An iterator may have been used up already.")
    example = Example(example, others.pop("forward"))
    engine = build_engine(model, None, example, settings, **others, at_once=True, device=device)
    inner = engine.model
    if loss:
        return engine, Calibration.by_loss(model, inner, batches, _on_device(loss, device) if device else loss), device
    with reported_as(_NO_LOSS):
        score = OutputLoss(inner, example, batches, fetcher_for(inner, device))
    calibration = Calibration(model, inner, score.calls, score, score.outputs, _NO_LOSS)
    calibration.scores_all = len(score.calls) > len(batches)
    return engine, calibration, device


def _on_device(loss: Callable[[Any, Any], Tensor], device: torch.device) -> Callable[[Any, Any], Tensor]:
    return lambda model, batch: loss(model, map_tensors(lambda x: x.to(device), batch))


def _usable_device(device: Any) -> torch.device:
    try:
        return torch.empty(0, device=torch.device(device)).device  # which adds the index to "cuda"
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:  # each backend has its own way to be absent
        raise PruneError(f"device={device!r} cannot be used: {brief(error)}. Name another, or leave it out.") from error


def _check(batches: Any, loss: Any, keep: Any, refine: Any, options: Mapping[str, Any]) -> None:
    if keep is None:
        raise PruneError("prune_once needs a target, such as keep=pk.Macs(0.5).")
    if (isinstance(batches, Tensor | Mapping) and not loss) or not isinstance(batches, Iterable):
        raise PruneError("batches must hold several batches. Pass a list of them, such as x.split(64) or [batch].")
    if loss is not None and not callable(loss):
        raise PruneError("loss must be a function loss(model, batch) that gives a scalar. Or leave it out.")
    checked_refine(refine, bool(options["repair"]) or not refine)
    if options.get("distill"):
        raise PruneError("prune_once learns from the dense model anyway. Leave out distill, which is for a loop.")
