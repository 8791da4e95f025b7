"""Tensors that are ordinary attributes of a module."""

from collections import Counter

from torch import Tensor, nn

from ..utils import plain_slots, slots
from .trace import can_carry


def plain_constants(model: nn.Module) -> set[str]:
    """The keys of the plain tensors that have their memory to themselves. Call it outside a sandbox."""
    found = {key: table[name] for key, table, name in (*slots(model), *plain_slots(model))}
    dense = {key: x for key, x in found.items() if type(x) in (Tensor, nn.Parameter) and can_carry(x)}
    holders = Counter(x.untyped_storage().data_ptr() for x in dense.values())
    alone = {key for key, x in dense.items() if holders[x.untyped_storage().data_ptr()] == 1 and not x.requires_grad}
    return {key for key, *_ in plain_slots(model) if key in alone and all(dense[key].stride())}


def unfit_plain_tensor(key: str) -> str:
    return (
        f"it is tied to `{key}`, a plain tensor that is rewritten, shared or kept in a container; "
        "make that a buffer with register_buffer, or create it in forward from the layer's size"
    )
