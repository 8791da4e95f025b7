"""Plain tensors: those that a module keeps as ordinary attributes, and not as parameters or buffers.

One that never changes and shares no memory can be cut like a buffer. Any other locks the channels that it meets.
"""

from collections import Counter

from torch import Tensor, nn

from ...runtime import join, plain_slots, slots, stored_tensors
from ...runtime.torch_private import tree_leaves
from .sandbox import BOOKKEEPING
from .trace import can_hold_channels


def held_tensors(model: nn.Module) -> dict[str, list[Tensor]]:
    """Return, by key, each parameter and buffer, and the tensors in each ordinary attribute or container."""
    found = {key: [tensor] for key, tensor in stored_tensors(model).items()}
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if name not in BOOKKEEPING and (tensors := [x for x in tree_leaves(value) if isinstance(x, Tensor)]):
                found[join(path, name)] = tensors
    return found


def plain_constants(model: nn.Module) -> set[str]:
    """Return the keys of the plain tensors that share no memory. Call this outside a sandbox, which copies them."""
    found = {key: table[name] for key, table, name in (*slots(model), *plain_slots(model))}
    dense = {key: x for key, x in found.items() if type(x) in (Tensor, nn.Parameter) and can_hold_channels(x)}
    holders = Counter(x.untyped_storage().data_ptr() for x in dense.values())
    alone = {key for key, x in dense.items() if holders[x.untyped_storage().data_ptr()] == 1 and not x.requires_grad}
    return {key for key, *_ in plain_slots(model) if key in alone and all(dense[key].stride())}


def plain_tensor_lock(key: str) -> str:
    return (
        f"it is tied to `{key}`, a plain tensor that is rewritten, shared or kept in a container; "
        "make that a buffer with register_buffer, or create it in forward from the layer's size"
    )
