"""Iterative structured pruning inside your own PyTorch training loop."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from .version import __version__ as __version__


class _OldPickles:
    """Pickles from earlier releases name modules that are gone. Python asks this only after an import has failed."""

    @staticmethod
    def find_spec(name: str, *_: Any) -> Any:
        if name.startswith("prunekit."):
            return importlib.import_module("prunekit.pruner.migration").find_spec(name)
        return None


sys.meta_path.append(_OldPickles)

if TYPE_CHECKING:
    from . import plots as plots
    from ._public import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        """Imported on first use, so that the command line can set oneDNN's limits before torch loads."""
        if name in ("plots", "distill", "memory"):  # `plots` is not in `__all__`, since it needs an extra
            return importlib.import_module(f".{name}", __name__)
        public = importlib.import_module("._public", __name__)
        if name not in ("__all__", *public.__all__):
            raise AttributeError(f"module 'prunekit' has no attribute {name!r}")
        return getattr(public, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__getattr__("__all__")})
