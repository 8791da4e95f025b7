"""Everything about transformers and PEFT. Importing this package imports neither.

- Pruning: `constraints.py` hears of each cut and applies `model_updates.py`. `config_shapes/` is `fit_config=True`.
- Saving: `saving.py` writes a folder, and `adapters.py` makes PEFT models use it.
- Loading: `checkpoints.py` reads a folder, `saved_config.py` uses its config, and `from_pretrained.py` builds a model.
- Training: `trainer.py` is the callback.

They all build on `models.py`, `config_fields.py` and `meta_models.py`.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .trainer import PruningCallback as PruningCallback
else:

    def __getattr__(name: str) -> Any:
        if name != "PruningCallback":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .trainer import PruningCallback

        return PruningCallback
