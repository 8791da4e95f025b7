"""Imports optional dependencies, and the files of a registry."""

import importlib
import pkgutil
import sys
from typing import Any

from ..errors import PruneError


def require(module: str, extra: str = "recipes") -> Any:
    """Import an optional dependency, or tell the user which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise PruneError(
            f"This needs {module.partition('.')[0]}, which cannot be imported ({error}). "
            f"Install prunekit[{extra}]: in a clone, pip install '.[{extra}]'."
        ) from error


def import_submodules(package: str) -> None:
    """Import each file of a package, so that a new one registers itself with no edit elsewhere."""
    for module in pkgutil.iter_modules(sys.modules[package].__path__):
        importlib.import_module(f"{package}.{module.name}")
