"""Times a model at any widths in ONNX Runtime on the CPU, in floating point or in int8, for `pk.Latency`."""

import ast
import json
import re
import shutil
import tempfile
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import PruneError, brief
from ...graph.example import Example
from ...graph.graph import Graph
from ...graph.tracing.sandbox import sandbox
from ...runtime import map_tensors, require, tensors_in
from ...runtime.exporting import onnx_program, quantise
from .stopwatch import MIN_TURNS, Stopwatch

_SCOPES = "pkg.torch.onnx.name_scopes"


class _Flat(nn.Module):
    """The model with tensors alone for arguments and results, however the example calls it."""

    def __init__(self, model: nn.Module, example: Example) -> None:
        super().__init__()
        self.model, self.example = model, example

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = iter(tensors)
        return tuple(tensors_in(self.example.call(self.model, map_tensors(lambda _: next(given), self.example.value))))


class _Export:
    """An exported model, which stays on disk while this object lives. One over 2 GB cannot be held as bytes."""

    def __init__(self, program: Any, inputs: dict[str, Tensor]) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="prunekit-"), "model.onnx")
        weakref.finalize(self, shutil.rmtree, self.path.parent, ignore_errors=True)
        program.save(self.path)
        self.inputs = {value.name: inputs[value.name].cpu().numpy() for value in program.model.graph.inputs}


class OnnxStopwatch(Stopwatch):
    """Exports the model for each set of widths. It keeps the dense export, which every measurement compares with."""

    def __init__(self, model: nn.Module, example: Example, graph: Graph) -> None:
        super().__init__(model, example, graph)
        for name in ("onnx", "onnxscript", "onnxruntime"):
            require(name, "onnx")
        self._dense: _Export | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_dense": None}

    def by_layer(self, widths: Sequence[int]) -> dict[str, float]:
        """Read the runtime's profile. A node that it adds, such as a change of layout, counts with the one before."""
        names, export = list(self._graph.layers), self._export(widths)
        with tempfile.TemporaryDirectory() as folder:
            session = self._session(export, Path(folder, "profile"))
            for _ in range(MIN_TURNS):
                self._run(session, export)
            events = json.loads(Path(session.end_profiling()).read_bytes())
        layer, times = names[0], defaultdict[tuple[str, str], list[float]](list)
        for event in (event for event in events if event["name"].endswith("_kernel_time")):
            layer = names[int(tag[1])] if (tag := re.search(r"layer_(\d+)_", event["name"])) else layer
            times[layer, event["name"]].append(event["dur"] / 1e6)
        totals: dict[str, float] = defaultdict(float)
        for (layer, _), seconds in times.items():
            totals[layer] += min(seconds)
        return dict(totals)

    def _timer(self, widths: Sequence[int]) -> Callable[[], float]:
        export = self._export(widths)
        return partial(self._run, self._session(export), export)

    def _export(self, widths: Sequence[int]) -> _Export:
        is_dense = list(widths[: len(self._graph.groups)]) == self._graph.traced_widths
        if is_dense and self._dense:
            return self._dense
        tensors: list[Tensor] = []
        map_tensors(tensors.append, self._example.copied())
        inputs = {f"input_{number}": tensor for number, tensor in enumerate(tensors)}
        try:
            with sandbox(self._model, fused=True), torch.compiler.set_stance("default"):
                self._stand_ins(widths)()
                for table in (module._parameters for module in self._model.modules()):  # the exporter insists
                    table.update({name: nn.Parameter(x, False) for name, x in table.items() if x is not None})
                program = onnx_program(_Flat(self._model, self._example), tuple(tensors), input_names=list(inputs))
            self._tag(program.model.graph)
            export = self._converted(_Export(program, inputs))
            if is_dense:
                self._run(self._session(export), export)  # so that a failure gets the message below
                self._dense = export
        except OSError as error:
            raise PruneError(
                f"pk.Latency cannot write its export ({brief(error)}). Set TMPDIR to a folder with room for two models."
            ) from error
        except Exception as error:
            raise PruneError(
                f"pk.Latency cannot export the model and run it in ONNX Runtime: {brief(error.__cause__ or error)}. "
                "Make torch.onnx.export(model, example, dynamo=True) work, or leave out `runtime` to time PyTorch."
            ) from error
        return export

    def _converted(self, export: _Export) -> _Export:
        return export

    def _tag(self, graph: Any) -> None:
        """Put the layer's number into the names of nodes and their outputs, since a fused node takes one of those."""
        numbers = {f"model.{name}".rstrip("."): number for number, name in enumerate(self._graph.layers)}
        number = 0
        for node in graph:
            scopes = reversed(ast.literal_eval(node.metadata_props.get(_SCOPES, "[]")))
            number = next((numbers[scope] for scope in scopes if scope in numbers), number)
            for part in (node, *node.outputs):
                part.name = part.name and f"layer_{number}_{part.name}"

    @staticmethod
    def _session(export: _Export, profile: Path | None = None) -> Any:
        onnxruntime = require("onnxruntime", "onnx")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # two sessions take turns
        if profile:
            options.enable_profiling, options.profile_file_prefix = True, str(profile)
        return onnxruntime.InferenceSession(export.path, options, providers=["CPUExecutionProvider"])

    @staticmethod
    def _run(session: Any, export: _Export) -> float:
        start = time.perf_counter()
        session.run(None, export.inputs)
        return time.perf_counter() - start


class Int8Stopwatch(OnnxStopwatch):
    """Integer kernels favour other widths than floating-point ones, and spend their time in other layers."""

    def _converted(self, export: _Export) -> _Export:
        export.path = quantise(export.path, [export.inputs])
        return export
