"""Tensors that are ordinary attributes of a module."""

from collections import Counter

from torch import Tensor, nn

from ...runtime import join, plain_slots, slots, stored_tensors
from ...runtime.torch_private import tree_leaves
from .sandbox import BOOKKEEPING
from .trace import can_carry


def held_tensors(model: nn.Module) -> dict[str, list[Tensor]]:
    """By key: each parameter and buffer, and the tensors in each ordinary attribute, which may be a container."""
    found = {key: [tensor] for key, tensor in stored_tensors(model).items()}
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if name not in BOOKKEEPING and (tensors := [x for x in tree_leaves(value) if isinstance(x, Tensor)]):
                found[join(path, name)] = tensors
    return found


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
