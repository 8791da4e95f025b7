"""`pk.load_state_dict`, and the hook that lets a trainer's own loading accept a pruned state.

They are here because a checkpoint may be a Hugging Face folder. The resizing itself is in `surgery/loading/`.
"""

import os
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..errors import PruneError
from ..graph.example import Example, Forward
from ..layers.rules import SIZE_PREFIX
from ..runtime import find_attribute
from ..runtime.wrappers import Wrappers
from ..surgery.blocks import skips_in
from ..surgery.loading.resizing import load_resized
from .huggingface.checkpoints import Checkpoint, read_json
from .huggingface.saved_config import SavedConfig

_M = TypeVar("_M", bound=nn.Module)


def load_state_dict(
    model: _M,
    state: Mapping[str, Any] | str | os.PathLike,
    *,
    example: Any = None,
    key: str | None = None,
    forward: Forward | None = None,
) -> _M:
    """Shrink a fresh model to the shapes of a pruned state dict, and load that.

    In a training checkpoint it finds the entry, or the keys under a prefix, that fit the model. Options, paths and
    NumPy values may lie beside them. It accepts the prefixes `module.` and `_orig_mod.`, and reads files with
    `weights_only=True`. Load the optimizer's state afterwards, as usual.

    It always checks that shapes only shrink, and that the tensors of each layer agree. Only with `example` can it check
    that the layers fit one another, so pass one for a file that you did not write. A checkpoint of parameters alone
    needs one too, if the model keeps sizes such as a head count in attributes.

    Args:
        model: The model as it was built before pruning.
        state: A state dict, a training checkpoint that holds one, or the path of either, from `torch.save` or
            safetensors. It may also be a folder that `save_pretrained` wrote, in shards or not.
        example: A batch. With it, the model must also run afterwards, and its outputs must keep their shapes.
        key: Which entry of a checkpoint to load, where several fit, such as a model and its EMA. It may be a path, as
            in `"models.G"`.
        forward: A function `forward(model, example)`, for a model that a plain call does not run.

    Returns:
        The same model, resized and loaded.

    Raises:
        PruneError: If the file cannot be read, or pruning cannot give those keys and shapes. Nothing then changes.

    Examples:
        >>> _ = pruner.remove("0", [1, 5])
        >>> pk.load_state_dict(build(), model.state_dict())[0].out_channels
        30
    """
    if forward is not None and (example is None or not callable(forward)):
        raise PruneError("forward must be a function forward(model, example), and needs `example` too.")
    load_checkpoint(model, Checkpoint.read(state), None if example is None else Example(example, forward), key)
    return model


def load_checkpoint(
    model: nn.Module, saved: Checkpoint, example: Example | None = None, entry: str | None = None, undo: bool = True
) -> None:
    config = SavedConfig(read_json(saved.config) if saved.config else {})
    with saved.naming_files():
        state = saved.state_for(Wrappers(model).model)
        load_resized(model, state, config, example, entry, undo, whole=bool(saved.files))


def resize_on_load(model: nn.Module) -> RemovableHandle:
    """Make the model's own `load_state_dict` accept a pruned state, for trainers that call it themselves."""
    return model.register_load_state_dict_pre_hook(_resize_hook)


def _resize_hook(model: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    own = model.state_dict(keep_vars=True)
    state = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
    # Leave unknown keys to torch, which reports them or not as `strict` says.
    known = {key for key in state if key in own or isinstance(find_attribute(model, key), Tensor)}
    state = {key: value for key, value in state.items() if key in known or skips_in([key]) or SIZE_PREFIX in key}
    if any(key not in own or (isinstance(x, Tensor) and x.shape != own[key].shape) for key, x in state.items()):
        load_resized(model, state, SavedConfig({}), copies=False, whole=True)
