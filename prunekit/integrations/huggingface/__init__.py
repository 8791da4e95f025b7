"""Hugging Face: its folders, configs, adapters and Trainer. Importing it does not import transformers."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .trainer import PruningCallback as PruningCallback
else:

    def __getattr__(name: str) -> Any:
        if name != "PruningCallback":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .trainer import PruningCallback

        return PruningCallback
