"""Lets `torch.load(weights_only=True)` read a checkpoint that also holds a training run's options, logs and scores.

A few value types are built as they were. For the others the unpickler gets a placeholder, so none of their code runs.
"""

import argparse
import dataclasses
import datetime
import decimal
import enum
import fractions
import os
import sys
import zipfile
from pathlib import PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.torch_version import TorchVersion

# Whatever these packages pickle is data. `builtins` is not among them, since it has `eval` and `open`.
_DATA_PACKAGES = "array collections datetime numpy omegaconf pandas pathlib random re time uuid zoneinfo".split()


class Skipped:
    """Takes the place of a value that was not built."""

    def __new__(cls, *_: Any) -> "Skipped":
        return super().__new__(cls)

    def __setstate__(self, _: Any) -> None:
        pass


def plain_globals(path: str | os.PathLike) -> list[Any]:
    """The argument of `torch.serialization.safe_globals` for this file."""
    found = _value_types()
    if zipfile.is_zipfile(path):  # torch cannot list the classes in its older format
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        found = {name: Skipped for name in names if _is_data(name)} | found
    # On exit, `safe_globals` disallows all that it was given, so what the user has allowed is left out.
    allowed = torch.serialization.get_safe_globals()
    return [(value, name) for name, value in found.items() if (value, name) not in allowed]


def _value_types() -> dict[str, Any]:
    """The types that are built as they were saved, by the name that a pickle uses."""
    kinds: list[Any] = [argparse.Namespace, SimpleNamespace, TorchVersion, decimal.Decimal, fractions.Fraction]
    kinds += [datetime.datetime, datetime.date, datetime.time, datetime.timedelta, datetime.timezone]
    kinds += [bool, int, float, str, bytes, list, tuple, dict, frozenset, range, slice]
    kinds += [np.dtype, np.ndarray, *{type(np.dtype(code)) for code in np.typecodes["All"]}]
    found = {f"{kind.__module__}.{kind.__qualname__}": kind for kind in kinds}
    for build in (np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]):
        found |= {f"numpy.{core}.multiarray.{build.__name__}": build for core in ("core", "_core")}  # type: ignore[union-attr]
    for module in ("pathlib", "pathlib._local"):  # a pure path can be made on any system
        found |= {f"{module}.PosixPath": PurePosixPath, f"{module}.WindowsPath": PureWindowsPath}
    # The unpickler fills only the built-in containers.
    return found | {"collections.defaultdict": lambda *_: {}, "collections.deque": lambda items=(), *_: list(items)}


def _is_data(name: str) -> bool:
    """Whether a class is from a data package, or is a dataclass, enum or named tuple that is already imported."""
    module, _, attribute = name.rpartition(".")
    if module.partition(".")[0] in _DATA_PACKAGES:
        return True
    kind = vars(sys.modules[module]).get(attribute) if module in sys.modules else None
    return isinstance(kind, type) and (dataclasses.is_dataclass(kind) or issubclass(kind, enum.Enum | tuple))


def has_skipped(value: Any) -> bool:
    value = vars(value) if isinstance(value, argparse.Namespace | SimpleNamespace) else value
    if isinstance(value, dict | list | tuple | set | frozenset):
        return any(map(has_skipped, value.items() if isinstance(value, dict) else value))
    return isinstance(value, Skipped)
