"""`prune_once`, which prunes a trained model from a few hundred examples and no training.

It drives the engine through all its rounds in a row, scoring every batch before each, and then reconstructs what the
dense model computed. One journal spans the whole call, so that an error leaves the model dense.
"""

import math
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..errors import PruneError, brief, some, warn
from ..graph.example import Example
from ..graph.graph import Graph
from ..graph.tracing.snapshots import guarded
from ..planning.targets.cost import Target
from ..recovery.output_loss import OutputLoss
from ..recovery.outputs import outputs_of
from ..recovery.reconstruction import evaluating, prepare
from ..recovery.stateless import state_paths, stateless
from ..runtime import progress, stored_tensors, widened
from ..runtime.devices import raise_if_out_of_memory
from ..scoring.samples import Sample, SampleRecorder
from ..surgery.apply import set_values
from ..surgery.journal import Journal, undo_all
from ..surgery.plan import Plan, plan_between
from .engine import Engine
from .pruner import Pruner

_OWN_LOSS = (
    "loss(model, batch) fails, or gives no scalar with a gradient: {}. "
    "Pass one such as lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])."
)
_NO_LOSS = "The model fails on a batch: {}. With no loss(model, batch), each batch is an input like the example."


def prune_once(
    model: nn.Module,
    example: Any,
    batches: Iterable[Any],
    loss: Callable[[Any, Any], Tensor] | None = None,
    *,
    keep: Target,
    rounds: int = 4,
    refine: int | None = None,
    **options: Any,
) -> Pruner:
    """Prune a trained model with a few hundred examples, and reconstruct what the dense model computed.

    Each layer is refitted in forward order, and then the whole model is refined. Neither needs labels. Modes,
    gradients and frozen flags are as they were afterwards. Ignored modules, and the frozen layers of a model that is
    partly frozen, keep the values of the weights that stay.

    Args:
        model: The module, which shrinks in place.
        example: A batch as the model takes it, or several in a `pk.Calls`.
        batches: A list, a DataLoader or an iterator, which is read once and held in memory. Without `loss`, each
            batch is an input like `example`.
        loss: A function `loss(model, batch)` that gives a scalar to rank units by. Without it, they are ranked by
            their effect on the model's outputs.
        keep: How much to keep, such as `pk.Macs(0.5)`.
        rounds: How many prunes reach `keep`. Each runs every batch forward and backward.
        refine: How many steps of refinement follow the fit; 0 for none. The default is 300, or 900 for images that can
            be augmented, and fewer for a large model on a CPU.
        **options: Those of `pk.Pruner`. With `repair=False` the model is only cut.

    Returns:
        The closed pruner, with its `history` and `summary()`.

    Raises:
        PruneError: If there are no batches, the model or the loss fails on one, the target cannot be reached, or the
            reconstruction fails. The model is then as it was, and so it is after Ctrl-C.

    Examples:
        >>> pk.prune_once(model, x, [x for x, _ in loader], keep=pk.Macs(0.5), refine=10).done
        True
    """
    options = {"repair": True, **options}
    _check(batches, loss, refine, options)
    if not (batches := list(batches)):
        raise PruneError("prune_once needs at least one batch, for the model or for loss(model, batch).")
    with closing(Pruner(model, None, example, keep=keep, rounds=rounds, **options)) as pruner:
        if loss:
            prune_at_once(model, pruner.engine, batches, loss, True, refine)
        else:
            with _reported_as(_NO_LOSS):
                score = OutputLoss(pruner.engine.model, Example(example, options.get("forward")), batches)
            prune_at_once(model, pruner.engine, score.calls, score, False, refine)
    return pruner


def prune_at_once(
    model: nn.Module, engine: Engine, batches: list[Any], score: Any, is_loss: bool, refine: int | None
) -> None:
    """All the engine's rounds, and then the reconstruction. `model` is the engine's, with its wrappers.

    `score(model, batch)` gives the scalar to rank by, and `is_loss` says whether that is the user's own loss.
    """
    journal = engine.journal = Journal(engine.wrappers)
    flags = {parameter: (parameter.requires_grad, parameter.grad) for parameter in model.parameters()}

    def undo() -> None:
        """Make the model dense again, so that repeating the call after Ctrl-C does not prune it twice."""
        engine.stop_scoring()
        undo_all(engine.wrappers, journal)
        engine.journal = None
        for parameter, (trains, gradient) in flags.items():
            parameter.requires_grad, parameter.grad = trains, gradient

    engine.calibrator.protected = _protected(engine.model, engine.ignored)
    guarded(model, partial(_run, model, engine, batches, score, is_loss, refine), undo)
    journal.forget()
    engine.journal, engine.calibrator.protected = None, ()


def _protected(model: nn.Module, ignored: Collection[str]) -> set[str]:
    """The keys of the tensors that must not be refitted: ignored ones, and frozen ones unless all are frozen."""
    modules = [inner for path in ignored for inner in model.get_submodule(path).modules()]
    tensors: set[Tensor] = set()
    if any(parameter.requires_grad for parameter in model.parameters()):
        tensors = {parameter for parameter in model.parameters() if not parameter.requires_grad}
        modules += [m for m in model.modules() if set() < set(m.parameters(recurse=False)) <= tensors]
    tensors |= {x for module in modules for x in (*module.parameters(recurse=False), *module.buffers(recurse=False))}
    return {key for key, tensor in stored_tensors(model).items() if tensor in tensors}


def _run(model: nn.Module, engine: Engine, batches: list[Any], score: Any, is_loss: bool, refine: int | None) -> None:
    graph, protected, reconstruction = engine.submodel.graph, engine.calibrator.protected, None
    with evaluating(model):
        engine.begin()
        engine.warn_if_already_met()
        state = state_paths(engine.model, engine.example) if engine.example else []
        while not engine.submodel.done:
            engine.check_model()
            with stateless(engine.model, state):
                samples = _score(model, engine, batches, score, is_loss)
                if samples:
                    reconstruction = prepare(model, graph, samples, protected)
            if samples and reconstruction and engine.journal:
                # This undo comes last, and takes the rounding errors out of the others.
                engine.journal.on_undo(partial(set_values, engine.model, stored_tensors(reconstruction.dense)))
            engine.cut(engine.plan(), step=0)
        if reconstruction:
            plan = plan_between(graph, graph.whole(), engine.submodel.mask)
            _warn_of_plain_cuts(graph, plan, protected)
            with stateless(engine.model, state):
                reconstruction.run(plan, refine)
                reconstruction.align_norms()
            engine.refinement_steps = reconstruction.steps
            engine.wrappers.ranks.broadcast(stored_tensors(engine.model).values())
        engine.finish()


def _score(model: nn.Module, engine: Engine, batches: list[Any], score: Any, is_loss: bool) -> list[Sample]:
    """Run every batch forward and backward. The first round also returns the samples to reconstruct from."""
    repair, is_first = engine.settings.repair, not engine.history
    recorder, left_out = SampleRecorder(engine.model), 0
    engine.start_scoring(by_step=False, any_mode=True)
    with _equal_gradients(engine.model) if is_loss and repair else nullcontext():
        for batch in progress(batches, f"scoring, round {len(engine.history) + 1}"):
            call, known = partial(_call, score, batch), len(recorder.samples)
            replay = call if is_loss else partial(_call, score.outputs, batch)
            with recorder.recording(replay) if repair and is_first else nullcontext():
                is_finite = _backward(model, call, _OWN_LOSS if is_loss else _NO_LOSS)
            if not is_finite:
                del recorder.samples[known:]
                left_out += 1
    engine.calibrator.end_step()
    engine.stop_scoring()
    if left_out and is_first:
        warn(f"{left_out} of {len(batches)} batches give NaN or infinity, and were left out. Check the data.")
    return recorder.samples


def _warn_of_plain_cuts(graph: Graph, plan: Plan, protected: Container[str]) -> None:
    cuts = {(cut.key, cut.dim) for cut in plan.cuts if cut.keep and cut.key in protected}
    columns = (span for consumer in graph.consumers for axis in consumer.axes for span in axis.spans_of("column"))
    if names := dict.fromkeys(f"`{span.owner}`" for span in columns if (span.key, span.dim) in cuts):
        warn(
            f"These layers lose inputs, but are frozen or ignored, so they are not refitted: {some(names)}. For better "
            "accuracy, unfreeze them or take them out of `ignore`. The model's outputs keep their widths anyway."
        )


def _check(batches: Any, loss: Any, refine: Any, options: Mapping[str, Any]) -> None:
    if (isinstance(batches, Tensor | Mapping) and not loss) or not isinstance(batches, Iterable):
        raise PruneError("batches must hold several batches. Pass a list of them, such as x.split(64) or [batch].")
    if loss is not None and not callable(loss):
        raise PruneError("loss must be a function loss(model, batch) that gives a scalar. Or leave it out.")
    if refine is not None and (isinstance(refine, bool) or not isinstance(refine, Integral) or int(refine) < 0):
        raise PruneError(f"refine must be a number of steps, or 0 for the fit alone, not {refine!r}.")
    if refine and not options["repair"]:
        raise PruneError("refine needs the full repair. Leave out either it or `repair`.")
    if options.get("distill"):
        raise PruneError("prune_once learns from the dense model anyway. Leave out distill, which is for a loop.")


def _equal_gradients(model: nn.Module) -> RemovableHandle:
    """Give each example's gradient at the output the same length.

    A trained model has almost no loss on its training data, so the few examples that it gets wrong would decide alone.
    """

    def level(gradient: Tensor) -> Tensor:
        lengths = torch.linalg.vector_norm(widened(gradient), dim=list(range(1, gradient.dim())), keepdim=True)
        return torch.where(lengths > 0, gradient / lengths, gradient).to(gradient.dtype)

    def note(module: nn.Module, args: Any, result: Any) -> None:
        outputs = [x for x, _ in outputs_of(result) if x.requires_grad]
        if len(outputs) == 1 and outputs[0].dim() > 1:  # several have their own weights
            outputs[0].register_hook(level)

    return model.register_forward_hook(note)


def _call(loss: Callable[[Any, Any], Tensor], batch: Any, model: nn.Module) -> Tensor:
    return loss(model, batch)


def _backward(model: nn.Module, loss: Callable[[nn.Module], Tensor], message: str) -> bool:
    """Run one backward pass and put the user's gradients back. Returns whether the loss was finite."""
    gradients = {parameter: parameter.grad for parameter in model.parameters()}
    model.zero_grad()
    try:
        with _reported_as(message):
            value = loss(model)
            is_finite = bool(value.isfinite())
            # The hooks drop a pass that is not finite. Skipping it instead would leave the other ranks waiting.
            (value if is_finite else value * math.nan).backward()
            return is_finite
    finally:
        for parameter, gradient in gradients.items():
            parameter.grad = gradient


@contextmanager
def _reported_as(message: str) -> Iterator[None]:
    try:
        yield
    except PruneError:
        raise
    except Exception as error:
        raise_if_out_of_memory(error, "Scoring", "Pass smaller batches, or free some memory")
        raise PruneError(message.format(brief(error))) from error
