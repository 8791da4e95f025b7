"""A follower is a copy of the model, such as an EMA, that `apply` shrinks in step with it."""

from typing import Any

from torch import nn

from ..errors import PruneError
from ..layers.adapting import adaptations
from ..runtime import stored_tensors

_INNER_NAMES = ("_orig_mod", "module", "ema", "ema_model")  # where wrappers keep their model


def as_list(option: Any) -> list[Any]:
    """Read an option that may be None, one item or several."""
    return [] if option is None else list(option) if isinstance(option, list | tuple) else [option]


def unwrap_followers(model: nn.Module, followers: Any) -> dict[str, nn.Module]:
    """The copy of the model inside each follower, by what to call it in a message."""
    copies = {}
    keys = stored_tensors(model).keys()
    for number, follower in enumerate(as_list(followers)):
        inner = follower
        while inner is not None and not (isinstance(inner, nn.Module) and stored_tensors(inner).keys() == keys):
            inner = next((getattr(inner, name) for name in _INNER_NAMES if hasattr(inner, name)), None)
        role = f"follower {number} ({type(follower).__name__})"
        if inner is None or inner is model:
            raise PruneError(
                f"{role} is not a copy of the model. Pass a deepcopy, an AveragedModel or timm's ModelEma."
            )
        if len(adaptations(inner)) != len(adaptations(model)):
            raise PruneError(f"Only one of the model and {role} is adapted. Call pk.adapt on both.")
        copies[role] = inner
    return copies
