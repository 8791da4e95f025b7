"""`pk.sweep`, which prunes one model to several sizes from one analysis and one scoring.

Each size is a trial on the user's model, which is undone. Its weights go to a temporary file, so memory holds only one.
"""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import PruneError, check_metric, warn
from ..graph.example import Example
from ..graph.tracing.sandbox import sandbox
from ..planning.keep import Quality, describe_keep, read_keep
from ..planning.targets.cost import Target
from ..planning.targets.stopwatch import time_models
from ..runtime import html_table, require, table
from ..runtime.offloading import Offloaded, copy_with, held_tensors
from ..runtime.wrappers import Wrappers
from .at_once import Run, drive
from .oneshot import prepare

TIMING_SECONDS = 1.0  # for each size, which takes turns with the dense model
_FORMATS = {"keep": "", "macs": ",", "params": ",", "bytes": ",", "agreement": ".1%", "metric": ".4g"}


def sweep(
    model: nn.Module,
    example: Any,
    batches: Iterable[Any],
    loss: Callable[[Any, Any], Tensor] | None = None,
    *,
    keep: Sequence[Target | Sequence[Target] | str],
    metric: Callable[[Any], Any] | None = None,
    **options: Any,
) -> "Sweep":
    """Prune a trained model to several sizes, each as `pk.prune_once` would. The model itself stays dense.

    The analysis, the scores and the order of the units are shared. The results wait in temporary files.

    Args:
        model: The module. It is worked on during the call, and is exactly as it was afterwards.
        example: A batch as the model takes it. The models are timed on it, so pass the size that you will serve.
        batches: The batches to calibrate on, as for `pk.prune_once`.
        loss: A function `loss(model, batch)` to rank units by, as for `pk.prune_once`.
        keep: A list with one target for each size. An entry may itself be a list of budgets.
        metric: A function `metric(model)` that gives a number. It is called for the dense model and for each size, in
            eval mode and without gradients.
        **options: Those of `pk.prune_once`.

    Returns:
        A `pk.Sweep`.

    Raises:
        PruneError: Where `pk.prune_once` would. A target that cannot be reached is refused before any work.

    Examples:
        >>> sizes = pk.sweep(model, x, [x for x, _ in loader], keep=[pk.Macs(0.75), pk.Macs(0.5)], refine=0)
        >>> pk.count(sizes.model(1), x).macs <= pk.count(model, x).macs / 2
        True
    """
    if not isinstance(keep, list | tuple) or not keep:
        raise PruneError("keep must list the sizes to try, as in keep=[pk.Macs(0.75), pk.Macs(0.5)].")
    if any(isinstance(each, Quality) for each in keep):
        raise PruneError("pk.Quality finds a size by itself, so pass it to pk.prune_once. A sweep takes `metric`.")
    if metric is not None:
        check_metric(metric)
    if options.get("followers"):
        raise PruneError("pk.sweep leaves the model dense, so nothing needs to follow it. Leave out `followers`.")
    sizes, inner = [read_keep(each) for each in keep], Wrappers(model).model
    rounds, refine, device = (options.pop(name, None) for name in ("rounds", "refine", "device"))
    flags = {x: x.training for x in inner.modules()} | {x: x.requires_grad for x in inner.parameters()}
    every = [target for targets in sizes for target in targets]
    engine, calibration, device = prepare(model, example, batches, loss, every, rounds, refine, device, options)
    rows, stored = list[dict[str, Any]](), [_Stored.of(inner, flags)]

    def note(run: Run, name: str) -> None:
        submodel, event = engine.submodel, engine.history[-1] if engine.history else None
        row: dict[str, Any] = {"keep": name, **{key: submodel.size_in(key) for key in ("macs", "params", "bytes")}}
        row["agreement"] = event.closeness["agreement"] if event and event.closeness else 1.0
        row["metric"] = run.measure(metric) if metric else None
        if "latency" in submodel.dense:  # in the target's own runtime
            widths = submodel.widths()
            row["latency_ms"] = (event and event.latency_ms) or timed.measure(widths, engine.wrappers.ranks, True) / 1e6
        rows.append(row)

    def work(run: Run) -> None:
        note(run, "dense")
        for targets in sizes:
            with run.trial(targets):
                run.prune()
                engine.finish()
                note(run, describe_keep(targets))
                stored.append(_Stored.of(inner, flags))

    timed = engine.submodel
    drive(engine, calibration, refine, device, work, keeps=False)
    return Sweep(rows, stored, Example(example, options.get("forward")).mapped(lambda x: x.detach().clone()))


@dataclass
class _Stored:
    """A copy of a model whose tensors lie in a mapped file."""

    model: nn.Module
    store: Offloaded
    devices: dict[Tensor, torch.device] = field(default_factory=dict)

    @classmethod
    def of(cls, model: nn.Module, flags: Mapping[Any, bool]) -> "_Stored":
        """`flags` has the mode of each module and the `requires_grad` of each parameter, as the user had them."""
        copies = Offloaded({x: x for x in held_tensors(model)}, max_bytes=0)
        new = cls(copy_with(model, copies), copies)
        for source, module in zip(model.modules(), new.model.modules(), strict=True):
            module.training = flags.get(source, model.training)
        for old, tensor in zip(held_tensors(model), held_tensors(new.model), strict=True):
            new.devices[tensor] = old.device
            if isinstance(tensor, nn.Parameter):
                tensor.requires_grad_(flags.get(old, False) and tensor.numel() > 0)
        return new

    def load(self) -> nn.Module:
        with torch.inference_mode(False):
            model = copy_with(self.model, {x: x.detach().to(device, copy=True) for x, device in self.devices.items()})
        for old, new in zip(self.model.parameters(), model.parameters(), strict=True):
            new.requires_grad_(old.requires_grad)
        self.store.release()
        return model


class Sweep:
    """The sizes that `pk.sweep` made. It prints as a table, and `pk.plots.sweep` draws it.

    Its files are deleted when it is dropped, so save the model that you choose. Only `pk.sweep` makes one.

    Args:
        rows: The figures of the dense model, and then of each size.
        stored: Those models, in temporary files.
        example: The batch that they are timed on.

    Examples:
        >>> len(pk.sweep(model, x, [x], keep=["macs=0.7", "macs=0.5"], repair=False))
        2
    """

    def __init__(self, rows: list[dict[str, Any]], stored: list[_Stored], example: Example) -> None:
        self._rows, self._stored, self._example = rows, stored, example

    @property
    def dense(self) -> dict[str, Any]:
        """The dense model's figures, under the names of the columns of `to_frame`."""
        return dict(self._timed_rows()[0])

    def model(self, n: int) -> nn.Module:
        """Load one pruned model. Each call gives a new copy, on the devices and in the mode of the dense one.

        Args:
            n: Its target's position in `keep`, from 0.

        Returns:
            The model.

        Raises:
            PruneError: If there is no such position.

        Examples:
            >>> small = pk.sweep(model, x, [x], keep=["macs=0.5"], repair=False).model(0)
        """
        try:
            stored = self._stored[1:][operator.index(n)]
        except (IndexError, TypeError):
            raise PruneError(f"This sweep has the models 0 to {len(self) - 1}, and no {n!r}. Pass one.") from None
        return stored.load()

    def to_frame(self) -> Any:
        """Tabulate the sizes. The first call times them on the example, unless a `pk.Latency` target has done so.

        Returns:
            A pandas frame with a row for each target, and the columns `keep`, `macs`, `params`, `bytes`, `agreement`,
            `metric` and `latency_ms`. The agreement is with the dense model, on the batches that were held out.

        Examples:
            >>> len(pk.sweep(model, x, [x], keep=["macs=0.5"], repair=False).to_frame())
            1
        """
        return require("pandas", "plots").DataFrame(self._timed_rows()[1:]).rename_axis("model")

    def _timed_rows(self) -> list[dict[str, Any]]:
        if "latency_ms" not in self._rows[0]:
            dense, timings = self._stored[0].load().eval(), []
            for stored in self._stored[1:]:
                with sandbox(dense, fused=True):
                    timings.append(time_models([dense, stored.load().eval()], self._example, TIMING_SECONDS))
            base = 1000 * min(timing.seconds[0] for timing in timings)
            shares = [1.0, *(pruned / whole for (whole, pruned), _ in timings)]
            self._rows = [row | {"latency_ms": base * share} for row, share in zip(self._rows, shares, strict=True)]
            for doubt in [timing.doubt for timing in timings if timing.doubt][:1]:
                warn(f"The machine is too noisy to trust the times of this sweep: {doubt}.")
        return self._rows

    def _table(self) -> list[list[str]]:
        formats = _FORMATS | {"latency_ms": ".3f"}
        names = [name for name in formats if all(row.get(name) is not None for row in self._rows)]
        cells = ([format(row[name], formats[name]) for name in names] for row in self._rows)
        return [["model", *names], *([str(n) if n >= 0 else "", *own] for n, own in enumerate(cells, -1))]

    def __len__(self) -> int:
        return len(self._rows) - 1

    def __repr__(self) -> str:
        return table(self._table(), left=(1,))

    def _repr_html_(self) -> str:
        return html_table(self._table(), left=(1,))
